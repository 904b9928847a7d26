"""Replaces a model's weights while it serves.

- An answer is computed by one set of weights, from its first token to its last.
- If the new weights cannot be served, the old ones serve on, and nothing else changes.
- If memory holds both, no request waits. If it holds only one copy, new requests wait while the
  old answers finish and the new workers load.
"""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator, Mapping

from baton.controller.plan.plan import LaunchPlan
from baton.errors import RequestError, SetupError
from baton.protocol.workers import Role
from baton.server import adapters
from baton.server.deployment import Deployment
from baton.server.deployments import Deployments
from baton.server.tasks import each_to_its_end, in_thread, race
from baton.telemetry.status import Swap, WeightsUpdate

log = logging.getLogger(__name__)

# Old weights that are still finishing answers, over all models. A further swap waits for one to go.
MAX_FINISHING = 4


class Swaps:
    """The caller runs one `swap` at a time."""

    def __init__(self, deployments: Deployments) -> None:
        self._deployments = deployments
        self._loading: dict[str, Swap] = {}  # by the model's name
        self._finishing: dict[Deployment, asyncio.Task[None]] = {}  # each task frees one

    def status(self, model: str) -> Swap | None:
        if loading := self._loading.get(model):
            return loading
        old = [each for each in self._finishing if each.name == model]
        path = self._deployments.current[model].plan.settings.model
        workers = sorted(worker for each in old for worker in each.worker_ids)
        return Swap(path, "finishing", workers) if old else None

    def is_finishing(self, deployment: Deployment) -> bool:
        return deployment in self._finishing

    def check_settled(self, deployment: Deployment) -> None:
        """Raises if a change to the deployment's pools would be lost in a swap."""
        if deployment.name in self._loading:
            message = f"{deployment.name!r} is loading new weights; try again when that has ended"
            raise RequestError(message, status=409)

    async def swap(self, old: Deployment, path: str, revision: str | None) -> WeightsUpdate:
        """Returns once every new request gets the new weights."""
        _check_can_swap(old)
        self._loading[old.name] = Swap(path, "loading", sorted(old.worker_ids))
        old.stop_autoscaling()
        log.info("loading new weights for %s from %r", old.name, path)
        try:
            plan = await self._plan(old, path, revision)
            update = await self._replace(old, self._deployments.add(plan))
        except (SetupError, OSError) as error:
            log.warning("%s keeps its weights: %s", old.name, error)
            message = f"the weights were not changed: {error}"
            raise RequestError(message, param="model_path") from error
        finally:
            del self._loading[old.name]
            if not self._deployments.is_closing:
                self._deployments.current[old.name].start_autoscaling()
        log.info("%s (%s)", update.message, update.system_fingerprint)
        return update

    async def close(self) -> None:
        """Frees the old weights at once, which fails the answers that they are still computing."""
        await asyncio.gather(*map(self._free, self._finishing))
        for task in self._finishing.values():
            task.cancel()

    async def _plan(self, old: Deployment, path: str, revision: str | None) -> LaunchPlan:
        while len(self._finishing) >= MAX_FINISHING:
            await asyncio.wait(self._finishing.values(), return_when=asyncio.FIRST_COMPLETED)
        shapes, finishing = old.shapes, list(self._finishing.values())
        plan = await in_thread(
            lambda: old.plan.with_weights(path, revision, shapes), lambda plan: plan.engine.close()
        )
        if finishing and not plan.fits_beside:  # it may fit once the older weights have gone
            plan.engine.close()
            await asyncio.wait(finishing)
            return await self._plan(old, path, revision)
        return plan

    async def _replace(self, old: Deployment, new: Deployment) -> WeightsUpdate:
        try:
            await new.open_service()
            dropped = await adapters.misfits(old.service.adapters, new.plan)
            kept = [name for name in old.service.adapters if name not in dropped]
            await each_to_its_end(new.open_media(), self._deployments.open_on_replicas(new))
            async with contextlib.nullcontext() if new.plan.fits_beside else self._alone(old, new):
                await new.start()
                # `watch` raises if one of the controller's own tasks fails.
                await race(new.wait_for_own_workers(), new.controller.watch())
                update = _describe(new, dropped)  # now, since its workers may die at any time
                await self._deployments.connect_replicas(new)
                await self._deployments.everywhere(Deployments.activate, new.number, kept)
        finally:
            if self._deployments.current[old.name] is new:
                self._deployments.monitor(new)
                self._finishing[old] = asyncio.create_task(self._retire(old))
            else:
                await self._free(new)
        if not new.plan.fits_beside:  # its answers have ended, so this is quick
            await asyncio.wait([self._finishing[old]])
        return update

    @contextlib.asynccontextmanager
    async def _alone(self, old: Deployment, new: Deployment) -> AsyncIterator[None]:
        """Holds new requests and stops the old workers. If the block fails, starts them again."""
        log.info("memory holds one copy of %s, so its new requests wait", old.name)
        self._loading[old.name].stage = "holding"
        sizes = old.controller.pools.sizes
        try:
            await self._deployments.everywhere(Deployments.hold, old.name)
            await self._wait_idle(old)
            await old.stop_workers()
            try:
                yield
            except Exception:
                await self._free(new)
                await self._restore(old, sizes)
                raise
        finally:
            await self._deployments.everywhere(Deployments.release, old.name)

    async def _restore(self, old: Deployment, sizes: Mapping[Role, int]) -> None:
        try:
            await old.restart_workers(sizes)
        except (SetupError, RequestError, OSError) as error:
            message = f"neither the new weights of {old.name} nor the old could be loaded: {error}"
            self._deployments.fail(SetupError(message))
            raise RequestError(message, status=500) from error
        await self._deployments.connect_replicas(old)

    async def _wait_idle(self, old: Deployment) -> None:
        """The router's deadlines bound this wait."""
        idle = self._deployments.everywhere(Deployments.wait_idle, old.number)
        await race(idle, old.failed.wait())

    async def _retire(self, old: Deployment) -> None:
        try:
            await self._wait_idle(old)
            await self._free(old)
            log.info("the old weights of %s have been freed", old.name)
        finally:
            del self._finishing[old]

    async def _free(self, deployment: Deployment) -> None:
        """Ends the workers first, or each would log the loss of every replica."""
        await deployment.close()
        await self._deployments.everywhere(Deployments.discard, deployment.number)


def _describe(new: Deployment, dropped: Mapping[str, str]) -> WeightsUpdate:
    """`dropped` has the adapters that do not fit the new weights, each with the reason."""
    message = f"{new.name} now has the weights of {new.plan.settings.model}"
    if new.plan.engine.keeps_tokenizer:
        message += "; that folder has no tokeniser, so the served one was kept"
    for name, reason in dropped.items():
        message += f"; the adapter {name!r} was unloaded: {reason}"
    return WeightsUpdate(message, new.service.system_fingerprint or "")


def _check_can_swap(old: Deployment) -> None:
    """A frontend can give new weights only to the workers that it starts."""
    if not old.controller.came_up:
        raise RequestError("the server is still starting; try again when it is ready", status=503)
    settings, supervisor = old.plan.settings, old.controller.supervisor
    joined = sorted(old.worker_ids - {child.spec.id for child in supervisor.children})
    if settings.engine == "vllm":
        reason = "with --engine vllm, since each vLLM server loads its own"
    elif settings.launcher == "ray":
        reason = "with --launcher ray"
    elif settings.broker:
        reason = "on a NATS cluster, whose other frontends would keep the old ones"
    elif joined:
        reason = f"while {joined[0]!r} is a worker, since it joined from elsewhere; drain it first"
    elif all(shape.role == "encode" for shape in old.shapes):
        reason = "by a frontend that starts no workers"
    else:
        return
    raise RequestError(f"the weights cannot be replaced {reason}", status=409)

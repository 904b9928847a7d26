"""`Frontend`: the models of one frontend process, from start-up to shutdown. It is a `Cluster`."""

import asyncio
import contextlib
import os
import time
from collections.abc import Callable, Iterator, Mapping, Sequence

import msgspec

from baton.controller.plan.plan import LaunchPlan
from baton.errors import RequestError, SetupError
from baton.protocol.adapters import Adapter
from baton.protocol.joining import FrontendAddress, Invitation, JoinRequest
from baton.protocol.messages import AdminAction
from baton.protocol.workers import Role, WorkerStatus
from baton.server import adapters
from baton.server.changes import Changes
from baton.server.deployment import Deployment
from baton.server.deployments import Deployments
from baton.server.tasks import race, together
from baton.telemetry.status import (
    FrontendStatus,
    ModelStatus,
    RequestStatus,
    RequestSummary,
    Stats,
    Targets,
    WeightsUpdate,
)


class Frontend:
    def __init__(self, deployments: Deployments) -> None:
        self.deployments = deployments
        self.services = deployments.services
        self.created = int(time.time())
        self.watch = deployments.watch
        self._tracker = self.services.tracker
        self.changes = Changes(deployments)
        self.successor: list[FrontendAddress] = []  # in an upgrade, joining workers serve it too

    async def start(self, plans: Sequence[LaunchPlan]) -> None:
        """Starts every model's workers, and returns when requests can be queued for them."""
        first = [self.deployments.add(plan) for plan in plans]
        modules = []  # read first, so that a bad one fails before any worker starts
        for deployment in first:
            for name, path in deployment.plan.settings.lora_modules:
                with _naming_module(name):
                    modules.append((deployment, name, await adapters.read(path, deployment.plan)))
        for deployment in first:
            await deployment.start()
            deployment.start_autoscaling()
        await together(*(deployment.open_service() for deployment in first))
        for deployment in first:
            await self.deployments.activate(deployment.number, [])
        for deployment, name, adapter in modules:
            with _naming_module(name):
                adapters.check_name(name, self.services, deployment.service, replace=False)
                await self.changes.install(deployment, name, adapter)

    async def come_up(self, waiting: Callable[[str], None] = lambda _: None) -> None:
        """Returns when every model is ready. `waiting` is told who has yet to join."""

        async def one(deployment: Deployment) -> None:
            prefix = f"{deployment.name}: " if len(self.deployments.current) > 1 else ""
            try:
                await deployment.come_up(lambda who: waiting(prefix + who))
            except SetupError as error:
                raise SetupError(f"{prefix}{error}") from error
            self.deployments.monitor(deployment)

        await race(together(*map(one, self.deployments.current.values())), self.watch())

    async def finish(self) -> None:
        """Stops accepting requests and changes, and waits for the running requests."""
        await self.stop_accepting()
        await asyncio.gather(*(deployment.controller.finish() for deployment in self.deployments))

    async def stop_accepting(self) -> None:
        self.deployments.refuse_more()
        await self.changes.cancel()

    async def close(self) -> None:
        await self.stop_accepting()
        await self.changes.swaps.close()
        await self.deployments.close_all()

    def is_computing(self) -> bool:
        return any(deployment.dispatcher.router.seqs for deployment in self.deployments)

    async def log_workers(self) -> None:
        for deployment in self.deployments:
            await deployment.controller.log_workers()

    async def read_adapter(self, path: str, model: str | None = None) -> Adapter:
        """Reads and checks an adapter, but does not serve it under a name."""
        return await adapters.read(path, self.deployments.for_adapter(model).plan)

    async def unready(self) -> str | None:
        return self.deployments.not_ready()

    async def workers(self) -> list[WorkerStatus]:
        lists = await asyncio.gather(*(self._workers_of(each) for each in self.deployments))
        return [worker for workers in lists for worker in workers]

    async def frontends(self) -> list[FrontendStatus]:
        return [FrontendStatus("frontend", os.getpid(), "ready")]

    async def drain(self, worker: str) -> None:
        self._with_worker(worker).controller.drain(worker)

    async def set_role(self, worker: str, role: Role) -> None:
        self._with_worker(worker).controller.set_role(worker, role)

    async def scale(self, sizes: Mapping[Role, int], model: str | None = None) -> None:
        self.changes.swaps.check_settled(deployment := self.deployments.named(model))
        await deployment.controller.scale(sizes)

    async def load_adapter(self, name: str, path: str, model: str | None, replace: bool) -> None:
        await self.changes.load_adapter(name, path, model, replace)

    async def unload_adapter(self, name: str) -> None:
        await self.changes.unload_adapter(name)

    async def update_weights(
        self, path: str, model: str | None, revision: str | None
    ) -> WeightsUpdate:
        return await self.changes.update_weights(path, model, revision)

    async def describe(self, response_id: str, user: str) -> RequestStatus | None:
        return self._tracker.recent.describe(response_id, user)

    async def search(self, text: str) -> list[RequestSummary]:
        return self._tracker.recent.search(text)

    async def stats(self) -> Stats:
        models = list(map(self._model_status, self.deployments.current.values()))
        tracker = self._tracker
        departures = tracker.departures.departures()
        return Stats(tracker.metrics.totals(), tracker.hand_offs.flows(), models, departures)

    async def abort(self, name: str, user: str) -> list[str]:
        return self._tracker.abort(name, user)

    async def clear_caches(self) -> None:
        await together(*(service.clear_caches() for service in self.services))

    async def clear_media(self) -> None:
        await together(*(service.clear_media() for service in self.services))

    async def run_admin_action(self, name: AdminAction, body: bytes) -> None:
        """Only vLLM servers take these. If there are none, the first model says so."""
        current = list(self.deployments.current.values())
        chosen = [each for each in current if each.plan.settings.engine == "vllm"] or current[:1]
        await together(*(each.dispatcher.run_admin_action(name, body) for each in chosen))

    async def scrape(self) -> bytes:
        return self._tracker.metrics.scrape()

    async def invite(self, request: JoinRequest) -> Invitation:
        deployment = self.deployments.named(None)
        own = deployment.controller.invite(request, deployment.replicas)
        return Invitation([*own.frontends, *self.successor])

    async def _workers_of(self, deployment: Deployment) -> list[WorkerStatus]:
        workers = await deployment.controller.workers()
        if self.changes.swaps.is_finishing(deployment):
            return [msgspec.structs.replace(worker, state="draining") for worker in workers]
        return workers

    def _with_worker(self, worker: str) -> Deployment:
        for deployment in self.deployments:
            if worker in deployment.worker_ids:
                self.changes.swaps.check_settled(deployment)
                return deployment
        raise RequestError("no worker has this id", status=404, param="id")

    def _model_status(self, deployment: Deployment) -> ModelStatus:
        name, settings = deployment.name, deployment.plan.settings
        targets = Targets(settings.ttft_target, settings.gap_target)
        sizes = dict(deployment.controller.pools.sizes)
        return ModelStatus(name, sizes, targets, self.changes.swaps.status(name))


@contextlib.contextmanager
def _naming_module(name: str) -> Iterator[None]:
    try:
        yield
    except RequestError as error:
        raise SetupError(f"--lora-modules {name}: {error}") from error

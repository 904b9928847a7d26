"""`Deployments`: the weights that one frontend process has open, and the steps that change them.

Each model has one current deployment, which gets its new requests. In a swap it also has one that
is loading, and afterwards old ones that are finishing their answers.

Every frontend process takes the same steps (see `everywhere`). A step therefore names a deployment
by its number, and takes only arguments that `Rpc` can carry.
"""

import asyncio
import contextlib
import gc
import itertools
import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Iterator
from typing import Any, Concatenate

from baton.config.settings import Settings
from baton.controller.plan.plan import LaunchPlan
from baton.frontend.services import Services
from baton.ipc import P, Payload
from baton.protocol.adapters import Adapter
from baton.server.deployment import Deployment
from baton.server.publishers import Publishers

log = logging.getLogger(__name__)


class Deployments:
    def __init__(self, settings: Settings) -> None:
        """`settings` are the first model's, which include those of the server as a whole."""
        traces = None
        if settings.otlp_traces_endpoint:
            from baton.telemetry.tracing import Traces

            traces = Traces(settings.otlp_traces_endpoint)
        self.services = Services(
            log_requests=settings.log_requests,
            log_prompts=settings.enable_log_requests,
            traces=traces,
        )
        self.current: dict[str, Deployment] = {}  # by the model's name, in the command line's order
        self._open: dict[int, Deployment] = {}
        self._holds: dict[str, contextlib.ExitStack] = {}  # by the model's name
        self.publishers = Publishers(self.current)
        self._numbers = itertools.count()
        self._changing = asyncio.Lock()
        self._tasks: set[asyncio.Task[None]] = set()
        self._failure: BaseException | None = None
        self._has_failed = asyncio.Event()
        self.is_closing = False

    def __iter__(self) -> Iterator[Deployment]:
        """Every open deployment, current or not. The loop's body may await."""
        return iter(list(self._open.values()))

    def __getitem__(self, number: int) -> Deployment:
        return self._open[number]

    def named(self, model: str | None) -> Deployment:
        """The current deployment of a model or an adapter. With no name, the first model's."""
        return self.current[self.services.named(model).name]

    def for_adapter(self, model: str | None) -> Deployment:
        """Like `named`, but with no name it passes over models that generate no text."""
        writers = (each for each in self.current.values() if each.plan.config.generates)
        return (not model and next(writers, None)) or self.named(model)

    def add(self, plan: LaunchPlan, number: int | None = None) -> Deployment:
        """A replica gives the number that the primary chose."""
        number = next(self._numbers) if number is None else number
        self._open[number] = deployment = Deployment(plan, self.services.tracker, number)
        self.publishers.prepare(deployment)
        return deployment

    def not_ready(self) -> str | None:
        """A held model counts as ready, since its requests wait and are then served."""
        for name, deployment in self.current.items():
            is_held = name in self._holds and not deployment.controller.pools.closing
            if not is_held and (reason := deployment.unready()):
                return f"{name}: {reason}" if len(self.current) > 1 else reason
        return None

    def keep_running(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        """Runs `work` until `close_all`. If it raises, so does `watch`."""
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._ended)
        return task

    def monitor(self, deployment: Deployment) -> None:
        """Makes `watch` raise if the deployment loses its last worker while it is current."""
        deployment.until_closed.callback(self.keep_running(self._monitor(deployment)).cancel)

    def fail(self, error: BaseException) -> None:
        self._failure = self._failure or error
        self._has_failed.set()

    async def watch(self) -> None:
        """Raises when the server cannot go on."""
        await self._has_failed.wait()
        assert self._failure
        raise self._failure

    def refuse_more(self) -> None:
        self.is_closing = True
        for deployment in self:
            deployment.controller.pools.closing = True
            deployment.dispatcher.refuse_more()

    async def close_all(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*(deployment.close() for deployment in self))
        self.services.close()
        self.publishers.close()

    # With --api-server-count, replicas/replicated.py extends these four.

    @contextlib.asynccontextmanager
    async def changing(self) -> AsyncIterator[None]:
        """Every change of weights or adapters is made in this block, one at a time."""
        async with self._changing:
            yield

    async def everywhere(
        self, step: Callable[Concatenate[Any, P], Awaitable[None]], *args: P.args, **kw: P.kwargs
    ) -> None:
        """Takes a step in every frontend process, and returns when all have."""
        await step(self, *args, **kw)

    async def open_on_replicas(self, deployment: Deployment) -> None:
        """Has the other frontends read the model, and get ready for its workers."""

    async def connect_replicas(self, deployment: Deployment) -> None:
        """Returns when the deployment's workers have reached the other frontends."""

    # The steps.

    async def activate(self, number: int, kept_adapters: list[str]) -> None:
        """Gives the deployment its model's new requests, and these adapters of the one before."""
        new = self._open[number]
        old, self.current[new.name] = self.current.get(new.name), new
        if old:
            new.service.adapters |= {name: old.service.adapters[name] for name in kept_adapters}
            self.services.replace(old.service, new.service)
        else:
            self.services.add(new.service)
        self.publishers.switch(old, new)

    async def hold(self, model: str) -> None:
        """Makes the model's new requests wait until `release`."""
        self._holds[model] = held = contextlib.ExitStack()
        held.enter_context(self.services.hold(model))

    async def release(self, model: str) -> None:
        if held := self._holds.pop(model, None):
            held.close()

    async def wait_idle(self, number: int) -> None:
        if deployment := self._open.get(number):  # a newer replica has never had it
            await deployment.service.idle()

    async def discard(self, number: int) -> None:
        if deployment := self._open.get(number):
            await deployment.close()
            self._open.pop(number, None)
            # Earlier deployments are reference cycles, and each holds a large tokeniser.
            gc.collect()

    async def set_adapter(
        self, model: str, name: str, digest: str, rank: int, data: Payload
    ) -> None:
        self.current[model].service.adapters[name] = Adapter(digest, data.data, rank)

    async def remove_adapter(self, model: str, name: str) -> None:
        del self.current[model].service.adapters[name]

    async def _monitor(self, deployment: Deployment) -> None:
        try:
            await deployment.controller.watch()
        except Exception as error:
            deployment.failed.set()
            async with self._changing:  # a swap that is under way may yet replace it
                if deployment is self.current[deployment.name]:
                    raise
            log.error("the old weights of %s have no worker left: %s", deployment.name, error)

    def _ended(self, task: asyncio.Task[None]) -> None:
        self._tasks.discard(task)
        if not task.cancelled() and (error := task.exception()):
            self.fail(error)

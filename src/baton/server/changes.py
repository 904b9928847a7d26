"""`Changes`: runs the operator's changes of weights and adapters, one at a time and in order.

A change that has been accepted is finished even if its caller goes away. Only shutdown cuts it off.
"""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, TypeVar

from baton.errors import SHUTTING_DOWN, RequestError
from baton.ipc import Payload
from baton.protocol.adapters import Adapter
from baton.server import adapters
from baton.server.deployment import Deployment
from baton.server.deployments import Deployments
from baton.server.swap import Swaps
from baton.telemetry.status import WeightsUpdate

log = logging.getLogger(__name__)

T = TypeVar("T")
MAX_WAITING = adapters.MAX_ADAPTERS  # so that a client may send all its adapters at once


class Changes:
    def __init__(self, deployments: Deployments) -> None:
        self.swaps = Swaps(deployments)
        self.is_upgrading = False  # a successor has been told what to serve, so that must hold
        self.adapter_paths: dict[str, str] = {}  # by name, of those that were loaded at run time
        self._deployments = deployments
        self._tasks: set[asyncio.Task[Any]] = set()

    @property
    def is_busy(self) -> bool:
        return bool(self._tasks)

    async def update_weights(
        self, path: str, model: str | None, revision: str | None
    ) -> WeightsUpdate:
        name = self._deployments.named(model).name
        # The deployment is looked up in its turn, since an earlier swap may replace it.
        return await self._run(
            lambda: self.swaps.swap(self._deployments.current[name], path, revision)
        )

    async def load_adapter(self, name: str, path: str, model: str | None, replace: bool) -> None:
        await self._run(partial(self._load, name, path, model, replace))

    async def unload_adapter(self, name: str) -> None:
        await self._run(partial(self._unload, name))

    async def install(self, deployment: Deployment, name: str, adapter: Adapter) -> None:
        """Serves an adapter that has been read. Call it within `Deployments.changing`."""
        adapters.check_limits(name, adapter, self._deployments.services)
        content = adapter.digest, adapter.rank, Payload(adapter.data)
        await self._deployments.everywhere(Deployments.set_adapter, deployment.name, name, *content)
        log.info("serving the adapter %r, of rank %d, on %s", name, adapter.rank, deployment.name)

    async def cancel(self) -> None:
        """Returns when the change that was under way has cleaned up after itself."""
        for task in self._tasks:
            if not task.cancelling():
                task.cancel()
        if self._tasks:
            await asyncio.wait(self._tasks)

    async def _run(self, change: Callable[[], Awaitable[T]]) -> T:
        async def in_turn() -> T:
            async with self._deployments.changing():
                return await change()

        if self._deployments.is_closing:
            raise RequestError(SHUTTING_DOWN, status=503)
        if self.is_upgrading:
            message = "the server is being upgraded; try again when that has ended"
            raise RequestError(message, status=409)
        if len(self._tasks) >= MAX_WAITING:
            raise RequestError(f"{MAX_WAITING} changes are waiting; try again later", status=429)
        self._tasks.add(task := asyncio.create_task(in_turn()))
        task.add_done_callback(self._ended)
        await asyncio.wait([task])
        if task.cancelled():
            raise RequestError(SHUTTING_DOWN, status=503)
        return task.result()

    def _ended(self, task: asyncio.Task[Any]) -> None:
        self._tasks.discard(task)
        if not task.cancelled() and not isinstance(task.exception(), RequestError | None):
            log.error("a change of weights or adapters failed: %r", task.exception())

    async def _load(self, name: str, path: str, model: str | None, replace: bool) -> None:
        target = (not model and self._owner(name)) or self._deployments.for_adapter(model)
        adapters.check_name(name, self._deployments.services, target.service, replace)
        await self.install(target, name, await adapters.read(path, target.plan))
        self.adapter_paths[name] = path

    async def _unload(self, name: str) -> None:
        if not (owner := self._owner(name)):
            message = f"there is no adapter {name[: adapters.MAX_NAME_LENGTH]!r}"
            raise RequestError(message, param="lora_name", status=404, code="model_not_found")
        await self._deployments.everywhere(Deployments.remove_adapter, owner.name, name)
        self.adapter_paths.pop(name, None)
        log.info("the adapter %r has been unloaded", name)

    def _owner(self, adapter: str) -> Deployment | None:
        current = self._deployments.current.values()
        return next((each for each in current if adapter in each.service.adapters), None)

"""The primary's view of one replica, whose process is replaced if it exits or freezes."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Awaitable, Callable
from typing import Any, Concatenate

from baton.cluster.launch.supervisor import Supervised
from baton.errors import RequestError, SetupError
from baton.ipc import Child, DisconnectedError, P, Rpc, RpcMessage, T, python_module
from baton.protocol.joining import FrontendAddress
from baton.server.replicas.calls import HEARTBEAT_SECONDS, ReplicaCalls, ReplicaConfig
from baton.telemetry.metrics import Totals
from baton.telemetry.status import FrontendStatus

log = logging.getLogger(__name__)

_START_SECONDS = 300.0
_ANSWER_SECONDS = 5.0
# A scrape waits this long for a replica's metrics, and then shows the last that it had.
_TOTALS_SECONDS = 0.25
_EXIT_SECONDS = 5.0
# The wait before each replacement. A replica that outlives the longest wait resets the list.
_RETRY_SECONDS = (0.0, 1.0, 2.0, 4.0, 8.0, 15.0, 30.0)


class ReplicaProcess(Supervised):
    """Answers the replica's `PrimaryCalls`, and leaves its other calls to `primary`."""

    def __init__(
        self,
        number: int,
        config: ReplicaConfig,
        primary: object,
        enroll: Callable[["ReplicaProcess"], Awaitable[None]],
        on_change: Callable[[], None],
    ) -> None:
        """`on_change` is called when the replica could begin to listen, and when it is lost."""
        self.number, self.name, self._config = number, config.name, config
        self.addresses: dict[int, FrontendAddress] = {}  # for each deployment's workers to dial
        self.changing = asyncio.Lock()  # held by an enrollment, or by a change of the models
        self.is_enrolled = False
        self.has_server = self.has_workers = self.listens = False
        self.may_restart = False  # until the server is up, a replica's failure is the server's
        self._primary, self._enroll, self._on_change = primary, enroll, on_change
        self._enrolling: asyncio.Task[Any] | None = None
        self._calls: Rpc | None = None  # `_rpc`, from when its enrollment begins until it is lost
        self._rpc: Rpc | None = None
        self._earlier = self._latest = Totals()  # of the processes that have ended, and of this one
        self._is_slow = False
        self._failures = 0

    async def run(self) -> None:
        """Keeps a replica running until it is retired. Raises if the first cannot start."""
        try:
            await self.launch()
            how = await self.supervise()
        except OSError as error:
            how = str(error)
        if not self.retired:
            raise SetupError(f"{self.name} could not start: {how}")

    async def launch(self) -> None:
        command = python_module("baton.server.replicas.replica")
        child: Child[RpcMessage] = Child(command, RpcMessage, pass_fds=self._config.listeners)
        self.handle, self._rpc = child, Rpc(child, self, self._primary)
        self._launched_at, self._silent_seconds = time.monotonic(), 0.0
        self.exit_seconds = 0  # a replica that is still starting has no streams to end

    async def monitor(self) -> str:
        """Counts missed heartbeats and not time, so a pause of the primary kills no replica."""
        # A replica holds streams, so it may pause for longer than a worker may.
        patience = max(3.0, 3 * self._config.settings.worker_timeout)
        while self._silent_seconds < (patience if self.is_enrolled else _START_SECONDS):
            self._silent_seconds += HEARTBEAT_SECONDS
            await asyncio.sleep(HEARTBEAT_SECONDS)
        return "it stopped answering"

    def on_lost(self) -> None:
        self._earlier, self._latest = Totals(self.totals.counts), Totals()
        self.addresses, self.is_enrolled, self._calls = {}, False, None
        self.has_server = self.has_workers = self.listens = False
        if self._enrolling:
            self._enrolling.cancel()
        self._on_change()

    def next_delay(self) -> float | None:
        if time.monotonic() - self._launched_at > _RETRY_SECONDS[-1]:
            self._failures = 0
        delay = _RETRY_SECONDS[min(self._failures, len(_RETRY_SECONDS) - 1)]
        self._failures += 1
        return delay if self.may_restart else None

    def listen(self) -> None:
        self.listens = True
        self.tell(ReplicaCalls.listen)
        log.info("%s shares the port, with pid %d", self.name, self.handle.pid)

    @property
    def status(self) -> FrontendStatus | None:
        """None between the end of one process and the start of the next."""
        if not self._rpc or self._rpc.closed.is_set():
            return None
        is_ready = self.listens and self.has_workers
        return FrontendStatus(self.name, self.handle.pid, "ready" if is_ready else "starting")

    async def close(self) -> None:
        if self._rpc:
            await self.stop()

    async def call(
        self, method: Callable[Concatenate[Any, P], Awaitable[T]], *args: P.args, **kwargs: P.kwargs
    ) -> T | None:
        """Gives None if the replica has ended. One that freezes is ended, which bounds the wait."""
        with contextlib.suppress(DisconnectedError):
            if self._calls:
                return await self._calls.call(method, *args, **kwargs)
        return None

    async def ask(
        self, method: Callable[Concatenate[Any, P], Awaitable[T]], *args: P.args, **kwargs: P.kwargs
    ) -> T | None:
        """A `call` that should be quick. Gives None if the replica can hold no request yet."""
        try:
            async with asyncio.timeout(_ANSWER_SECONDS):
                return await self.call(method, *args, **kwargs) if self.is_enrolled else None
        except TimeoutError:
            raise RequestError(f"{self.name} does not answer", status=503) from None

    async def take_step(
        self, step: Callable[Concatenate[Any, P], Awaitable[None]], *args: P.args, **kw: P.kwargs
    ) -> None:
        """A replica that fails a step is replaced, or it would serve other models than the rest."""
        try:
            await self.call(step, *args, **kw)
        except (RequestError, SetupError) as error:
            log.error("%s could not follow a change: %s", self.name, error)
            self.handle.kill()

    def tell(
        self, method: Callable[Concatenate[Any, P], Awaitable[None]], *args: P.args, **kw: P.kwargs
    ) -> None:
        if self._calls:
            self._calls.notify(method, *args, **kw)

    @property
    def totals(self) -> Totals:
        return self._earlier + self._latest

    async def refresh_totals(self) -> None:
        """After one slow answer, this does not ask again until the next heartbeat."""
        try:
            async with asyncio.timeout(_TOTALS_SECONDS):
                if not self._is_slow and (totals := await self.ask(ReplicaCalls.totals)):
                    await self.heartbeat(totals)
        except (TimeoutError, RequestError):
            self._is_slow = True

    async def get_config(self) -> ReplicaConfig:
        return self._config

    async def enroll(self) -> None:
        self._enrolling = asyncio.current_task()
        async with self.changing:
            self._calls = self._rpc
            await self._enroll(self)
            self.is_enrolled, self.exit_seconds, self._silent_seconds = True, _EXIT_SECONDS, 0.0

    async def can_listen(self, has_workers: bool) -> None:
        if self.is_enrolled:  # or it has been lost since it called
            self.has_server, self.has_workers = True, has_workers
            self._on_change()

    async def heartbeat(self, totals: Totals) -> None:
        self._silent_seconds = 0.0
        if self.is_enrolled:  # or `on_lost` has added this process's totals to the earlier ones
            self._latest, self._is_slow = totals, False

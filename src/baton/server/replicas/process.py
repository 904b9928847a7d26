"""A place among the frontends of one port, which one sibling process after another fills."""

import asyncio
import contextlib
import logging
import socket
import subprocess
import sys
import time
from collections.abc import Awaitable, Callable

from baton.errors import RequestError, SetupError
from baton.protocol.joining import FrontendAddress
from baton.server.replicas import link as asks
from baton.server.replicas.link import Link, ReplicaConfig
from baton.telemetry.metrics import Totals

log = logging.getLogger(__name__)

_COMMAND = [sys.executable, "-P", "-m", "baton.server.replicas.replica"]
_BEAT_SECONDS = 1.0
_START_BEATS = 300
# A scrape waits this long for a sibling's figures, and then shows its last.
_COUNT_SECONDS = 0.25
_EXIT_SECONDS = 5.0
# The waits before each replacement. One that lasts longer than the longest starts the list afresh.
_RETRY_SECONDS = (0.0, 1.0, 2.0, 4.0, 8.0, 15.0, 30.0)


class ReplicaProcess:
    def __init__(
        self,
        config: ReplicaConfig,
        answer: Callable[["ReplicaProcess", asks.ToFirst], Awaitable[object]],
        vacated: Callable[[], None],
    ) -> None:
        self.config = config
        self.frontend: FrontendAddress | None = None  # once it has started
        self.listens = False
        self.error: str | None = None  # its last words
        self.retired = False  # there will be no next
        self.link = Link(asks.ToFirst, self._answer)
        self._answer_for, self._vacated = answer, vacated
        self._process: subprocess.Popen[bytes] | None = None
        self._earlier = self._latest = Totals()  # of those that have ended, and of this one
        self._is_late = False
        # Its streams may outlast a pause that would condemn a worker.
        self._patience = max(3.0, 3 * config.settings.worker_timeout) / _BEAT_SECONDS

    @property
    def pid(self) -> int:
        return self._process.pid if self._process else 0

    @property
    def totals(self) -> Totals:
        return self._earlier + self._latest

    def counted(self, totals: Totals) -> None:
        self._latest, self._is_late = totals, False

    async def count(self) -> None:
        """Brings `totals` up to date, unless the sibling was slow to answer the last time."""
        if self.frontend and not self._is_late:
            await self._count(_COUNT_SECONDS)

    async def keep(self, may_retry: Callable[[], bool]) -> None:
        name, failures = self.config.name, 0
        while not self.retired:
            began = time.monotonic()
            how = await self._outlive()
            if self.retired:
                return
            if not may_retry():
                raise SetupError(f"{name} could not start: {how}")
            if time.monotonic() - began > _RETRY_SECONDS[-1]:
                failures = 0
            delay = _RETRY_SECONDS[min(failures, len(_RETRY_SECONDS) - 1)]
            log.warning("%s has ended: %s. Starting another in %g s.", name, how, delay)
            failures += 1
            await asyncio.sleep(delay)

    async def close(self) -> None:
        self.retired = True
        if process := self._process:
            self.link.close()
            await _reap(process, _EXIT_SECONDS if self.frontend else 0)

    async def _answer(self, question: asks.ToFirst) -> object:
        return await self._answer_for(self, question)

    async def _outlive(self) -> str:
        """Starts a sibling, and returns how it ended."""
        self.error, self.link = None, Link(asks.ToFirst, self._answer)
        try:
            ours, theirs = socket.socketpair()
            with theirs:
                await self.link.open(ours)
                if self.retired:
                    return "it is not needed"
                # In its own session, Ctrl-C reaches only the first, which ends it in good order.
                process = subprocess.Popen(_COMMAND, stdin=theirs.fileno(), start_new_session=True)  # noqa: ASYNC220
        except OSError as error:
            return str(error)
        self._process = process
        is_frozen = await self._feel_pulse()
        self._earlier, self._latest = Totals(self.totals.counts), Totals()
        self.frontend, self.listens = None, False
        self._vacated()
        code = await _reap(process, 0 if is_frozen else _EXIT_SECONDS)
        ending = f"exit code {code}" if code >= 0 else f"signal {-code}"
        return self.error or ("it stopped answering" if is_frozen else ending)

    async def _feel_pulse(self) -> bool:
        """True if it froze. This counts beats, so that a pause of the first condemns nobody."""
        link = self.link
        while link.silent < (self._patience if self.frontend else _START_BEATS):
            link.silent += 1
            beat = asyncio.wait([link.reading], timeout=_BEAT_SECONDS)
            await asyncio.gather(beat, self._count(_BEAT_SECONDS))
            if link.reading.done():
                return False
        link.close()
        return True

    async def _count(self, seconds: float) -> None:
        try:
            async with asyncio.timeout(seconds):
                self.counted(await self.link.ask(asks.Count(), Totals))
        except (TimeoutError, RequestError):
            self._is_late = True


async def _reap(process: "subprocess.Popen[bytes]", seconds: float) -> int:
    """Kills it unless it ends in time."""
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            return await _exit_code(process)
    process.kill()
    return await _exit_code(process)


async def _exit_code(process: "subprocess.Popen[bytes]") -> int:
    while (code := process.poll()) is None:  # noqa: ASYNC110 (too rare to be worth a thread)
        await asyncio.sleep(0.01)
    return code

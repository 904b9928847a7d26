"""Ctrl-C ends a command at once. SIGTERM gives running requests some time to finish."""

import asyncio
import atexit
import contextlib
import logging
import signal
from collections.abc import Awaitable, Callable

from baton.server.tasks import race

log = logging.getLogger(__name__)


class Signals:
    """Handles SIGINT and SIGTERM until the process ends, so a late one cannot spoil its exit."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self.received = asyncio.Event()
        self.at_once = asyncio.Event()  # after Ctrl-C, or a second signal
        self._count = 0
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, self._handle)  # the loop's own handlers would end with the loop
            atexit.register(signal.signal, number, signal.SIG_IGN)  # Python resets other handlers

    async def wind_down(self, finish: Callable[[], Awaitable[None]], seconds: float) -> None:
        """Waits for a signal. After SIGTERM, also waits up to `seconds` for `finish`."""
        await self.received.wait()
        if not self.at_once.is_set():
            log.info("finishing what is running, for up to %g s", seconds)
            await race(finish(), self.at_once.wait(), asyncio.sleep(seconds))

    def _handle(self, number: int, _frame: object) -> None:
        with contextlib.suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(self._record, number)

    def _record(self, number: int) -> None:
        self._count += 1
        if number == signal.SIGINT or self._count > 1:
            self.at_once.set()
        self.received.set()

"""Ctrl-C ends a command at once. SIGTERM gives what is running some time to finish."""

import asyncio
import atexit
import contextlib
import logging
import signal
from collections.abc import Callable, Coroutine
from typing import Any

log = logging.getLogger(__name__)


class Signals:
    """Takes both signals until the process ends, so that a late one cannot spoil its exit."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._received: asyncio.Queue[int] = asyncio.Queue(2)  # a second one means now
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, self._handle)  # the loop's own handlers would end with the loop
            atexit.register(signal.signal, number, signal.SIG_IGN)  # Python resets any other

    async def wind_down(
        self, finish: Callable[[], Coroutine[Any, Any, None]], seconds: float
    ) -> None:
        """Returns when it is time to end."""
        if await self._received.get() == signal.SIGTERM:
            log.info("finishing what is running, for up to %g s", seconds)
            waits = [asyncio.create_task(finish()), asyncio.create_task(self._received.get())]
            try:
                await asyncio.wait(waits, timeout=seconds, return_when=asyncio.FIRST_COMPLETED)
            finally:
                for task in waits:
                    task.cancel()

    def _handle(self, number: int, _frame: object) -> None:
        if not self._loop.is_closed():
            self._loop.call_soon_threadsafe(self._offer, number)

    def _offer(self, number: int) -> None:
        with contextlib.suppress(asyncio.QueueFull):
            self._received.put_nowait(number)

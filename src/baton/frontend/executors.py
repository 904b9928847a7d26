"""Thread pools for the slow parts of admission: chat templates, tokenising and grammars.

Each user has a separate pool for each kind of work, so a slow request delays only the same user's
requests of the same kind.
"""

import asyncio
import contextvars
import threading
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Literal, TypeVar

from baton.errors import SHUTTING_DOWN, RequestError
from baton.frontend.context import RequestContext
from baton.text import cancel

T = TypeVar("T")
WorkKind = Literal["small", "large", "grammar"]

# The most requests in one pool's queue. Each holds its body in memory, and may take seconds.
MAX_WAITING = 1024
_THREADS: dict[WorkKind, int] = {"small": 4, "large": 2, "grammar": 4}


class Executors:
    def __init__(self) -> None:
        self._threads: dict[tuple[str, WorkKind], ThreadPoolExecutor] = {}
        self._waiting = Counter[tuple[str, WorkKind]]()
        self._closed = False

    async def run(self, user: str, kind: WorkKind, work: Callable[[], T]) -> T:
        """Runs `work` on a thread.

        If cancelled, it stops at its next `cancel.check`, or never runs.
        """
        if self._closed:
            raise RequestError(SHUTTING_DOWN, status=503)
        key = user, kind
        if kind != "small" and self._waiting[key] >= MAX_WAITING:
            message = f"{MAX_WAITING} large or structured requests are waiting; try again shortly"
            raise RequestError(message, status=429)
        if key not in self._threads:
            self._threads[key] = ThreadPoolExecutor(_THREADS[kind], f"baton-{kind}")
        context, abandoned = contextvars.copy_context(), threading.Event()
        context.run(cancel.abandoned.set, abandoned)
        self._waiting[key] += 1
        try:
            return await asyncio.wrap_future(self._threads[key].submit(context.run, work))
        except asyncio.CancelledError:
            if (task := asyncio.current_task()) and not task.cancelling():  # so `close` did it
                raise RequestError(SHUTTING_DOWN, status=503) from None
            raise
        finally:
            self._waiting[key] -= 1
            abandoned.set()

    async def if_large(self, context: RequestContext, work: Callable[[], T]) -> T:
        """Runs work that is quick for a small request: at once, or else on a thread."""
        return work() if context.size == "small" else await self.run(context.user, "large", work)

    def close(self) -> None:
        self._closed = True
        for threads in self._threads.values():
            threads.shutdown(wait=False, cancel_futures=True)

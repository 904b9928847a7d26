"""Ways to wait for several things, for a condition, or for a thread."""

import asyncio
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from typing import TypeVar

T = TypeVar("T")

_POLL_SECONDS = 0.02


async def race(*work: Awaitable[object]) -> None:
    """Returns or raises as the first of `work` to finish does, and cancels the others."""
    await _wait(work, asyncio.FIRST_COMPLETED)


async def together(*work: Awaitable[object]) -> None:
    """Returns when all of `work` has. If one raises, cancels the others and raises its error."""
    if work:
        await _wait(work, asyncio.FIRST_EXCEPTION)


async def each_to_its_end(*work: Awaitable[object]) -> None:
    """Like `together`, but raises only when the others have ended too."""
    if work:
        await _wait(work, asyncio.ALL_COMPLETED)


async def until(condition: Callable[[], object]) -> None:
    """Polls, so it is for rare events only."""
    while not condition():  # noqa: ASYNC110
        await asyncio.sleep(_POLL_SECONDS)


async def in_thread(work: Callable[[], T], discard: Callable[[T], None] = lambda _: None) -> T:
    """Runs blocking work, which may be a download. Unlike `asyncio.to_thread`, it delays no exit.

    If the caller is cancelled, `discard` gets the result.
    """
    future: Future[T] = Future()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            future.set_result(work())
        except Exception as error:
            future.set_exception(error)

    def abandon(done: Future[T]) -> None:
        if not done.exception():
            discard(done.result())

    threading.Thread(target=run, name="baton-load", daemon=True).start()
    try:
        return await asyncio.wrap_future(future)
    except asyncio.CancelledError:
        future.add_done_callback(abandon)
        raise


async def _wait(work: tuple[Awaitable[object], ...], return_when: str) -> None:
    tasks = [asyncio.ensure_future(each) for each in work]
    try:
        done, _ = await asyncio.wait(tasks, return_when=return_when)
        for task in done:
            task.exception()  # or asyncio would log all but the one that is raised
        for task in done:
            task.result()
    finally:
        for task in tasks:
            task.cancel()

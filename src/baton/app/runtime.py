"""A deployment inside a caller's process, on an event loop and a thread of its own.

So it serves any thread or loop, a notebook's included, and a busy caller delays no heartbeat.
"""

import asyncio
import atexit
import concurrent.futures
import contextlib
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from dataclasses import replace
from typing import Any, TypeVar

from baton.app.blueprint import Blueprint
from baton.app.deployment import Deployment
from baton.app.runner import Runner
from baton.app.settings import Settings
from baton.protocol.errors import RequestError

T = TypeVar("T")

_open: set["Runtime"] = set()


class Runtime:
    deployment: Deployment
    runner: Runner

    def __init__(self, settings: Settings) -> None:
        """Returns when every worker is ready."""
        # The runner limits what is in flight, and a caller would rather wait than be refused.
        blueprint = Blueprint(
            replace(settings, max_num_queued_tokens=2**62, max_queue_seconds=None)
        )
        self._loop = asyncio.SelectorEventLoop()  # whatever policy the caller has set
        self._stopping = asyncio.Event()
        self._came_up: Future[None] = Future()
        self._lock = threading.Lock()  # nothing is submitted once `_accepting` is false
        self._accepting = True
        self._reason = "this LLM is closed"
        self._ended = threading.Event()
        self._thread = threading.Thread(
            target=self._main, args=[blueprint], name="baton-frontend", daemon=True
        )
        _open.add(self)
        self._thread.start()
        try:
            self._came_up.result()
        except BaseException:
            self.close()
            raise

    def run(self, work: Coroutine[Any, Any, T]) -> T:
        """Ctrl-C cancels the work."""
        future = self._submit(work)
        try:
            return future.result()
        except concurrent.futures.CancelledError:
            raise self._refusal() from None
        finally:
            future.cancel()

    async def run_async(self, work: Coroutine[Any, Any, T]) -> T:
        try:
            return await asyncio.wrap_future(self._submit(work))
        except asyncio.CancelledError:
            if (task := asyncio.current_task()) and task.cancelling():
                raise
            raise self._refusal() from None

    def soon(self, callback: Callable[[], None]) -> None:
        """Takes no lock and does not wait, so a finaliser may call it."""
        with contextlib.suppress(RuntimeError):  # the loop is closed
            self._loop.call_soon_threadsafe(callback)

    def stop(self) -> None:
        self.soon(self._stopping.set)

    def close(self) -> None:
        self.stop()
        if self._thread.is_alive():
            self._ended.wait()  # a join that Ctrl-C interrupts would take the thread for dead
            self._thread.join()

    def _submit(self, work: Coroutine[Any, Any, T]) -> Future[T]:
        if self._thread.is_alive():  # which it is not in a fork
            with self._lock:
                if self._accepting:
                    return asyncio.run_coroutine_threadsafe(work, self._loop)
        work.close()
        raise self._refusal()

    def _refusal(self) -> RequestError:
        return RequestError(self._reason, status=503)

    def _main(self, blueprint: Blueprint) -> None:
        try:
            self._loop.run_until_complete(self._live(blueprint))
        except BaseException as error:
            if not self._came_up.done():
                self._came_up.set_exception(error)
            else:
                raise
        finally:
            self._loop.close()
            _open.discard(self)
            self._ended.set()

    async def _live(self, blueprint: Blueprint) -> None:
        self.deployment = Deployment(blueprint)
        serving = asyncio.create_task(self._serve(blueprint.settings))
        serving.add_done_callback(lambda _: self._stopping.set())
        await self._stopping.wait()
        error = serving.exception() if serving.done() else None
        if error:
            self._reason = f"no worker is left: {error}"
        with self._lock:
            self._accepting = False
        serving.cancel()
        await self.deployment.close()
        while tasks := asyncio.all_tasks() - {asyncio.current_task()}:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)
        if error and not self._came_up.done():
            raise error

    async def _serve(self, settings: Settings) -> None:
        await self.deployment.start()
        # Enough to fill every worker, and never so many that the router refuses one.
        seats = min(settings.max_num_queued_reqs, len(settings.roles) * settings.max_num_seqs)
        self.runner = Runner(self.deployment.open_service(), seats)
        await self.deployment.come_up()
        self._came_up.set_result(None)
        await self.deployment.watch()


@atexit.register
def _close_all() -> None:
    for runtime in _open.copy():
        runtime.close()

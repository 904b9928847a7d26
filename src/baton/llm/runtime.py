"""Runs a frontend inside the caller's process, on its own thread and event loop.

Any thread or loop can therefore call it, including a notebook's, and a busy caller delays no
heartbeat.
"""

import asyncio
import atexit
import concurrent.futures
import contextlib
import logging
import threading
from collections import Counter
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

from baton.config.groups import MAX_WORKERS
from baton.config.settings import Settings
from baton.controller.plan.plan import LaunchPlan, plan_models
from baton.errors import RequestError, SetupError
from baton.llm.runner import Runner
from baton.server.deployments import Deployments
from baton.server.frontend import Frontend

log = logging.getLogger(__name__)

T = TypeVar("T")

_open: set["Runtime"] = set()


def plan_without_http(settings: Settings) -> list[LaunchPlan]:
    _check_without_http(settings)
    # The runner limits what is in flight, and a caller would rather wait than be refused.
    patient = partial(replace, max_num_queued_tokens=2**62, max_queue_seconds=None)
    return plan_models(patient(settings, more_models=tuple(map(patient, settings.more_models))))


class Runtime:
    frontend: Frontend
    runner: Runner

    def __init__(self, plans: list[LaunchPlan]) -> None:
        """Returns when every worker is ready."""
        self._loop = asyncio.SelectorEventLoop()  # whatever policy the caller has set
        self._stopping = asyncio.Event()
        self._came_up: Future[None] = Future()
        self._lock = threading.Lock()  # nothing is submitted once `_accepting` is false
        self._accepting = True
        self._reason = "this LLM is closed"
        self._ended = threading.Event()
        self._thread = threading.Thread(
            target=self._main, args=[plans], name="baton-frontend", daemon=True
        )
        _open.add(self)
        self._thread.start()
        try:
            self._came_up.result()
        except BaseException:
            self.close()
            raise

    def run(self, work: Coroutine[Any, Any, T]) -> T:
        """Runs `work` on the frontend's loop, and waits for it. Ctrl-C cancels it."""
        return self.wait(self.submit(work))

    def wait(self, future: Future[T]) -> T:
        try:
            return future.result()
        except concurrent.futures.CancelledError:
            raise self._refusal() from None
        finally:
            future.cancel()

    async def run_async(self, work: Coroutine[Any, Any, T]) -> T:
        try:
            return await asyncio.wrap_future(self.submit(work))
        except asyncio.CancelledError:
            if (task := asyncio.current_task()) and task.cancelling():
                raise
            raise self._refusal() from None

    def soon(self, callback: Callable[[], None]) -> None:
        """Schedules a callback. It takes no lock and does not wait, so a finaliser may call it."""
        with contextlib.suppress(RuntimeError):  # the loop is closed
            self._loop.call_soon_threadsafe(callback)

    def stop(self) -> None:
        self.soon(self._stopping.set)

    def close(self) -> None:
        self.stop()
        if self._thread.is_alive():
            self._ended.wait()  # if Ctrl-C interrupted `join`, Python would mark the thread dead
            self._thread.join()

    def submit(self, work: Coroutine[Any, Any, T]) -> Future[T]:
        if self._thread.is_alive():  # in a forked child, it is not
            with self._lock:
                if self._accepting:
                    return asyncio.run_coroutine_threadsafe(work, self._loop)
        work.close()
        raise self._refusal()

    def _refusal(self) -> RequestError:
        return RequestError(self._reason, status=503)

    def _main(self, plans: list[LaunchPlan]) -> None:
        try:
            self._loop.run_until_complete(self._run_until_stopped(plans))
        except BaseException as error:
            if not self._came_up.done():
                self._came_up.set_exception(error)
            else:
                raise
        finally:
            self._loop.close()
            _open.discard(self)
            self._ended.set()

    async def _run_until_stopped(self, plans: list[LaunchPlan]) -> None:
        self.frontend = Frontend(Deployments(plans[0].settings))
        serving = asyncio.create_task(self._serve(plans))
        serving.add_done_callback(lambda _: self._stopping.set())
        await self._stopping.wait()
        error = serving.exception() if serving.done() else None
        if error:
            self._reason = f"no worker is left: {error}"
        with self._lock:
            self._accepting = False
        serving.cancel()
        await self.frontend.close()
        while tasks := asyncio.all_tasks() - {asyncio.current_task()}:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)
        if error and not self._came_up.done():
            raise error

    async def _serve(self, plans: list[LaunchPlan]) -> None:
        await self.frontend.start(plans)
        queues = [plan.settings.max_num_queued_reqs for plan in plans]
        slots = min(max(_slots(plan.settings) for plan in plans), *queues)
        self.runner = Runner(self.frontend.services, slots, self.frontend.read_adapter)
        await self.frontend.come_up(partial(log.warning, "waiting for workers to join: %s"))
        self._came_up.set_result(None)
        await self.frontend.watch()


def _slots(settings: Settings) -> int:
    """Enough sequences to fill every worker, and never so many that the router refuses one."""
    most = MAX_WORKERS if settings.broker or settings.autoscale else len(settings.roles)
    return min(settings.max_num_queued_reqs, most * settings.max_num_seqs)


def _check_without_http(settings: Settings) -> None:
    """Refuses settings that need an HTTP port. Without one, workers join only via a broker."""
    if settings.api_server_count > 1:
        raise SetupError("api_server_count is for `baton serve`; an LLM has no HTTP port to share")
    if settings.passthrough:
        raise SetupError("passthrough is for `baton serve`; an LLM has no HTTP requests to forward")
    if settings.join:
        raise SetupError(
            "join is for `baton worker`; to use other hosts' workers, give "
            'cluster="nats://HOST:PORT"'
        )
    if settings.broker:
        return
    advice = 'none can join an LLM without cluster="nats://HOST:PORT"'
    if len(settings.roles) == settings.encode:
        raise SetupError(f"no worker would run the model, and {advice}; give workers=1")
    own = Counter[str](settings.roles) + Counter(any=len(settings.roles))
    if Counter(settings.fewest_workers) - own:
        raise SetupError(f"min_workers asks for more workers than it starts, and {advice}")


@atexit.register
def _close_all() -> None:
    for runtime in _open.copy():
        runtime.close()

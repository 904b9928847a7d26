"""Launches workers as threads of this process.

A thread cannot be killed, only abandoned. It keeps its memory until the kernel that it is running
returns, and the interpreter waits for that before it exits.
"""

import asyncio
import atexit
import contextlib
import logging
import os
import threading
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError
from typing import Protocol

from baton.cluster.host import topology as host
from baton.cluster.launch.launcher import Handle, Launcher
from baton.errors import SetupError
from baton.protocol.workers import WorkerSpec

log = logging.getLogger(__name__)

_abandoned: list[threading.Thread] = []


class Runnable(Protocol):
    def run(self) -> None: ...
    def stop(self) -> None: ...
    def join(self) -> None: ...


class ThreadLauncher(Launcher):
    def __init__(self, load: Callable[[WorkerSpec], Runnable]) -> None:
        self._load = load

    async def start(self, spec: WorkerSpec) -> Handle:
        return _Thread(self._load, spec)


class _Thread:
    def __init__(self, load: Callable[[WorkerSpec], Runnable], spec: WorkerSpec) -> None:
        self.pid = os.getpid()
        self._worker: Runnable | None = None
        self._ending = False
        self._ended: Future[str] = Future()
        self._ended.set_running_or_notify_cancel()  # so that a cancelled `wait` does not cancel it
        self._thread = threading.Thread(
            target=self._main, args=(load, spec), name=f"baton-{spec.id}", daemon=True
        )
        self._thread.start()

    async def wait(self) -> str:
        return await asyncio.wrap_future(self._ended)

    def end(self) -> None:
        self._ending = True
        if worker := self._worker:
            worker.stop()

    def kill(self) -> None:
        self.end()
        if self._worker:  # a worker that is still loading will never run a kernel
            _abandoned.append(self._thread)
        self._report("it did not stop when asked")

    def _main(self, load: Callable[[WorkerSpec], Runnable], spec: WorkerSpec) -> None:
        how = "it was stopped"
        try:
            host.pin(spec.placement.cpus)
            self._worker = load(spec)
            if self._ending:
                self._worker.stop()
            try:
                self._worker.run()
            finally:
                self._worker.join()
        except SetupError as error:
            how = str(error)
        except BaseException as error:
            log.exception("%s has failed", spec.id)
            how = repr(error)
        self._worker = None
        self._report(how)

    def _report(self, how: str) -> None:
        with contextlib.suppress(InvalidStateError):
            self._ended.set_result(how)


@atexit.register
def _wait_for_kernels() -> None:
    for thread in _abandoned:
        thread.join()

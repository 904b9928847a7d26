"""Daemon threads that can be waited for together.

A worker in a Python program must wait for its threads. One that outlived it could free the native
back end while the interpreter is exiting, which aborts the process.
"""

import threading
import time
from collections.abc import Callable


class ThreadGroup:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._threads: list[threading.Thread] = []

    def start(self, name: str, work: Callable[..., None], *arguments: object) -> None:
        thread = threading.Thread(None, work, name, arguments, daemon=True)
        with self._lock:
            thread.start()
            self._threads = [*filter(threading.Thread.is_alive, self._threads), thread]

    def join(self, seconds: float | None = None) -> None:
        """Waits for the threads that have been started, for at most `seconds` in all."""
        deadline = None if seconds is None else time.monotonic() + seconds
        with self._lock:
            threads = self._threads
        for thread in threads:
            thread.join(deadline and deadline - time.monotonic())

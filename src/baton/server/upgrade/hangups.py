"""SIGHUP asks for an upgrade, unless it comes from a terminal that has been closed.

A shell may pass the signal on just before its terminal goes, or just after. So if the two happen
within a few seconds of each other, the server gets a SIGTERM. Under `nohup` it never does.
"""

import math
import os
import signal
import threading
import time
from collections.abc import Callable

_TOGETHER_SECONDS = 5.0
_POLL_SECONDS = 0.2


class Hangups:
    def __init__(self) -> None:
        self.on_request: Callable[[], None] = lambda: None  # called from the signal handler
        self._last = -math.inf
        is_nohup = signal.signal(signal.SIGHUP, self._handle) == signal.SIG_IGN
        if not is_nohup and _has_terminal():
            threading.Thread(target=self._watch, name="baton-terminal", daemon=True).start()

    @property
    def has_received(self) -> bool:
        return self._last > -math.inf

    def _handle(self, _number: int, _frame: object) -> None:
        self._last = time.monotonic()
        self.on_request()

    def _watch(self) -> None:
        while _has_terminal():
            time.sleep(_POLL_SECONDS)
        closed = time.monotonic()
        while time.monotonic() < closed + _TOGETHER_SECONDS:
            if self._last > closed - _TOGETHER_SECONDS:
                return os.kill(os.getpid(), signal.SIGTERM)
            time.sleep(_POLL_SECONDS)


def _has_terminal() -> bool:
    try:
        os.close(os.open("/dev/tty", os.O_RDONLY | os.O_NONBLOCK))
    except OSError:
        return False
    return True

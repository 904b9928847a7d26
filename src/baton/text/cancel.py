"""Lets slow work on a request's text stop when the client disconnects.

A thread cannot be cancelled from outside, so long loops call `check`.
"""

import threading
from contextvars import ContextVar

from baton.errors import RequestError

# frontend/executors.py installs an event for each piece of work, and sets it on cancellation.
abandoned: ContextVar[threading.Event | None] = ContextVar("abandoned", default=None)


def check() -> None:
    if (event := abandoned.get()) is not None and event.is_set():
        raise RequestError("the client left before its request was read", status=408)

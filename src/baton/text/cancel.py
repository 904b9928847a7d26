"""Lets long work on a request's text stop once its client has left.

A thread cannot be cancelled from outside, so long loops call `check`.
"""

import threading
from contextvars import ContextVar

from baton.errors import RequestError

# The caller sets this around the work, and sets the event when the client leaves.
abandoned: ContextVar[threading.Event | None] = ContextVar("abandoned", default=None)


def check() -> None:
    if (event := abandoned.get()) is not None and event.is_set():
        raise RequestError("the client left before its request was read", status=408)

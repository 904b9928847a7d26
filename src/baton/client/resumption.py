"""Follows one stream of server-sent events across its connections. It does no I/O.

Rules:
- Only whole events are passed on, so a cut in the middle of one loses nothing.
- A request is sent again only if the server has said that the stream can be resumed.
- A later reply is joined on only if it names the event that it follows. A server or proxy that
  ignores `Last-Event-ID` would otherwise splice two answers.
"""

import json
import random
import re
from collections.abc import Iterator, Mapping

PATIENCE_SECONDS = 120.0  # enough for a restarted server to load its model
# A server that is starting or busy replies with these, and so does a proxy whose server is away.
RETRIED_STATUSES = (429, 502, 503, 504)

_FIRST_DELAY, _LONGEST_DELAY = 0.05, 2.0
_MOST_EVENT_BYTES = 1 << 28  # one event may hold a whole prompt's logprobs
_BLANK_LINE = re.compile(rb"\n\r?\n")


class ResumeError(Exception):
    """The server will not continue this answer."""


class Resumption:
    def __init__(self, patience: float = PATIENCE_SECONDS) -> None:
        self.has_ended = False  # the last event, or an error, has been passed on
        self._patience = patience
        self._is_offered = False
        self._last_id: str | None = None
        self._partial = bytearray()
        self._waited = 0.0  # since the last event

    @property
    def can_resume(self) -> bool:
        return self._is_offered and not self.has_ended

    @property
    def headers(self) -> dict[str, str]:
        """What the next try adds to the request."""
        return {"Last-Event-ID": self._last_id} if self._last_id else {}

    def begin(self, headers: Mapping[str, str]) -> None:
        """Takes the headers of each reply with status 200, before its body."""
        if self._last_id and headers.get("Baton-Resumed-From") != self._last_id:
            raise ResumeError("the server, or a proxy before it, ignores Last-Event-ID")
        self._is_offered = "Baton-Resumable" in headers
        self._partial.clear()

    def feed(self, data: bytes) -> Iterator[bytes]:
        """Yields the events that `data` completes. A shutdown's event raises a ConnectionError."""
        searched = max(0, len(self._partial) - 2)
        self._partial += data
        while blank := _BLANK_LINE.search(self._partial, searched):
            event, searched = bytes(self._partial[: blank.end()]), 0
            del self._partial[: len(event)]
            self._note(event)
            yield event
        if len(self._partial) > _MOST_EVENT_BYTES:
            raise ResumeError(f"an event is larger than {_MOST_EVENT_BYTES >> 20} MiB")

    def _note(self, event: bytes) -> None:
        found = fields(event)
        if b"data" not in found:  # a comment that keeps the connection alive
            return
        if b"retry" in found and b"id" not in found and self.can_resume:
            raise ConnectionAbortedError(error_message(found[b"data"]))
        if b"id" not in found:  # an error, which is the only event with no id
            self.has_ended = True
            return
        self._last_id, self._waited = found[b"id"].decode("latin-1"), 0.0
        self.has_ended = found[b"data"] == b"[DONE]" or found.get(b"event") == b"message_stop"

    def next_delay(self) -> float | None:
        """How long to wait before the next try, or None once the waits add up to the patience."""
        if self._waited >= self._patience:
            return None
        # The jitter spreads out the clients of a frontend that died.
        delay = min(max(_FIRST_DELAY, self._waited), _LONGEST_DELAY) * random.uniform(0.5, 1)
        self._waited += delay
        return delay


def fields(event: bytes) -> dict[bytes, bytes]:
    """An event's fields by name. These APIs give each field on one line."""
    lines = (line.partition(b":") for line in event.splitlines())
    return {name: value.strip() for name, _, value in lines}


def error_message(body: bytes) -> str:
    """The message in an error of either API, or else the start of the body."""
    try:
        return str(json.loads(body)["error"]["message"])
    except (ValueError, LookupError, TypeError):
        return body[:200].decode(errors="replace")

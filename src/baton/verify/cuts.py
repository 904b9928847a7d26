"""Cuts a stream's connection at chosen events, and checks the ids of the event that comes again."""

import random
import re
from collections.abc import Iterator, Mapping

from baton.bench.client import ClientError
from baton.client.resumption import Resumption, error_message, fields

_PATIENCE_SECONDS = 30.0  # one frontend always serves
_MOST_CUTS = 2  # at random events; each may make the server compute the answer again
_IDS = re.compile(rb'"id":"([^"]*)"')  # of the response, and of a tool call
_OPENS_CALL = re.compile(rb'"type":"(function|tool_use)"')


class Cut(ConnectionError):
    """The client closes its connection on purpose."""


class Cutter(Resumption):
    """Loses part or all of an event, with whatever follows it on that connection."""

    def __init__(self, draw: random.Random | None, events: int) -> None:
        """With no `draw` it cuts nothing. `events` is about how many the stream has."""
        super().__init__(_PATIENCE_SECONDS)
        self._draw = draw
        self._targets: set[int] = set()
        if draw:
            self._targets = {draw.randint(1, events) for _ in range(draw.randint(1, _MOST_CUTS))}
        self._wire = Resumption()  # splits what arrives into events, before any of it is lost
        self._position = 0
        self._lost: bytes | None = None

    def begin(self, headers: Mapping[str, str]) -> None:
        super().begin(headers)
        self._wire = Resumption()

    def feed(self, data: bytes) -> Iterator[bytes]:
        for event in self._wire.feed(data):
            found = fields(event)
            if b"data" not in found:
                continue
            if b"id" not in found:  # no frontend shuts down here, so no error is to be retried
                raise ClientError(error_message(found[b"data"]))
            lost, self._lost = self._lost, None
            if lost and (before := _IDS.findall(lost)) != (after := _IDS.findall(event)):
                raise ClientError(f"an event had the ids {before}, and after resuming, {after}")
            # Only one event has a call's id, so it is always a target.
            is_target = self._position in self._targets or _OPENS_CALL.search(event)
            if self._draw and self._position and is_target and not lost:
                self._lost = event
                kept = self._draw.choice([0, self._draw.randrange(len(event))])
                yield from super().feed(event[:kept])
                raise Cut
            self._position += 1
            yield from super().feed(event)

"""Gives a stream's events their ids, and leaves out those that a resuming client already has.

A resumed stream is written again from its start. Nothing is sent until every lane has reached the
client's count, and the digest of those events equals the client's.
"""

import hashlib
from collections.abc import Callable
from typing import Any

from baton.frontend.openai.common import StreamWriter
from baton.frontend.output import Delta
from baton.frontend.resume.attempt import Attempt
from baton.frontend.resume.checks import weights_check
from baton.frontend.resume.event_id import DIGEST_BYTES, cannot_resume
from baton.frontend.resume.lanes import Lanes, lane_count, lane_of

_DIFFERS = "computing it again did not give the events that were sent"


class NumberedEvents:
    """With several choices, the writer must give one event for each delta."""

    def __init__(self, writer: StreamWriter[Any], attempt: Attempt) -> None:
        output, last = writer.output, attempt.last
        choices = len(output.admitted.prompts) * output.choices_per_prompt
        lanes = range(lane_count(choices))
        self._writer = writer
        self._head = attempt.head
        self._line = b""  # the format of an `id` line
        self._counts = [0 for _ in lanes]
        self._written_counts = [b"0" for _ in lanes]
        self._hashes = [hashlib.sha256(b"%d" % lane) for lane in lanes]
        self._digests = [0 for _ in lanes]
        self._digest = 0  # the XOR of `_digests`, which is the same however the lanes interleave
        self._to_skip, self._expected = (sum(last.counts), last.digest) if last else (0, 0)
        self.release: Callable[[list[Delta]], list[Delta]] = Lanes(
            choices, output.choices_per_prompt, last.counts if last else ()
        ).release

    def events(self, delta: Delta) -> bytes:
        """Give it the deltas that `release` returns, in that order."""
        return self._number(lane_of(delta.choice), self._writer.events(delta))

    def closing(self) -> bytes:
        events = self._number(0, self._writer.closing())
        if self._to_skip:
            raise cannot_resume(_DIFFERS)
        return events

    def _number(self, lane: int, events: bytes) -> bytes:
        line, numbered = self._line or self._first_line(), b""
        for event in events.split(b"\n\n")[:-1]:
            (running := self._hashes[lane]).update(self._writer.invariant_part(event))
            digest = int.from_bytes(running.digest()[:DIGEST_BYTES])
            self._digest ^= self._digests[lane] ^ digest
            self._digests[lane] = digest
            self._counts[lane] += 1
            self._written_counts[lane] = b"%d" % self._counts[lane]
            if not self._to_skip:
                numbered += event + b"\n" + line % (b"-".join(self._written_counts), self._digest)
                continue
            self._to_skip -= 1
            if not self._to_skip and self._digest != self._expected:
                raise cannot_resume(_DIFFERS)
        return numbered

    def _first_line(self) -> bytes:
        """Which workers give a new stream is known only from its first token on."""
        check = self._head.weights_check or weights_check(self._writer.output.workers.values())
        self._line = self._head._replace(weights_check=check).line_format()
        return self._line

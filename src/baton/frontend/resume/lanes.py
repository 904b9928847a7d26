"""Orders the deltas of a stream with several choices, so that a short id can say what was sent.

Choices are dealt into lanes. A lane's deltas have a fixed order, and lanes interleave as their
tokens arrive. So a count for each lane describes any point of the stream, and a slow choice holds
back only those that share its lane.

Within a lane, choices that start together take turns, and other choices follow when those end.
"""

from collections import deque
from collections.abc import Sequence
from itertools import groupby

from baton.frontend.output import Delta

MAX_LANES = 16
_START_TOGETHER = 64  # of one prompt's choices; more than this may have to wait for a slot


def lane_count(choices: int) -> int:
    return min(choices, MAX_LANES)


def lane_of(choice: int) -> int:
    return choice % MAX_LANES


class Lanes:
    def __init__(self, choices: int, per_prompt: int, sent: Sequence[int] = ()) -> None:
        """The first `sent[i]` deltas of every lane `i` are released before any other."""

        def wave(choice: int) -> tuple[int, int]:
            return choice // per_prompt, choice % per_prompt // _START_TOGETHER

        # For each lane, its groups of unfinished choices. The first of the first has the turn.
        self._turns = [
            deque(deque(group) for _, group in groupby(range(lane, choices, MAX_LANES), wave))
            for lane in range(lane_count(choices))
        ]
        self._waiting = [deque[Delta]() for _ in range(choices)]
        self._owed = {lane: count for lane, count in enumerate(sent) if count}

    def release(self, deltas: list[Delta]) -> list[Delta]:
        """Takes new deltas, and returns those whose turn has come."""
        if len(self._waiting) == 1:
            return deltas
        for delta in deltas:
            self._waiting[delta.choice].append(delta)
        released = self._release_owed() if self._owed else []
        if not self._owed:
            for lane in range(len(self._turns)):
                while next_delta := self._pop(lane):
                    released.append(next_delta)
        return released

    def _release_owed(self) -> list[Delta]:
        released = []
        for lane in self._owed:
            while self._owed[lane] and (delta := self._pop(lane)):
                released.append(delta)
                self._owed[lane] -= 1
        self._owed = {lane: count for lane, count in self._owed.items() if count}
        return released

    def _pop(self, lane: int) -> Delta | None:
        groups = self._turns[lane]
        if not groups or not (waiting := self._waiting[groups[0][0]]):
            return None
        delta, choice = waiting.popleft(), groups[0].popleft()
        if not delta.finish:
            groups[0].append(choice)
        elif not groups[0]:
            groups.popleft()
        return delta

"""What a run has found. It keeps only counts and extremes, so a long run needs no more memory."""

from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

from baton.verify.answers import Difference


class Sample(NamedTuple):
    seconds: float
    answers: int
    frontend_bytes: int
    worker_bytes: int  # of the largest worker
    worker_seconds: float  # that worker's age
    descriptors: int


@dataclass
class Findings:
    cases: list[str] = field(default_factory=list)
    skipped: dict[str, str] = field(default_factory=dict)  # with the server's reason
    faults: Counter[str] = field(default_factory=Counter)
    latest_fault: str | None = None
    pauses: dict[str, float] = field(default_factory=dict)  # the longest after each kind of fault
    answers: int = 0  # that were not abandoned
    identical: int = 0
    abandoned: int = 0
    resumed: Counter[str] = field(default_factory=Counter)  # identical answers, by route
    cuts: int = 0  # connections that a client cut, in those answers
    breaks: int = 0  # connections that ended with their frontend, in those answers
    events: int = 0
    drafted: int = 0  # tokens that were checked, in the identical answers
    accepted: int = 0
    interrupted: Counter[str] = field(default_factory=Counter)  # by case
    difference: Difference | None = None  # the first one
    error: str | None = None  # the first one
    leaks: dict[str, int] = field(default_factory=dict)
    samples: list[Sample] = field(default_factory=list)
    log: list[str] = field(default_factory=list)  # the server's last lines

    def pause(self, seconds: float) -> None:
        if kind := self.latest_fault:
            self.pauses[kind] = max(seconds, self.pauses.get(kind, 0.0))

    @property
    def is_broken(self) -> bool:
        return bool(self.difference or self.error)

    @property
    def failure(self) -> str | None:
        if self.difference:
            return "an answer differed"
        if self.error:
            return self.error
        if leaked := [name for name, count in self.leaks.items() if count]:
            return f"{' and '.join(leaked)} leaked"
        if not self.interrupted:
            return "no answer was interrupted, so nothing was shown; give more --seconds"
        return None

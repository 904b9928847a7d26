"""Computes each round's figures, such as TTFT and tokens/s, and their medians and ratios."""

import statistics
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from msgspec import Struct

from baton.bench.jobs import Outcome
from baton.bench.loads import LoadResult, Scenario

Figures = dict[str, float | None]  # None where there was nothing to measure


class Targets(Struct, frozen=True):
    """A request is good if it succeeds, and its TTFT and its own p99 gap are within these."""

    ttft_ms: float | None = None
    gap_ms: float | None = None

    def met_by(self, outcome: Outcome) -> bool:
        gaps = np.diff(outcome.arrivals)
        late = self.ttft_ms is not None and 1000 * outcome.ttft > self.ttft_ms
        stalled = self.gap_ms is not None and (_percentile(gaps.tolist(), 99) or 0) > self.gap_ms
        return not late and not stalled


class Spread(Struct, frozen=True):
    median: float
    low: float
    high: float


class Server(NamedTuple):
    label: str
    url: str


@dataclass
class Series:
    """One server's rounds of one scenario."""

    scenario: Scenario
    server: Server
    rounds: list[Figures] = field(default_factory=list)
    errors: Counter[str] = field(default_factory=Counter)
    last_gaps: list[tuple[float, float]] = field(default_factory=list)
    answers: list[str | None] = field(default_factory=list)  # to real text; None for a failure
    speculates: bool = False  # as far as the server says

    def add(self, run: LoadResult, targets: Targets) -> None:
        self.rounds.append(measure(run, targets))
        self.errors.update(outcome.error for outcome in run.outcomes if outcome.error)
        self.last_gaps = run.gaps
        self.answers += [None if o.error else o.text for o in run.outcomes if o.job.is_text]

    def same_answers(self, base: "Series") -> int:
        pairs = zip(self.answers, base.answers, strict=True)
        return sum(ours is not None and ours == theirs for ours, theirs in pairs)

    def spread(self, figure: str) -> Spread | None:
        return _spread([figures[figure] for figures in self.rounds])

    def ratio(self, figure: str, base: "Series") -> Spread | None:
        """Taken round by round, so that a slow spell of the machine affects both sides."""
        pairs = [(a[figure], b[figure]) for a, b in zip(self.rounds, base.rounds, strict=True)]
        return _spread([ours / theirs for ours, theirs in pairs if ours is not None and theirs])


def measure(run: LoadResult, targets: Targets) -> Figures:
    served = [outcome for outcome in run.outcomes if not outcome.error]
    tokens = sum(outcome.tokens for outcome in served) + run.unfinished_tokens
    figures: Figures = {
        "output_tokens_per_s": tokens / run.seconds,
        "decode_tokens_per_s": _decode_rate(served),
        "prompt_tokens_per_s": sum(o.job.prompt_tokens for o in served) / run.seconds,
        "goodput_per_s": sum(map(targets.met_by, served)) / run.seconds,
        "requests": len(run.outcomes),
        "failures": len(run.outcomes) - len(served),
    }
    ttfts = [outcome.ttft for outcome in run.timed if not outcome.error]
    figures["ttft_mean_ms"] = 1000 * statistics.mean(ttfts) if ttfts else None
    for name, seconds in [("ttft", ttfts), ("gap", [length for _, length in run.gaps])]:
        for label, rank in [("p50", 50), ("p99", 99), ("max", 100)]:
            figures[f"{name}_{label}_ms"] = _percentile(seconds, rank)
    again = [outcome.ttft for outcome in run.second_questions if not outcome.error]
    figures["second_ttft_p50_ms"] = _percentile(again, 50)
    figures["quiet_gap_p99_ms"] = _percentile(run.quiet_gaps, 99)
    return figures


def _decode_rate(served: list[Outcome]) -> float | None:
    """One stream's tokens a second, after its first token."""
    streams = [outcome for outcome in served if outcome.tokens > 1 and len(outcome.arrivals) > 1]
    seconds = sum(outcome.arrivals[-1] - outcome.arrivals[0] for outcome in streams)
    return sum(outcome.tokens - 1 for outcome in streams) / seconds if seconds else None


def _percentile(seconds: Sequence[float], rank: int) -> float | None:
    return 1000 * float(np.percentile(seconds, rank)) if seconds else None


def _spread(values: Sequence[float | None]) -> Spread | None:
    known = [value for value in values if value is not None]
    return Spread(statistics.median(known), min(known), max(known)) if known else None

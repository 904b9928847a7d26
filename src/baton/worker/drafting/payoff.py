"""Estimates whether drafting with a network would give more tokens a second than not."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

from baton.engine.speculator import Speculator, room_for_drafts
from baton.engine.state import SequenceState
from baton.protocol.costs import Costs

_LEAST_GAIN = 1.05  # a smaller one is within the error of the estimates
_DEPTH = 6  # drafted tokens that an estimate looks at


class Step(NamedTuple):
    """The target's next step, in which these sequences decode."""

    speculator: Speculator
    sequences: int
    keys_seconds: float

    def seconds(self, drafts: int = 0) -> float:
        return self.speculator.row_costs.seconds(self.sequences + drafts) + self.keys_seconds

    @property
    def longest(self) -> float:
        return self.speculator.longest_step(self.seconds())

    def best_rate(self, reaches: Collection[Sequence[float]], each: float) -> tuple[float, int]:
        """The most tokens a second, and the length of the drafts that gives them.

        `reaches` has the chance that each token of each draft is accepted. To make all of the
        drafts one token longer takes `each` seconds.
        """
        best = self.sequences / self.seconds(), 0
        for depth, tokens, rows in _by_depth(reaches):
            if (seconds := self.seconds(rows) + depth * each) > self.longest:
                break
            best = max(best, ((self.sequences + tokens) / seconds, depth))
        return best


class Payoff(NamedTuple):
    step: Step
    seqs: list[SequenceState]  # those to draft for
    other_rows: int  # that the other sequences' drafts will take
    rate: float  # the tokens a second to expect
    saving: float  # the share of the time that the network saves

    def is_worth(
        self, reaches: Collection[Sequence[float]], each: float, rows: int, spent: float
    ) -> bool:
        """Whether to make some drafts longer. So far, `rows` tokens have taken `spent` seconds.

        `reaches` and `each` are as for `Step.best_rate`, for the tokens that are yet to come.
        It looks past the next token, since a row that costs much may be followed by free ones.
        """
        rows += self.other_rows
        before = self.step.seconds(rows)
        for depth, tokens, added in _by_depth(reaches):
            after = self.step.seconds(rows + added)
            if spent + depth * each + after > self.step.longest:
                break
            if tokens > self.rate * (depth * each + max(0, after - before)):
                return True
        return False


def expected_reaches(hope: float, room: int, reach: float = 1.0) -> list[float]:
    """The chance that each further token is accepted, after a draft whose own is `reach`."""
    return [reach * hope**depth for depth in range(1, min(room, _DEPTH) + 1)]


def _by_depth(reaches: Collection[Sequence[float]]) -> Iterator[tuple[int, float, int]]:
    """For each length that drafts could have: the tokens to expect of them, and their rows."""
    tokens, rows = 0.0, 0
    for depth in range(1, max(map(len, reaches), default=0) + 1):
        added = [own[depth - 1] for own in reaches if len(own) >= depth]
        tokens, rows = tokens + sum(added), rows + len(added)
        yield depth, tokens, rows


def next_step(seqs: Collection[SequenceState], speculator: Speculator, costs: Costs) -> Step | None:
    """None if it would check no drafts, as when it is bound by arithmetic."""
    rows, keys = len(seqs), costs.key * sum(seq.computed for seq in seqs)
    if speculator.row_costs.lacks_baseline(rows) or not speculator.has_spare_rows(rows, keys):
        return None
    return Step(speculator, rows, keys)


def estimate(
    step: Step, seqs: Collection[SequenceState], hopes: Mapping[SequenceState, float], each: float
) -> Payoff | None:
    """`hopes` has the chance that a token of the network's is right, for those it can draft for.

    A step of the network takes `each` seconds.
    """
    cheap: dict[SequenceState, list[float]] = {}
    better: dict[SequenceState, list[float]] = {}
    for seq in seqs:
        room = min(room_for_drafts(seq), _DEPTH)
        cheap[seq] = best[1][:room] if (best := seq.drafts.best(seq.tokens)) else []
        reaches = expected_reaches(hopes.get(seq, 0), room)
        if sum(reaches) > sum(cheap[seq]):
            better[seq] = reaches
    without, _ = step.best_rate(cheap.values(), 0)
    rate, depth = step.best_rate((cheap | better).values(), each)
    if not better or rate < _LEAST_GAIN * without:
        return None
    others = sum(len(reaches[:depth]) for seq, reaches in cheap.items() if seq not in better)
    return Payoff(step, list(better), others, rate, 1 - without / rate)

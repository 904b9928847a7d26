"""Chooses how many drafted tokens each sequence gets checked in a step.

It takes the likeliest tokens first, whichever sequence they are of, and stops where the step would
give the most tokens a second. A step that is bound by arithmetic gains nothing, and gets none.
"""

from collections import Counter
from collections.abc import Collection

from baton.engine.costs import Timing
from baton.engine.speculation.drafts import Draft
from baton.engine.speculation.row_costs import RowCosts
from baton.engine.state import Mode, SequenceState
from baton.protocol.costs import Costs, prompt_allowance
from baton.protocol.workers import Limits

_LEAST_GAIN = 1.03  # a smaller one is within the error of the estimates
_BEST_CHANCE = 0.95  # that any draft is assumed to have, before one is looked for


class Speculator:
    def __init__(self, limits: Limits, costs: Costs) -> None:
        self.row_costs = RowCosts(costs)
        self.spent = 0.0  # seconds that a model has spent on drafts for the step to be planned
        self._limits = limits
        self._most_rows = min(limits.step_tokens, limits.decode_rows)

    def choose(self, seqs: Collection[SequenceState], costs: Costs) -> dict[SequenceState, Draft]:
        """The drafts for a step in which these sequences decode, and nothing else is computed."""
        rows, keys = len(seqs), costs.key * sum(seq.computed for seq in seqs)
        if not rows or self.row_costs.lacks_baseline(rows) or not self.has_spare_rows(rows, keys):
            return {}
        drafts: dict[SequenceState, Draft] = {}
        candidates: list[tuple[float, SequenceState]] = []
        for seq in seqs:
            if (room := room_for_drafts(seq)) and (best := seq.drafts.best(seq.tokens)):
                drafts[seq], reaches = best
                for token, reach in zip(drafts[seq].tokens[:room], reaches, strict=False):
                    if token in seq.sampling.stop_ids or not 0 <= token < seq.sampling.vocab:
                        break  # the row after it would be of no use
                    candidates.append((reach, seq))
        candidates.sort(key=lambda each: -each[0])

        plain = self.row_costs.seconds(rows) + keys
        longest = self.longest_step(plain)
        plain, keys = plain + self.spent, keys + self.spent
        expected, best_rate, count = float(rows), _LEAST_GAIN * rows / plain, 0
        for added, (reach, seq) in enumerate(candidates[: self._most_rows - rows], 1):
            expected += reach
            keys += costs.pair * seq.computed
            if (seconds := self.row_costs.seconds(rows + added) + keys) > longest:
                break
            if expected / seconds > best_rate:
                best_rate, count = expected / seconds, added
        counts = Counter(seq for _, seq in candidates[:count])
        return {s: drafts[s]._replace(tokens=drafts[s].tokens[:n]) for s, n in counts.items()}

    def timed(self, timing: Timing, costs: Costs) -> float:
        """Learns from steps that only decoded. Returns their seconds without their drafts."""
        chunks, steps, seconds = timing
        plain, rows = len(chunks) // steps, sum(len(chunk.tokens) for chunk in chunks) // steps
        keys = sum(c.position * (costs.key + costs.pair * len(c.drafts)) for c in chunks)
        self.row_costs.measured(rows, max(seconds - keys, seconds / 4) / steps)
        for_drafts = steps * (self.row_costs.seconds(rows) - self.row_costs.seconds(plain))
        return max(seconds - max(for_drafts, 0), seconds * plain / rows)

    def has_spare_rows(self, rows: int, keys_seconds: float) -> bool:
        """Whether a very good draft for each of so many sequences would be worth checking."""
        plain, doubled = (self.row_costs.seconds(n) + keys_seconds for n in (rows, 2 * rows))
        return rows < self._most_rows and (1 + _BEST_CHANCE) * plain > _LEAST_GAIN * doubled

    def longest_step(self, plain_seconds: float) -> float:
        """How long a step may take with its drafts. Only the operator's gap target is binding."""
        if (target := self._limits.gap_target) is None:
            return plain_seconds + prompt_allowance(plain_seconds, None)
        return max(plain_seconds, target)


def room_for_drafts(seq: SequenceState) -> int:
    """How many drafted tokens could be part of the sequence's answer on this worker."""
    if seq.mode is not Mode.RUN or seq.mask_is_late or not seq.gets_draft_masks:
        return 0
    return seq.prompt_length + seq.sampling.max_tokens - len(seq.tokens) - 1

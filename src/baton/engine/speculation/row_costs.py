"""Measures how long a step takes for each number of rows.

No formula fits. The first few rows are almost free while weights are being read, kernels work in
tiles, and each row may choose further experts. So it is a table, which starts from a hopeful guess:
a size that looks worth trying is tried, and is then known.
"""

import bisect
import statistics
from collections import deque

from baton.protocol.costs import Costs

_SAMPLES = 5  # for each size; their median ignores a step that was held up
_TRUSTED_SAMPLES = 3
_LIFE_STEPS = 500  # a size that has not been used for this long is tried again
_LEVEL_RATE = 0.2
_HOPE = 0.6  # the share of its estimated cost that an untried row is expected to take


class RowCosts:
    """Times leave out attention's reading of keys, which depends on the sequences."""

    def __init__(self, costs: Costs) -> None:
        self._guess = costs
        # The host's speed drifts. Sizes that are known track that, and the others follow them.
        self._level = 1.0
        self._samples: dict[int, deque[float]] = {}
        self._medians: dict[int, float] = {}
        self._used_at: dict[int, int] = {}
        self._sizes: list[int] = []  # those that are known, in order
        self._steps = 0

    def seconds(self, rows: int) -> float:
        place = bisect.bisect_right(self._sizes, rows)
        below = self._sizes[place - 1] if place else None
        above = self._sizes[place] if place < len(self._sizes) else None
        if below == rows:
            return self._level * self._medians[rows]
        if below is None or above is None:
            nearest = below or above
            scale = self._medians[nearest] / self._hoped(nearest) if nearest else 1
            return self._level * scale * self._hoped(rows)
        low, high = self._medians[below], self._medians[above]
        return self._level * (low + (high - low) * (rows - below) / (above - below))

    def measured(self, rows: int, seconds: float) -> None:
        samples = self._samples.setdefault(rows, deque(maxlen=_SAMPLES))
        expected = self.seconds(rows)
        if len(samples) >= _TRUSTED_SAMPLES:
            self._level *= min(max(seconds / expected, 0.5), 2) ** _LEVEL_RATE
        elif not samples and self._sizes:  # one slow step must not rule a size out
            samples.append(expected / self._level)
        samples.append(seconds / self._level)
        self._medians[rows] = statistics.median(samples)
        self._steps += 1
        self._used_at[rows] = self._steps
        for size in [n for n, step in self._used_at.items() if self._steps - step > _LIFE_STEPS]:
            del self._samples[size], self._medians[size], self._used_at[size]
        self._sizes = sorted(self._medians)

    def _hoped(self, rows: int) -> float:
        """Arithmetic is hoped to hide behind the reading of weights for as long as it can."""
        return (
            max(self._guess.step, _HOPE * rows * self._guess.stream)
            + 0.1 * rows * self._guess.stream
        )

"""Measures how long a step takes for each number of rows.

No formula fits. The first few rows are almost free while weights are being read, kernels work in
tiles, and each row may choose further experts. So it is a table, which starts from a hopeful guess:
a size that looks worth trying is tried, and is then known.
"""

import bisect
import math
import statistics
from collections import deque

from baton.protocol.costs import Costs

_SAMPLES = 5  # for each size; their median ignores a step that was held up
_TRUSTED_SAMPLES = 3
_LIFE_STEPS = 500  # a size that has not been used for this long is tried again
_MAX_LEVEL = 4
_HOPE = 0.6  # the share of its estimated cost that an untried row is expected to take


class RowCosts:
    """Times leave out attention's reading of keys, which depends on the sequences."""

    def __init__(self, costs: Costs) -> None:
        self._guess = costs
        # The host's speed drifts. Sizes that are known track that, and the others follow them.
        self._level = 1.0
        self._recent: deque[tuple[int, float]] = deque(maxlen=_SAMPLES)  # steps of trusted sizes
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
            return self._level * min(scale * self._hoped(rows), self._extrapolated(rows))
        low, high = self._medians[below], self._medians[above]
        return self._level * (low + (high - low) * (rows - below) / (above - below))

    def lacks_baseline(self, rows: int) -> bool:
        """Whether only larger steps are known, so that nothing shows what their rows cost."""
        return bool(self._sizes) and rows < self._sizes[0]

    def measured(self, rows: int, seconds: float) -> None:
        samples = self._samples.setdefault(rows, deque(maxlen=_SAMPLES))
        if not samples:  # one slow step must not rule a size out
            samples.append(self.seconds(rows) / self._level)
        is_trusted = len(samples) >= _TRUSTED_SAMPLES
        # A run of one size tells only how fast the host is, and nothing of how sizes compare.
        if not is_trusted or any(size != rows for size, _ in self._recent):
            samples.append(seconds / self._level)
            self._medians[rows] = statistics.median_low(samples)
        self._steps += 1
        self._used_at[rows] = self._steps
        if is_trusted:
            self._recent.append((rows, seconds))
            self._follow_host()
        for size in [n for n, step in self._used_at.items() if self._steps - step > _LIFE_STEPS]:
            del self._samples[size], self._medians[size], self._used_at[size]
        self._sizes = sorted(self._medians)

    def _follow_host(self) -> None:
        known = ((size, seconds) for size, seconds in self._recent if size in self._medians)
        self._level = statistics.median_low(s / self._medians[size] for size, s in known)
        # Only the product of the level and a median is measured, so they could part without limit.
        if not 1 / _MAX_LEVEL < self._level < _MAX_LEVEL:
            for size, samples in self._samples.items():
                self._samples[size] = deque((s * self._level for s in samples), _SAMPLES)
                self._medians[size] *= self._level
            self._level = 1.0

    def _extrapolated(self, rows: int) -> float:
        """Past the largest known size, a row is hoped to cost what those before it did."""
        if not self._sizes or not 2 * self._sizes[0] <= self._sizes[-1] < rows:
            return math.inf
        first, last = self._sizes[0], self._sizes[-1]
        each = max(0, self._medians[last] - self._medians[first]) / (last - first)
        return self._medians[last] + each * (rows - last)

    def _hoped(self, rows: int) -> float:
        """Arithmetic is hoped to hide behind the reading of weights for as long as it can."""
        return (
            max(self._guess.step, _HOPE * rows * self._guess.stream)
            + 0.1 * rows * self._guess.stream
        )

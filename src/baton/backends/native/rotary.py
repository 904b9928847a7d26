"""The cosines and sines that rotate a step's queries and keys."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from baton.protocol.model import Rope

# Computing a step's rotary angles takes 1% of a small model's step, and less as the context grows.
_TABLED_POSITIONS = 4096

Grids = Sequence[tuple[int, bytes]]  # as in `ModelInput`


class RotaryTable:
    def __init__(self, rope: Rope, frequencies: NDArray[np.float32]) -> None:
        self._frequencies, self._amplitude = frequencies, rope.amplitude
        self._axes = np.array(rope.axes, np.intp)
        self._tabled = self._compute(range(_TABLED_POSITIONS), [])

    def rows(self, positions: Sequence[int], grids: Grids) -> NDArray[np.float32]:
        """Cosines and sines for each position. A grid replaces the positions of its rows."""
        if grids or max(positions, default=0) >= _TABLED_POSITIONS:
            return self._compute(positions, grids)
        return self._tabled.take(positions, 0)

    def _compute(self, positions: Sequence[int], grids: Grids) -> NDArray[np.float32]:
        # The angle is fp32, as in training. Its cosine is fp64, whose last bits may vary by CPU
        # without reaching the fp32 result.
        angles = (np.array(positions, np.float32)[:, None] * self._frequencies).astype(np.float64)
        for row, grid in grids:
            by_pair = np.frombuffer(grid, np.int64).reshape(3, -1)[self._axes].T.astype(np.float32)
            angles[row : row + len(by_pair)] = by_pair * self._frequencies
        turns = np.concatenate([np.cos(angles), np.sin(angles)], axis=1)
        return np.asarray(turns * self._amplitude, np.float32)

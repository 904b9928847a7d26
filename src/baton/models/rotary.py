"""Rotary frequencies."""

import numpy as np
from numpy.typing import NDArray

from baton.protocol.model import Rope


def frequencies(rope: Rope, head_dim: int) -> NDArray[np.float32]:
    """Radians per position, for each pair of a head's dimensions."""
    plain = rope.theta ** -(np.arange(0, head_dim, 2) / head_dim)
    # The share of each frequency that is left unscaled. Llama 3 keeps the fast ones.
    kept = np.zeros_like(plain)
    if rope.kind == "llama3":
        turns = plain * rope.original_positions / (2 * np.pi)
        kept = np.interp(turns, [rope.low_freq_factor, rope.high_freq_factor], [0, 1])
    scaled: NDArray[np.float64] = plain * (kept + (1 - kept) / rope.factor)
    return scaled.astype(np.float32)

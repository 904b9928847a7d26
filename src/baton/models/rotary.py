"""Computes the frequencies of rotary position embeddings, with their long-context scalings."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from baton.backends.ops import trace_weights
from baton.models.arch import find_architecture
from baton.protocol.model import ModelConfig, Rope


def frequencies(rope: Rope, head_dim: int) -> NDArray[np.float32]:
    """Radians per position, for each pair of dimensions that is rotated."""
    head_dim = rope.dims or head_dim
    plain = rope.theta ** -(np.arange(0, head_dim, 2) / head_dim)
    # The share of each frequency that is left unscaled. Llama 3 and YaRN keep the fast ones.
    kept = np.zeros_like(plain)
    if rope.kind == "llama3":
        turns = plain * rope.original_positions / (2 * np.pi)
        kept = np.interp(turns, [rope.low_freq_factor, rope.high_freq_factor], [0, 1])
    elif rope.kind == "yarn":
        kept = _yarn_ramp(rope, head_dim)
    scaled: NDArray[np.float64] = plain * (kept + (1 - kept) / rope.factor)
    scaled[rope.turning_pairs or head_dim :] = 0
    return np.asarray(scaled / np.array(rope.divisors or 1), np.float32)


def frequencies_by_rope(config: ModelConfig) -> dict[Rope, NDArray[np.float32]]:
    """Groups whose heads differ in width must have different ropes, if only by `dims`."""
    if not config.causal:  # it has no groups, and its forward pass names the ropes
        return {rope: frequencies(rope, config.head_dim) for rope in _traced_ropes(config)}
    return {g.rope: frequencies(g.rope, g.head_dim) for g in config.attention if g.rope}


def _traced_ropes(config: ModelConfig) -> list[Rope]:
    ropes: list[Rope | None] = []

    def forward(ops: Any) -> None:
        ops.bidirectional_attention = lambda qkv, *, rope, **_: ropes.append(rope)
        find_architecture(config.architecture).forward(config, ops)

    trace_weights(forward)
    return [rope for rope in dict.fromkeys(ropes) if rope]


def _yarn_ramp(rope: Rope, head_dim: int) -> NDArray[np.float64]:
    """YaRN's ramp is linear in a pair's index, whereas Llama 3's is linear in its turns."""
    turns = np.array([rope.high_freq_factor, rope.low_freq_factor])
    first, last = np.log(rope.original_positions / (2 * np.pi * turns)) / np.log(rope.theta)
    first, last = first * head_dim / 2, last * head_dim / 2
    if rope.whole_pairs:
        first, last = np.floor(first), np.ceil(last)
    first, last = max(first, 0), min(last, head_dim - 1)
    passed = (np.arange(head_dim // 2) - first) / (last - first or 1e-3)
    kept: NDArray[np.float64] = 1 - passed.clip(0, 1)
    return kept

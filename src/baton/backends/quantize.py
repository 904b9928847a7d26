"""Quantizes a model's 16-bit weights as they are loaded, for `--quantization`.

Every host must make the same codes. So each step is one rounded operation on each element, and
sums are taken in an order that is fixed here, not by NumPy or the CPU.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from baton.backends.ops import Checkpoint, Weight
from baton.backends.quantized import F16, Layout, Quantized
from baton.errors import SetupError
from baton.protocol.model import Quantization

INT8 = Layout("int", 8, 64, "f32", zero=128)
INT4 = Layout("int", 4, 32, "f16", zero=8)
# The levels that are tried for a group's largest value. Clipping it, with a level beyond -8, gives
# a smaller error in the weights but a larger one in the logits.
_PEAK_LEVELS = (-8.0, -7.5, -7.0)
_CHUNK_GROUPS = 2048  # the search makes many passes, so it works on what fits in a core's cache


def layout_of(checkpoint: Checkpoint, weight: Weight, quantization: Quantization) -> Layout | None:
    """The layout that a back end keeps a matrix in, or None for bf16.

    A matrix that was saved quantized stays as it is. So does one that every rank holds whole: that
    is a router, which is small, and whose errors would send tokens to other experts.
    """
    saved = checkpoint.layout(weight.name)
    is_spared = weight.small or weight.split == "whole"
    if quantization == "none" or saved not in (None, F16) or is_spared:
        return saved
    # The embedding and the output layer lose the most in 4 bits.
    return INT4 if quantization == "int4" and weight.split != "vocab" else INT8


def read_as(checkpoint: Checkpoint, name: str, layout: Layout, start: int, stop: int) -> Quantized:
    """Reads some rows of a matrix, in the layout that `layout_of` gave."""
    if layout == checkpoint.layout(name):
        return checkpoint.read_quantized(name, start, stop)
    return quantize(checkpoint.read(name, start, stop), layout)


def quantize(rows: NDArray[np.float32], layout: Layout) -> Quantized:
    """`layout` is INT8 or INT4."""
    inputs = rows.shape[1]
    groups = np.pad(rows, [(0, 0), (0, -inputs % layout.group)]).reshape(-1, layout.group)
    levels, scales = {INT8: _to_int8, INT4: _to_int4}[layout](groups)
    codes = (levels + layout.zero).astype(np.uint8).reshape(len(rows), -1)
    return Quantized(layout, codes[:, :inputs], scales.reshape(len(rows), -1))


def _to_int8(groups: NDArray[np.float32]) -> tuple[NDArray[Any], NDArray[Any]]:
    scales = np.maximum(np.abs(groups).max(axis=1, keepdims=True), 1e-30) / np.float32(127)
    return np.rint(groups / scales), scales


def _to_int4(groups: NDArray[np.float32]) -> tuple[NDArray[Any], NDArray[Any]]:
    levels, scales = np.empty(groups.shape, np.int8), np.empty(len(groups), np.float16)
    for start in range(0, len(groups), _CHUNK_GROUPS):
        chunk = slice(start, start + _CHUNK_GROUPS)
        columns = np.ascontiguousarray(groups[chunk].T)  # one group in each column
        best = _search_scales(columns)
        if np.abs(best).max() > np.finfo(np.float16).max:
            raise SetupError("this model has weights too large for --quantization int4; use int8")
        scales[chunk] = best
        levels[chunk] = _levels(columns, scales[chunk].astype(np.float32)).T
    return levels, scales


def _search_scales(columns: NDArray[np.float32]) -> NDArray[np.float32]:
    """Rounds with a few scales, fits a scale to each result by least squares, and keeps the best.

    A scale is signed, so that the largest value is on the side that has 8 levels and not 7.
    """
    low, high = columns.min(axis=0), columns.max(axis=0)
    peaks = np.where(high > -low, high, low)
    best = most = np.zeros(len(peaks), np.float32)
    for level in _PEAK_LEVELS:
        levels = _levels(columns, peaks / np.float32(level))
        dot = _column_sums(levels * columns)
        scales = dot / np.maximum(_column_sums(levels * levels), 1)
        explained = scales * dot  # the group's sum of squares, less the squared error
        best, most = np.where(explained > most, scales, best), np.maximum(explained, most)
    return best


def _levels(columns: NDArray[np.float32], scales: NDArray[np.float32]) -> NDArray[np.float32]:
    levels: NDArray[Any] = columns / np.where(scales == 0, np.float32(1), scales)
    np.rint(levels, out=levels).clip(-8, 7, out=levels)
    return levels


def _column_sums(terms: NDArray[np.float32]) -> NDArray[np.float32]:
    while (half := len(terms) // 2) > 0:
        terms = terms[:half] + terms[half:]
    return terms.ravel()

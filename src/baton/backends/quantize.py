"""Quantizes a model's 16-bit weights as they are loaded, for `--quantization`."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from baton.backends.ops import Checkpoint, Weight
from baton.backends.quantized import F16, Layout, Quantized
from baton.protocol.model import Quantization

_LAYOUTS: Mapping[Quantization, Layout] = {"int8": Layout("int", 8, 64, "f32", zero=128)}


def layout_of(checkpoint: Checkpoint, weight: Weight, quantization: Quantization) -> Layout | None:
    """The layout that a back end keeps a matrix in, or None for bf16.

    A matrix that was saved quantized stays as it is.
    """
    saved = checkpoint.layout(weight.name)
    return _LAYOUTS.get(quantization, saved) if saved in (None, F16) else saved


def read_as(checkpoint: Checkpoint, name: str, layout: Layout, start: int, stop: int) -> Quantized:
    """Reads some rows of a matrix, in the layout that `layout_of` gave."""
    if layout == checkpoint.layout(name):
        return checkpoint.read_quantized(name, start, stop)
    return quantize(checkpoint.read(name, start, stop), layout)


def quantize(rows: NDArray[np.float32], layout: Layout) -> Quantized:
    inputs = rows.shape[1]
    padded = np.pad(rows, [(0, 0), (0, -inputs % layout.group)])
    groups = padded.reshape(len(rows), -1, layout.group)
    scales = np.maximum(np.abs(groups).max(axis=2, keepdims=True), 1e-30) / np.float32(127)
    codes: NDArray[Any] = (np.rint(groups / scales) + layout.zero).astype(np.uint8)
    return Quantized(layout, codes.reshape(len(rows), -1)[:, :inputs], scales[:, :, 0])

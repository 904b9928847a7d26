"""Packs weights into the layout that the kernels read, which csrc/kernels/kernels.h defines."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from baton._native import BLOCK, GROUP, PANEL, PLANE_GAP, PLANES
from baton.backends.ops import Checkpoint, Weight
from baton.protocol.model import Quantization

WEIGHT_BYTES: dict[Quantization, float] = {"none": 2, "int8": 1 + 4 / GROUP}

# Packing goes slab by slab, so that a large model needs little memory.
_SLAB_VALUES = 1 << 18

Segment = tuple[int, NDArray[Any]]  # a byte offset in the packed tensor, and what goes there


@dataclass(frozen=True)
class Vector:
    weight: Weight
    dtype = np.float32

    @property
    def nbytes(self) -> int:
        return 4 * self.weight.shape[0]

    def pack(self, checkpoint: Checkpoint) -> Iterator[Segment]:
        yield 0, checkpoint.read(self.weight.name, 0, self.weight.shape[0])


@dataclass(frozen=True)
class Bias:
    """The biases of a matrix's parts, end to end and padded to its columns."""

    parts: tuple[Weight, ...]
    columns: int
    dtype = np.float32

    @property
    def nbytes(self) -> int:
        return 4 * self.columns

    def pack(self, checkpoint: Checkpoint) -> Iterator[Segment]:
        values = np.concatenate([checkpoint.read(p.name, 0, p.shape[0]) for p in self.parts])
        yield 0, np.pad(values, (0, self.columns - len(values)))


@dataclass(frozen=True)
class Matrix:
    """Weights that share an input. Their outputs follow one another, or alternate by blocks."""

    parts: tuple[Weight, ...]
    quantization: Quantization
    alternate: bool = False
    dtype = np.uint32

    @property
    def columns(self) -> int:
        return -(-sum(part.shape[0] for part in self.parts) // PANEL) * PANEL

    @property
    def depth(self) -> int:
        return self.parts[0].shape[1]

    @property
    def nbytes(self) -> int:
        depth = self.depth + -self.depth % GROUP if self.quantization == "int8" else self.depth
        return int(self.columns * depth * WEIGHT_BYTES[self.quantization]) + 4 * PLANES * PLANE_GAP

    def pack(self, checkpoint: Checkpoint) -> Iterator[Segment]:
        step = max(1, _SLAB_VALUES // (self.depth * PANEL)) * PANEL
        for start in range(0, self.columns, step):
            slab = self._read(checkpoint, start, min(start + step, self.columns))
            values, *scales = _to_int8(slab) if self.quantization == "int8" else [to_bf16(slab)]
            words, offset = values.view(np.uint32), 0
            for region in [*(words[:, plane::PLANES] for plane in range(PLANES)), *scales]:
                width = region.shape[1]
                panels = region.reshape(-1, PANEL, width).transpose(0, 2, 1)
                yield offset + 4 * width * start, np.ascontiguousarray(panels)
                offset += 4 * (width * self.columns + PLANE_GAP)

    def _read(self, checkpoint: Checkpoint, start: int, stop: int) -> NDArray[np.float32]:
        if self.alternate:
            halves = [checkpoint.read(part.name, start // 2, stop // 2) for part in self.parts]
            blocks = np.stack([half.reshape(-1, BLOCK, self.depth) for half in halves], axis=1)
            return blocks.reshape(-1, self.depth)
        slab = np.zeros((stop - start, self.depth), np.float32)
        offset = 0
        for part in self.parts:
            low, high = max(start, offset), min(stop, offset + part.shape[0])
            if low < high:
                rows = checkpoint.read(part.name, low - offset, high - offset)
                slab[low - start : high - start] = rows
            offset += part.shape[0]
        return slab


Packed = Vector | Bias | Matrix


def to_bf16(values: NDArray[np.float32]) -> NDArray[np.uint16]:
    """Rounds to nearest, ties to even."""
    bits = values.view(np.uint32)
    return ((bits + (0x7FFF + ((bits >> 16) & 1))) >> 16).astype(np.uint16)


def _to_int8(rows: NDArray[np.float32]) -> list[NDArray[Any]]:
    """Quantizes by groups. Returns each value as round(value / scale) + 128, and the scales."""
    groups = np.pad(rows, [(0, 0), (0, -rows.shape[1] % GROUP)]).reshape(len(rows), -1, GROUP)
    scales = np.maximum(np.abs(groups).max(axis=2, keepdims=True), 1e-30) / np.float32(127)
    steps = (np.rint(groups / scales) + 128).astype(np.uint8)
    return [steps.reshape(len(rows), -1), scales[:, :, 0]]

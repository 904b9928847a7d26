"""Packs weights into the form that the kernels read, which csrc/kernels/matrix.h defines."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from baton._native import BLOCK, DEPTH_UNIT, PANEL, PLANES, STEP, matrix_bytes
from baton.backends.ops import Checkpoint, Weight
from baton.backends.quantize import read_as
from baton.backends.quantized import Layout

# Packing goes slab by slab, so that a large model needs little memory.
_SLAB_VALUES = 1 << 18

Segment = tuple[int, NDArray[Any]]  # a byte offset in the packed tensor, and what goes there


@dataclass(frozen=True)
class Vector:
    """A small tensor in fp32. A matrix is transposed."""

    weight: Weight
    dtype = np.float32

    @property
    def nbytes(self) -> int:
        return 4 * math.prod(self.weight.shape)

    def pack(self, checkpoint: Checkpoint) -> Iterator[Segment]:
        yield 0, checkpoint.read(self.weight.name, 0, self.weight.shape[0]).T.ravel()


@dataclass(frozen=True)
class Table(Vector):
    """A small matrix in fp32, whose rows are looked up."""

    def pack(self, checkpoint: Checkpoint) -> Iterator[Segment]:
        yield 0, checkpoint.read(self.weight.name, 0, self.weight.shape[0]).ravel()


@dataclass(frozen=True)
class Bias:
    """The biases of a matrix's parts, in the order of its columns and padded like them."""

    parts: tuple[Weight, ...]
    columns: int
    alternate: bool = False
    dtype = np.float32

    @property
    def nbytes(self) -> int:
        return 4 * self.columns

    def pack(self, checkpoint: Checkpoint) -> Iterator[Segment]:
        parts = [checkpoint.read(part.name, 0, part.shape[0]) for part in self.parts]
        if self.alternate:
            parts = [np.hstack([part.reshape(-1, BLOCK) for part in parts]).ravel()]
        values = np.concatenate(parts)
        yield 0, np.pad(values, (0, self.columns - len(values)))


@dataclass(frozen=True)
class InputOrder:
    """For a matrix whose layout is `reordered`."""

    weight: Weight
    dtype = np.int32

    @property
    def nbytes(self) -> int:
        return 4 * self.weight.shape[1]

    def pack(self, checkpoint: Checkpoint) -> Iterator[Segment]:
        yield 0, np.ascontiguousarray(checkpoint.input_order(self.weight.name), np.int32)


@dataclass(frozen=True)
class Matrix:
    """Weights that share an input. Their outputs follow one another, or alternate by blocks."""

    parts: tuple[Weight, ...]
    layout: Layout | None  # None is bf16
    alternate: bool = False
    dtype = np.uint32

    @property
    def outputs(self) -> int:
        return sum(part.shape[0] for part in self.parts)

    @property
    def columns(self) -> int:
        return -(-self.outputs // PANEL) * PANEL

    @property
    def depth(self) -> int:
        return self.parts[0].shape[1]

    @property
    def order(self) -> InputOrder | None:
        return InputOrder(self.parts[0]) if self.layout and self.layout.reordered else None

    @property
    def nbytes(self) -> int:
        return matrix_bytes(self.columns, self.depth, self.layout)[1]

    def places(self) -> Iterator[tuple[Weight, int, int]]:
        """Each part, its first column, and the columns from one of its blocks to the next."""
        column = 0
        for part in self.parts:
            yield part, column, PANEL if self.alternate else BLOCK
            column += BLOCK if self.alternate else part.shape[0]

    def pack(self, checkpoint: Checkpoint) -> Iterator[Segment]:
        plane_bytes = matrix_bytes(self.columns, self.depth, self.layout)[0]
        offsets = [plane * plane_bytes for plane in range(PLANES + 1)]
        # A panel has an even number of steps, so each pair of panels starts in the first plane.
        size = max(1, _SLAB_VALUES // (self.depth * 2 * PANEL)) * 2 * PANEL
        for start in range(0, self.columns, size):
            slab = self._read_slab(checkpoint, start, min(start + size, self.columns))
            for i, region in enumerate(_regions(self.layout, *slab)):
                yield offsets[i], np.ascontiguousarray(region)
                offsets[i] += region.nbytes

    def _read_slab(self, checkpoint: Checkpoint, start: int, stop: int) -> list[NDArray[Any]]:
        """The codes and each kind of factor, with a row for each of these columns."""
        if self.alternate:
            halves = [self._read(checkpoint, part, start // 2, stop // 2) for part in self.parts]
            return [
                np.stack([half.reshape(len(half) // BLOCK, -1) for half in pair], axis=1).reshape(
                    stop - start, -1
                )
                for pair in zip(*halves, strict=True)
            ]
        pieces, first = [], 0
        for part in self.parts:
            low, high = max(start - first, 0), min(stop - first, part.shape[0])
            if low < high:
                pieces.append(self._read(checkpoint, part, low, high))
            first += part.shape[0]
        padding = [(0, max(0, stop - self.outputs)), (0, 0)]
        return [np.pad(np.concatenate(each), padding) for each in zip(*pieces, strict=True)]

    def _read(
        self, checkpoint: Checkpoint, part: Weight, start: int, stop: int
    ) -> list[NDArray[Any]]:
        if self.layout is None:
            return [to_bf16(checkpoint.read(part.name, start, stop))]
        _, *arrays = read_as(checkpoint, part.name, self.layout, start, stop)
        return [array for array in arrays if isinstance(array, np.ndarray)]


Packed = Vector | Bias | InputOrder | Matrix


def _regions(
    layout: Layout | None, codes: NDArray[Any], *factors: NDArray[Any]
) -> list[NDArray[Any]]:
    """A slab's part of each plane, and then its factors."""
    if layout is None:
        return [_by_panel(codes.view(np.uint32)[:, plane::PLANES]) for plane in range(PLANES)]
    depth = codes.shape[1] + -codes.shape[1] % DEPTH_UNIT
    codes = _widened(codes, depth)
    words = _by_panel(_bit_fields(codes, layout.bits) if layout.codes == "int" else codes)
    steps = words.reshape(len(words) * depth // STEP, -1)
    regions = [steps[plane::PLANES] for plane in range(PLANES)]
    if factors:
        by_group = 1 if layout.offsets == "none" else 2  # the rest are by super group
        padded = [_widened(each, -(-depth // layout.group)) for each in factors[:by_group]]
        panels = [
            _by_panel(each).reshape(len(words), -1) for each in (*padded, *factors[by_group:])
        ]
        regions.append(np.hstack([np.ascontiguousarray(each).view(np.uint8) for each in panels]))
    return regions


def _bit_fields(codes: NDArray[np.uint8], bits: int) -> NDArray[np.uint32]:
    """Packs each step of each row into `bits` words."""
    quads = codes.view(np.uint32).reshape(len(codes), -1, STEP // 4)
    low = {2: 2, 3: 2, 8: 8}.get(bits, 4)
    words = np.zeros((*quads.shape[:2], bits), np.uint32)
    for first, width in [(0, low), (low, bits - low)][: 1 + (bits > low)]:
        fields, in_word = quads >> first & ((1 << width) - 1) * 0x01010101, 8 // width
        for i in range(in_word):
            words[..., first : first + width] |= fields[..., i::in_word] << i * width
    return words.reshape(len(codes), -1)


def _widened(rows: NDArray[Any], width: int) -> NDArray[Any]:
    return np.ascontiguousarray(np.pad(rows, [(0, 0), (0, width - rows.shape[1])]))


def _by_panel(rows: NDArray[Any]) -> NDArray[Any]:
    """From [column, item] to [panel, item, column in the panel]."""
    return rows.reshape(-1, PANEL, rows.shape[1]).transpose(0, 2, 1)


def to_bf16(values: NDArray[np.float32]) -> NDArray[np.uint16]:
    """Rounds to nearest, ties to even."""
    bits = values.view(np.uint32)
    return ((bits + (0x7FFF + ((bits >> 16) & 1))) >> 16).astype(np.uint16)

"""A quantized matrix on a device, in about as many bytes as its file has for it.

Codes are kept in one or two planes of bits, each of which packs a whole number of codes into a
byte, lowest bits first. A 5-bit code, for example, has four bits in the low plane and one in the
high plane. Scales and offsets are kept as they were read.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from baton.backends.quantized import SUPER_GROUP, Layout, Quantized

PADDING = 32  # a row's codes are padded to a multiple of this, so that a plane has whole words
_SLAB_VALUES = 1 << 20
_SCALE_TYPES = {
    "f32": torch.float32,
    "f16": torch.float16,
    "bf16": torch.bfloat16,
    "int8": torch.int8,
}


class Arrays(NamedTuple):
    """Each has a row for each output. A layout has no use for those that are None.

    All but the planes are column-major, so that a tile's scales for one group are neighbours.
    """

    low: Tensor
    high: Tensor | None
    scales: Tensor
    offsets: Tensor | None
    super_scales: Tensor | None
    super_offsets: Tensor | None


def low_bits(bits: int) -> int:
    """How many of a code's bits are in the low plane. The rest are in the high one."""
    return 1 << bits.bit_length() - 1


class Packed:
    """Holds the given `columns` of a matrix. Its rows mean nothing until they are written.

    Storage begins with a whole group, so a shard that is cut within a group has `lead` columns of
    its neighbour's, which no product uses.
    """

    def __init__(self, layout: Layout, rows: int, columns: range, device: torch.device) -> None:
        self.layout, self.shape = layout, (rows, len(columns))
        self.lead = columns.start % max(layout.group, PADDING)
        self.stored = range(columns.start - self.lead, columns.stop)
        self.skipped = self.stored.start % SUPER_GROUP  # columns of the first super group
        self.arrays = self._allocate(rows, device)
        self._levels = (
            _levels(layout).to(device) if layout.levels or layout.codes == "fp8" else None
        )

    def __len__(self) -> int:
        return self.shape[0]

    @property
    def nbytes(self) -> int:
        return sum(each.nbytes for each in self.arrays if each is not None)

    def write(self, first_row: int, rows: Quantized) -> None:
        """`rows` have all of the matrix's columns."""
        layout, arrays = self.layout, self.arrays
        at = slice(first_row, first_row + len(rows.codes))
        codes = self._kept(rows.codes, 1).to(arrays.low.device)
        codes = functional.pad(codes, (0, -len(self.stored) % PADDING))
        low = low_bits(layout.bits)
        arrays.low[at] = _pack(codes & (1 << low) - 1, low)
        if arrays.high is not None:
            arrays.high[at] = _pack(codes >> low, layout.bits - low)
        sizes = layout.group, layout.group, SUPER_GROUP, SUPER_GROUP
        for target, source, size in zip(arrays[2:], rows[2:], sizes, strict=True):
            if target is not None and source is not None:
                target[at] = self._kept(source, size).view(target.dtype)

    def values(self, rows: slice | Tensor) -> Tensor:
        """Those rows in fp32, with the bits of `Quantized.values`. It never waits for a device."""
        layout, arrays = self.layout, self.arrays
        low = low_bits(layout.bits)
        codes = _unpack(arrays.low[rows], low)
        if arrays.high is not None:
            codes = codes | _unpack(arrays.high[rows], layout.bits - low) << low
        if ragged := -codes.shape[1] % layout.group:
            codes = functional.pad(codes, (0, ragged))
        codes = codes.unflatten(1, (-1, layout.group))[:, : arrays.scales.shape[1]]
        levels = codes.float() if self._levels is None else self._levels[codes.int()]
        scales = self._factors(arrays.scales, arrays.super_scales, rows)
        values = levels.sub_(layout.zero).mul_(scales)
        if arrays.offsets is not None:
            offsets = self._factors(arrays.offsets, arrays.super_offsets, rows)
            values -= offsets * scales if layout.offsets == "zero_points" else offsets
        return values.flatten(1)[:, self.lead : len(self.stored)]

    def _allocate(self, rows: int, device: torch.device) -> Arrays:
        layout, columns = self.layout, len(self.stored)

        def plane(bits: int) -> Tensor:
            size = (columns + -columns % PADDING) * bits // 8
            return torch.empty(rows, size, dtype=torch.uint8, device=device)

        def factors(size: int, dtype: torch.dtype) -> Tensor:
            count = -(-self.stored.stop // size) - self.stored.start // size
            return torch.empty(count, rows, dtype=dtype, device=device).T

        low, has_supers = low_bits(layout.bits), layout.scales == "int8"
        scale_type, is_stored = _SCALE_TYPES[layout.scales], layout.offsets == "stored"
        offset_type = scale_type if is_stored else torch.int8
        return Arrays(
            plane(low),
            plane(layout.bits - low) if layout.bits > low else None,
            factors(layout.group, scale_type),
            factors(layout.group, offset_type) if layout.offsets != "none" else None,
            factors(SUPER_GROUP, torch.float16) if has_supers else None,
            factors(SUPER_GROUP, torch.float16) if has_supers and is_stored else None,
        )

    def _kept(self, array: NDArray[Any], size: int) -> Tensor:
        """The stored part of an array that has an item for every `size` columns."""
        kept = array[:, self.stored.start // size : -(-self.stored.stop // size)]
        return torch.from_numpy(kept.copy())  # a reader's array may be read-only

    def _factors(self, stored: Tensor, supers: Tensor | None, rows: slice | Tensor) -> Tensor:
        """Scales or offsets, as fp32 [rows, groups, 1]."""
        factors, group = stored[rows].float(), self.layout.group
        if supers is not None:
            repeated = supers[rows][:, :, None].expand(-1, -1, SUPER_GROUP // group).flatten(1)
            first = self.skipped // group
            factors = factors * repeated[:, first : first + factors.shape[1]]
        return factors.contiguous()[:, :, None]


Matrix = Tensor | Packed


def slabs(rows: range, columns: int) -> Iterator[slice]:
    """Cuts a matrix's rows into pieces that are small enough to hold in fp32."""
    size = max(1, _SLAB_VALUES // columns)
    return (slice(start, min(start + size, rows.stop)) for start in rows[::size])


def _levels(layout: Layout) -> Tensor:
    if layout.codes == "fp8":
        return torch.arange(256, dtype=torch.uint8).view(torch.float8_e4m3fn).float()
    return torch.tensor(layout.levels, dtype=torch.float32)


def _pack(codes: Tensor, bits: int) -> Tensor:
    while bits < 8:
        codes, bits = codes[:, ::2] | codes[:, 1::2] << bits, 2 * bits
    return codes


def _unpack(plane: Tensor, bits: int) -> Tensor:
    if bits == 8:
        return plane
    fields = [plane >> shift & (1 << bits) - 1 for shift in range(0, 8, bits)]
    return torch.stack(fields, dim=2).flatten(1)

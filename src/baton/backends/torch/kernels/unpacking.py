"""Turns a tile of a `Packed` matrix into its values, between the load and the tensor cores.

The values are the bits of `Quantized.values`, so a product is exactly that of those values in bf16.
"""

import triton
import triton.language as tl

from baton.backends import quantized
from baton.backends.quantized import Layout
from baton.backends.torch import packed

_PADDING, _SUPER_GROUP = tl.constexpr(packed.PADDING), tl.constexpr(quantized.SUPER_GROUP)
# The fp32 whose last bit is worth 1. A code is put into its low bits, which is several times as
# quick as a GPU's conversion from an integer.
_WHOLE, _WHOLE_BITS = tl.constexpr(2.0**23), tl.constexpr(0x4B000000)
# A scale is loaded for each of this many pieces of a tile's row, even if some are in one group.
# That is four bytes or more for each thread, and Triton does not prefetch less.
_PIECES = tl.constexpr(8)
_low_bits = triton.constexpr_function(packed.low_bits)


@triton.constexpr_function
def _four_levels(layout: Layout, first: int) -> int:
    return int.from_bytes(bytes(layout.levels[first : first + 4]), "little", signed=True)


@triton.jit
def unpack_tile(
    arrays: tl.tuple,
    rows: tl.tensor,
    is_real: tl.tensor,
    start: tl.tensor,
    LAYOUT: tl.constexpr,
    ROWS: tl.constexpr,
    SKIPPED: tl.constexpr,
    COLUMNS: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tensor:
    """fp32 [rows, TILE], from the stored column `start`, which is a multiple of TILE.

    `ROWS` and `COLUMNS` are stored, and values beyond them are finite. `SKIPPED` is `Packed`'s.
    """
    LOW_BITS: tl.constexpr = _low_bits(LAYOUT.bits)
    codes = _codes(arrays.low, rows, is_real, start, LOW_BITS, COLUMNS, TILE)
    if arrays.high is not None:
        high = _codes(arrays.high, rows, is_real, start, LAYOUT.bits - LOW_BITS, COLUMNS, TILE)
        codes |= high << LOW_BITS
    if LAYOUT.codes == "fp8":  # an f16 with fewer bits and a smaller bias; sm_80 has no such type
        halves = ((codes & 0x80) << 8 | (codes & 0x7F) << 7).to(tl.uint16)
        levels = halves.to(tl.float16, bitcast=True).to(tl.float32) * 256
    else:
        if len(LAYOUT.levels):
            codes = _look_up(codes, LAYOUT)
        levels = (codes | _WHOLE_BITS).to(tl.float32, bitcast=True) - (_WHOLE + LAYOUT.zero)

    GROUP: tl.constexpr = LAYOUT.group
    tl.static_assert(TILE <= _PIECES * GROUP)
    groups = ((start + tl.arange(0, _PIECES) * (TILE // _PIECES)) // GROUP)[None, :]
    inside = is_real & (groups * GROUP < COLUMNS)
    at = groups * ROWS + rows
    super_at = (SKIPPED + groups * GROUP) // _SUPER_GROUP * ROWS + rows
    scales = _factors(arrays.scales, at, arrays.super_scales, super_at, inside)
    values = levels * _for_each_column(scales, TILE)
    if arrays.offsets is not None:
        offsets = _factors(arrays.offsets, at, arrays.super_offsets, super_at, inside)
        if LAYOUT.offsets == "zero_points":
            offsets *= scales
        values -= _for_each_column(offsets, TILE)
    return values


@triton.jit
def _codes(
    plane: tl.tensor,
    rows: tl.tensor,
    is_real: tl.tensor,
    start: tl.tensor,
    BITS: tl.constexpr,
    COLUMNS: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tensor:
    """Loads a plane's bytes, and halves each until it is one code."""
    ROW_BYTES: tl.constexpr = (COLUMNS + _PADDING - 1) // _PADDING * _PADDING * BITS // 8
    TILE_BYTES: tl.constexpr = TILE * BITS // 8
    places = (start // TILE * TILE_BYTES + tl.arange(0, TILE_BYTES))[None, :]
    at = plane + rows.to(tl.int64) * ROW_BYTES + places
    codes = tl.load(at, is_real & (places < ROW_BYTES), 0).to(tl.int32)
    for halving in tl.static_range(3):
        if 4 >> halving >= BITS:
            codes = tl.interleave(codes & (1 << (4 >> halving)) - 1, codes >> (4 >> halving))
    return codes


@triton.jit
def _look_up(codes: tl.tensor, LAYOUT: tl.constexpr) -> tl.tensor:
    """The table's sixteen bytes are four constants, so no memory is read."""
    is_first = (codes & 4) == 0
    low = tl.where(is_first, _four_levels(LAYOUT, 0), _four_levels(LAYOUT, 4))
    high = tl.where(is_first, _four_levels(LAYOUT, 8), _four_levels(LAYOUT, 12))
    return tl.where(codes < 8, low, high) >> (codes & 3) * 8 & 255


@triton.jit
def _factors(
    stored: tl.tensor, at: tl.tensor, supers: tl.tensor, super_at: tl.tensor, inside: tl.tensor
) -> tl.tensor:
    factors = tl.load(stored + at, inside, 0).to(tl.float32)
    if supers is not None:
        factors *= tl.load(supers + super_at, inside, 0).to(tl.float32)
    return factors


@triton.jit
def _for_each_column(factors: tl.tensor, TILE: tl.constexpr) -> tl.tensor:
    ROWS: tl.constexpr = factors.shape[0]
    return tl.broadcast_to(factors[:, :, None], ROWS, _PIECES, TILE // _PIECES).reshape(ROWS, TILE)

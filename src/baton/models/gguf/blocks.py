"""Repacks ggml's block types into `Quantized`, without loss.

A block is a struct in ggml-common.h, and each type below lists that struct's fields in order.
`d` multiplies the scales, or is the scale, and `m` does the same for the offsets.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from baton.backends.quantized import F16, Layout, Quantized
from baton.models.weights.quantized import mxfp4

Array = NDArray[Any]
Fields = tuple[Array | None, ...]  # those of `Quantized` after the layout, for each block

_IQ4_VALUES = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
_IQ4_LEVELS = tuple(value + 128 for value in _IQ4_VALUES)


class BlockType(NamedTuple):
    layout: Layout
    fields: dict[str, int]  # each field's bytes
    unpack: Callable[..., Fields]  # takes the fields by name, each as [blocks, bytes]

    def repack(self, rows: NDArray[np.uint8]) -> Quantized:
        ends = np.cumsum(list(self.fields.values()))
        columns = np.split(rows.reshape(-1, ends[-1]), ends[:-1], axis=1)
        unpacked = self.unpack(**dict(zip(self.fields, columns, strict=True)))
        by_row: list[Any] = [
            None if field is None else np.ascontiguousarray(field).reshape(len(rows), -1)
            for field in unpacked
        ]
        return Quantized(self.layout, *by_row)


def _spread(packed: Array, bits: int, run: int) -> Array:
    """Unpacks each `run` of bytes: the lowest `bits` of all of them come first, then the next."""
    runs = np.ascontiguousarray(packed).reshape(-1, run)
    spread = np.empty((len(runs), 8 // bits, run), np.uint8)
    for place in range(8 // bits):
        spread[:, place] = (runs >> place * bits) & (1 << bits) - 1
    return spread.reshape(len(packed), -1)


def _f16(field: Array) -> Array:
    return np.ascontiguousarray(field).view("<f2")


def _legacy(d: Array, low: Array, m: Array | None = None, high: Array | None = None) -> Fields:
    """Q4_0, Q4_1, Q5_0, Q5_1 and IQ4_NL. Their `m` is added, and a layout's offset subtracted."""
    codes = _spread(low, 4, 16)
    if high is not None:
        codes |= np.unpackbits(high, axis=1, bitorder="little") << 4
    return codes, _f16(d), None if m is None else -_f16(m)


def _q8_0(d: Array, signed: Array) -> Fields:
    return signed ^ 0x80, _f16(d)


def _q2_k(scales: Array, low: Array, d: Array, m: Array) -> Fields:
    return _spread(low, 2, 32), _signed(scales & 15), _signed(scales >> 4), _f16(d), _f16(m)


def _q3_k(high: Array, low: Array, scales: Array, d: Array) -> Fields:
    codes = _spread(low, 2, 32) | _spread(high, 1, 32) << 2
    six_bits = _spread(scales[:, :8], 4, 8) | _spread(scales[:, 8:], 2, 4) << 4
    return codes, _signed(six_bits) - 32, None, _f16(d)


def _q4_k(d: Array, m: Array, scales: Array, low: Array, high: Array | None = None) -> Fields:
    """Also Q5_K. Of the 6-bit scales, the first four have a byte each, as do their offsets.

    The last four have a nibble each, and the top two bits of the first four's bytes.
    """
    codes = _spread(low, 4, 32)
    if high is not None:
        codes |= _spread(high, 1, 32) << 4
    first = scales[:, :8].reshape(-1, 2, 4)
    last = _spread(scales[:, 8:], 4, 4).reshape(-1, 2, 4) | first >> 6 << 4
    both = _signed(np.concatenate([first & 63, last], axis=2))
    return codes, both[:, 0], both[:, 1], _f16(d), _f16(m)


def _q6_k(low: Array, high: Array, scales: Array, d: Array) -> Fields:
    return _spread(low, 4, 64) | _spread(high, 2, 32) << 4, _signed(scales), None, _f16(d)


def _iq4_xs(d: Array, scales_high: Array, scales_low: Array, low: Array) -> Fields:
    six_bits = _spread(scales_low, 4, 1) | _spread(scales_high, 2, 1) << 4
    return _spread(low, 4, 16), _signed(six_bits) - 32, None, _f16(d)


def _mxfp4(exponent: Array, low: Array) -> Fields:
    return _spread(low, 4, 16), mxfp4.scales_of(exponent)


def _signed(values: Array) -> Array:
    return values.view(np.int8)


BLOCK_TYPES = {
    "F16": BlockType(F16, {"value": 2}, lambda value: (_f16(value),)),
    "Q8_0": BlockType(Layout("int", 8, 32, "f16", zero=128), {"d": 2, "signed": 32}, _q8_0),
    "Q4_0": BlockType(Layout("int", 4, 32, "f16", zero=8), {"d": 2, "low": 16}, _legacy),
    "Q4_1": BlockType(Layout("int", 4, 32, "f16", "stored"), {"d": 2, "m": 2, "low": 16}, _legacy),
    "Q5_0": BlockType(
        Layout("int", 5, 32, "f16", zero=16), {"d": 2, "high": 4, "low": 16}, _legacy
    ),
    "Q5_1": BlockType(
        Layout("int", 5, 32, "f16", "stored"), {"d": 2, "m": 2, "high": 4, "low": 16}, _legacy
    ),
    "Q2_K": BlockType(
        Layout("int", 2, 16, "int8", "stored"), {"scales": 16, "low": 64, "d": 2, "m": 2}, _q2_k
    ),
    "Q3_K": BlockType(
        Layout("int", 3, 16, "int8", zero=4), {"high": 32, "low": 64, "scales": 12, "d": 2}, _q3_k
    ),
    "Q4_K": BlockType(
        Layout("int", 4, 32, "int8", "stored"), {"d": 2, "m": 2, "scales": 12, "low": 128}, _q4_k
    ),
    "Q5_K": BlockType(
        Layout("int", 5, 32, "int8", "stored"),
        {"d": 2, "m": 2, "scales": 12, "high": 32, "low": 128},
        _q4_k,
    ),
    "Q6_K": BlockType(
        Layout("int", 6, 16, "int8", zero=32), {"low": 128, "high": 64, "scales": 16, "d": 2}, _q6_k
    ),
    "IQ4_NL": BlockType(
        Layout("int", 4, 32, "f16", zero=128, levels=_IQ4_LEVELS), {"d": 2, "low": 16}, _legacy
    ),
    "IQ4_XS": BlockType(
        Layout("int", 4, 32, "int8", zero=128, levels=_IQ4_LEVELS),
        {"d": 2, "scales_high": 2, "scales_low": 4, "low": 128},
        _iq4_xs,
    ),
    "MXFP4": BlockType(mxfp4.MXFP4, {"exponent": 1, "low": 16}, _mxfp4),
}

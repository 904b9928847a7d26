"""Unpacks codes that follow one another in 32-bit words, from the lowest bit up."""

from typing import Any

import numpy as np
from numpy.typing import NDArray


def unpack(words: NDArray[Any], bits: int) -> NDArray[np.uint8]:
    """Unpacks each row of a matrix. A code may straddle two words."""
    rows, count = len(words), words.shape[1] * 32 // bits
    data = np.ascontiguousarray(words).view(np.uint8)
    if bits == 8:
        return data.copy()
    if bits == 4:  # the usual width, so it has a quicker way
        wide = data.astype("<u2")
        return np.asarray((wide | wide << 4) & 0x0F0F).view(np.uint8)
    if spare := -data.shape[1] % bits:
        data = np.pad(data, [(0, 0), (0, spare)])
    data = data.reshape(-1, bits)  # this many bytes hold 8 codes
    codes = np.empty((len(data), 8), np.uint8)
    for index in range(8):
        byte, shift = divmod(index * bits, 8)
        codes[:, index] = data[:, byte] >> shift
        if shift + bits > 8:
            codes[:, index] |= data[:, byte + 1] << 8 - shift
    codes &= (1 << bits) - 1
    return codes.reshape(rows, -1)[:, :count]


def covering(bits: int, start: int, stop: int) -> tuple[slice, slice]:
    """The words that hold a range of a row's codes, and the range's place among their codes."""
    first = start // 32  # 32 codes fill whole words
    return slice(first * bits, -(-stop // 32) * bits), slice(start - 32 * first, stop - 32 * first)


def repeated(code: int, bits: int) -> bytes:
    """One code, packed 8 times."""
    return sum(code << index * bits for index in range(8)).to_bytes(bits, "little")

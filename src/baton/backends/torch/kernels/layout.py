"""What the kernels take for granted about memory."""

import triton.language as tl
from torch import Tensor

from baton.protocol.model import PAGE_TOKENS

PAGE = tl.constexpr(PAGE_TOKENS)


def padded(size: int) -> int:
    """A tile's sides are powers of two."""
    return 1 << (size - 1).bit_length()


def strided(heads: Tensor) -> tuple[Tensor, int, int]:
    """Heads to be read, and how far apart their rows and they themselves are."""
    row, head, element = heads.stride()
    if element == 1:
        return heads, row, head
    return heads.contiguous(), heads.shape[1] * heads.shape[2], heads.shape[2]


def page_strides(key_pages: Tensor, value_pages: Tensor) -> tuple[int, ...]:
    """Between pages, heads and tokens."""
    strides = key_pages.stride()
    assert strides == value_pages.stride()
    assert strides[3] == 1
    return strides[:3]

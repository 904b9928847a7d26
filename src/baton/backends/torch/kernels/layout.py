"""What the kernels take for granted about memory and the GPU."""

import functools

import torch
import triton.language as tl
from torch import Tensor

from baton.backends.torch.pages import codes_and_scales
from baton.protocol.model import PAGE_TOKENS

PAGE = tl.constexpr(PAGE_TOKENS)
# The shared memory that one program may have, by compute capability. Other cards have the least.
_SHARED_KB = {80: 163, 90: 227, 100: 227, 103: 227}
_LEAST_SHARED_KB = 99


def padded(size: int) -> int:
    """A tile's sides are powers of two."""
    return 1 << (size - 1).bit_length()


def page_arguments(key_pages: Tensor, value_pages: Tensor) -> tuple[Tensor | int | None, ...]:
    """Keys and their scales, values and theirs, and the strides between pages, heads and tokens.

    The scales' strides between pages and heads are a quarter of the codes'.
    """
    keys, values = codes_and_scales(key_pages), codes_and_scales(value_pages)
    strides = keys[0].stride()
    assert strides == values[0].stride()
    assert strides[3] == 1
    return *keys, *values, *strides[:3]


def capability() -> int:
    """The current GPU's compute capability. The interpreter stands in for an H100."""
    major, minor = torch.cuda.get_device_capability() if torch.cuda.is_available() else (9, 0)
    return 10 * major + minor


@functools.cache
def shared_bytes() -> int:
    return _SHARED_KB.get(capability(), _LEAST_SHARED_KB) << 10


@functools.cache
def multiprocessors(device: torch.device) -> int:
    if device.type != "cuda":
        return 1
    return int(torch.cuda.get_device_properties(device).multi_processor_count)

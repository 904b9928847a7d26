"""How a device holds a head's keys or values in a page.

In bf16 they are [PAGE_TOKENS, dim]. In int8 they have the shape [PAGE_TOKENS, dim + 4], but the
bytes are [PAGE_TOKENS, dim] codes and then an fp32 scale for each token.

An int8 key is stored after a Hadamard transform, which spreads its few large channels over all of
them. Queries get the transform too, divided by its size, so that scores stay what they were.
"""

import torch
from torch import Tensor

from baton.protocol.model import PAGE_TOKENS

LARGEST_CODE = 127
LEAST_PEAK = 1e-30  # so that a head of zeros has a scale that can be divided by


def codes_and_scales(pages: Tensor) -> tuple[Tensor, Tensor | None]:
    """Views of [..., PAGE_TOKENS, dim] and [..., PAGE_TOKENS]. Only int8 pages have scales."""
    if pages.dtype != torch.int8:
        return pages, None
    flat, scale_bytes = pages.flatten(-2), 4 * PAGE_TOKENS
    codes = flat[..., :-scale_bytes].unflatten(-1, (PAGE_TOKENS, -1))
    return codes, flat[..., -scale_bytes:].view(torch.float32)


def hadamard_size(dim: int) -> int:
    """Each run of this many channels is transformed alone: the largest power of two in `dim`."""
    return dim & -dim

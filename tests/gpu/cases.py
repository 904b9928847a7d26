"""Arguments for the kernels, laid out as the decoder lays them out."""

import torch

from baton.protocol.model import PAGE_TOKENS
from baton.protocol.pages import pages_for
from tests.support.steps import device_step


def normal(device, *shape, seed=0, dtype=torch.bfloat16):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(device, dtype)


def projected(device, rows, heads, kv_heads, dim, dtype=torch.bfloat16):
    """Queries, keys and values, as views of one matrix."""
    qkv = normal(device, rows, heads + 2 * kv_heads, dim, dtype=dtype)
    return qkv.split([heads, kv_heads, kv_heads], dim=1)


def paged(device, sequences, kv_heads, dim):
    """A step of (rows, length) sequences on shuffled pages. What is not their KV is NaN."""
    count = sum(pages_for(length) for _, length in sequences)
    free = (torch.randperm(count, generator=torch.Generator().manual_seed(0)) + 1).tolist()
    kv = normal(device, 2, count + 1, kv_heads, PAGE_TOKENS, dim, seed=1)
    kv[:, 0] = torch.nan
    pieces = []
    for rows, length in sequences:
        pages = [free.pop() for _ in range(pages_for(length))]
        kv[:, pages[-1], :, (length - 1) % PAGE_TOKENS + 1 :] = torch.nan
        pieces.append(([0] * rows, length - rows, pages, 1))
    return *kv.unbind(), device_step(pieces, device)

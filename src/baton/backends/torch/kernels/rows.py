"""The kernels that treat each row by itself. Each reads and writes its data once."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from baton.backends.torch.kernels.layout import PAGE, padded, page_strides, strided
from baton.backends.torch.step import Step

_COLUMNS = 1024  # 16 bytes for each thread of four warps


def rms_norm(x: Tensor, scale: Tensor, epsilon: float) -> Tensor:
    x = x.contiguous()
    out, (rows, width) = torch.empty_like(x), x.shape
    tile = padded(width)
    if rows:
        _rms_norm[(rows,)](x, scale, out, epsilon, width, tile, num_warps=4 if tile < 4096 else 8)
    return out


@triton.jit
def _rms_norm(
    x: tl.tensor,
    scale: tl.tensor,
    out: tl.tensor,
    epsilon: tl.tensor,
    WIDTH: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    columns = tl.arange(0, TILE)
    at, inside = tl.program_id(0).to(tl.int64) * WIDTH + columns, columns < WIDTH
    row = tl.load(x + at, inside, 0.0).to(tl.float32)
    factors = tl.load(scale + columns, inside, 0.0).to(tl.float32)
    tl.store(out + at, row * tl.rsqrt(tl.sum(row * row) / WIDTH + epsilon) * factors, inside)


def silu_mul(both: Tensor) -> Tensor:
    rows, width = both.shape[0], both.shape[1] // 2
    out = both.new_empty((rows, width))
    if rows:
        _silu_mul[rows, -(-width // _COLUMNS)](both.contiguous(), out, width, _COLUMNS)
    return out


@triton.jit
def _silu_mul(both: tl.tensor, out: tl.tensor, WIDTH: tl.constexpr, TILE: tl.constexpr) -> None:
    start = tl.program_id(0).to(tl.int64) * WIDTH
    columns = tl.program_id(1) * TILE + tl.arange(0, TILE)
    inside = columns < WIDTH
    gate = tl.load(both + 2 * start + columns, inside, 0.0).to(tl.float32)
    up = tl.load(both + 2 * start + WIDTH + columns, inside, 0.0).to(tl.float32)
    tl.store(out + start + columns, gate * tl.sigmoid(gate) * up, inside)


def rotate(
    queries: Tensor,
    keys: Tensor,
    turns: Tensor,
    norms: tuple[Tensor, Tensor, float] | None = None,
) -> None:
    (rows, heads, dim), kv_heads = queries.shape, keys.shape[1]
    assert queries.stride()[1:] == (dim, 1) or heads == 1
    assert keys.stride()[1:] == (dim, 1) or kv_heads == 1
    _rotate[(rows,)](
        queries,
        queries.stride(0),
        keys,
        keys.stride(0),
        turns.contiguous(),
        *(norms or (None, None, 0.0)),
        heads,
        padded(heads),
        kv_heads,
        padded(kv_heads),
        dim // 2,
        padded(dim // 2),
    )


@triton.jit
def _rotate(
    queries: tl.tensor,
    query_row: tl.tensor,
    keys: tl.tensor,
    key_row: tl.tensor,
    turns: tl.tensor,
    query_scale: tl.tensor,
    key_scale: tl.tensor,
    epsilon: tl.tensor,
    HEADS: tl.constexpr,
    HEAD_TILE: tl.constexpr,
    KV_HEADS: tl.constexpr,
    KV_HEAD_TILE: tl.constexpr,
    HALF: tl.constexpr,
    HALF_TILE: tl.constexpr,
) -> None:
    row, pairs = tl.program_id(0).to(tl.int64), tl.arange(0, HALF_TILE)[None, :]
    cos = tl.load(turns + 2 * row * HALF + pairs, pairs < HALF, 0.0)
    sin = tl.load(turns + (2 * row + 1) * HALF + pairs, pairs < HALF, 0.0)
    _turn(queries + row * query_row, query_scale, epsilon, cos, sin, HEADS, HEAD_TILE, HALF)
    _turn(keys + row * key_row, key_scale, epsilon, cos, sin, KV_HEADS, KV_HEAD_TILE, HALF)


@triton.jit
def _turn(
    row: tl.tensor,
    scale: tl.tensor,
    epsilon: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    HEADS: tl.constexpr,
    HEAD_TILE: tl.constexpr,
    HALF: tl.constexpr,
) -> None:
    heads, pairs = tl.arange(0, HEAD_TILE)[:, None], tl.arange(0, cos.shape[1])[None, :]
    at, inside = row + heads * 2 * HALF + pairs, (heads < HEADS) & (pairs < HALF)
    low = tl.load(at, inside, 0.0).to(tl.float32)
    high = tl.load(at + HALF, inside, 0.0).to(tl.float32)
    if scale is not None:
        factor = tl.rsqrt(tl.sum(low * low + high * high, 1) / (2 * HALF) + epsilon)[:, None]
        low *= factor * tl.load(scale + pairs, pairs < HALF, 0.0).to(tl.float32)
        high *= factor * tl.load(scale + HALF + pairs, pairs < HALF, 0.0).to(tl.float32)
    # In a small tile several warps hold one element, and all must have read it before it changes.
    tl.debug_barrier()
    tl.store(at, low * cos - high * sin, inside)
    tl.store(at + HALF, high * cos + low * sin, inside)


def write_kv(
    keys: Tensor, values: Tensor, key_pages: Tensor, value_pages: Tensor, step: Step
) -> None:
    rows, heads, dim = keys.shape
    _write_kv[(rows,)](
        *strided(keys),
        *strided(values),
        key_pages,
        value_pages,
        step.slots,
        *page_strides(key_pages, value_pages),
        heads,
        padded(heads),
        dim,
        padded(dim),
    )


@triton.jit
def _write_kv(
    keys: tl.tensor,
    key_row: tl.tensor,
    key_head: tl.tensor,
    values: tl.tensor,
    value_row: tl.tensor,
    value_head: tl.tensor,
    key_pages: tl.tensor,
    value_pages: tl.tensor,
    slots: tl.tensor,
    PAGE_STRIDE: tl.constexpr,
    HEAD_STRIDE: tl.constexpr,
    TOKEN_STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    HEAD_TILE: tl.constexpr,
    DIM: tl.constexpr,
    DIM_TILE: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    heads, dims = tl.arange(0, HEAD_TILE)[:, None], tl.arange(0, DIM_TILE)[None, :]
    inside = (heads < HEADS) & (dims < DIM)
    slot = tl.load(slots + row).to(tl.int64)
    at = slot // PAGE * PAGE_STRIDE + slot % PAGE * TOKEN_STRIDE + heads * HEAD_STRIDE + dims
    key = tl.load(keys + row * key_row + heads * key_head + dims, inside)
    value = tl.load(values + row * value_row + heads * value_head + dims, inside)
    tl.store(key_pages + at, key, inside)
    tl.store(value_pages + at, value, inside)

"""The kernels that treat each row by itself. Each reads and writes its data once."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from baton.backends.torch.kernels.layout import PAGE, padded, page_strides
from baton.backends.torch.step import Step

_COLUMNS = 1024  # 16 bytes for each thread of four warps
_HEADS = 8  # for each program, whatever a rank's share, so that a head's norm sums in one order
_PARTS_AT_ONCE = tl.constexpr(8)


def add_parts(total: Tensor, parts: Tensor) -> None:
    rows, width = total.shape
    assert total.is_contiguous()
    if rows:
        grid = rows, -(-width // _COLUMNS)
        _add_parts[grid](total, parts.contiguous(), len(parts), width, _COLUMNS)


@triton.jit(do_not_specialize=["count"])
def _add_parts(
    total: tl.tensor, parts: tl.tensor, count: tl.tensor, WIDTH: tl.constexpr, TILE: tl.constexpr
) -> None:
    _added(total, parts, count, tl.program_id(1) * TILE + tl.arange(0, TILE), WIDTH)


@triton.jit
def _added(
    total: tl.tensor, parts: tl.tensor, count: tl.tensor, columns: tl.tensor, WIDTH: tl.constexpr
) -> tl.tensor:
    """Adds the parts to the program's row of `total`, and returns what it has stored there."""
    row, inside = tl.program_id(0).to(tl.int64), columns < WIDTH
    before = tl.load(total + row * WIDTH + columns, inside, 0.0)
    sums = tl.zeros(columns.shape, tl.float32)
    for first in range(0, count, _PARTS_AT_ONCE):
        for offset in tl.static_range(_PARTS_AT_ONCE):
            at = ((first + offset) * tl.num_programs(0) + row) * WIDTH + columns
            sums += tl.load(parts + at, inside & (first + offset < count), 0.0).to(tl.float32)
    after = (before.to(tl.float32) + sums).to(before.dtype)
    # In a small tile several warps hold one element, and all must have read it before it changes.
    tl.debug_barrier()
    tl.store(total + row * WIDTH + columns, after, inside & (count > 0))
    return after


def rms_norm(x: Tensor, scale: Tensor, epsilon: float, parts: Tensor | None = None) -> Tensor:
    assert parts is None or x.is_contiguous()
    x = x.contiguous()
    out, (rows, width) = torch.empty_like(x), x.shape
    tile = padded(width)
    if rows:
        _rms_norm[(rows,)](
            x,
            *((x, 0) if parts is None else (parts.contiguous(), len(parts))),
            scale,
            out,
            epsilon,
            width,
            tile,
            num_warps=min(16, max(4, tile // 256)),
            enable_fp_fusion=False,
        )
    return out


@triton.jit(do_not_specialize=["count"])
def _rms_norm(
    x: tl.tensor,
    parts: tl.tensor,
    count: tl.tensor,
    scale: tl.tensor,
    out: tl.tensor,
    epsilon: tl.tensor,
    WIDTH: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    columns = tl.arange(0, TILE)
    factors = tl.load(scale + columns, columns < WIDTH, 0.0).to(tl.float32)
    row = _added(x, parts, count, columns, WIDTH).to(tl.float32)
    normed = row * tl.rsqrt(tl.sum(row * row) / WIDTH + epsilon) * factors
    tl.store(out + tl.program_id(0).to(tl.int64) * WIDTH + columns, normed, columns < WIDTH)


def rotate_and_store(
    qkv: Tensor,
    key_pages: Tensor,
    value_pages: Tensor,
    step: Step,
    turns: Tensor | None = None,
    norms: tuple[Tensor, Tensor, float] | None = None,
) -> Tensor:
    (rows, all_heads, dim), kv_heads = qkv.shape, key_pages.shape[1]
    queries = qkv.new_empty((rows, all_heads - 2 * kv_heads, dim))
    _rotate_and_store[rows, -(-all_heads // _HEADS)](
        qkv.contiguous(),
        queries,
        key_pages,
        value_pages,
        step.slots,
        turns,
        *(norms or (None, None, 0.0)),
        *page_strides(key_pages, value_pages),
        queries.shape[1],
        kv_heads,
        _HEADS,
        dim // 2,
        padded(dim // 2),
        num_warps=2,
        enable_fp_fusion=False,
    )
    return queries


@triton.jit
def _rotate_and_store(
    qkv: tl.tensor,
    queries: tl.tensor,
    key_pages: tl.tensor,
    value_pages: tl.tensor,
    slots: tl.tensor,
    turns: tl.tensor,
    query_scale: tl.tensor,
    key_scale: tl.tensor,
    epsilon: tl.tensor,
    PAGE_STRIDE: tl.constexpr,
    HEAD_STRIDE: tl.constexpr,
    TOKEN_STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HEAD_TILE: tl.constexpr,
    HALF: tl.constexpr,
    HALF_TILE: tl.constexpr,
) -> None:
    """The grid is (rows, tiles of heads). A head is rotated in pairs, of a low and a high half."""
    row, pairs = tl.program_id(0).to(tl.int64), tl.arange(0, HALF_TILE)[None, :]
    heads = (tl.program_id(1) * HEAD_TILE + tl.arange(0, HEAD_TILE))[:, None]
    is_query, is_value = heads < HEADS, heads >= HEADS + KV_HEADS
    inside = (heads < HEADS + 2 * KV_HEADS) & (pairs < HALF)
    at = qkv + (row * (HEADS + 2 * KV_HEADS) + heads) * (2 * HALF) + pairs
    plain_low = tl.load(at, inside, 0.0).to(tl.float32)
    plain_high = tl.load(at + HALF, inside, 0.0).to(tl.float32)
    low, high = plain_low, plain_high
    if query_scale is not None:
        factor = tl.rsqrt(tl.sum(low * low + high * high, 1) / (2 * HALF) + epsilon)[:, None]
        low *= factor * _either(is_query, query_scale + pairs, key_scale + pairs, pairs < HALF)
        upper = pairs + HALF
        high *= factor * _either(is_query, query_scale + upper, key_scale + upper, pairs < HALF)
    if turns is not None:
        cos = tl.load(turns + 2 * row * HALF + pairs, pairs < HALF, 0.0)
        sin = tl.load(turns + (2 * row + 1) * HALF + pairs, pairs < HALF, 0.0)
        low, high = low * cos - high * sin, high * cos + low * sin

    at = queries + (row * HEADS + heads) * (2 * HALF) + pairs
    _store_halves(at, low, high, inside & is_query, HALF)
    slot = tl.load(slots + row).to(tl.int64)
    inside &= slot >= 0
    at = slot // PAGE * PAGE_STRIDE + slot % PAGE * TOKEN_STRIDE + (heads - HEADS) * HEAD_STRIDE
    _store_halves(key_pages + at + pairs, low, high, inside & ~(is_query | is_value), HALF)
    at -= KV_HEADS * HEAD_STRIDE
    _store_halves(value_pages + at + pairs, plain_low, plain_high, inside & is_value, HALF)


@triton.jit
def _either(is_first: tl.tensor, first: tl.tensor, second: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return tl.where(is_first, tl.load(first, mask, 0.0), tl.load(second, mask, 0.0)).to(tl.float32)


@triton.jit
def _store_halves(
    at: tl.tensor, low: tl.tensor, high: tl.tensor, mask: tl.tensor, HALF: tl.constexpr
) -> None:
    tl.store(at, low, mask)
    tl.store(at + HALF, high, mask)

"""The kernels that treat each row by itself. Each reads and writes its data once."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from baton.backends.ops import Activation
from baton.backends.torch import pages
from baton.backends.torch.kernels.layout import PAGE, padded, page_arguments
from baton.backends.torch.kernels.linear import activate
from baton.backends.torch.reference import Norms
from baton.backends.torch.step import Step

_COLUMNS = 1024  # 16 bytes for each thread of four warps
_HEADS = 8  # for each program, whatever a rank's share, so that a head's norm sums in one order
_PARTS_AT_ONCE = tl.constexpr(8)
_LARGEST_CODE, _LEAST_PEAK = tl.constexpr(float(pages.LARGEST_CODE)), tl.constexpr(pages.LEAST_PEAK)
_ROUNDER = tl.constexpr(1.5 * 2**23)  # an fp32 of this size has no fraction, so adding it rounds


def add_parts(total: Tensor, parts: Tensor, factor: float = 1.0) -> None:
    rows, width = total.shape
    assert total.is_contiguous()
    if rows:
        grid = rows, -(-width // _COLUMNS)
        _add_parts[grid](
            total,
            parts.contiguous(),
            len(parts),
            float(factor),
            width,
            _COLUMNS,
            enable_fp_fusion=False,
        )


@triton.jit(do_not_specialize=["count"])
def _add_parts(
    total: tl.tensor,
    parts: tl.tensor,
    count: tl.tensor,
    FACTOR: tl.constexpr,
    WIDTH: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    _added(total, parts, count, tl.program_id(1) * TILE + tl.arange(0, TILE), WIDTH, FACTOR)


@triton.jit
def _added(
    total: tl.tensor,
    parts: tl.tensor,
    count: tl.tensor,
    columns: tl.tensor,
    WIDTH: tl.constexpr,
    FACTOR: tl.constexpr,
) -> tl.tensor:
    """Adds the parts to the program's row of `total`, and returns what it has stored there."""
    row, inside = tl.program_id(0).to(tl.int64), columns < WIDTH
    before = tl.load(total + row * WIDTH + columns, inside, 0.0)
    sums = tl.zeros(columns.shape, tl.float32)
    for first in range(0, count, _PARTS_AT_ONCE):
        for offset in tl.static_range(_PARTS_AT_ONCE):
            at = ((first + offset) * tl.num_programs(0) + row) * WIDTH + columns
            sums += tl.load(parts + at, inside & (first + offset < count), 0.0).to(tl.float32)
    if FACTOR != 1:
        sums *= FACTOR
    after = (before.to(tl.float32) + sums).to(before.dtype)
    # In a small tile several warps hold one element, and all must have read it before it changes.
    tl.debug_barrier()
    tl.store(total + row * WIDTH + columns, after, inside & (count > 0))
    return after


def gate(
    x: Tensor, gates: Tensor, activation: Activation, dtype: torch.dtype | None = None
) -> Tensor:
    out, (rows, width) = x.new_empty(x.shape, dtype=dtype), x.shape
    x, gates = (each if each.stride(1) == 1 else each.contiguous() for each in (x, gates))
    if rows:
        _gate[rows, -(-width // _COLUMNS)](
            x,
            gates,
            out,
            x.stride(0),
            gates.stride(0),
            activation,
            gates.shape[1],
            width,
            _COLUMNS,
            enable_fp_fusion=False,
        )
    return out


@triton.jit
def _gate(
    x: tl.tensor,
    gates: tl.tensor,
    out: tl.tensor,
    X_STRIDE: tl.constexpr,
    GATES_STRIDE: tl.constexpr,
    ACTIVATION: tl.constexpr,
    GATES: tl.constexpr,
    WIDTH: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * TILE + tl.arange(0, TILE)
    inside = columns < WIDTH
    own = tl.load(gates + row * GATES_STRIDE + columns % GATES, inside, 0.0).to(tl.float32)
    values = tl.load(x + row * X_STRIDE + columns, inside, 0.0).to(tl.float32)
    tl.store(out + row * WIDTH + columns, activate(own, values, ACTIVATION), inside)


def rms_norm(
    x: Tensor, scale: Tensor | None, epsilon: float, parts: Tensor | None = None
) -> Tensor:
    return _launch_norm(x, scale, None, epsilon, parts, centres=False)


def layer_norm(
    x: Tensor, scale: Tensor, bias: Tensor | None, epsilon: float, parts: Tensor | None = None
) -> Tensor:
    return _launch_norm(x, scale, bias, epsilon, parts, centres=True)


def _launch_norm(
    x: Tensor,
    scale: Tensor | None,
    bias: Tensor | None,
    epsilon: float,
    parts: Tensor | None,
    *,
    centres: bool,
) -> Tensor:
    assert parts is None or x.is_contiguous()
    x = x.contiguous()
    out, (rows, width) = torch.empty_like(x), x.shape
    tile = padded(width)
    if rows:
        _norm[(rows,)](
            x,
            *((x, 0) if parts is None else (parts.contiguous(), len(parts))),
            scale,
            bias,
            out,
            epsilon,
            centres,
            width,
            tile,
            num_warps=min(16, max(4, tile // 256)),
            enable_fp_fusion=False,
        )
    return out


@triton.jit(do_not_specialize=["count"])
def _norm(
    x: tl.tensor,
    parts: tl.tensor,
    count: tl.tensor,
    scale: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    epsilon: tl.tensor,
    CENTRES: tl.constexpr,
    WIDTH: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    columns = tl.arange(0, TILE)
    factors = (
        1.0 if scale is None else tl.load(scale + columns, columns < WIDTH, 0.0).to(tl.float32)
    )
    row = _added(x, parts, count, columns, WIDTH, 1).to(tl.float32)
    if CENTRES:
        row = tl.where(columns < WIDTH, row - tl.sum(row) / WIDTH, 0.0)
    normed = row * tl.rsqrt(tl.sum(row * row) / WIDTH + epsilon) * factors
    if bias is not None:
        normed += tl.load(bias + columns, columns < WIDTH, 0.0).to(tl.float32)
    tl.store(out + tl.program_id(0).to(tl.int64) * WIDTH + columns, normed, columns < WIDTH)


def rotate_and_store(
    qkv: Tensor,
    key_pages: Tensor,
    value_pages: Tensor,
    step: Step,
    turns: Tensor | None = None,
    norms: Norms | None = None,
    table: int = 0,
    has_kv: bool = True,
) -> Tensor:
    (rows, all_heads, dim), kv_heads = qkv.shape, key_pages.shape[1] * has_kv
    queries = qkv.new_empty((rows, all_heads - 2 * kv_heads, dim))
    _rotate_and_store[rows, -(-all_heads // _HEADS)](
        qkv.contiguous(),
        queries,
        step.slots[table],
        turns,
        0 if turns is None else turns.shape[1],
        *(norms or (None, None, 0.0, False)),
        *page_arguments(key_pages, value_pages),
        queries.shape[1],
        kv_heads,
        _HEADS,
        dim,
        padded(dim),
        pages.hadamard_size(dim).bit_length() - 1,
        num_warps=4,
        enable_fp_fusion=False,
    )
    return queries


@triton.jit(do_not_specialize_on_alignment=["slots"])
def _rotate_and_store(
    qkv: tl.tensor,
    queries: tl.tensor,
    slots: tl.tensor,
    turns: tl.tensor,
    TURNED: tl.constexpr,
    query_norm: tl.tensor,
    key_norm: tl.tensor,
    epsilon: tl.tensor,
    NORMS_VALUES: tl.constexpr,
    key_pages: tl.tensor,
    key_scales: tl.tensor,
    value_pages: tl.tensor,
    value_scales: tl.tensor,
    PAGE_STRIDE: tl.constexpr,
    HEAD_STRIDE: tl.constexpr,
    TOKEN_STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HEAD_TILE: tl.constexpr,
    DIM: tl.constexpr,
    DIM_TILE: tl.constexpr,
    HADAMARD_LEVELS: tl.constexpr,
) -> None:
    """The grid is (rows, tiles of heads). A channel turns with the one `HALF` away."""
    HALF: tl.constexpr = TURNED // 2
    row, dims = tl.program_id(0).to(tl.int64), tl.arange(0, DIM_TILE)[None, :]
    heads = (tl.program_id(1) * HEAD_TILE + tl.arange(0, HEAD_TILE))[:, None]
    is_query, is_value = heads < HEADS, heads >= HEADS + KV_HEADS
    is_head, inside = heads < HEADS + 2 * KV_HEADS, dims < DIM
    at = qkv + (row * (HEADS + 2 * KV_HEADS) + heads) * DIM + dims
    plain = tl.load(at, is_head & inside, 0.0).to(tl.float32)
    x = plain
    if query_norm is not None:
        factors = tl.load(query_norm + dims, inside, 0.0)
        if key_norm is not None:
            factors = tl.where(is_query, factors, tl.load(key_norm + dims, inside, 0.0))
        inverse = tl.rsqrt(tl.sum(x * x, 1) / DIM + epsilon)[:, None]
        x *= inverse * factors.to(tl.float32)
        if key_norm is None:
            x = tl.where(is_query, x, plain)
        if NORMS_VALUES:
            plain *= inverse
    if turns is not None:
        cos = tl.load(turns + row * TURNED + dims % HALF, dims < TURNED, 1.0)
        sin = tl.load(turns + row * TURNED + HALF + dims % HALF, dims < TURNED, 0.0)
        x = x * cos + _channels(x, (dims + HALF) % TURNED) * tl.where(dims < HALF, -sin, sin)
    if key_scales is not None:
        for level in tl.static_range(HADAMARD_LEVELS):
            x = _channels(x, dims ^ 1 << level) + tl.where((dims >> level & 1) == 0, x, -x)
        x *= tl.where(is_query, 1 / (1 << HADAMARD_LEVELS), 1.0)
    tl.store(queries + (row * HEADS + heads) * DIM + dims, x, is_query & inside)
    if KV_HEADS == 0:
        return

    x, slot = tl.where(is_value, plain, x), tl.load(slots + row).to(tl.int64)
    is_key, is_value = ~(is_query | is_value) & (slot >= 0), is_value & is_head & (slot >= 0)
    head_at = slot // PAGE * PAGE_STRIDE + (heads - HEADS) % KV_HEADS * HEAD_STRIDE
    if key_scales is not None:
        scales = tl.div_rn(tl.maximum(tl.max(tl.abs(x), 1), _LEAST_PEAK), _LARGEST_CODE)[:, None]
        x = tl.div_rn(x, tl.broadcast_to(scales, x.shape)) + _ROUNDER - _ROUNDER
        tl.store(key_scales + head_at // 4 + slot % PAGE, scales, is_key)
        tl.store(value_scales + head_at // 4 + slot % PAGE, scales, is_value)
    at = head_at + slot % PAGE * TOKEN_STRIDE + dims
    tl.store(key_pages + at, x, is_key & inside)
    tl.store(value_pages + at, x, is_value & inside)


@triton.jit
def _channels(x: tl.tensor, numbers: tl.tensor) -> tl.tensor:
    return tl.gather(x, tl.broadcast_to(numbers, x.shape), 1)

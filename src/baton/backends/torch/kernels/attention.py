"""Paged attention, whose sums for a query depend only on the absolute positions of its keys.

Keys are cut into spans of `SPAN_KEYS`. Each span is reduced alone, with a running softmax, and the
spans are folded together in order. A prompt's program folds as it goes. A decode's spans go to
separate programs, and `_merge` folds their results. Both run the same compiled kernel.

A program takes one KV head and a tile of the queries that share it: every head of the group, for
consecutive rows. Products take bf16, to which queries and weights are rounded, and add in fp32.
int8 codes are exact in bf16, so a key's scale goes to its score, and a value's to its weight.
"""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from baton.backends.torch.kernels.layout import (
    PAGE,
    multiprocessors,
    padded,
    page_arguments,
    shared_bytes,
)
from baton.backends.torch.step import BLOCK_ROWS, SPAN_KEYS, Step, Task

_LOG2_E = tl.constexpr(math.log2(math.e))
_TASK_FIELDS = tl.constexpr(len(Task._fields))
_NO_SCORE = tl.constexpr(-1e30)  # the best score of no keys; finite, so that it can be subtracted
_PROGRAMS_PER_MULTIPROCESSOR = 4
_MERGED_AT_ONCE = 8


class _Tile(NamedTuple):
    keys: int
    warps: int
    stages: int  # half of those after the first go to the page table, and half to the pages
    queries: int = 64


def _tile(dim_tile: int, is_int8: bool) -> _Tile:
    """Heads up to 256 wide stay in registers, or nearly in int8, and fit sm_86's shared memory."""
    if dim_tile > 256:
        return _Tile(32, 8, 3, 16)
    if dim_tile > 128:
        return _Tile(32, 8, 5 if shared_bytes() > 128 << 10 else 3)
    # From Hopper on, tensor cores read shared memory directly, leaving registers for more keys.
    if shared_bytes() > 200 << 10:
        return _Tile(64, 4, 5)
    return _Tile(32, 8 if is_int8 and dim_tile == 128 else 4, 5)


def attend(
    queries: Tensor,
    key_pages: Tensor,
    value_pages: Tensor,
    step: Step,
    scale: float,
    window: int = 0,
    softcap: float = 0.0,
    sinks: Tensor | None = None,
    table: int = 0,
) -> Tensor:
    (_, heads, dim), kv_heads = queries.shape, key_pages.shape[1]
    queries, out = queries.contiguous(), queries.new_empty(queries.shape)
    group, dim_tile = heads // kv_heads, max(16, padded(dim))
    tile = _tile(dim_tile, key_pages.dtype == torch.int8)
    pages = page_arguments(key_pages, value_pages)
    # For each span and head: the weighted values, the best score and the total weight.
    partials = queries.new_empty((max(1, len(step.spans)), heads, dim + 4), dtype=torch.float32)

    def launch(tasks: Tensor, count: Tensor, *, decodes: bool) -> None:
        tiles = -(-group * (1 if decodes else BLOCK_ROWS) // tile.queries)
        programs = len(tasks) * tiles * kv_heads
        if decodes:  # a CUDA graph has room for many more spans than it usually gets
            programs = min(programs, _PROGRAMS_PER_MULTIPROCESSOR * multiprocessors(out.device))
        _attend[(programs,)](
            queries,
            out,
            partials,
            tasks,
            count,
            step.pages,
            step.shifts[table] if len(step.shifts) else None,
            step.last_keys if len(step.last_keys) else None,
            sinks,
            tiles,
            int(decodes),
            float(scale),
            window,
            float(softcap),
            *pages,
            kv_heads,
            group,
            dim,
            dim_tile,
            tile.queries,
            tile.keys,
            SPAN_KEYS,
            num_warps=tile.warps,
            num_stages=tile.stages,
            enable_fp_fusion=False,
        )

    if len(step.blocks):
        launch(step.blocks, step.block_count, decodes=False)
    if len(step.decodes):
        launch(step.spans, step.span_count, decodes=True)
        _merge[len(step.decodes), heads](
            partials,
            out,
            step.decodes,
            step.span_starts,
            sinks,
            dim,
            dim_tile,
            _MERGED_AT_ONCE,
            num_warps=1,
            enable_fp_fusion=False,
        )
    return out


@triton.jit(do_not_specialize=["tiles", "decodes"], do_not_specialize_on_alignment=["shifts"])
def _attend(
    queries: tl.tensor,
    out: tl.tensor,
    partials: tl.tensor,
    tasks: tl.tensor,
    count: tl.tensor,
    pages: tl.tensor,
    shifts: tl.tensor,
    last_keys: tl.tensor,
    sinks: tl.tensor,
    tiles: tl.tensor,
    decodes: tl.tensor,
    scale: tl.tensor,
    WINDOW: tl.constexpr,
    SOFTCAP: tl.constexpr,
    key_pages: tl.tensor,
    key_scales: tl.tensor,
    value_pages: tl.tensor,
    value_scales: tl.tensor,
    PAGE_STRIDE: tl.constexpr,
    HEAD_STRIDE: tl.constexpr,
    TOKEN_STRIDE: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    DIM_TILE: tl.constexpr,
    QUERY_TILE: tl.constexpr,
    KEY_TILE: tl.constexpr,
    SPAN: tl.constexpr,
) -> None:
    """The programs take turns at the work, which is [tasks, tiles of queries, KV heads]."""
    HEADS: tl.constexpr = KV_HEADS * GROUP
    dims = tl.arange(0, DIM_TILE)[None, :]
    size = tl.load(count) * tiles * KV_HEADS
    # Registers are short, so nothing is computed early and kept: neither before this loop, nor for
    # the stores at its end, which `volatile` sees to.
    for work in tl.range(tl.program_id(0), size, tl.num_programs(0), disable_licm=True):
        kv_head, number = work % KV_HEADS, work // KV_HEADS // tiles
        first = work // KV_HEADS % tiles * QUERY_TILE
        task = tasks + number * _TASK_FIELDS
        first_row, rows, position = tl.load(task), tl.load(task + 1), tl.load(task + 2)
        low, high, table = tl.load(task + 3), tl.load(task + 4), pages + tl.load(task + 5)
        if shifts is not None:
            table += tl.load(shifts + first_row)
        last_row = (first + QUERY_TILE - 1) // GROUP
        if last_keys is None:
            high = tl.minimum(high, position + last_row + 1)
        else:
            high = tl.minimum(
                high, tl.load(last_keys + first_row + tl.minimum(last_row, rows - 1)) + 1
            )
        high = tl.where(first < rows * GROUP, high, 0)
        if WINDOW:
            low = tl.maximum(low, position + first // GROUP + 1 - WINDOW)

        numbers = first + tl.arange(0, QUERY_TILE)
        positions, head = position + numbers // GROUP, numbers % GROUP
        last = positions
        if last_keys is not None:
            last = tl.load(last_keys + first_row + tl.minimum(numbers // GROUP, rows - 1))
        base = (first_row.to(tl.int64) * HEADS + kv_head * GROUP) * DIM
        offsets = ((numbers // GROUP * HEADS + head) * DIM)[:, None] + dims
        kept = (numbers < rows * GROUP)[:, None] & (dims < DIM)
        own = tl.load(queries + base + offsets, kept, 0.0)
        own = own.to(key_pages.dtype.element_ty if key_scales is None else tl.bfloat16)

        best, total, result = _no_keys(QUERY_TILE, DIM_TILE)
        span_best, span_total, span_result = _no_keys(QUERY_TILE, DIM_TILE)
        for start in range(low // KEY_TILE * KEY_TILE, high, KEY_TILE):
            places = start + tl.arange(0, KEY_TILE)
            is_key = (places >= low) & (places < high)
            page = tl.load(table + places // PAGE, is_key, 0)
            at = page.to(tl.int64) * PAGE_STRIDE + places % PAGE * TOKEN_STRIDE
            at = (at + kv_head * HEAD_STRIDE)[:, None] + dims
            inside = is_key[:, None] & (dims < DIM)
            scores = tl.dot(own, tl.trans(tl.load(key_pages + at, inside, 0).to(own.dtype)))
            if key_scales is not None:
                scale_at = page.to(tl.int64) * (PAGE_STRIDE // 4) + places % PAGE
                scale_at += kv_head * (HEAD_STRIDE // 4)
                scores *= tl.load(key_scales + scale_at, is_key, 0.0)[None, :]
            if SOFTCAP > 0:
                tanh = 2 * tl.sigmoid(scores * (2 * scale / SOFTCAP)) - 1
                scores = tanh * (SOFTCAP * _LOG2_E)
            else:
                scores *= scale * _LOG2_E
            # A task's keys end with a whole tile or with its last row's, so none past `high` shows.
            visible = places[None, :] <= last[:, None]
            if WINDOW:
                visible &= places[None, :] > positions[:, None] - WINDOW
            scores = tl.where(visible, scores, float("-inf"))
            higher = tl.maximum(span_best, tl.max(scores, 1))
            weights, fading = tl.exp2(scores - higher[:, None]), tl.exp2(span_best - higher)
            span_best, span_total = higher, tl.fma(span_total, fading, tl.sum(weights, 1))
            values = tl.load(value_pages + at, inside, 0).to(own.dtype)
            if value_scales is not None:
                weights *= tl.load(value_scales + scale_at, is_key, 0.0)[None, :]
            span_result = tl.dot(weights.to(values.dtype), values, span_result * fading[:, None])
            if ((start + KEY_TILE) % SPAN == 0) | (start + KEY_TILE >= high):
                best, total, result = _fold(best, total, result, span_best, span_total, span_result)
                span_best, span_total, span_result = _no_keys(QUERY_TILE, DIM_TILE)

        numbers = first + tl.arange(0, QUERY_TILE)
        is_real = numbers < tl.load(task + 1, volatile=True) * GROUP
        kept = is_real[:, None] & (dims < DIM)
        if decodes != 0:
            partial = partials + (number * HEADS + kv_head * GROUP + numbers) * (DIM + 4)
            tl.store(partial[:, None] + dims, result, kept)
            tl.store(partial + DIM, best, is_real)
            tl.store(partial + DIM + 1, total, is_real)
        else:
            if sinks is not None:
                total += _sink_weight(sinks + kv_head * GROUP + numbers % GROUP, best)
            tl.store(out + base + offsets, _average(result, total), kept)


@triton.jit
def _merge(
    partials: tl.tensor,
    out: tl.tensor,
    decodes: tl.tensor,
    span_starts: tl.tensor,
    sinks: tl.tensor,
    DIM: tl.constexpr,
    DIM_TILE: tl.constexpr,
    AT_ONCE: tl.constexpr,
) -> None:
    """The grid is (decodes, heads). The loop is unrolled, so that its loads overlap."""
    decode, heads = tl.program_id(0), tl.num_programs(1)
    head, dims = tl.program_id(1) + tl.arange(0, 1), tl.arange(0, DIM_TILE)[None, :]
    end = tl.load(span_starts + decode + 1)
    best, total, result = _no_keys(1, DIM_TILE)
    for first in range(tl.load(span_starts + decode), end, AT_ONCE):
        for offset in tl.static_range(AT_ONCE):
            partial = partials + ((first + offset) * heads + head) * (DIM + 4)
            exists = first + offset < end
            span_result = tl.load(partial[:, None] + dims, exists & (dims < DIM), 0.0)
            span_best = tl.load(partial + DIM, exists, _NO_SCORE)
            span_total = tl.load(partial + DIM + 1, exists, 0.0)
            best, total, result = _fold(best, total, result, span_best, span_total, span_result)
    if sinks is not None:
        total += _sink_weight(sinks + head, best)
    at = ((tl.load(decodes + decode).to(tl.int64) * heads + head) * DIM)[:, None] + dims
    tl.store(out + at, _average(result, total), dims < DIM)


@triton.jit
def _no_keys(QUERIES: tl.constexpr, DIM_TILE: tl.constexpr) -> tuple[tl.tensor, ...]:
    """Folding this in, on either side, changes no bit."""
    best = tl.full([QUERIES], _NO_SCORE, tl.float32)
    return best, tl.zeros([QUERIES], tl.float32), tl.zeros([QUERIES, DIM_TILE], tl.float32)


@triton.jit
def _fold(
    best: tl.tensor,
    total: tl.tensor,
    result: tl.tensor,
    span_best: tl.tensor,
    span_total: tl.tensor,
    span_result: tl.tensor,
) -> tuple[tl.tensor, ...]:
    higher = tl.maximum(best, span_best)
    old, new = tl.exp2(best - higher), tl.exp2(span_best - higher)
    result = tl.fma(result, tl.broadcast_to(old[:, None], result.shape), span_result * new[:, None])
    return higher, tl.fma(total, old, span_total * new), result


@triton.jit
def _sink_weight(sink: tl.tensor, best: tl.tensor) -> tl.tensor:
    """Beside the best key's weight of 1. The limit keeps it finite, and far above the keys' sum."""
    return tl.exp2(tl.minimum(tl.load(sink).to(tl.float32) * _LOG2_E - best, 100.0))


@triton.jit
def _average(result: tl.tensor, total: tl.tensor) -> tl.tensor:
    """A row of padding has no keys."""
    return result / tl.where(total > 0, total, 1.0)[:, None]

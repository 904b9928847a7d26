"""Paged attention, with a running softmax.

A program takes one KV head of one sequence, and a tile of the queries that share it: every head of
the group, for consecutive rows. So keys are read once for the group, and one row still makes a
matrix product. Products take bf16, to which queries and weights are rounded, and add in fp32.

A decode's keys are cut into spans, one for each program, and a second kernel merges their results.
All sequences have one span length, so the longer ones get more programs.
"""

import functools
import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from baton.backends.torch.kernels.layout import PAGE, padded, page_strides, strided
from baton.backends.torch.step import Step

_LOG2_E = tl.constexpr(math.log2(math.e))
_LEAST_SPAN = 256  # a shorter one saves less than the merge's launch costs
_MOST_SPANS = 128  # of a sequence
_MOST_PARTS = 2048  # sequences times spans, which bounds the memory for their results
_PROGRAMS_PER_CORE = 4
_MERGED_AT_ONCE = 16
_merged: set[tuple[int, int]] = set()


class _Tiles(NamedTuple):
    queries: int
    keys: int
    warps: int
    stages: int  # half of those after the first go to the page table, and half to the pages


def _tiles(dim_tile: int, group: int, decodes: bool) -> _Tiles:
    """Heads up to 256 wide stay in registers, and within even sm_86's 99 KB of shared memory."""
    if decodes:
        return _Tiles(max(16, padded(group)), 64 if dim_tile <= 128 else 32, 4, 5)
    return _Tiles(128, 64, 8, 5) if dim_tile <= 128 else _Tiles(64, 32, 8, 3)


def attend(
    queries: Tensor,
    key_pages: Tensor,
    value_pages: Tensor,
    step: Step,
    scale: float,
    window: int = 0,
    softcap: float = 0.0,
) -> Tensor:
    (_, heads, dim), kv_heads = queries.shape, key_pages.shape[1]
    out, group, dim_tile = queries.new_empty(queries.shape), heads // kv_heads, max(16, padded(dim))

    def launch(tiles: _Tiles, count: int, chosen: Tensor, parts: Tensor | None, span: int) -> None:
        _attend[count, kv_heads, chosen.shape[0]](
            *strided(queries),
            key_pages,
            value_pages,
            out,
            parts,
            chosen,
            step.starts,
            step.lengths,
            step.table,
            step.table.shape[1],
            span,
            float(scale),
            window,
            float(softcap),
            *page_strides(key_pages, value_pages),
            heads,
            group,
            dim,
            dim_tile,
            tiles.queries,
            tiles.keys,
            num_warps=tiles.warps,
            num_stages=tiles.stages,
        )

    if step.prefills.shape[0]:
        tiles = _tiles(dim_tile, group, False)
        launch(tiles, -(-step.most_rows * group // tiles.queries), step.prefills, None, 0)
    if streams := step.decodes.shape[0]:
        span, spans = _spans(step, window, kv_heads, queries.device)
        # For each span, its result and then the logarithm of its weight.
        parts = queries.new_empty(streams * heads * spans * (dim + 4), dtype=torch.float32)
        launch(_tiles(dim_tile, group, True), spans, step.decodes, parts, span)
        # It passes over sequences of one span, so the trial step can have it compiled.
        if spans > 1 or (dim, window) not in _merged:
            _merged.add((dim, window))
            _merge[heads, streams](
                parts,
                out,
                step.decodes,
                step.starts,
                step.lengths,
                span,
                spans,
                window,
                dim,
                dim_tile,
                _MOST_SPANS,
                _MERGED_AT_ONCE,
            )
    return out


def _spans(step: Step, window: int, kv_heads: int, device: torch.device) -> tuple[int, int]:
    """Their length, and how many the longest sequence has."""
    streams, (longest, total) = step.decodes.shape[0], step.decode_keys
    if window:
        longest, total = min(longest, window), min(total, streams * window)
    even = total * kv_heads / (_PROGRAMS_PER_CORE * _cores(device))
    most = max(1, min(_MOST_SPANS, _MOST_PARTS // streams))
    span = math.ceil(max(_LEAST_SPAN, even, longest / most) / 64) * 64
    return span, -(-longest // span)


@functools.cache
def _cores(device: torch.device) -> int:
    if device.type != "cuda":
        return 108  # the interpreter divides work as an A100 does
    return int(torch.cuda.get_device_properties(device).multi_processor_count)


@triton.jit(do_not_specialize=["table_width", "span"])
def _attend(
    queries: tl.tensor,
    query_row: tl.tensor,
    query_head: tl.tensor,
    key_pages: tl.tensor,
    value_pages: tl.tensor,
    out: tl.tensor,
    parts: tl.tensor,
    chosen: tl.tensor,
    starts: tl.tensor,
    lengths: tl.tensor,
    table: tl.tensor,
    table_width: tl.tensor,
    span: tl.tensor,
    scale: tl.tensor,
    WINDOW: tl.constexpr,
    SOFTCAP: tl.constexpr,
    PAGE_STRIDE: tl.constexpr,
    HEAD_STRIDE: tl.constexpr,
    TOKEN_STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    DIM_TILE: tl.constexpr,
    QUERY_TILE: tl.constexpr,
    KEY_TILE: tl.constexpr,
) -> None:
    """The grid is (tiles of queries, KV heads, sequences). With `parts`, the first is spans."""
    DECODES: tl.constexpr = parts is not None
    kv_head, sequence = tl.program_id(1), tl.load(chosen + tl.program_id(2))
    first_row, length = tl.load(starts + sequence), tl.load(lengths + sequence)
    rows = tl.load(starts + sequence + 1) - first_row
    # Later rows see more keys, so they start first.
    first = 0 if DECODES else (tl.num_programs(0) - 1 - tl.program_id(0)) * QUERY_TILE
    earliest = length - rows + first // GROUP
    low = tl.maximum(earliest + 1 - WINDOW, 0) if WINDOW else 0
    high = tl.minimum(length - rows + (first + QUERY_TILE - 1) // GROUP + 1, length)
    is_cut = high - low > span
    if DECODES:
        low += tl.program_id(0) * span
        high = tl.minimum(low + span, high)
    if (earliest >= length) | (low >= high):
        return

    # Padding repeats the last row, so that every query sees a key.
    numbers, dims = first + tl.arange(0, QUERY_TILE), tl.arange(0, DIM_TILE)[None, :]
    row, head = tl.minimum(numbers // GROUP, rows - 1), kv_head * GROUP + numbers % GROUP
    positions, row = length - rows + row, (first_row + row).to(tl.int64)
    own = tl.load(queries + (row * query_row + head * query_head)[:, None] + dims, dims < DIM, 0.0)
    own = own.to(key_pages.dtype.element_ty)
    pages = table + sequence.to(tl.int64) * table_width

    best = tl.full([QUERY_TILE], -1e30, tl.float32)  # finite, as a tile may hide all its keys
    total = tl.zeros([QUERY_TILE], tl.float32)
    result = tl.zeros([QUERY_TILE, DIM_TILE], tl.float32)
    # First the tiles that every query sees whole, which need no mask, and then the others.
    MIXED: tl.constexpr = DECODES or WINDOW > 0
    edge = low if MIXED else (earliest + 1) // KEY_TILE * KEY_TILE
    for masked in tl.static_range(1 if MIXED else 0, 2):
        for start in range(edge if masked else low, high if masked else edge, KEY_TILE):
            places = start + tl.arange(0, KEY_TILE)
            if masked:
                page = tl.load(pages + places // PAGE, places < high, 0)
                inside = (places < high)[:, None] & (dims < DIM)
            else:
                page = tl.load(pages + places // PAGE)
                inside = tl.broadcast_to(dims < DIM, KEY_TILE, DIM_TILE)
            at = page.to(tl.int64) * PAGE_STRIDE + places % PAGE * TOKEN_STRIDE
            at = (at + kv_head * HEAD_STRIDE)[:, None] + dims
            scores = tl.dot(own, tl.trans(tl.load(key_pages + at, inside, 0.0)))
            if SOFTCAP > 0:
                tanh = 2 * tl.sigmoid(scores * (2 * scale / SOFTCAP)) - 1
                scores = tanh * (SOFTCAP * _LOG2_E)
            else:
                scores *= scale * _LOG2_E
            if masked:
                # A span is whole tiles, so this also hides what lies past `high`.
                visible = places[None, :] <= positions[:, None]
                if WINDOW:
                    visible &= places[None, :] > positions[:, None] - WINDOW
                scores = tl.where(visible, scores, float("-inf"))
            higher = tl.maximum(best, tl.max(scores, 1))
            weights, fading = tl.exp2(scores - higher[:, None]), tl.exp2(best - higher)
            best, total = higher, total * fading + tl.sum(weights, 1)
            values = tl.load(value_pages + at, inside, 0.0)
            result = tl.dot(weights.to(values.dtype), values, result * fading[:, None])

    result /= total[:, None]
    is_real = numbers < rows * GROUP
    kept = is_real[:, None] & (dims < DIM)
    if DECODES:
        part = (tl.program_id(2) * HEADS + head) * tl.num_programs(0) + tl.program_id(0)
        tl.store(parts + part[:, None] * (DIM + 4) + dims, result, kept & is_cut)
        tl.store(parts + part * (DIM + 4) + DIM, best + tl.log2(total), is_real & is_cut)
        kept &= ~is_cut
    tl.store(out + ((row * HEADS + head) * DIM)[:, None] + dims, result, kept)


@triton.jit(do_not_specialize=["span", "spans"])
def _merge(
    parts: tl.tensor,
    out: tl.tensor,
    chosen: tl.tensor,
    starts: tl.tensor,
    lengths: tl.tensor,
    span: tl.tensor,
    spans: tl.tensor,
    WINDOW: tl.constexpr,
    DIM: tl.constexpr,
    DIM_TILE: tl.constexpr,
    MOST_SPANS: tl.constexpr,
    SPAN_TILE: tl.constexpr,
) -> None:
    """The grid is (heads, sequences)."""
    head, heads = tl.program_id(0), tl.num_programs(0)
    sequence = tl.load(chosen + tl.program_id(1))
    length = tl.load(lengths + sequence)
    count = tl.cdiv(tl.minimum(length, WINDOW) if WINDOW else length, span)
    if count == 1:  # its one program has written the result
        return
    own = parts + (tl.program_id(1) * heads + head) * spans * (DIM + 4)
    every, dims = tl.arange(0, MOST_SPANS), tl.arange(0, DIM_TILE)
    logs = tl.load(own + every * (DIM + 4) + DIM, every < count, float("-inf"))
    best = tl.max(logs)
    result = tl.zeros([SPAN_TILE, DIM_TILE], tl.float32)
    for start in range(0, count, SPAN_TILE):
        some = start + tl.arange(0, SPAN_TILE)[:, None]
        weights = tl.exp2(tl.load(own + some * (DIM + 4) + DIM, some < count, float("-inf")) - best)
        inside = (some < count) & (dims[None, :] < DIM)
        result += weights * tl.load(own + some * (DIM + 4) + dims[None, :], inside, 0.0)
    at = (tl.load(starts + sequence).to(tl.int64) * heads + head) * DIM + dims
    tl.store(out + at, tl.sum(result, 0) / tl.sum(tl.exp2(logs - best)), dims < DIM)

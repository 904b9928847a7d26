"""Adds B(Ax) to a product's result, with the A and B of each row's adapter.

A program takes a group of rows that have one adapter, and reads that adapter's rank and addresses
from a table. So one binary serves every step, and the rows that have no adapter are not touched.

`_shrink` cuts the inputs into equal runs, which gives a small batch more programs. `_expand` adds
the runs' sums in order, rounds Ax to bf16, and multiplies by B. For a product that is cut into
parts, each run is a part and stays apart, so the bits are the same on any slice.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from baton.backends.torch.kernels.layout import padded
from baton.backends.torch.kernels.linear import PARTS
from baton.backends.torch.loras import RANK_TILE, Entry, Loras
from baton.backends.torch.step import GROUP_ROWS

_ROWS, _RANKS = tl.constexpr(GROUP_ROWS), tl.constexpr(RANK_TILE)
_ENTRY_FIELDS = tl.constexpr(len(Entry._fields))
_TILE = 128  # of inputs, and of outputs


def add_lora(out: Tensor, x: Tensor, loras: Loras, groups: Tensor) -> None:
    assert out.is_contiguous()
    (rows, inputs), weights = x.shape, len(loras.widths)
    runs, parts = (len(out), len(out)) if out.dim() == 3 else (PARTS, 1)
    run = -(-inputs // runs)
    low = x.new_empty((runs, weights, rows, loras.most_rank), dtype=torch.float32)
    shared = low, loras.table, groups, rows, loras.most_rank // _RANKS.value
    _shrink[len(groups), weights, runs](
        x.contiguous(), *shared, inputs, run, min(_TILE, max(16, padded(run)))
    )
    _expand[len(groups), weights, -(-max(loras.widths) // _TILE)](
        out, *shared, out.shape[-1], parts, runs // parts, _TILE, enable_fp_fusion=False
    )


@triton.jit(do_not_specialize=["rows", "most_tiles"])
def _shrink(
    x: tl.tensor,
    low: tl.tensor,
    table: tl.tensor,
    groups: tl.tensor,
    rows: tl.tensor,
    most_tiles: tl.tensor,
    INPUTS: tl.constexpr,
    RUN: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """The grid is (groups, weights, runs). `low` is [runs, weights, rows, rank]."""
    entry, tiles, own = _find_group(table, groups)
    run, ranks = tl.program_id(2), tl.arange(0, _RANKS)[None, :]
    a = tl.multiple_of(tl.load(entry).to(tl.pointer_type(x.dtype.element_ty)), 16)
    for tile in range(tiles):
        sums = tl.zeros([_ROWS, _RANKS], tl.float32)
        for start in range(0, RUN, TILE):
            places = start + tl.arange(0, TILE)
            inputs = run * RUN + places
            inside = (places < RUN) & (inputs < INPUTS)
            values = tl.load(x + own * INPUTS + inputs[None, :], (own >= 0) & inside[None, :], 0.0)
            at = a + (tile * _RANKS + ranks) * INPUTS + inputs[:, None]
            sums = tl.dot(values, tl.load(at, inside[:, None], 0.0), sums)
        tl.store(low + _low_at(run, own, tile, rows, most_tiles), sums, own >= 0)


@triton.jit(do_not_specialize=["rows", "most_tiles"])
def _expand(
    out: tl.tensor,
    low: tl.tensor,
    table: tl.tensor,
    groups: tl.tensor,
    rows: tl.tensor,
    most_tiles: tl.tensor,
    WIDTH: tl.constexpr,
    PARTS: tl.constexpr,
    RUNS: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """The grid is (groups, weights, tiles of outputs). Each part of `out` has `RUNS` runs."""
    entry, tiles, own = _find_group(table, groups)
    first, count = tl.load(entry + 3), tl.load(entry + 4)
    if (tiles == 0) | (tl.program_id(2) * TILE >= count):
        return
    outputs = (tl.program_id(2) * TILE + tl.arange(0, TILE))[None, :]
    b = tl.multiple_of(tl.load(entry + 1).to(tl.pointer_type(tl.bfloat16)), 16)
    b += outputs * tiles * _RANKS + tl.arange(0, _RANKS)[:, None]
    for part in range(PARTS):
        sums = tl.zeros([_ROWS, TILE], tl.float32)
        for tile in range(tiles):
            values = tl.zeros([_ROWS, _RANKS], tl.float32)
            for run in tl.static_range(RUNS):
                at = _low_at(part * RUNS + run, own, tile, rows, most_tiles)
                values += tl.load(low + at, own >= 0, 0.0)
            factors = tl.load(b + tile * _RANKS, outputs < count, 0.0)
            sums = tl.dot(values.to(tl.bfloat16), factors, sums)
        results = out + (part * rows + own) * WIDTH + first + outputs
        kept = (own >= 0) & (outputs < count)
        sums += tl.load(results, kept, 0.0).to(tl.float32)
        # Several warps may hold one element, and all must have read it before it changes.
        tl.debug_barrier()
        tl.store(results, sums.to(out.dtype.element_ty), kept)


@triton.jit
def _find_group(table: tl.tensor, groups: tl.tensor) -> tuple[tl.tensor, ...]:
    """The program's `Entry`, its tiles of rank, and its rows. A group of padding has no tiles."""
    group = groups + tl.program_id(0) * (1 + _ROWS)
    slot = tl.load(group)
    entry = table + (tl.maximum(slot, 0) * tl.num_programs(1) + tl.program_id(1)) * _ENTRY_FIELDS
    tiles = tl.load(entry + 2, slot >= 0, 0).to(tl.int32)
    return entry, tiles, tl.load(group + 1 + tl.arange(0, _ROWS)).to(tl.int64)[:, None]


@triton.jit
def _low_at(
    run: tl.tensor, own: tl.tensor, tile: tl.tensor, rows: tl.tensor, most_tiles: tl.tensor
) -> tl.tensor:
    row = (run * tl.num_programs(1) + tl.program_id(1)) * rows + own
    return (row * most_tiles + tile) * _RANKS + tl.arange(0, _RANKS)[None, :]

"""Routes rows to experts, and mixes the experts' results. `linear.py` has the products between.

A layer's experts are always cut into `PARTS` parts by their numbers, as a divided product's inputs
are. Each part's weighted sum is rounded to bf16, and the parts are added in order. That gives the
same bits on 1, 2, 4 and 8 ranks.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from baton.backends.torch.kernels.layout import padded
from baton.backends.torch.kernels.linear import PARTS
from baton.backends.torch.routing import Routing

_PAIRS_AT_ONCE = 1024
_COLUMNS = 1024


def route(scores: Tensor, chosen: int, renormalise: bool, own: range) -> Routing:
    rows, experts = scores.shape
    choices, pairs, counts = (
        scores.new_empty(shape, dtype=torch.int32)
        for shape in ((rows, chosen), (len(own), rows), (len(own),))
    )
    weights = scores.new_empty((rows, chosen), dtype=torch.float32)
    _choose[(rows,)](
        scores.contiguous(),
        choices,
        weights,
        experts,
        padded(experts),
        chosen,
        renormalise,
        num_warps=1,
        enable_fp_fusion=False,
    )
    _group[(len(own),)](choices, pairs, counts, rows, own.start, chosen, _PAIRS_AT_ONCE)
    return Routing(choices, weights, pairs, counts, own, experts)


@triton.jit
def _choose(
    scores: tl.tensor,
    choices: tl.tensor,
    weights: tl.tensor,
    EXPERTS: tl.constexpr,
    TILE: tl.constexpr,
    CHOSEN: tl.constexpr,
    RENORMALISE: tl.constexpr,
) -> None:
    """A program for each row. Even a row of NaNs gets `CHOSEN` experts, so no index goes astray."""
    row, experts = tl.program_id(0).to(tl.int64), tl.arange(0, TILE)
    own = tl.load(scores + row * EXPERTS + experts, experts < EXPERTS, float("-inf")).to(tl.float32)
    ranked, is_chosen = tl.where(own == own, own, float("-inf")), experts < 0
    for _ in tl.static_range(CHOSEN):
        best = tl.max(tl.where(is_chosen, float("-inf"), ranked))
        is_chosen |= experts == tl.min(tl.where((ranked == best) & ~is_chosen, experts, TILE))
    shares = tl.exp(own - tl.max(ranked))
    if RENORMALISE:
        shares = tl.where(is_chosen, shares, 0.0)
    at = row * CHOSEN + tl.cumsum(is_chosen.to(tl.int32)) - 1
    tl.store(choices + at, experts, is_chosen)
    tl.store(weights + at, shares / tl.sum(shares), is_chosen)


@triton.jit(do_not_specialize=["rows", "first_expert"])
def _group(
    choices: tl.tensor,
    pairs: tl.tensor,
    counts: tl.tensor,
    rows: tl.tensor,
    first_expert: tl.tensor,
    CHOSEN: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """A program for each of this rank's experts, which lists that expert's pairs."""
    expert, count = tl.program_id(0), 0
    for start in range(0, rows * CHOSEN, TILE):
        numbers = start + tl.arange(0, TILE)
        is_own = tl.load(choices + numbers, numbers < rows * CHOSEN, -1) == first_expert + expert
        places = count + tl.cumsum(is_own.to(tl.int32)) - 1
        tl.store(pairs + expert.to(tl.int64) * rows + places, numbers, is_own)
        count += tl.sum(is_own.to(tl.int32))
    tl.store(counts + expert, count)


def mix(results: Tensor, routing: Routing) -> Tensor:
    out = results.new_empty((len(routing.choices), results.shape[1]))
    return _launch(results, routing, out, range(PARTS), PARTS)


def partial_mixtures(results: Tensor, routing: Routing, own: range, parts: int) -> Tensor:
    out = results.new_empty((len(own), len(routing.choices), results.shape[1]))
    return _launch(results, routing, out, own, parts)


def _launch(results: Tensor, routing: Routing, out: Tensor, own: range, parts: int) -> Tensor:
    (rows, chosen), width = routing.choices.shape, results.shape[1]
    _mix[rows, -(-width // _COLUMNS)](
        results.contiguous(),
        routing.choices,
        routing.weights,
        out,
        routing.experts,
        chosen,
        own.start,
        own.stop,
        parts,
        out.dim() == 2,
        width,
        min(_COLUMNS, padded(width)),
        enable_fp_fusion=False,
    )
    return out


@triton.jit
def _mix(
    results: tl.tensor,
    choices: tl.tensor,
    weights: tl.tensor,
    out: tl.tensor,
    EXPERTS: tl.constexpr,
    CHOSEN: tl.constexpr,
    FIRST_PART: tl.constexpr,
    END_PART: tl.constexpr,
    PARTS: tl.constexpr,
    ADDS_PARTS: tl.constexpr,
    WIDTH: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """The grid is (rows, tiles of columns). The rows of other ranks' pairs are not read."""
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * TILE + tl.arange(0, TILE)
    inside, total = columns < WIDTH, tl.zeros([TILE], tl.float32)
    for part in range(FIRST_PART, END_PART):
        low, high = EXPERTS * part // PARTS, EXPERTS * (part + 1) // PARTS
        sums = tl.zeros([TILE], tl.float32)
        for choice in tl.static_range(CHOSEN):
            pair = row * CHOSEN + choice
            expert = tl.load(choices + pair)
            if (expert >= low) & (expert < high):
                result = tl.load(results + pair * WIDTH + columns, inside, 0.0)
                sums += tl.load(weights + pair) * result.to(tl.float32)
        rounded = sums.to(out.dtype.element_ty)
        if ADDS_PARTS:
            total += rounded.to(tl.float32)
        else:
            at = ((part - FIRST_PART) * tl.num_programs(0) + row) * WIDTH + columns
            tl.store(out + at, rounded, inside)
    if ADDS_PARTS:
        tl.store(out + row * WIDTH + columns, total, inside)

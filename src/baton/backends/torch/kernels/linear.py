"""Products of bf16 activations, [rows, inputs], with a weight, [outputs, inputs].

Each output has one fp32 accumulator, which starts from the bias and walks the inputs upwards. The
weight is the left factor. Hopper picks its instruction by that factor's rows, so one token and a
long prompt use the same one.

A product whose inputs a slice divides is always cut into `PARTS` parts, even on one GPU. Each part
is rounded to bf16, and the parts are added in order. That gives the same bits on 1, 2, 4 and 8
ranks, and also gives a small batch enough programs to fill the GPU.

A packed weight is unpacked a tile at a time, and rounded to bf16. Its tiles begin with whole
groups, wherever a part begins, and activations outside the part are taken as zero. So on any slice
the tensor cores add the same runs of 16 inputs.

With a `Routing`, the weight is a stack of experts' matrices, and the result has a row for each
pair. A tile holds pairs of one expert, so an expert that no row has chosen is not read.
"""

import functools
import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from baton.backends.ops import Activation
from baton.backends.torch.kernels.layout import padded, shared_bytes
from baton.backends.torch.kernels.unpacking import unpack_tile
from baton.backends.torch.packed import PADDING, Matrix, Packed
from baton.backends.torch.routing import Routing

PARTS = 8
_STORE, _GATE, _ADD = tl.constexpr(0), tl.constexpr(1), tl.constexpr(2)
_TOKEN_TILES = (16, 64, 128)
_FEW_ROWS = 256  # up to here, reading the weight takes longer than multiplying by it
_ENOUGH_PROGRAMS = 128  # about one for each multiprocessor
_HALF_SHARED = 110 << 10  # lets two programs share a multiprocessor
_GELU = tl.constexpr(2 * math.sqrt(2 / math.pi))  # 1 + tanh(y) is 2 sigmoid(2 y)
_SQRT_HALF = tl.constexpr(math.sqrt(0.5))
_padded = triton.constexpr_function(padded)


class Tile(NamedTuple):
    outputs: int
    tokens: int
    inputs: int
    warps: int
    stages: int


def linear(
    x: Tensor,
    weight: Matrix,
    bias: Tensor | None = None,
    dtype: torch.dtype | None = None,
    routing: Routing | None = None,
) -> Tensor:
    out = x.new_empty(_result_shape(x, len(weight), routing), dtype=dtype)
    return _launch(x, weight, bias, out, _STORE.value, routing=routing)


def activated_linear(
    x: Tensor, weight: Matrix, bias: Tensor | None, activation: Activation
) -> Tensor:
    out = x.new_empty((len(x), len(weight)))
    return _launch(x, weight, bias, out, _STORE.value, activation=activation)


def glu(
    x: Tensor,
    gate_up: Matrix,
    activation: Activation = "silu",
    bias: Tensor | None = None,
    routing: Routing | None = None,
) -> Tensor:
    out = x.new_empty(_result_shape(x, len(gate_up) // 2, routing))
    return _launch(x, gate_up, bias, out, _GATE.value, activation=activation, routing=routing)


def gated_linear(
    x: Tensor,
    up: Matrix,
    gates: Tensor,
    activation: Activation = "silu",
    bias: Tensor | None = None,
    routing: Routing | None = None,
) -> Tensor:
    out = x.new_empty(gates.shape)
    return _launch(x, up, bias, out, _STORE.value, 1, gates.contiguous(), activation, routing)


def partial_products(x: Tensor, weight: Matrix, bias: Tensor | None, parts: int) -> Tensor:
    out = x.new_empty((parts, len(x), len(weight)))
    return _launch(x, weight, bias, out, _STORE.value, parts)


def add_linear(total: Tensor, x: Tensor, weight: Matrix, bias: Tensor | None, parts: int) -> None:
    _launch(x, weight, bias, total, _ADD.value, parts)


def _result_shape(x: Tensor, outputs: int, routing: Routing | None) -> tuple[int, int]:
    return (routing.choices.numel(), outputs // len(routing.own)) if routing else (len(x), outputs)


def _launch(
    x: Tensor,
    weight: Matrix,
    bias: Tensor | None,
    out: Tensor,
    ending: int,
    parts: int = 1,
    gates: Tensor | None = None,
    activation: Activation | None = None,
    routing: Routing | None = None,
) -> Tensor:
    inputs, (rows, outputs) = x.shape[1], out.shape[-2:]
    assert out.is_contiguous()
    assert inputs % parts == 0
    if not rows:
        return out
    part, side_by_side = inputs // parts, 1 if ending == _ADD.value else parts
    tokens, programs = _token_tile(rows, routing), outputs * side_by_side
    shape = tokens, programs * (routing.choices.shape[1] if routing else 1), part, ending
    storage: tuple[object, ...]
    if isinstance(weight, Packed):
        tile, storage = choose_packed_tile(*shape), (weight.layout, weight.skipped, weight.lead)
        unused = max((weight.lead + number * part) % tile.inputs for number in range(parts))
    else:
        tile, storage, unused = choose_tile(*shape), (None, 0, 0), 0
    token_tiles, experts = -(-rows // tile.tokens), len(routing.own) if routing else 1
    if routing:  # at worst, each expert's last tile has one pair
        token_tiles = min(rows, token_tiles + experts - 1)
    _product[-(-outputs // tile.outputs), token_tiles, side_by_side](
        x.contiguous(),
        weight.arrays if isinstance(weight, Packed) else weight,
        bias,
        gates,
        out,
        rows,
        *((routing.pairs, routing.counts, routing.choices.shape[1]) if routing else (None,) * 3),
        rows // len(x),
        experts,
        outputs,
        inputs,
        parts,
        -(-(unused + part) // tile.inputs),
        ending,
        activation,
        *storage,
        tile.outputs,
        tile.tokens,
        tile.inputs,
        num_warps=tile.warps,
        num_stages=tile.stages,
        enable_fp_fusion=False,
    )
    return out


def _token_tile(rows: int, routing: Routing | None) -> int | None:
    """Experts have only two widths, so that a worker's smallest and largest steps compile both."""
    narrow, wide = _TOKEN_TILES[0], _TOKEN_TILES[-1]
    if routing:
        return narrow if rows <= narrow * routing.experts else wide
    return next(
        (size for size in _TOKEN_TILES if rows <= size), wide if rows <= _FEW_ROWS else None
    )


@functools.cache
def choose_tile(tokens: int | None, outputs: int, inputs: int, ending: int) -> Tile:
    """`tokens` is the tile's width for a small batch. No choice here changes a result."""
    weights, shared = 1 + (ending == _GATE.value), shared_bytes()
    if tokens is None:
        # An ending that needs two accumulators has registers for half as many tokens.
        height, tokens, depth = 128, 256 if ending == _STORE.value else 128, 64
    else:
        # A taller tile reads the activations less often, but makes fewer programs.
        height = 128 if weights == 1 and outputs >= 128 * _ENOUGH_PROGRAMS else 64
        shared = min(shared, _HALF_SHARED)
        depth = 128 if 3 * 2 * 128 * (weights * height + tokens) <= shared else 64
    depth = min(depth, max(16, padded(inputs)))
    stages = min(5, shared // (2 * depth * (weights * height + tokens)))
    return Tile(height, tokens, depth, 8 if height * tokens >= 128 * 128 else 4, stages)


@functools.cache
def choose_packed_tile(tokens: int | None, outputs: int, inputs: int, ending: int) -> Tile:
    """Unpacking takes registers, so there are fewer for sums than with bf16 weights."""
    most_tokens = 128 if ending == _STORE.value else 64
    tile = choose_tile(tokens and min(tokens, most_tokens), outputs, inputs, ending)
    tokens = min(tile.tokens, most_tokens)
    depth = max(PADDING, min(tile.inputs, 128 if tokens == _TOKEN_TILES[0] else 64))
    return Tile(tile.outputs, tokens, depth, tile.outputs // 16, tile.stages)


@triton.jit(do_not_specialize=["rows"])
def _product(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    gates: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    pairs: tl.tensor,
    counts: tl.tensor,
    CHOSEN: tl.constexpr,
    REPEATS: tl.constexpr,
    EXPERTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    PARTS: tl.constexpr,
    STEPS: tl.constexpr,
    ENDING: tl.constexpr,
    ACTIVATION: tl.constexpr,
    LAYOUT: tl.constexpr,
    SKIPPED: tl.constexpr,
    LEAD: tl.constexpr,
    OUTPUT_TILE: tl.constexpr,
    TOKEN_TILE: tl.constexpr,
    INPUT_TILE: tl.constexpr,
) -> None:
    """The grid is (outputs, tokens, parts). With `_ADD`, one program does all the parts in turn.

    A part takes `STEPS` tiles. With a `LAYOUT`, `weight` is the arrays of a `Packed`, and
    `SKIPPED` and `LEAD` are its fields. `pairs` and `counts` are a `Routing`'s. A row of x serves
    `REPEATS` rows of `out`.
    """
    PART: tl.constexpr = INPUTS // PARTS
    ROWS: tl.constexpr = 2 * OUTPUTS if ENDING == _GATE else OUTPUTS
    # Programs that run together take a block of tiles, so that they share what is in the L2 cache.
    token_tile, output_tile = tl.swizzle2d(
        tl.program_id(1), tl.program_id(0), tl.num_programs(1), tl.num_programs(0), 8
    )
    part = tl.program_id(2)
    outputs = (output_tile * OUTPUT_TILE + tl.arange(0, OUTPUT_TILE))[:, None]
    if pairs is None:
        tokens, first_row = token_tile * TOKEN_TILE + tl.arange(0, TOKEN_TILE), 0
    else:
        expert, tokens = _find_pairs(pairs, counts, token_tile, rows, CHOSEN, EXPERTS, TOKEN_TILE)
        if expert >= EXPERTS:
            return
        first_row = expert * ROWS
    tokens = tokens[None, :]
    inputs, clamped = tl.arange(0, INPUT_TILE), first_row + tl.minimum(outputs, OUTPUTS - 1)
    activations = x + (tokens // REPEATS).to(tl.int64) * INPUTS + inputs[:, None] - LEAD
    if LAYOUT is None:
        weights = weight + clamped.to(tl.int64) * INPUTS + inputs[None, :]

    sums = tl.zeros([OUTPUT_TILE, TOKEN_TILE], tl.float32)
    second = tl.zeros([OUTPUT_TILE, TOKEN_TILE], tl.float32)  # the up projection, or earlier parts
    if bias is not None:
        sums += tl.where(part == 0, tl.load(bias + clamped).to(tl.float32), 0.0)
        if ENDING == _GATE:
            second += tl.load(bias + OUTPUTS + clamped).to(tl.float32)
    for step in range(STEPS * (PARTS if ENDING == _ADD else 1)):
        begin = LEAD + (part + step // STEPS) * PART
        start = begin + step % STEPS * INPUT_TILE
        if LAYOUT is not None:
            start = start // INPUT_TILE * INPUT_TILE
        inside = (inputs >= begin - start) & (inputs < begin + PART - start)
        inside |= STEPS * INPUT_TILE == PART
        own = tl.load(activations + start, inside[:, None] & (tokens < rows), 0.0)
        for half in tl.static_range(ROWS // OUTPUTS):
            if LAYOUT is None:
                values = tl.load(weights + half * OUTPUTS * INPUTS + start, inside[None, :], 0.0)
            else:
                values = unpack_tile(
                    weight,
                    first_row + outputs + half * OUTPUTS,
                    outputs < OUTPUTS,
                    start,
                    LAYOUT,
                    EXPERTS * ROWS,
                    SKIPPED,
                    LEAD + INPUTS,
                    INPUT_TILE,
                ).to(own.dtype)
            if half == 0:
                sums = tl.dot(values, own, sums)
            else:
                second = tl.dot(values, own, second)
        if ENDING == _ADD:  # noqa: SIM102 (this one is decided when it is compiled)
            if step % STEPS == STEPS - 1:
                second += sums.to(x.dtype.element_ty).to(tl.float32)
                sums = tl.zeros([OUTPUT_TILE, TOKEN_TILE], tl.float32)

    at = (part * rows + tokens).to(tl.int64) * OUTPUTS + outputs
    kept = (outputs < OUTPUTS) & (tokens < rows)
    if gates is not None:
        sums, second = tl.load(gates + at, kept, 0.0), sums
    if ACTIVATION is not None:
        is_gated: tl.constexpr = ENDING == _GATE or gates is not None
        sums = activate(sums, second if is_gated else 1.0, ACTIVATION)
    if ENDING == _ADD:
        sums = tl.load(out + at, kept, 0.0).to(tl.float32) + second
    tl.store(out + at, sums.to(out.dtype.element_ty), kept)


@triton.jit
def _find_pairs(
    pairs: tl.tensor,
    counts: tl.tensor,
    tile: tl.tensor,
    all_pairs: tl.tensor,
    CHOSEN: tl.constexpr,
    EXPERTS: tl.constexpr,
    TILE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """A tile's expert and its pairs, padded with `all_pairs`.

    Tiles are dealt to the experts in order. A spare tile gets an expert of `EXPERTS` or more.
    """
    experts = tl.arange(0, _padded(EXPERTS))
    sizes = tl.load(counts + experts, experts < EXPERTS, 0)
    tiles = (sizes + TILE - 1) // TILE
    is_before = tl.cumsum(tiles) <= tile
    expert = tl.sum(is_before.to(tl.int32))
    places = (tile - tl.sum(tl.where(is_before, tiles, 0))) * TILE + tl.arange(0, TILE)
    is_pair = places < tl.sum(tl.where(experts == expert, sizes, 0))
    at = pairs + expert.to(tl.int64) * (all_pairs // CHOSEN) + places
    return expert, tl.load(at, is_pair, all_pairs)


@triton.jit
def activate(gate: tl.tensor, up: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    if ACTIVATION == "gelu_erf":
        result = 0.5 * gate * (1 + tl.erf(gate * _SQRT_HALF)) * up
    else:
        result = _sigmoid_gate(gate, up, ACTIVATION)
    return result


@triton.jit
def _sigmoid_gate(gate: tl.tensor, up: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    if ACTIVATION == "silu":
        slope = gate
    elif ACTIVATION == "sigmoid":
        gate, slope = 1.0, gate
    elif ACTIVATION == "gelu":
        slope = _GELU * (gate + 0.044715 * gate * gate * gate)
    else:
        gate, up = tl.minimum(gate, 7.0), tl.minimum(tl.maximum(up, -7.0), 7.0) + 1
        slope = 1.702 * gate
    return gate * tl.sigmoid(slope) * up

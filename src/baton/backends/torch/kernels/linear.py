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
"""

import functools
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from baton.backends.torch.kernels.layout import padded, shared_bytes
from baton.backends.torch.kernels.unpacking import unpack_tile
from baton.backends.torch.packed import PADDING, Matrix, Packed

PARTS = 8
_STORE, _GATE, _ADD = tl.constexpr(0), tl.constexpr(1), tl.constexpr(2)
_TOKEN_TILES = (16, 64, 128)
_FEW_ROWS = 256  # up to here, reading the weight takes longer than multiplying by it
_ENOUGH_PROGRAMS = 128  # about one for each multiprocessor
_HALF_SHARED = 110 << 10  # lets two programs share a multiprocessor


class Tile(NamedTuple):
    outputs: int
    tokens: int
    inputs: int
    warps: int
    stages: int


def linear(
    x: Tensor, weight: Matrix, bias: Tensor | None = None, dtype: torch.dtype | None = None
) -> Tensor:
    out = x.new_empty((len(x), len(weight)), dtype=dtype)
    return _launch(x, weight, bias, out, _STORE.value, 1)


def swiglu(x: Tensor, gate_up: Matrix) -> Tensor:
    return _launch(x, gate_up, None, x.new_empty((len(x), len(gate_up) // 2)), _GATE.value, 1)


def gated_linear(x: Tensor, up: Matrix, gates: Tensor) -> Tensor:
    return _launch(x, up, None, x.new_empty(gates.shape), _STORE.value, 1, gates.contiguous())


def partial_products(x: Tensor, weight: Matrix, bias: Tensor | None, parts: int) -> Tensor:
    out = x.new_empty((parts, len(x), len(weight)))
    return _launch(x, weight, bias, out, _STORE.value, parts)


def add_linear(total: Tensor, x: Tensor, weight: Matrix, bias: Tensor | None, parts: int) -> None:
    _launch(x, weight, bias, total, _ADD.value, parts)


def _launch(
    x: Tensor,
    weight: Matrix,
    bias: Tensor | None,
    out: Tensor,
    ending: int,
    parts: int,
    gates: Tensor | None = None,
) -> Tensor:
    (rows, inputs), outputs = x.shape, out.shape[-1]
    assert out.is_contiguous()
    assert inputs % parts == 0
    if not rows:
        return out
    part, side_by_side = inputs // parts, 1 if ending == _ADD.value else parts
    tokens = next((size for size in _TOKEN_TILES if rows <= size), _TOKEN_TILES[-1])
    shape = tokens if rows <= _FEW_ROWS else None, outputs * side_by_side, part, ending
    storage: tuple[object, ...]
    if isinstance(weight, Packed):
        tile, storage = choose_packed_tile(*shape), (weight.layout, weight.skipped, weight.lead)
        unused = max((weight.lead + number * part) % tile.inputs for number in range(parts))
    else:
        tile, storage, unused = choose_tile(*shape), (None, 0, 0), 0
    _product[-(-outputs // tile.outputs), -(-rows // tile.tokens), side_by_side](
        x.contiguous(),
        weight.arrays if isinstance(weight, Packed) else weight,
        bias,
        gates,
        out,
        rows,
        outputs,
        inputs,
        parts,
        -(-(unused + part) // tile.inputs),
        ending,
        *storage,
        tile.outputs,
        tile.tokens,
        tile.inputs,
        num_warps=tile.warps,
        num_stages=tile.stages,
        enable_fp_fusion=False,
    )
    return out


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
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    PARTS: tl.constexpr,
    STEPS: tl.constexpr,
    ENDING: tl.constexpr,
    LAYOUT: tl.constexpr,
    SKIPPED: tl.constexpr,
    LEAD: tl.constexpr,
    OUTPUT_TILE: tl.constexpr,
    TOKEN_TILE: tl.constexpr,
    INPUT_TILE: tl.constexpr,
) -> None:
    """The grid is (outputs, tokens, parts). With `_ADD`, one program does all the parts in turn.

    A part takes `STEPS` tiles. With a `LAYOUT`, `weight` is the arrays of a `Packed`, and
    `SKIPPED` and `LEAD` are its fields.
    """
    PART: tl.constexpr = INPUTS // PARTS
    ROWS: tl.constexpr = 2 * OUTPUTS if ENDING == _GATE else OUTPUTS
    # Programs that run together take a block of tiles, so that they share what is in the L2 cache.
    token_tile, output_tile = tl.swizzle2d(
        tl.program_id(1), tl.program_id(0), tl.num_programs(1), tl.num_programs(0), 8
    )
    part = tl.program_id(2)
    outputs = (output_tile * OUTPUT_TILE + tl.arange(0, OUTPUT_TILE))[:, None]
    tokens = (token_tile * TOKEN_TILE + tl.arange(0, TOKEN_TILE))[None, :]
    inputs, clamped = tl.arange(0, INPUT_TILE), tl.minimum(outputs, OUTPUTS - 1)
    activations = x + tokens.to(tl.int64) * INPUTS + inputs[:, None] - LEAD
    if LAYOUT is None:
        weights = weight + clamped.to(tl.int64) * INPUTS + inputs[None, :]

    sums = tl.zeros([OUTPUT_TILE, TOKEN_TILE], tl.float32)
    second = tl.zeros([OUTPUT_TILE, TOKEN_TILE], tl.float32)  # the up projection, or earlier parts
    if bias is not None:
        sums += tl.where(part == 0, tl.load(bias + clamped).to(tl.float32), 0.0)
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
                    outputs + half * OUTPUTS,
                    outputs < OUTPUTS,
                    start,
                    LAYOUT,
                    ROWS,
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
    if ENDING == _GATE or gates is not None:
        sums = sums * tl.sigmoid(sums) * second
    if ENDING == _ADD:
        sums = tl.load(out + at, kept, 0.0).to(tl.float32) + second
    tl.store(out + at, sums.to(out.dtype.element_ty), kept)

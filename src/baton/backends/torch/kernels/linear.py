"""Products of bf16 activations, [rows, inputs], with a weight, [outputs, inputs].

Each output has one fp32 accumulator, which starts from the bias and walks the inputs upwards. The
weight is the left factor. Hopper picks its instruction by that factor's rows, so one token and a
long prompt use the same one.

A product whose inputs a slice divides is always cut into `PARTS` parts, even on one GPU. Each part
is rounded to bf16, and the parts are added in order. That gives the same bits on 1, 2, 4 and 8
ranks, and also gives a small batch enough programs to fill the GPU.
"""

import functools
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from baton.backends.torch.kernels.layout import padded, shared_bytes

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
    x: Tensor, weight: Tensor, bias: Tensor | None = None, dtype: torch.dtype | None = None
) -> Tensor:
    out = x.new_empty((len(x), len(weight)), dtype=dtype)
    return _launch(x, weight, bias, out, _STORE.value, 1)


def swiglu(x: Tensor, gate_up: Tensor) -> Tensor:
    return _launch(x, gate_up, None, x.new_empty((len(x), len(gate_up) // 2)), _GATE.value, 1)


def partial_products(x: Tensor, weight: Tensor, bias: Tensor | None, parts: int) -> Tensor:
    out = x.new_empty((parts, len(x), len(weight)))
    return _launch(x, weight, bias, out, _STORE.value, parts)


def add_linear(total: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None, parts: int) -> None:
    _launch(x, weight, bias, total, _ADD.value, parts)


def _launch(
    x: Tensor, weight: Tensor, bias: Tensor | None, out: Tensor, ending: int, parts: int
) -> Tensor:
    (rows, inputs), outputs = x.shape, out.shape[-1]
    assert out.is_contiguous()
    assert inputs % parts == 0
    if rows:
        side_by_side = 1 if ending == _ADD.value else parts
        tokens = next((size for size in _TOKEN_TILES if rows <= size), _TOKEN_TILES[-1])
        tile = choose_tile(
            tokens if rows <= _FEW_ROWS else None, outputs * side_by_side, inputs // parts, ending
        )
        grid = -(-outputs // tile.outputs), -(-rows // tile.tokens), side_by_side
        _product[grid](
            x.contiguous(),
            weight,
            bias,
            out,
            rows,
            outputs,
            inputs,
            parts,
            ending,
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


@triton.jit(do_not_specialize=["rows"])
def _product(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    PARTS: tl.constexpr,
    ENDING: tl.constexpr,
    OUTPUT_TILE: tl.constexpr,
    TOKEN_TILE: tl.constexpr,
    INPUT_TILE: tl.constexpr,
) -> None:
    """The grid is (outputs, tokens, parts). With `_ADD`, one program does all the parts in turn."""
    PART: tl.constexpr = INPUTS // PARTS
    STEPS: tl.constexpr = (PART + INPUT_TILE - 1) // INPUT_TILE
    # Programs that run together take a block of tiles, so that they share what is in the L2 cache.
    token_tile, output_tile = tl.swizzle2d(
        tl.program_id(1), tl.program_id(0), tl.num_programs(1), tl.num_programs(0), 8
    )
    part = tl.program_id(2)
    outputs = (output_tile * OUTPUT_TILE + tl.arange(0, OUTPUT_TILE))[:, None]
    tokens = (token_tile * TOKEN_TILE + tl.arange(0, TOKEN_TILE))[None, :]
    inputs, clamped = tl.arange(0, INPUT_TILE), tl.minimum(outputs, OUTPUTS - 1)
    weights = weight + clamped.to(tl.int64) * INPUTS + part * PART + inputs[None, :]
    activations = x + tokens.to(tl.int64) * INPUTS + part * PART + inputs[:, None]

    sums = tl.zeros([OUTPUT_TILE, TOKEN_TILE], tl.float32)
    second = tl.zeros([OUTPUT_TILE, TOKEN_TILE], tl.float32)  # the up projection, or earlier parts
    if bias is not None:
        sums += tl.where(part == 0, tl.load(bias + clamped).to(tl.float32), 0.0)
    for step in range(STEPS * (PARTS if ENDING == _ADD else 1)):
        within = step % STEPS * INPUT_TILE
        start = step // STEPS * PART + within
        inside = (inputs < PART - within) | (PART % INPUT_TILE == 0)
        own = tl.load(activations + start, inside[:, None] & (tokens < rows), 0.0)
        sums = tl.dot(tl.load(weights + start, inside[None, :], 0.0), own, sums)
        if ENDING == _GATE:
            up = tl.load(weights + OUTPUTS * INPUTS + start, inside[None, :], 0.0)
            second = tl.dot(up, own, second)
        if ENDING == _ADD:  # noqa: SIM102 (this one is decided when it is compiled)
            if step % STEPS == STEPS - 1:
                second += sums.to(x.dtype.element_ty).to(tl.float32)
                sums = tl.zeros([OUTPUT_TILE, TOKEN_TILE], tl.float32)

    at = out + (part * rows + tokens).to(tl.int64) * OUTPUTS + outputs
    kept = (outputs < OUTPUTS) & (tokens < rows)
    if ENDING == _GATE:
        sums = sums * tl.sigmoid(sums) * second
    if ENDING == _ADD:
        sums = tl.load(at, kept, 0.0).to(tl.float32) + second
    tl.store(at, sums.to(out.dtype.element_ty), kept)

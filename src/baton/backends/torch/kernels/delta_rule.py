"""The gated delta rule and its convolution, in fp32.

A prompt's tokens and a decoded one go through the same loop, a token at a time, and the state is
stored unrounded. So it does not matter where a chunk ends.

A key head's channels are its query's, its key's, and then its value heads', as in a state page.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from baton.backends.torch.kernels.layout import padded
from baton.backends.torch.reference import L2_EPSILON
from baton.backends.torch.step import Scan, Step
from baton.protocol.model import RecurrentLayers

_SCAN_FIELDS = tl.constexpr(len(Scan._fields))
_L2_EPSILON = tl.constexpr(L2_EPSILON)
_COLUMNS = 32  # of a key head's matrices, which one program keeps in its registers
_padded = triton.constexpr_function(padded)


def delta_net(
    qkv: Tensor,
    betas: Tensor,
    steps: Tensor,
    weights: tuple[Tensor, Tensor, Tensor],
    state: Tensor,
    step: Step,
    group: RecurrentLayers,
    layer: int,
) -> Tensor:
    (conv, log_rates, step_biases), (_, key_heads, stripe) = weights, state.shape
    values = group.value_heads // group.key_heads * group.value_dim
    qkv, rows, channels = qkv.contiguous(), len(qkv), 2 * group.key_dim + values
    floats = group.key_dim * values + (group.conv_width - 1) * channels
    mixed = qkv.new_empty((rows, key_heads, channels), dtype=torch.float32)
    out = qkv.new_empty((rows, key_heads * values))
    shared = (
        *(qkv, mixed, step.scans, step.pages, state, group.layers.index(layer) * floats),
        *(state.stride(0), stripe, key_heads, group.key_dim, values, group.conv_width),
    )
    _convolve[rows, key_heads](*shared, conv, step.owners, num_warps=4, enable_fp_fusion=False)
    _recur[len(step.scans), key_heads, -(-values // _COLUMNS)](
        *shared,
        betas.contiguous(),
        steps.contiguous(),
        log_rates,
        step_biases,
        out,
        -(-len(group.layers) * floats // stripe),
        group.value_dim,
        _COLUMNS,
        num_warps=8,
        enable_fp_fusion=False,
    )
    return out


@triton.jit(do_not_specialize=["start"])
def _convolve(
    qkv: tl.tensor,
    mixed: tl.tensor,
    scans: tl.tensor,
    pages: tl.tensor,
    state: tl.tensor,
    start: tl.tensor,
    PAGE_STRIDE: tl.constexpr,
    STRIPE: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUES: tl.constexpr,
    WIDTH: tl.constexpr,
    conv: tl.tensor,
    owners: tl.tensor,
) -> None:
    """The grid is (rows, key heads). `start` is where the layer begins in a key head's state."""
    CHANNELS: tl.constexpr = 2 * KEY_DIM + VALUES
    row, channels = tl.program_id(0), tl.arange(0, _padded(CHANNELS))
    scan, inside = scans + tl.load(owners + row) * _SCAN_FIELDS, channels < CHANNELS
    weights = conv + _columns(channels, KEY_HEADS, KEY_DIM, VALUES) * WIDTH
    x = tl.zeros(channels.shape, tl.float32)
    for tap in tl.static_range(WIDTH):
        token = row - tl.load(scan) - (WIDTH - 1) + tap
        inputs = _inputs(
            qkv, scan, pages, state, start, token, channels, inside,
            PAGE_STRIDE, STRIPE, KEY_HEADS, KEY_DIM, VALUES, WIDTH,
        )  # fmt: skip
        x = tl.fma(inputs, tl.load(weights + tap, inside, 0.0), x)
    x *= tl.sigmoid(x)
    is_query, is_value = channels < KEY_DIM, channels >= 2 * KEY_DIM
    of_query = tl.rsqrt(tl.sum(tl.where(is_query, x * x, 0.0)) + _L2_EPSILON) * KEY_DIM**-0.5
    of_key = tl.rsqrt(tl.sum(tl.where(is_query | is_value, 0.0, x * x)) + _L2_EPSILON)
    x *= tl.where(is_query, of_query, tl.where(is_value, 1.0, of_key))
    at = (row.to(tl.int64) * KEY_HEADS + tl.program_id(1)) * CHANNELS + channels
    tl.store(mixed + at, x, inside)


@triton.jit(do_not_specialize=["start"])
def _recur(
    qkv: tl.tensor,
    mixed: tl.tensor,
    scans: tl.tensor,
    pages: tl.tensor,
    state: tl.tensor,
    start: tl.tensor,
    PAGE_STRIDE: tl.constexpr,
    STRIPE: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUES: tl.constexpr,
    WIDTH: tl.constexpr,
    betas: tl.tensor,
    steps: tl.tensor,
    log_rates: tl.tensor,
    step_biases: tl.tensor,
    out: tl.tensor,
    STATE_PAGES: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """The grid is (sequences, key heads, tiles of values). No value's column needs another's."""
    CHANNELS: tl.constexpr = 2 * KEY_DIM + VALUES
    GROUP: tl.constexpr = VALUES // VALUE_DIM
    scan, key_head = scans + tl.program_id(0) * _SCAN_FIELDS, tl.program_id(1)
    first_row, rows, table = tl.load(scan), tl.load(scan + 1), tl.load(scan + 4)
    drafts, read = tl.load(scan + 3), pages + table
    dims = tl.arange(0, _padded(KEY_DIM))[:, None]
    columns = (tl.program_id(2) * TILE + tl.arange(0, TILE))[None, :]
    is_dim, is_column = dims < KEY_DIM, columns < VALUES
    heads = key_head * GROUP + columns // VALUE_DIM
    rate = -tl.exp(tl.load(log_rates + heads, is_column, 0.0))
    bias = tl.load(step_biases + heads, is_column, 0.0)

    places = start + (columns // VALUE_DIM * KEY_DIM + dims) * VALUE_DIM + columns % VALUE_DIM
    kept = is_dim & is_column & (tl.load(scan + 2) > 0)
    matrix = tl.load(_locate(state, read, places, kept, PAGE_STRIDE, STRIPE), kept, 0.0)
    # The state is written after the rows before the drafts, and then after each draft.
    for part in range(drafts + 1):
        stop, written = rows - drafts + part, read + (part + 1) * STATE_PAGES
        for number in range(tl.where(part > 0, stop - 1, 0), stop):
            row = (first_row + number).to(tl.int64)
            own = mixed + (row * KEY_HEADS + key_head) * CHANNELS
            query = tl.load(own + dims, is_dim, 0.0)
            key = tl.load(own + KEY_DIM + dims, is_dim, 0.0)
            value = tl.load(own + 2 * KEY_DIM + columns, is_column, 0.0)
            at = row * KEY_HEADS * GROUP + heads
            beta = tl.sigmoid(tl.load(betas + at, is_column, 0.0).to(tl.float32))
            size = tl.load(steps + at, is_column, 0.0).to(tl.float32) + bias
            matrix *= tl.exp(rate * (tl.maximum(size, 0.0) + tl.log(1 + tl.exp(-tl.abs(size)))))
            matrix += key * ((value - tl.sum(matrix * key, 0)[None, :]) * beta)
            result = tl.sum(matrix * query, 0)[None, :]
            tl.store(out + (row * KEY_HEADS + key_head) * VALUES + columns, result, is_column)
        # The pages to write may be those that were read, and several warps may hold one element.
        tl.debug_barrier()
        is_real = is_dim & is_column & (table >= 0)
        tl.store(_locate(state, written, places, is_real, PAGE_STRIDE, STRIPE), matrix, is_real)

        if tl.program_id(2) == 0:
            channels = tl.arange(0, _padded(CHANNELS))
            inside = (channels < CHANNELS) & (table >= 0)
            for older in tl.static_range(WIDTH - 1):
                inputs = _inputs(
                    qkv, scan, pages, state, start, stop - (WIDTH - 1) + older, channels, inside,
                    PAGE_STRIDE, STRIPE, KEY_HEADS, KEY_DIM, VALUES, WIDTH,
                )  # fmt: skip
                tl.debug_barrier()
                history = start + KEY_DIM * VALUES + older * CHANNELS + channels
                tl.store(
                    _locate(state, written, history, inside, PAGE_STRIDE, STRIPE), inputs, inside
                )


@triton.jit
def _inputs(
    qkv: tl.tensor,
    scan: tl.tensor,
    pages: tl.tensor,
    state: tl.tensor,
    start: tl.tensor,
    token: tl.tensor,
    channels: tl.tensor,
    inside: tl.tensor,
    PAGE_STRIDE: tl.constexpr,
    STRIPE: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUES: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    """The convolution's inputs at a token of the chunk. Those before token 0 are in the state."""
    CHANNELS: tl.constexpr = 2 * KEY_DIM + VALUES
    row = qkv + (tl.load(scan) + token).to(tl.int64) * KEY_HEADS * CHANNELS
    new = tl.load(row + _columns(channels, KEY_HEADS, KEY_DIM, VALUES), inside & (token >= 0), 0.0)
    places = start + KEY_DIM * VALUES + (WIDTH - 1 + token) * CHANNELS + channels
    is_old = inside & (token < 0) & (tl.load(scan + 2) > 0)
    old = _locate(state, pages + tl.load(scan + 4), places, is_old, PAGE_STRIDE, STRIPE)
    return tl.where(token >= 0, new.to(tl.float32), tl.load(old, is_old, 0.0))


@triton.jit
def _columns(
    channels: tl.tensor, KEY_HEADS: tl.constexpr, KEY_DIM: tl.constexpr, VALUES: tl.constexpr
) -> tl.tensor:
    """Where the program's key head has its channels among all queries, keys and values."""
    head = tl.program_id(1)
    of_keys = (channels // KEY_DIM * KEY_HEADS + head) * KEY_DIM + channels % KEY_DIM
    of_values = 2 * (KEY_HEADS - 1) * KEY_DIM + head * VALUES + channels
    return tl.where(channels < 2 * KEY_DIM, of_keys, of_values)


@triton.jit
def _locate(
    state: tl.tensor,
    table: tl.tensor,
    places: tl.tensor,
    kept: tl.tensor,
    PAGE_STRIDE: tl.constexpr,
    STRIPE: tl.constexpr,
) -> tl.tensor:
    """The addresses of some floats of the program's key head."""
    page = tl.load(table + places // STRIPE, kept, 0).to(tl.int64)
    return state + page * PAGE_STRIDE + tl.program_id(1) * STRIPE + places % STRIPE

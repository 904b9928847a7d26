"""Reference kernels in plain torch. They run on CPUs, and Triton's are tested against them.

Their sums follow the shapes of a step, so their results vary a little with the batch.

Activations are fp32 or bf16. A packed weight is unpacked a slab at a time, for each product.
Heads are [rows, heads, dim]. A layer's keys or values are [pages, kv heads, ...], where
`pages.py` describes the rest.
"""

from itertools import pairwise

import torch
from torch import Tensor
from torch.nn import functional

from baton.backends.torch.packed import Matrix, Packed, slabs
from baton.backends.torch.pages import LARGEST_CODE, LEAST_PEAK, codes_and_scales, hadamard_size
from baton.backends.torch.step import Step, Task
from baton.protocol.model import PAGE_TOKENS
from baton.protocol.pages import pages_for

PARTS = 1  # how many parts a product is cut into, over all ranks, if a slice divides its inputs


def linear(
    x: Tensor, weight: Matrix, bias: Tensor | None = None, dtype: torch.dtype | None = None
) -> Tensor:
    if isinstance(weight, Packed):
        return partial_products(x, weight, bias, 1)[0].to(dtype or x.dtype)
    return functional.linear(x, weight, bias).to(dtype or x.dtype)


def swiglu(x: Tensor, gate_up: Matrix) -> Tensor:
    """`gate_up` is the two weights concatenated."""
    gate, up = linear(x, gate_up).chunk(2, dim=1)
    return functional.silu(gate) * up


def gated_linear(x: Tensor, up: Matrix, gates: Tensor) -> Tensor:
    """`swiglu` for two weights that are not stored alike. `gates` is the first product, in fp32."""
    return (functional.silu(gates) * linear(x, up)).to(x.dtype)


def partial_products(x: Tensor, weight: Matrix, bias: Tensor | None, parts: int) -> Tensor:
    """Of equal parts of the inputs, as [parts, rows, outputs]. The first part has the bias."""
    if isinstance(weight, Packed):
        out = x.new_empty((parts, len(x), len(weight)))
        for rows in slabs(range(len(weight)), x.shape[1]) if len(x) else ():
            values, own_bias = weight.values(rows).to(x.dtype), None if bias is None else bias[rows]
            out[:, :, rows] = partial_products(x, values, own_bias, parts)
        return out
    pairs = enumerate(zip(x.chunk(parts, dim=1), weight.chunk(parts, dim=1), strict=True))
    return torch.stack([linear(*pair, None if number else bias) for number, pair in pairs])


def add_parts(total: Tensor, parts: Tensor) -> None:
    """In place. The parts are summed in order and in fp32, and their sum is added."""
    total.copy_(total + sum(parts.float()))


def add_linear(total: Tensor, x: Tensor, weight: Matrix, bias: Tensor | None, parts: int) -> None:
    add_parts(total, partial_products(x, weight, bias, parts))


def rms_norm(x: Tensor, scale: Tensor, epsilon: float, parts: Tensor | None = None) -> Tensor:
    """Of [rows, width]. Any `parts` are first added to x, as by `add_parts`."""
    if parts is not None:
        add_parts(x, parts)
    return _normed(x, scale, epsilon).to(x.dtype)


def rotate_and_store(
    qkv: Tensor,
    key_pages: Tensor,
    value_pages: Tensor,
    step: Step,
    turns: Tensor | None = None,
    norms: tuple[Tensor, Tensor, float] | None = None,
) -> Tensor:
    """Rotates queries and keys, writes keys and values to their slots, and returns the queries.

    `turns` are fp32 [rows, dim]: cosines, and then sines. With `norms`, each head is first
    normalised with the scale for queries or that for keys.
    """
    kv_heads = key_pages.shape[1]
    queries, keys, values = qkv.float().tensor_split([-2 * kv_heads, -kv_heads], dim=1)
    if norms:
        queries, keys = _normed(queries, norms[0], norms[2]), _normed(keys, norms[1], norms[2])
    if turns is not None:
        queries, keys = _rotated(queries, turns), _rotated(keys, turns)
    if key_pages.dtype == torch.int8:
        size = hadamard_size(qkv.shape[2])
        queries, keys = _hadamard(queries, size) / size, _hadamard(keys, size)
    is_real = step.slots >= 0
    page, place = step.slots[is_real] // PAGE_TOKENS, step.slots[is_real] % PAGE_TOKENS
    for pages, heads in ((key_pages, keys[is_real]), (value_pages, values[is_real])):
        codes, scales = codes_and_scales(pages)
        if scales is not None:
            own = heads.abs().amax(2).clamp(min=LEAST_PEAK) / LARGEST_CODE
            scales[page, :, place], heads = own, (heads / own[:, :, None]).round()
        codes[page, :, place] = heads.to(codes.dtype)
    return queries.to(qkv.dtype)


def attend(
    queries: Tensor,
    key_pages: Tensor,
    value_pages: Tensor,
    step: Step,
    scale: float,
    window: int = 0,
    softcap: float = 0.0,
) -> Tensor:
    """Causal, over KV that has been written. The result is contiguous, and zero for padding.

    A query sees the last `window` keys, or with 0 all of them. With a `softcap`, a scaled score s
    becomes softcap * tanh(s / softcap). What lies past a sequence's end may be anything, even NaN.
    """
    out = queries.new_zeros(queries.shape)
    last_spans = [end - 1 for start, end in pairwise(step.span_starts.tolist()) if end > start]
    for task in map(Task._make, step.blocks.tolist() + step.spans[last_spans].tolist()):
        first = max(0, task.position + 1 - window) if window else 0
        pages = step.pages[task.table :][first // PAGE_TOKENS : pages_for(task.high)]
        seen = slice(first % PAGE_TOKENS, first % PAGE_TOKENS + task.high - first)
        keys, values = (
            _widened(each[pages]).transpose(0, 1).flatten(1, 2)[:, seen]
            for each in (key_pages, value_pages)
        )
        rows = slice(task.first_row, task.first_row + task.rows)
        own = queries[rows].float().transpose(0, 1)
        positions = torch.arange(first, task.high, device=queries.device)
        behind = positions[-task.rows :, None] - positions
        visible = (behind >= 0) & (behind < (window or task.high))
        out[rows] = _attend(own, keys, values, visible, scale, softcap).transpose(0, 1)
    return out


def _attend(
    queries: Tensor, keys: Tensor, values: Tensor, visible: Tensor, scale: float, softcap: float
) -> Tensor:
    """[heads, rows, dim]. The heads that share keys are taken as more rows."""
    grouped = queries.reshape(len(keys), -1, queries.shape[2])
    visible = visible.repeat(len(queries) // len(keys), 1)
    if softcap:
        scores = softcap * torch.tanh(grouped @ keys.mT * (scale / softcap))
        attended = scores.masked_fill_(~visible, -torch.inf).softmax(2) @ values
    else:
        attention = functional.scaled_dot_product_attention
        attended = attention(grouped[None], keys[None], values[None], visible, scale=scale)
    return attended.reshape(queries.shape)


def _widened(pages: Tensor) -> Tensor:
    codes, scales = codes_and_scales(pages)
    return codes.float() if scales is None else codes * scales[..., None]


def _hadamard(heads: Tensor, size: int) -> Tensor:
    for level in range(size.bit_length() - 1):
        low, high = heads.unflatten(2, (-1, 2, 1 << level)).unbind(3)
        heads = torch.stack([low + high, low - high], dim=3).flatten(2)
    return heads


def _rotated(heads: Tensor, turns: Tensor) -> Tensor:
    (low, high), (cos, sin) = heads.chunk(2, dim=2), turns[:, None].chunk(2, dim=2)
    return torch.cat([low * cos - high * sin, high * cos + low * sin], dim=2)


def _normed(x: Tensor, scale: Tensor, epsilon: float) -> Tensor:
    x = x.float()
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + epsilon) * scale

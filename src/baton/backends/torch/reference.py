"""Reference kernels in plain torch. They run on CPUs, and Triton's are tested against them.

Their sums follow the shapes of a step, so their results vary a little with the batch.

Activations are fp32 or bf16. A packed weight is unpacked a slab at a time, for each product.
Heads are [rows, heads, dim]. A layer's keys or values are [pages, kv heads, ...], where
`pages.py` describes the rest.
"""

from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from baton.backends.ops import Activation
from baton.backends.sharding import share
from baton.backends.torch.loras import Loras
from baton.backends.torch.packed import Matrix, Packed, slabs
from baton.backends.torch.pages import LARGEST_CODE, LEAST_PEAK, codes_and_scales, hadamard_size
from baton.backends.torch.routing import Routing
from baton.backends.torch.step import Scan, Step, Task
from baton.protocol.model import PAGE_TOKENS, RecurrentLayers
from baton.protocol.pages import pages_for

PARTS = 1  # how many parts a product is cut into, over all ranks, if a slice divides its inputs
L2_EPSILON = 1e-6  # for the norms of a DeltaNet's queries and keys


class Norms(NamedTuple):
    """`HeadNorms`, with its weights loaded."""

    query: Tensor
    key: Tensor | None
    epsilon: float
    values: bool = False


def linear(
    x: Tensor,
    weight: Matrix,
    bias: Tensor | None = None,
    dtype: torch.dtype | None = None,
    routing: Routing | None = None,
) -> Tensor:
    """With a `routing`, the weight and the bias are those of this rank's experts, concatenated.

    The result then has a row for each pair, and x may have too. Other ranks' pairs are not written.
    """
    if routing:
        return _routed_linear(x, weight, bias, routing).to(dtype or x.dtype)
    if isinstance(weight, Packed):
        return partial_products(x, weight, bias, 1)[0].to(dtype or x.dtype)
    return functional.linear(x, weight, bias).to(dtype or x.dtype)


def activated_linear(
    x: Tensor, weight: Matrix, bias: Tensor | None, activation: Activation
) -> Tensor:
    return _activate(linear(x, weight, bias), x.new_ones(()), activation)


def glu(
    x: Tensor,
    gate_up: Matrix,
    activation: Activation = "silu",
    bias: Tensor | None = None,
    routing: Routing | None = None,
) -> Tensor:
    """`gate_up` is the two weights concatenated, and so is the bias."""
    gate, up = linear(x, gate_up, bias, None, routing).chunk(2, dim=1)
    return _activate(gate, up, activation)


def gated_linear(
    x: Tensor,
    up: Matrix,
    gates: Tensor,
    activation: Activation = "silu",
    bias: Tensor | None = None,
    routing: Routing | None = None,
) -> Tensor:
    """`glu` for two weights that are not stored alike. `gates` is the first product, in fp32."""
    return _activate(gates, linear(x, up, bias, None, routing), activation).to(x.dtype)


def gate(
    x: Tensor, gates: Tensor, activation: Activation, dtype: torch.dtype | None = None
) -> Tensor:
    """`gates` has x's shape, or one column."""
    return _activate(gates.float(), x.float(), activation).to(dtype or x.dtype)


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


def add_parts(total: Tensor, parts: Tensor, factor: float = 1.0) -> None:
    """In place. The parts are summed in order and in fp32, and factor * their sum is added."""
    total.copy_(torch.add(total, sum(parts.float()), alpha=factor))


def add_linear(total: Tensor, x: Tensor, weight: Matrix, bias: Tensor | None, parts: int) -> None:
    add_parts(total, partial_products(x, weight, bias, parts))


def add_lora(out: Tensor, x: Tensor, loras: Loras, groups: Tensor) -> None:
    """Adds each row's B(Ax) to the result of `linear`, or by parts to `partial_products`'.

    `groups` are as in `Step.adapted`, and list the rows that have an adapter.
    """
    parts = out if out.dim() == 3 else out[None]
    for slot in set(groups[:, 0].tolist()) - {-1}:
        rows = groups[groups[:, 0] == slot, 1:].flatten()
        rows = rows[rows >= 0]
        inputs = x[rows].chunk(len(parts), dim=1)
        for pair, own in zip(loras.pairs[slot], parts.split(loras.widths, dim=2), strict=True):
            if pair is None:
                continue
            for part, a in enumerate(pair.a.chunk(len(parts), dim=1)):
                change = linear(linear(inputs[part], a).float(), pair.b.float())
                own[part, rows] = (own[part, rows] + change).to(out.dtype)


def route(scores: Tensor, chosen: int, renormalise: bool, own: range) -> Routing:
    """Chooses each row's experts as `Ops.experts` says, and lists the pairs of those in `own`."""
    (rows, experts), scores = scores.shape, scores.float()
    choices = scores.argsort(dim=1, descending=True, stable=True)[:, :chosen].sort().values
    if renormalise:
        weights = scores.gather(1, choices).softmax(1)
    else:
        weights = scores.softmax(1).gather(1, choices)
    is_own = choices.flatten() == torch.arange(own.start, own.stop, device=scores.device)[:, None]
    pairs = is_own.argsort(dim=1, descending=True, stable=True)[:, :rows]
    return Routing(choices.int(), weights, pairs.int(), is_own.sum(1).int(), own, experts)


def mix(results: Tensor, routing: Routing) -> Tensor:
    """Each row's weighted sum of its pairs' results, on a rank that has all the experts."""
    return partial_mixtures(results, routing, range(1), 1)[0]


def partial_mixtures(results: Tensor, routing: Routing, own: range, parts: int) -> Tensor:
    """Cuts the experts into `parts`, and mixes each of those in `own`: [own, rows, width]."""
    choices = routing.choices[:, :, None]
    weighted = results.unflatten(0, routing.choices.shape) * routing.weights[:, :, None]
    shares = (share(routing.experts, part, parts) for part in own)
    sums = [weighted.where((choices >= s.start) & (choices < s.stop), 0).sum(1) for s in shares]
    return torch.stack(sums).to(results.dtype)


def rms_norm(
    x: Tensor, scale: Tensor | None, epsilon: float, parts: Tensor | None = None
) -> Tensor:
    """Of [rows, width]. Any `parts` are first added to x, as by `add_parts`."""
    if parts is not None:
        add_parts(x, parts)
    return _normed(x, scale, epsilon).to(x.dtype)


def layer_norm(
    x: Tensor, scale: Tensor, bias: Tensor | None, epsilon: float, parts: Tensor | None = None
) -> Tensor:
    """Any `parts` are first added to x, as in `rms_norm`."""
    if parts is not None:
        add_parts(x, parts)
    shift = None if bias is None else bias.float()
    return functional.layer_norm(x.float(), scale.shape, scale.float(), shift, epsilon).to(x.dtype)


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
    """Rotates queries and keys, writes keys and values to their slots, and returns the queries.

    `turns` are fp32 cosines and then sines, with a column for each of a head's first channels. The
    other channels do not turn. With `norms`, each head is first normalised. Without `has_kv`, there
    are only queries.
    """
    kv_heads = key_pages.shape[1] * has_kv
    sizes = [qkv.shape[1] - 2 * kv_heads, kv_heads, kv_heads]
    queries, keys, values = torch.split(qkv.float(), sizes, dim=1)
    if norms:
        queries = _normed(queries, norms.query, norms.epsilon)
        keys = keys if norms.key is None else _normed(keys, norms.key, norms.epsilon)
        values = _normed(values, None, norms.epsilon) if norms.values else values
    if turns is not None:
        queries, keys = _rotated(queries, turns), _rotated(keys, turns)
    if key_pages.dtype == torch.int8:
        size = hadamard_size(qkv.shape[2])
        queries, keys = _hadamard(queries, size) / size, _hadamard(keys, size)
    if not has_kv:
        return queries.to(qkv.dtype)
    is_real = (slots := step.slots[table]) >= 0
    page, place = slots[is_real] // PAGE_TOKENS, slots[is_real] % PAGE_TOKENS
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
    sinks: Tensor | None = None,
    table: int = 0,
) -> Tensor:
    """Attends over KV that has been written. The result is contiguous, and zero for padding.

    A query sees the last `window` keys up to its own, or with 0 all of them, and any later ones up
    to its `Step.last_keys`. With a `softcap`, a scaled score s becomes softcap * tanh(s / softcap).
    `sinks` has one more score for each head, whose value is zero. What lies past a sequence's end
    may be anything, even NaN.
    """
    out = queries.new_zeros(queries.shape)
    last_spans = [end - 1 for start, end in pairwise(step.span_starts.tolist()) if end > start]
    for task in map(Task._make, step.blocks.tolist() + step.spans[last_spans].tolist()):
        first = max(0, task.position + 1 - window) if window else 0
        rows = slice(task.first_row, task.first_row + task.rows)
        last = (step.last_keys if len(step.last_keys) else step.positions)[rows, None]
        end = int(last[-1]) + 1
        at = task.table + (int(step.shifts[table, task.first_row]) if len(step.shifts) else 0)
        pages = step.pages[at + first // PAGE_TOKENS : at + pages_for(end)]
        seen = slice(first % PAGE_TOKENS, first % PAGE_TOKENS + end - first)
        keys, values = (
            _widened(each[pages]).transpose(0, 1).flatten(1, 2)[:, seen]
            for each in (key_pages, value_pages)
        )
        own = queries[rows].float().transpose(0, 1)
        positions = torch.arange(first, end, device=queries.device)
        behind = step.positions[rows, None] - positions
        visible = (positions <= last) & (behind < (window or end))
        out[rows] = _attend(own, keys, values, visible, scale, softcap, sinks).transpose(0, 1)
    return out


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
    """`Ops.delta_net` for the key heads in `state`, which is `KVCache.state`.

    `weights` are a `DeltaNet`'s in fp32, with its three convolutions concatenated.
    """
    (conv, log_rates, step_biases), (_, heads, stripe) = weights, state.shape
    dim, taps = group.key_dim, group.conv_width
    values = group.value_heads // group.key_heads * group.value_dim
    floats = dim * values + (taps - 1) * (2 * dim + values)

    def by_key_head(x: Tensor) -> Tensor:
        parts = x.float().split([heads * dim, heads * dim, heads * values], dim=1)
        return torch.cat([part.unflatten(1, (heads, -1)) for part in parts], dim=2)

    inputs, conv = by_key_head(qkv), by_key_head(conv.T).movedim(0, 2)
    out = qkv.new_zeros(len(qkv), heads * values)
    decays = (-log_rates.exp() * functional.softplus(steps.float() + step_biases)).exp()
    decays, betas = (x.view(len(x), heads, -1, 1, 1) for x in (decays, betas.float().sigmoid()))
    pieces = list(_stripes(group.layers.index(layer) * floats, floats, stripe))
    count = -(-len(group.layers) * floats // stripe)
    for scan in map(Scan._make, step.scans.tolist()):
        if scan.table < 0:
            continue
        pages = step.pages[scan.table :][: (2 + scan.drafts) * count].tolist()
        own, end = state.new_zeros(heads, floats), scan.first_row + scan.rows
        for number, in_stripe, in_layer in pieces if scan.position else ():
            own[:, in_layer] = state[pages[number], :, in_stripe]
        matrices = own[:, : dim * values].view(heads, -1, dim, group.value_dim)
        history = own[:, dim * values :].view(heads, taps - 1, -1).transpose(0, 1)
        seen = torch.cat([history, inputs[scan.first_row :][: scan.rows]])
        mixed = functional.silu((seen.unfold(0, taps, 1) * conv).sum(3))
        queries, keys = (_unit(mixed[:, :, None, n : n + dim]) for n in (0, dim))
        targets = mixed[:, :, 2 * dim :].unflatten(2, (-1, 1, group.value_dim))
        tokens = zip(queries[:, :, None] * dim**-0.5, keys[:, :, None], targets, strict=True)
        for row, (query, key, target) in enumerate(tokens, scan.first_row):
            matrices *= decays[row]
            matrices += key.mT * ((target - key @ matrices) * betas[row])
            out[row] = (query @ matrices).flatten()
            if (written := row + 2 + scan.drafts - end) > 0:  # which set of pages
                history.copy_(seen[row + 1 - scan.first_row :][: taps - 1])
                for number, in_stripe, in_layer in pieces:
                    state[pages[written * count + number], :, in_stripe] = own[:, in_layer]
    return out


def _stripes(start: int, count: int, stripe: int) -> Iterator[tuple[int, slice, slice]]:
    """For each state page that has some of these floats: their place there, and among them."""
    for number in range(start // stripe, -(-(start + count) // stripe)):
        first = number * stripe
        low, high = max(first, start), min(first + stripe, start + count)
        yield number, slice(low - first, high - first), slice(low - start, high - start)


def _unit(x: Tensor) -> Tensor:
    return x * torch.rsqrt(x.square().sum(-1, keepdim=True) + L2_EPSILON)


def _routed_linear(x: Tensor, stack: Matrix, bias: Tensor | None, routing: Routing) -> Tensor:
    outputs = len(stack) // len(routing.own)
    out = x.new_empty((routing.choices.numel(), outputs))
    for expert, count in enumerate(routing.counts.tolist()):
        if not count:
            continue
        pairs, first = routing.pairs[expert, :count], expert * outputs
        own = x[pairs // (len(out) // len(x))]
        for rows in slabs(range(first, first + outputs), x.shape[1]):
            values = stack.values(rows).to(x.dtype) if isinstance(stack, Packed) else stack[rows]
            product = linear(own, values, None if bias is None else bias[rows])
            out[pairs, rows.start - first : rows.stop - first] = product
    return out


def _activate(gate: Tensor, up: Tensor, activation: Activation) -> Tensor:
    match activation:
        case "silu":
            return functional.silu(gate) * up
        case "gelu":
            return functional.gelu(gate, approximate="tanh") * up
        case "gelu_erf":
            return functional.gelu(gate) * up
        case "sigmoid":
            return torch.sigmoid(gate) * up
        case "clamped":
            gate = gate.clamp(max=7)
            return gate * torch.sigmoid(1.702 * gate) * (up.clamp(-7, 7) + 1)


def _attend(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    visible: Tensor,
    scale: float,
    softcap: float,
    sinks: Tensor | None,
) -> Tensor:
    """[heads, rows, dim]. The heads that share keys are taken as more rows."""
    grouped = queries.reshape(len(keys), -1, queries.shape[2])
    visible = visible.repeat(len(queries) // len(keys), 1)
    if softcap or sinks is not None:
        scores = grouped @ keys.mT
        scores = softcap * torch.tanh(scores * (scale / softcap)) if softcap else scores * scale
        scores.masked_fill_(~visible, -torch.inf)
        if sinks is not None:
            of_rows = sinks.float().repeat_interleave(queries.shape[1]).view(len(keys), -1, 1)
            scores = torch.cat([scores, of_rows], dim=2)
        attended = scores.softmax(2)[:, :, : keys.shape[1]] @ values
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
    cos, sin = turns[:, None].chunk(2, dim=2)
    low, high, still = heads.tensor_split([cos.shape[2], turns.shape[1]], dim=2)
    return torch.cat([low * cos - high * sin, high * cos + low * sin, still], dim=2)


def _normed(x: Tensor, scale: Tensor | None, epsilon: float) -> Tensor:
    x = x.float()
    x = x * torch.rsqrt(x.square().mean(-1, keepdim=True) + epsilon)
    return x if scale is None else x * scale

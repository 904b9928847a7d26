"""Runs an architecture's forward pass with torch, on one rank of a slice.

Each `Weight` says how it is split among the ranks. The residual stream is whole on every rank, so
a Llama layer sums over the ranks twice.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from baton.backends.ops import (
    Activation,
    Checkpoint,
    DeltaNet,
    Expert,
    Forward,
    HeadNorms,
    Ops,
    Weight,
    trace_weights,
)
from baton.backends.torch.adapters import Adapters
from baton.backends.torch.kv_cache import KVCache
from baton.backends.torch.loras import Loras
from baton.backends.torch.packed import Matrix, Packed
from baton.backends.torch.rank import Rank
from baton.backends.torch.reference import Norms
from baton.backends.torch.routing import Routing
from baton.backends.torch.step import Step
from baton.backends.torch.weights import Fused, Shards, Stack
from baton.errors import SetupError
from baton.protocol.model import PAGE_TOKENS, ModelConfig, Quantization, Rope

# Up to this many rows, a product's parts are written out. Above it, one kernel adds them up.
_FEW_ROWS = 256

Factors = tuple[Tensor, Matrix, Tensor | None]  # a product's inputs, weight and bias


@dataclass
class Value:
    """A matrix, which may still be owed the parts of a product.

    A norm nearly always comes next, and adds the parts at no extra cost.
    """

    matrix: Tensor
    parts: Tensor | None = None

    def take_parts(self) -> Tensor | None:
        parts, self.parts = self.parts, None
        return parts


class TorchOps:
    """Implements `Network` and `Ops`. Each weight is loaded when a step first uses it."""

    is_capturable = True
    # If set, it is filled with the hidden states of a step's first rows of logits. Its address is
    # fixed, so a CUDA graph fills it too.
    states: Tensor | None = None
    _step: Step
    _cache: KVCache
    _turns: dict[Rope, Tensor]
    _pooled: Tensor

    def __init__(
        self,
        config: ModelConfig,
        forward: Forward,
        frequencies: Mapping[Rope, NDArray[np.float32]],
        checkpoint: Checkpoint,
        rank: Rank,
        quantization: Quantization = "none",
    ) -> None:
        weights = trace_weights(forward)
        checkpoint.require({weight.name: weight.shape for weight in weights})
        self._shards = Shards(checkpoint, rank, config.head_dim, quantization)
        for weight in weights:
            self._shards.check(weight)
        self._routers = _trace_routers(forward)
        if (fewest := min(self._routers.values(), default=rank.count)) < rank.count:
            raise SetupError(f"a slice of {rank.count} does not fit the model's {fewest} experts")
        self._config, self._forward, self._rank = config, forward, rank
        self.adapters = Adapters(weights, self._shards, rank)
        self._load = self._shards.tensor
        self._kernels = rank.kernels
        self._groups = {layer: group for group in config.attention for layer in group.layers}
        self._ropes = {
            rope: (
                torch.from_numpy(own).to(rank.device),
                torch.tensor(rope.axes, dtype=torch.int64, device=rank.device),
            )
            for rope, own in frequencies.items()
        }

    def forward(self, step: Step, cache: KVCache) -> tuple[Tensor, Tensor]:
        self._step, self._cache, self._turns = step, cache, {}
        for rope, (frequencies, axes) in self._ropes.items():
            places = step.grid[axes].T if len(step.grid) and rope.axes else step.positions[:, None]
            angles = places.float() * frequencies
            self._turns[rope] = torch.cat([angles.cos(), angles.sin()], dim=1) * rope.amplitude
        logits = self._whole(self._forward(self))
        del self._step, self._cache
        return self._pooled, logits

    def embed(self, table: Weight) -> Value:
        return self._look_up(table, self._step.tokens)

    def embed_positions(self, table: Weight, offset: int) -> Value:
        positions, counts = self._step.positions, (self._step.tokens != offset - 1).long()
        before = counts.cumsum(0) - counts
        first_rows = torch.arange(len(positions), device=positions.device) - positions
        return self._look_up(table, offset - 1 + counts * (1 + before - before[first_rows]))

    def embed_segments(self, table: Weight) -> Value:
        return self._look_up(table, self._step.segments.clamp(max=table.shape[0] - 1))

    def merge_media(self, x: Value, depth: int) -> Value:
        if (media := self._step.media) is not None:
            matrix, rows = self._whole(x), self._step.media_rows
            states = media.unflatten(1, (-1, matrix.shape[1]))[:, depth].to(matrix.dtype)
            matrix[rows] = matrix[rows] + states if depth else states
        return x

    def rms_norm(self, x: Value, scale: Weight | None, epsilon: float) -> Value:
        factors = self._load(scale) if scale else None
        if factors is None or len(factors) == x.matrix.shape[1]:
            return Value(self._kernels.rms_norm(x.matrix, factors, epsilon, x.take_parts()))
        runs = self._whole(x).reshape(-1, len(factors))
        return Value(self._kernels.rms_norm(runs, factors, epsilon).view(x.matrix.shape))

    def layer_norm(self, x: Value, scale: Weight, bias: Weight | None, epsilon: float) -> Value:
        weights = self._load(scale), self._load(bias) if bias else None
        return Value(self._kernels.layer_norm(x.matrix, *weights, epsilon, x.take_parts()))

    def linear(self, x: Value, *weights: Weight, biases: Sequence[Weight] = ()) -> Value:
        if weights[0].split == "columns":
            [weight] = weights
            zeros = x.matrix.new_zeros((len(x.matrix), weight.shape[0]))
            return self.add_linear(Value(zeros), x, weight, biases)
        self._rank.beats += 1
        is_logits = weights[0].split == "vocab"
        dtype = torch.float32 if is_logits or weights in self._routers else None
        out = self._products(x, weights, biases, dtype)
        return Value(self._rank.gather_columns(out, weights[0].shape[0]) if is_logits else out)

    def add_linear(
        self, total: Value, x: Value, weight: Weight, biases: Sequence[Weight] = ()
    ) -> Value:
        rank, kernels, matrix = self._rank, self._kernels, self._whole(total)
        rank.beats += 1
        ranks = rank.count if weight.split == "columns" else 1
        # The sum over the ranks must count the bias once.
        bias = self._load(*biases) if biases and (ranks == 1 or rank.number == 0) else None
        own_parts = parts_of(weight, kernels.PARTS, ranks)
        [fused] = self._shards.matrices(weight)
        factors = self._inputs(x, fused, ranks), fused.matrix, bias, own_parts
        lora = self._lora(x, weight)
        if ranks == 1 and len(matrix) > _FEW_ROWS and not lora:
            kernels.add_linear(matrix, *factors)
            return total
        parts = kernels.partial_products(*factors)
        if lora:
            kernels.add_lora(parts, *lora)
        return self._add_over_ranks(matrix, parts) if ranks > 1 else Value(matrix, parts)

    def activated_linear(
        self, x: Value, weight: Weight, biases: Sequence[Weight], activation: Activation
    ) -> Value:
        self._rank.beats += 1
        [fused], bias = self._shards.matrices(weight), self._load(*biases) if biases else None
        inputs = self._inputs(x, fused)
        return Value(self._kernels.activated_linear(inputs, fused.matrix, bias, activation))

    def glu(self, x: Value, gate: Weight, up: Weight, activation: Activation = "silu") -> Value:
        self._rank.beats += 1
        if self._lora(x, gate, up):  # in fp32, so that the other rows get the fused kernel's bits
            gates, values = self._products(x, (gate, up), (), torch.float32).chunk(2, dim=1)
            return Value(self._kernels.gate(values, gates, activation, self._rank.dtype))
        factors = [(self._inputs(x, f), f.matrix, None) for f in self._shards.matrices(gate, up)]
        return Value(self._gated(factors, activation))

    def add(self, total: Value, x: Value, factor: float = 1.0) -> Value:
        self._kernels.add_parts(self._whole(total), self._whole(x)[None], factor)
        return total

    def scale(self, x: Value, factor: float | Weight) -> Value:
        loaded = self._shards.floats(factor) if isinstance(factor, Weight) else factor
        return Value(self._whole(x).mul_(loaded))

    def gate(self, x: Value, gates: Value, activation: Activation) -> Value:
        return Value(self._kernels.gate(self._whole(x), self._whole(gates), activation))

    def softcap(self, x: Value, cap: float) -> Value:
        matrix = self._whole(x)
        return Value(matrix.float().div_(cap).tanh_().mul_(cap).to(matrix.dtype))

    def columns(self, x: Value, start: int, stop: int) -> Value:
        return Value(self._whole(x)[:, start:stop].clone(memory_format=torch.contiguous_format))

    def experts(
        self,
        x: Value,
        scores: Value,
        experts: Sequence[Expert],
        *,
        chosen: int,
        renormalise: bool = True,
        activation: Activation = "silu",
        scales: Weight | None = None,
    ) -> Value:
        rank, kernels, matrix = self._rank, self._kernels, self._whole(x)
        rank.beats += 1
        own = rank.share(len(experts))
        *gate_up, down = self._shards.stacks(experts[own.start : own.stop])
        if not len(matrix):
            return Value(matrix.new_empty((0, experts[0].down.shape[0])))
        routing = kernels.route(self._whole(scores), chosen, renormalise, own)
        if scales:
            routing.weights.mul_(self._shards.floats(scales)[routing.choices])
        factors = [_routed_factors(matrix, stack, routing) for stack in gate_up]
        gated = self._gated(factors, activation, routing)
        results = kernels.linear(*_routed_factors(gated, down, routing), None, routing)
        if rank.count == 1:
            return Value(kernels.mix(results, routing))
        count = rank.count if kernels.PARTS % rank.count else kernels.PARTS
        parts = kernels.partial_mixtures(results, routing, rank.share(count), count)
        return self._add_over_ranks(torch.zeros_like(parts[0]), parts)

    def attention(
        self,
        qkv: Value,
        layer: int,
        *,
        wanted_only: bool,
        norms: HeadNorms | None,
        scale: float | None = None,
        sinks: Weight | None = None,
        shares_kv: bool = False,
    ) -> Value:
        step, group, kernels = self._step, self._groups[layer], self._kernels
        assert group.rope
        *pages, table = self._cache.layers[layer]
        heads = self._whole(qkv).unflatten(1, (-1, group.head_dim))
        if not len(heads):
            return qkv
        if len(heads) < len(step.tokens):  # with `shares_kv`; attention's tasks cover every row
            wanted, heads = heads, heads.new_zeros((len(step.tokens), *heads.shape[1:]))
            heads[step.wanted] = wanted
        scales = norms and Norms(
            self._load(norms.query), self._load(norms.key) if norms.key else None, *norms[2:]
        )
        queries = kernels.rotate_and_store(
            heads, *pages, step, self._turns[group.rope], scales, table, not shares_kv
        )
        scale = group.head_dim**-0.5 if scale is None else scale
        own_sinks = sinks and self._load(_by_heads(sinks))
        out = kernels.attend(queries, *pages, step, scale, group.window, 0.0, own_sinks, table)
        attended = Value(out.flatten(1))
        return self.keep_wanted(attended) if wanted_only else attended

    def bidirectional_attention(
        self, qkv: Value, *, wanted_only: bool, rope: Rope | None, window: int
    ) -> Value:
        """The keys and values go to pages of their own, so the causal model's kernels serve."""
        step, dim = self._step, self._config.head_dim
        heads = self._whole(qkv).unflatten(1, (-1, dim))
        kv_heads = len(self._rank.kv_heads(self._config.kv_heads))
        keys, values = heads.new_empty((2, len(step.pages), kv_heads, PAGE_TOKENS, dim))
        turns = self._turns[rope] if rope else None
        queries = self._kernels.rotate_and_store(heads, keys, values, step, turns)
        if window:
            step = replace(step, last_keys=step.last_keys.minimum(step.positions + window))
        out = self._kernels.attend(queries, keys, values, step, dim**-0.5, window and window + 1)
        attended = Value(out.flatten(1))
        return self.keep_wanted(attended) if wanted_only else attended

    def delta_net(
        self, qkv: Value, betas: Value, steps: Value, layer: int, weights: DeltaNet
    ) -> Value:
        runs = weights.conv, [weights.log_rates], [weights.step_biases]
        loaded = tuple(self._shards.floats(*map(_by_heads, run)) for run in runs)
        inputs = map(self._whole, (qkv, betas, steps))
        place = self._cache.state, self._step, self._config.recurrent, layer
        return Value(self._kernels.delta_net(*inputs, loaded, *place))

    def keep_wanted(self, x: Value) -> Value:
        wanted = self._step.wanted
        return x if len(wanted) == len(x.matrix) else Value(self._whole(x)[wanted])

    def take_pooled(self, x: Value) -> Value:
        self._pooled = self._whole(x)[self._step.pooled]
        scored = Value(x.matrix[self._step.scored]) if len(self._pooled) else x
        if self.states is not None:
            self.states[: len(scored.matrix)] = scored.matrix[: len(self.states)]
        return scored

    def become_head_of(self, target: "TorchOps", rows: int) -> None:
        """Uses the target's embedding and output layer. Both then keep so many rows of states."""
        for weight in trace_weights(self._forward):
            if weight.split == "vocab":
                self._shards.share(weight, target._shards)
        for each in (self, target):
            size = rows, self._config.hidden
            each.states = torch.zeros(size, dtype=self._rank.dtype, device=self._rank.device)

    def sums_like_one_rank(self) -> bool:
        """Whether this slice cuts products and experts into the same parts as a single rank."""
        parts, ranks = self._kernels.PARTS, self._rank.count
        if self._routers and parts % ranks:
            return False
        divided = (w for w in trace_weights(self._forward) if w.split == "columns")
        return all(ranks * parts_of(w, parts, ranks) == parts_of(w, parts, 1) for w in divided)

    def _look_up(self, table: Weight, ids: Tensor) -> Value:
        rank, [(matrix, _, order)] = self._rank, self._shards.matrices(table)

        def rows_of(ids: Tensor) -> Tensor:
            if not isinstance(matrix, Packed):
                return matrix[ids]
            rows = matrix.values(ids).to(rank.dtype).contiguous()
            return rows if order is None else rows[:, order.argsort()]

        if not rank.group or table.split == "whole":
            return Value(rows_of(ids))
        ids = ids - rank.share(table.shape[0]).start
        local = ids.clamp(0, len(matrix) - 1)
        # All ranks but one add zeros, so the order of this sum does not matter.
        return Value(rank.add_up(rows_of(local) * (local == ids)[:, None]))

    def _products(
        self,
        x: Value,
        weights: Sequence[Weight],
        biases: Sequence[Weight],
        dtype: torch.dtype | None,
    ) -> Tensor:
        """This rank's outputs of each weight, concatenated."""
        results = []
        for fused in self._shards.matrices(*weights):
            bias = self._load(*biases[: fused.pieces]) if biases else None
            factors, biases = (self._inputs(x, fused), fused.matrix, bias), biases[fused.pieces :]
            results.append(self._kernels.linear(*factors, dtype))
        out = torch.cat(results, dim=1) if len(results) > 1 else results[0]
        if lora := self._lora(x, *weights):
            self._kernels.add_lora(out, *lora)
        return out

    def _lora(self, x: Value, *weights: Weight) -> tuple[Tensor, Loras, Tensor] | None:
        """What `add_lora` takes after the result, or None if there is nothing to add."""
        groups = self._step.adapted_among(len(x.matrix))
        loras = self.adapters.of(weights) if len(groups) else None
        return (self._whole(x), loras, groups) if loras else None

    def _add_over_ranks(self, total: Tensor, parts: Tensor) -> Value:
        if len(total) <= _FEW_ROWS:
            return Value(total, self._rank.all_gather(parts))
        return Value(self._rank.add_parts_by_rows(total, parts))

    def _gated(
        self, factors: Sequence[Factors], activation: Activation, routing: Routing | None = None
    ) -> Tensor:
        """The factors are of gate and up as one matrix, or of each."""
        kernels, (x, matrix, bias) = self._kernels, factors[-1]
        if len(factors) == 1:
            out: Tensor = kernels.glu(x, matrix, activation, bias, routing)
        else:
            gates = kernels.linear(*factors[0], torch.float32, routing)
            out = kernels.gated_linear(x, matrix, gates, activation, bias, routing)
        return out

    def _whole(self, x: Value) -> Tensor:
        if (parts := x.take_parts()) is not None:
            self._kernels.add_parts(x.matrix, parts)
        return x.matrix

    def _inputs(self, x: Value, fused: Fused, ranks: int = 1) -> Tensor:
        """x in the order of a matrix's columns. A shard's may be for inputs of all `ranks`."""
        matrix = self._whole(x)
        if fused.order is None:
            return matrix
        if ranks > 1:
            matrix = self._rank.all_gather(matrix[None].contiguous()).transpose(0, 1).flatten(1)
        return matrix.index_select(1, fused.order)


def _by_heads(weight: Weight) -> Weight:
    """Of a weight with equal rows for each head, a rank has those of its own heads."""
    return Weight(weight.name, weight.shape, "rows")


def _routed_factors(x: Tensor, stack: Stack, routing: Routing) -> Factors:
    """If the experts have orders of their own, each pair gets its inputs in its expert's order."""
    if stack.orders is not None:
        experts = (routing.choices - routing.own.start).clamp(0, len(routing.own) - 1)
        orders = stack.orders[experts.flatten()]
        x = x.gather(1, orders.view(len(x), -1)).view(orders.shape)
    return x, stack.matrix, stack.bias


def _trace_routers(forward: Forward) -> dict[tuple[Weight, ...], int]:
    """The weights of each `linear` that scores experts, and how many experts it scores.

    Those scores stay in fp32, since in bf16 close ones would tie.
    """
    routers: dict[tuple[Weight, ...], int] = {}
    ops: Any = SimpleNamespace(**dict.fromkeys(vars(Ops), lambda *_, **__: None))
    ops.linear = lambda x, *weights, **_: weights
    ops.scale = lambda x, factor: x
    ops.experts = lambda x, scores, experts, **_: routers.update({scores: len(experts)})
    forward(ops)
    return routers


def parts_of(weight: Weight, parts: int, ranks: int) -> int:
    """How many of a product's `parts` each rank computes. If they do not divide evenly, one."""
    return parts // ranks if parts % ranks == 0 and weight.shape[1] % parts == 0 else 1

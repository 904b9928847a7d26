"""Runs an architecture's forward pass with torch, on one rank of a slice.

Each `Weight` says how it is split among the ranks. The residual stream is whole on every rank, so
a Llama layer sums over the ranks twice.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from baton.backends.ops import Checkpoint, Forward, HeadNorms, Weight, trace_weights
from baton.backends.torch.packed import Packed
from baton.backends.torch.rank import Rank
from baton.backends.torch.step import Step
from baton.backends.torch.weights import Fused, Shards
from baton.protocol.model import ModelConfig, Quantization

# Up to this many rows, a product's parts are written out. Above it, one kernel adds them up.
_FEW_ROWS = 256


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
    _step: Step
    _kv: Tensor
    _turns: Tensor
    _pooled: Tensor

    def __init__(
        self,
        config: ModelConfig,
        forward: Forward,
        frequencies: NDArray[np.float32],
        checkpoint: Checkpoint,
        rank: Rank,
        quantization: Quantization = "none",
    ) -> None:
        weights = trace_weights(forward)
        checkpoint.require({weight.name: weight.shape for weight in weights})
        self._shards = Shards(checkpoint, rank, config.head_dim, quantization)
        for weight in weights:
            self._shards.check(weight)
        self._config, self._forward, self._rank = config, forward, rank
        self._load = self._shards.tensor
        self._kernels = rank.kernels
        self._frequencies = torch.from_numpy(frequencies).to(rank.device)
        self._axes = torch.tensor(config.rope.axes, dtype=torch.int64, device=rank.device)

    def forward(self, step: Step, kv: Tensor) -> tuple[Tensor, Tensor]:
        self._step, self._kv = step, kv
        places = step.grid[self._axes].T if len(step.grid) else step.positions[:, None]
        angles = places.float() * self._frequencies
        self._turns = torch.cat([angles.cos(), angles.sin()], dim=1) * self._config.rope.amplitude
        logits = self._whole(self._forward(self))
        del self._step, self._kv
        return self._pooled, logits

    def embed(self, table: Weight) -> Value:
        rank, [(matrix, _, order)] = self._rank, self._shards.matrices(table)

        def look_up(ids: Tensor) -> Tensor:
            if not isinstance(matrix, Packed):
                return matrix[ids]
            rows = matrix.values(ids).to(rank.dtype).contiguous()
            return rows if order is None else rows[:, order.argsort()]

        if not rank.group or table.split == "whole":
            return Value(look_up(self._step.tokens))
        ids = self._step.tokens - rank.share(table.shape[0]).start
        local = ids.clamp(0, len(matrix) - 1)
        # All ranks but one add zeros, so the order of this sum does not matter.
        return Value(rank.add_up(look_up(local) * (local == ids)[:, None]))

    def merge_media(self, x: Value, depth: int) -> Value:
        if (media := self._step.media) is not None:
            matrix, rows = self._whole(x), self._step.media_rows
            states = media.unflatten(1, (-1, matrix.shape[1]))[:, depth].to(matrix.dtype)
            matrix[rows] = matrix[rows] + states if depth else states
        return x

    def rms_norm(self, x: Value, scale: Weight, epsilon: float) -> Value:
        return Value(self._kernels.rms_norm(x.matrix, self._load(scale), epsilon, x.take_parts()))

    def linear(self, x: Value, *weights: Weight, biases: Sequence[Weight] = ()) -> Value:
        self._rank.beats += 1
        is_logits, results = weights[0].split == "vocab", []
        for fused in self._shards.matrices(*weights):
            bias = self._load(*biases[: fused.pieces]) if biases else None
            factors, biases = (self._inputs(x, fused), fused.matrix, bias), biases[fused.pieces :]
            results.append(self._kernels.linear(*factors, torch.float32 if is_logits else None))
        out = torch.cat(results, dim=1) if len(results) > 1 else results[0]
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
        if len(matrix) <= _FEW_ROWS:
            parts = kernels.partial_products(*factors)
            return Value(matrix, rank.all_gather(parts) if ranks > 1 else parts)
        if ranks > 1:
            return Value(rank.add_parts_by_rows(matrix, kernels.partial_products(*factors)))
        kernels.add_linear(matrix, *factors)
        return total

    def glu(self, x: Value, gate: Weight, up: Weight) -> Value:
        self._rank.beats += 1
        kernels, (first, *rest) = self._kernels, self._shards.matrices(gate, up)
        if not rest:
            return Value(kernels.swiglu(self._inputs(x, first), first.matrix))
        gates = kernels.linear(self._inputs(x, first), first.matrix, None, torch.float32)
        return Value(kernels.gated_linear(self._inputs(x, rest[0]), rest[0].matrix, gates))

    def attention(
        self, qkv: Value, layer: int, *, wanted_only: bool, window: int, norms: HeadNorms | None
    ) -> Value:
        step, dim, kernels = self._step, self._config.head_dim, self._kernels
        heads, pages = self._whole(qkv).unflatten(1, (-1, dim)), self._kv[layer].unbind()
        scales = norms and (self._load(norms.query), self._load(norms.key), norms.epsilon)
        queries = kernels.rotate_and_store(heads, *pages, step, self._turns, scales)
        attended = Value(kernels.attend(queries, *pages, step, dim**-0.5, window).flatten(1))
        return self.keep_wanted(attended) if wanted_only else attended

    def keep_wanted(self, x: Value) -> Value:
        wanted = self._step.wanted
        return x if len(wanted) == len(x.matrix) else Value(self._whole(x)[wanted])

    def take_pooled(self, x: Value) -> Value:
        self._pooled = self._whole(x)[self._step.pooled]
        return Value(x.matrix[self._step.scored]) if len(self._pooled) else x

    def sums_like_one_rank(self) -> bool:
        """Whether this slice cuts every product into the same parts as a single rank does."""
        parts, ranks = self._kernels.PARTS, self._rank.count
        divided = (w for w in trace_weights(self._forward) if w.split == "columns")
        return all(ranks * parts_of(w, parts, ranks) == parts_of(w, parts, 1) for w in divided)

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


def parts_of(weight: Weight, parts: int, ranks: int) -> int:
    """How many of a product's `parts` each rank computes. If they do not divide evenly, one."""
    return parts // ranks if parts % ranks == 0 and weight.shape[1] % parts == 0 else 1

"""Runs an architecture's forward pass with torch, on one rank of a slice.

Each `Weight` says how it is split among the ranks. The residual stream is whole on every rank, so
a Llama layer costs two all-reduces.
"""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from baton.backends.ops import Checkpoint, Forward, HeadNorms, Weight, trace_weights
from baton.backends.torch.rank import Rank
from baton.backends.torch.step import Step
from baton.backends.torch.weights import read_shard
from baton.protocol.model import ModelConfig


class TorchOps:
    """Implements `Network` and `Ops`. Each weight is loaded when a step first uses it."""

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
        read: Callable[..., Tensor] = read_shard,
    ) -> None:
        checkpoint.require({weight.name: weight.shape for weight in trace_weights(forward)})
        self._config, self._forward, self._rank = config, forward, rank
        self._read = partial(read, checkpoint)
        self._kernels = rank.kernels
        self._frequencies = torch.from_numpy(frequencies).to(rank.device)
        self._axes = torch.tensor(config.rope.axes, dtype=torch.int64, device=rank.device)
        self._loaded: dict[tuple[Weight, ...], Tensor] = {}
        heads, kv_heads = rank.share(config.heads), rank.kv_heads(config.kv_heads)
        self._head_counts = [len(heads), len(kv_heads), len(kv_heads)]

    def forward(self, step: Step, kv: Tensor) -> tuple[Tensor, Tensor]:
        self._step, self._kv = step, kv
        places = step.grid[self._axes].T if len(step.grid) else step.positions[:, None]
        angles = places.float() * self._frequencies
        self._turns = torch.cat([angles.cos(), angles.sin()], dim=1) * self._config.rope.amplitude
        logits = self._forward(self)
        del self._step, self._kv
        return self._pooled, logits

    def embed(self, table: Weight) -> Tensor:
        rank, rows = self._rank, self._load(table)
        if not rank.group or table.split == "whole":
            return rows[self._step.tokens]
        ids = self._step.tokens - rank.share(table.shape[0]).start
        local = ids.clamp(0, len(rows) - 1)
        return rank.add_up(rows[local] * (local == ids)[:, None])

    def merge_media(self, x: Tensor, depth: int) -> Tensor:
        if (media := self._step.media) is not None:
            states = media.unflatten(1, (-1, x.shape[1]))[:, depth].to(x.dtype)
            if depth:
                x.index_add_(0, self._step.media_rows, states)
            else:
                x[self._step.media_rows] = states
        return x

    def rms_norm(self, x: Tensor, scale: Weight, epsilon: float) -> Tensor:
        normed: Tensor = self._kernels.rms_norm(x, self._load(scale), epsilon)
        return normed

    def linear(self, x: Tensor, *weights: Weight, biases: Sequence[Weight] = ()) -> Tensor:
        self._rank.beats += 1
        bias = self._load(*biases) if biases else None
        product = functional.linear(x, self._load(*weights), bias)
        if weights[0].split == "vocab":
            return self._rank.gather_columns(product, weights[0].shape[0])
        return product

    def add_linear(
        self, total: Tensor, x: Tensor, weight: Weight, biases: Sequence[Weight] = ()
    ) -> Tensor:
        self._rank.beats += 1
        is_partial = weight.split == "columns"
        # The sum over the ranks must count `total` and the bias once, so only rank 0 adds them.
        adds_rest = self._rank.number == 0 or not is_partial
        total.addmm_(x, self._load(weight).T, beta=int(adds_rest))
        if biases and adds_rest:
            total += self._load(*biases)
        return self._rank.add_up(total) if is_partial else total

    def swiglu(self, x: Tensor, gate: Weight, up: Weight) -> Tensor:
        gated: Tensor = self._kernels.silu_mul(self.linear(x, gate, up))
        return gated

    def attention(
        self, qkv: Tensor, layer: int, *, wanted_only: bool, window: int, norms: HeadNorms | None
    ) -> Tensor:
        step, dim, kernels = self._step, self._config.head_dim, self._kernels
        queries, keys, values = qkv.unflatten(1, (-1, dim)).split(self._head_counts, dim=1)
        scales = norms and (self._load(norms.query), self._load(norms.key), norms.epsilon)
        kernels.rotate(queries, keys, self._turns, scales)
        pages = self._kv[layer].unbind()
        kernels.write_kv(keys, values, *pages, step)
        attended: Tensor = kernels.attend(queries, *pages, step, dim**-0.5, window).flatten(1)
        return self.keep_wanted(attended) if wanted_only else attended

    def keep_wanted(self, x: Tensor) -> Tensor:
        return x if len(self._step.wanted) == len(x) else x[self._step.wanted]

    def take_pooled(self, x: Tensor) -> Tensor:
        self._pooled = x[self._step.pooled]
        return x[self._step.scored] if len(self._pooled) else x

    def _load(self, *weights: Weight) -> Tensor:
        """This rank's shards of the weights, concatenated. They are read only once."""
        if (tensor := self._loaded.get(weights)) is None:
            rank = self._rank
            shards = [self._read(w.name, rank, *self._shard(w)).to(rank.dtype) for w in weights]
            tensor = self._loaded[weights] = torch.cat(shards) if len(shards) > 1 else shards[0]
        return tensor

    def _shard(self, weight: Weight) -> tuple[range | None, int]:
        """This rank's range of a weight, and the axis of that range."""
        if weight.split == "heads":
            return self._rank.head_rows(weight.shape[0], self._config.head_dim), 0
        axis = int(weight.split == "columns")
        return None if weight.split == "whole" else self._rank.share(weight.shape[axis]), axis

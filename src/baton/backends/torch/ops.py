"""Runs an architecture that is written in `Ops`, on one rank.

Heads, the inner width of the MLP and the vocabulary are divided among the ranks. The residual
stream is whole on each, so a layer costs two sums over them.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from baton.backends.ops import Checkpoint, HeadNorms, Ops, Weight
from baton.backends.torch.rank import Rank
from baton.backends.torch.step import Step
from baton.backends.torch.weights import read_shard
from baton.protocol.model import ModelConfig

Forward = Callable[[Ops[Any]], Any]


class _Census:
    """Stands in for `Ops`, and notes the weights that any of them is given."""

    def __init__(self) -> None:
        self.shapes: dict[str, tuple[int, ...]] = {}

    def __getattr__(self, _: str) -> Callable[..., None]:
        return lambda *given, **named: self._note([*given, *named.values()])

    def _note(self, given: object) -> None:
        if isinstance(given, Weight):
            self.shapes[given.name] = given.shape
        elif isinstance(given, tuple | list):
            for each in given:
                self._note(each)


class TorchOps:
    """Implements `Network` and `Ops`. Each weight is loaded when the first step comes to it."""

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
        census: Any = _Census()
        forward(census)
        checkpoint.require(census.shapes)
        self._config, self._forward, self._rank = config, forward, rank
        self._read = partial(read, checkpoint)
        self._kernels = rank.kernels
        self._frequencies = torch.from_numpy(frequencies).to(rank.device)
        self._axes = torch.tensor(config.rope.axes, dtype=torch.int64, device=rank.device)
        self._loaded: dict[object, Tensor] = {}
        heads, kv_heads = rank.share(config.heads), rank.kv_heads(config.kv_heads)
        self._head_counts = [len(heads), len(kv_heads), len(kv_heads)]
        self._qkv_rows = [
            range(each.start * config.head_dim, each.stop * config.head_dim)
            for each in (heads, kv_heads, kv_heads)
        ]

    def forward(self, step: Step, kv: Tensor) -> tuple[Tensor, Tensor]:
        self._step, self._kv = step, kv
        places = step.grid[self._axes].T if len(step.grid) else step.positions[:, None]
        angles = places.float() * self._frequencies
        self._turns = torch.cat([angles.cos(), angles.sin()], dim=1) * self._config.rope.amplitude
        logits = self._forward(self)
        del self._step, self._kv
        return self._pooled, logits

    def embed(self, table: Weight) -> Tensor:
        rank, rows = self._rank, self._rows((table,))
        if not rank.group:
            return rows[self._step.tokens]
        ids = self._step.tokens - rank.share(table.shape[0]).start
        own = ids.clamp(0, len(rows) - 1)
        return rank.add_up(rows[own] * (own == ids)[:, None])

    def merge_media(self, x: Tensor, depth: int) -> Tensor:
        if (media := self._step.media) is not None:
            states = media.unflatten(1, (-1, x.shape[1]))[:, depth].to(x.dtype)
            if depth:
                x.index_add_(0, self._step.media_rows, states)
            else:
                x[self._step.media_rows] = states
        return x

    def rms_norm(self, x: Tensor, scale: Weight, epsilon: float) -> Tensor:
        normed: Tensor = self._kernels.rms_norm(x, self._whole(scale), epsilon)
        return normed

    def linear(self, x: Tensor, *weights: Weight, biases: Sequence[Weight] = ()) -> Tensor:
        """Three weights are those of queries, keys and values, and one is the output layer's."""
        self._rank.beats += 1
        bias = self._rows(tuple(biases)) if biases else None
        product = functional.linear(x, self._rows(weights), bias)
        if len(weights) > 1:
            return product
        return self._rank.gather_columns(product, weights[0].shape[0])

    def add_linear(
        self, total: Tensor, x: Tensor, weight: Weight, biases: Sequence[Weight] = ()
    ) -> Tensor:
        rank = self._rank
        rank.beats += 1
        if (columns := self._loaded.get(weight)) is None:
            part = rank.share(weight.shape[1])
            columns = self._loaded[weight] = self._read(weight.name, rank, part, 1)
        # The first rank alone brings what was there into the sum.
        total.addmm_(x, columns.T, beta=int(rank.number == 0))
        if biases and rank.number == 0:
            total += self._whole(biases[0])
        return rank.add_up(total)

    def swiglu(self, x: Tensor, gate: Weight, up: Weight) -> Tensor:
        gated: Tensor = self._kernels.silu_mul(self.linear(x, gate, up))
        return gated

    def attention(
        self, qkv: Tensor, layer: int, *, wanted_only: bool, window: int, norms: HeadNorms | None
    ) -> Tensor:
        step, dim, kernels = self._step, self._config.head_dim, self._kernels
        queries, keys, values = qkv.unflatten(1, (-1, dim)).split(self._head_counts, dim=1)
        scales = norms and (self._whole(norms.query), self._whole(norms.key), norms.epsilon)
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

    def _whole(self, weight: Weight) -> Tensor:
        if (tensor := self._loaded.get(weight)) is None:
            tensor = self._loaded[weight] = self._read(weight.name, self._rank)
        return tensor

    def _rows(self, weights: tuple[Weight, ...]) -> Tensor:
        """This rank's rows of each, one after another."""
        if (tensor := self._loaded.get(weights)) is None:
            rank = self._rank
            parts = (
                self._qkv_rows if len(weights) == 3 else [rank.share(w.shape[0]) for w in weights]
            )
            shards = [
                self._read(weight.name, rank, part)
                for weight, part in zip(weights, parts, strict=True)
            ]
            tensor = self._loaded[weights] = torch.cat(shards) if len(shards) > 1 else shards[0]
        return tensor

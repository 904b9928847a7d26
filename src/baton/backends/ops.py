"""The operations that an architecture is written in, and the weights that they name.

A value is a matrix with a row for each token of the step. The rows of all sequences are packed
together, and only `attention` knows which belong to which.
"""

from collections.abc import Callable, Mapping, Sequence
from types import SimpleNamespace
from typing import Any, Literal, NamedTuple, Protocol, TypeVar

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from baton.backends.quantized import Layout, Quantized

V = TypeVar("V")

# How a weight, [outputs, inputs], is divided among the ranks of a slice:
# - whole: every rank has all of it.
# - rows: each rank has some of the outputs, and keeps its part of the result.
# - heads: as rows, but in whole heads. With fewer heads than ranks, some ranks have the same head.
# - vocab: as rows, for the embedding table and the output layer. The ranks' results are joined.
# - columns: each rank has the inputs that a `rows` or `heads` weight left it. The ranks' results
#   are summed.
# - expert: one rank has all of it. The ranks divide a layer's experts among them.
Split = Literal["whole", "rows", "heads", "vocab", "columns", "expert"]

# How a gate g and a value v are combined. "silu" and "gelu" (the tanh approximation) give f(g) * v.
# "clamped" is gpt-oss's g * sigmoid(1.702 g) * (v + 1), with g at most 7 and v between -7 and 7.
Activation = Literal["silu", "gelu", "clamped"]


class Weight(Struct, frozen=True):
    """A vector or a matrix of the checkpoint."""

    name: str
    shape: tuple[int, ...]
    split: Split = "whole"


class HeadNorms(NamedTuple):
    """RMSNorm for each head of the queries and keys, before they are rotated."""

    query: Weight
    key: Weight
    epsilon: float


class Expert(NamedTuple):
    """An MLP: linear(glu(x, gate, up), down)."""

    gate: Weight
    up: Weight
    down: Weight
    biases: tuple[Weight, ...] = ()  # of all three, in that order, or none


class Ops(Protocol[V]):
    """Where an operation may overwrite a value, that value must not be used again."""

    def embed(self, table: Weight) -> V:
        """Each token's row of the table."""

    def merge_media(self, x: V, depth: int) -> V:
        """Puts media embeddings into their rows. At depth 0 they replace x, and later they add."""

    def rms_norm(self, x: V, scale: Weight, epsilon: float) -> V: ...

    def linear(self, x: V, *weights: Weight, biases: Sequence[Weight] = ()) -> V:
        """Multiplies by each weight and concatenates the results. Give all the biases or none."""

    def add_linear(self, total: V, x: V, weight: Weight, biases: Sequence[Weight] = ()) -> V:
        """total + linear(x, weight), which may overwrite `total`."""

    def glu(self, x: V, gate: Weight, up: Weight, activation: Activation = "silu") -> V:
        """Combines linear(x, gate) and linear(x, up)."""

    def add(self, total: V, x: V, factor: float = 1.0) -> V:
        """total + factor * x, which may overwrite `total`."""

    def scale(self, x: V, factor: float) -> V:
        """factor * x, which may overwrite x."""

    def experts(
        self,
        x: V,
        scores: V,
        experts: Sequence[Expert],
        *,
        chosen: int,
        renormalise: bool = True,
        activation: Activation = "silu",
    ) -> V:
        """Takes each row of x through the `chosen` experts that have its highest scores.

        Ties go to the lower number. The results are added in the experts' order, weighted by the
        softmax of the chosen scores, or without `renormalise`, of all the scores.
        """

    def attention(
        self,
        qkv: V,
        layer: int,
        *,
        wanted_only: bool,
        window: int,
        norms: HeadNorms | None,
        scale: float | None = None,
        sinks: Weight | None = None,
    ) -> V:
        """Rotates queries and keys, writes every row's KV to its page, and attends causally.

        The rope is `config.rope_of(layer)`. A query sees the last `window` keys, or with 0 all of
        them. Scores are multiplied by `scale`, which by default is head_dim ** -0.5. `sinks` has
        one more score for each head, whose value is zero. With `wanted_only`, the result has only
        the rows that `keep_wanted` keeps. It may overwrite `qkv`.
        """

    def keep_wanted(self, x: V) -> V:
        """Keeps only the rows whose logits or hidden states are needed."""

    def take_pooled(self, x: V) -> V:
        """Sets aside the rows that are wanted as hidden states. The others go on to logits."""


Forward = Callable[[Ops[Any]], Any]


def trace_weights(forward: Forward) -> list[Weight]:
    """Runs a forward pass without computing, and lists every use of a weight in order."""
    weights: list[Weight] = []

    def record(*arguments: object, **named: object) -> None:
        for each in (*arguments, *named.values()):
            if isinstance(each, Weight):
                weights.append(each)
            elif isinstance(each, tuple | list):
                record(*each)

    recorder: Any = SimpleNamespace(**dict.fromkeys(vars(Ops), record))
    forward(recorder)
    return weights


class Checkpoint(Protocol):
    """Where a back end reads weights from."""

    @property
    def name(self) -> str:
        """Identifies the checkpoint, and stays the same when its files are saved again."""

    @property
    def digest(self) -> str:
        """Covers every byte of the language model's tensors."""

    def require(self, shapes: Mapping[str, tuple[int, ...]]) -> None:
        """Raises SetupError unless the checkpoint holds exactly these tensors."""

    def read(self, name: str, start: int, stop: int) -> NDArray[np.float32]:
        """Reads a range of a tensor's first axis, whatever type it is stored in."""

    def layout(self, name: str) -> Layout | None:
        """How a matrix is stored, or None for bf16 and fp32. It reads no weights."""

    def read_quantized(self, name: str, start: int, stop: int) -> Quantized:
        """Reads some rows of a matrix that has a `layout`."""

    def input_order(self, name: str) -> NDArray[np.int32]:
        """For a matrix whose layout is `reordered`, the input that each stored column is for."""

    def mapped(self, name: str) -> tuple[NDArray[Any], str]:
        """Maps a tensor into memory without reading it. Also returns its safetensors dtype."""

    def confirm(self, name: str) -> None:
        """Raises SetupError if the tensor's file was written to while it was being read."""

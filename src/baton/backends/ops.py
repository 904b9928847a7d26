"""The operations that an architecture is written in, and the weights that they name.

A value is a matrix with a row for each token of the step. The rows of all sequences are packed
together, and only attention and positions depend on which belong to which.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from types import SimpleNamespace
from typing import Any, Literal, NamedTuple, Protocol, TypeVar

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from baton.backends.quantized import Layout, Quantized
from baton.protocol.model import Rope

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

# How a gate g and a value v are combined. "silu", "sigmoid", "gelu" (the tanh approximation) and
# "gelu_erf" (the exact GELU) give f(g) * v. "clamped" is gpt-oss's g * sigmoid(1.702 g) * (v + 1),
# with g at most 7 and v between -7 and 7.
Activation = Literal["silu", "gelu", "sigmoid", "clamped", "gelu_erf"]


class Weight(Struct, frozen=True):
    """A vector or a matrix of the checkpoint."""

    name: str
    shape: tuple[int, ...]
    split: Split = "whole"
    heads: int = 0  # for a split by heads, how many there are, unless each has the model's head_dim
    small: bool = False  # a matrix that `--quantization` would harm, and save little on


class Lora(NamedTuple):
    """An adapter's change to one matrix: `scale * b @ (a @ x)` is added to the product with x.

    Inputs and outputs are in the order that `Checkpoint.read` gives. An adapter's matrices may
    differ in rank. Parts of one fused matrix share their `a`, which is then the same object.
    """

    a: NDArray[np.float32]  # [rank, inputs]
    b: NDArray[np.float32]  # [outputs, rank]
    scale: float


class HeadNorms(NamedTuple):
    """RMSNorm for each head of the queries and keys, before they are rotated."""

    query: Weight
    key: Weight | None  # None for a layer that has no keys of its own
    epsilon: float
    values: bool = False  # whether each head of the values is normalised too, with no weights


class Expert(NamedTuple):
    """An MLP: linear(glu(x, gate, up), down)."""

    gate: Weight
    up: Weight
    down: Weight
    biases: tuple[Weight, ...] = ()  # of all three, in that order, or none


class DeltaNet(NamedTuple):
    """The small weights of a gated DeltaNet layer. A slice splits each by key heads."""

    conv: tuple[Weight, Weight, Weight]  # for queries, keys and values, each [channel, token]
    log_rates: Weight  # A_log, for each value head
    step_biases: Weight  # dt_bias, for each value head


class Ops(Protocol[V]):
    """Where an operation may overwrite a value, that value must not be used again.

    In `linear`, `add_linear` and `glu`, each row's product with a weight includes the `Lora` that
    the row's adapter has for that weight.
    """

    def embed(self, table: Weight) -> V:
        """Each token's row of the table."""

    def embed_positions(self, table: Weight, offset: int) -> V:
        """For each token, the table's row at the token's position plus `offset`.

        As in RoBERTa, the token whose id is `offset - 1` is padding. It gets the row of that
        number, and takes no position.
        """

    def embed_segments(self, table: Weight) -> V:
        """The table's row 1 for the tokens of a chunk's second segment, and row 0 for the rest.

        A table with a single row gives that to every token.
        """

    def merge_media(self, x: V, depth: int) -> V:
        """Puts media embeddings into their rows. At depth 0 they replace x, and later they add."""

    def rms_norm(self, x: V, scale: Weight | None, epsilon: float) -> V:
        """If `scale` is narrower than x, each run of that many columns is normalised by itself."""

    def layer_norm(self, x: V, scale: Weight, bias: Weight | None, epsilon: float) -> V:
        """(x - mean) / sqrt(variance + epsilon) * scale + bias, in each row. It leaves x alone."""

    def linear(self, x: V, *weights: Weight, biases: Sequence[Weight] = ()) -> V:
        """Multiplies by each weight and concatenates the results. Give all the biases or none."""

    def add_linear(self, total: V, x: V, weight: Weight, biases: Sequence[Weight] = ()) -> V:
        """total + linear(x, weight), which may overwrite `total`."""

    def activated_linear(
        self, x: V, weight: Weight, biases: Sequence[Weight], activation: Activation
    ) -> V:
        """f(linear(x, weight)), for "silu", "gelu" or "gelu_erf"."""

    def glu(self, x: V, gate: Weight, up: Weight, activation: Activation = "silu") -> V:
        """Combines linear(x, gate) and linear(x, up)."""

    def add(self, total: V, x: V, factor: float = 1.0) -> V:
        """total + factor * x, which may overwrite `total`."""

    def scale(self, x: V, factor: float | Weight) -> V:
        """factor * x, which may overwrite x. A weight is a vector of one element."""

    def gate(self, x: V, gates: V, activation: Activation) -> V:
        """Combines each value with its gate, and may overwrite x. A row may have a single gate."""

    def softcap(self, x: V, cap: float) -> V:
        """cap * tanh(x / cap), which may overwrite x."""

    def columns(self, x: V, start: int, stop: int) -> V:
        """A copy of some columns of a value that is whole on every rank."""

    def experts(
        self,
        x: V,
        scores: V,
        experts: Sequence[Expert],
        *,
        chosen: int,
        renormalise: bool = True,
        activation: Activation = "silu",
        scales: Weight | None = None,
    ) -> V:
        """Takes each row of x through the `chosen` experts that have its highest scores.

        Ties go to the lower number. The results are added in the experts' order, weighted by the
        softmax of the chosen scores, or without `renormalise`, of all the scores. `scales` has a
        further factor for each expert.
        """

    def attention(
        self,
        qkv: V,
        layer: int,
        *,
        wanted_only: bool,
        norms: HeadNorms | None,
        scale: float | None = None,
        sinks: Weight | None = None,
        shares_kv: bool = False,
    ) -> V:
        """Rotates queries and keys, writes every row's KV to its page, and attends causally.

        The window, the heads' shape and the rope are those of `config.attention_of(layer)`. Scores
        are multiplied by `scale`, which by default is head_dim ** -0.5. `sinks` has one more score
        for each head, whose value is zero. With `wanted_only`, the result has only the rows that
        `keep_wanted` keeps. It may overwrite `qkv`.

        With `shares_kv`, nothing is written: the input is only the queries of the wanted rows, and
        they read the KV of `layer`, which is an earlier layer. `wanted_only` must be set too.
        """

    def bidirectional_attention(
        self, qkv: V, *, wanted_only: bool, rope: Rope | None, window: int
    ) -> V:
        """Attends within each chunk, in both directions, and keeps no KV.

        A row sees the keys that are at most `window` rows away, or all of them if that is 0. The
        heads have the model's own shape, and scores are multiplied by head_dim ** -0.5. With
        `wanted_only`, the result has only the rows that `keep_wanted` keeps. It may overwrite
        `qkv`.
        """

    def delta_net(self, qkv: V, betas: V, steps: V, layer: int, weights: DeltaNet) -> V:
        """A causal convolution with SiLU, and then the gated delta rule, token by token.

        It needs every row, and may overwrite its inputs. `betas` and `steps` have a column for
        each value head, as in_proj_b and in_proj_a give them. Queries and keys are L2-normalised.
        A row of the result is [value head][value dim].
        """

    def keep_wanted(self, x: V) -> V:
        """Keeps only the rows whose logits or hidden states are needed."""

    def take_pooled(self, x: V) -> V:
        """Sets aside the rows that are wanted as hidden states. The others go on to logits."""


Forward = Callable[[Ops[Any]], Any]


def trace_weights(forward: Forward, only: Iterable[str] = ()) -> list[Weight]:
    """Runs a forward pass without computing, and lists every use of a weight in order.

    With `only`, it lists just the uses by those operations.
    """
    weights: list[Weight] = []

    def record(*arguments: object, **named: object) -> None:
        for each in (*arguments, *named.values()):
            if isinstance(each, Weight):
                weights.append(each)
            elif isinstance(each, tuple | list):
                record(*each)

    silent = dict.fromkeys(vars(Ops), lambda *_, **__: None)
    recorder: Any = SimpleNamespace(**silent | dict.fromkeys(only or silent, record))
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

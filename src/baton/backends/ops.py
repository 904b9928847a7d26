"""The operations that an architecture is written in, and the weights that they name.

A value is a matrix with a row for each token of the step. The rows of all sequences are packed
together, and only `attention` knows which belong to which.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray

V = TypeVar("V")


class Weight(NamedTuple):
    name: str
    shape: tuple[int, ...]


class HeadNorms(NamedTuple):
    """RMSNorm for each head of the queries and keys, before they are rotated."""

    query: Weight
    key: Weight
    epsilon: float


class Ops(Protocol[V]):
    def embed(self, table: Weight) -> V:
        """Each token's row of the table."""

    def merge_media(self, x: V, depth: int) -> V:
        """Rows of media take their hidden state of that depth: 0 replaces x, and others add."""

    def rms_norm(self, x: V, scale: Weight, epsilon: float) -> V: ...

    def linear(self, x: V, *weights: Weight, biases: Sequence[Weight] = ()) -> V:
        """The products with each weight, side by side. There is a bias for each, or none."""

    def add_linear(self, total: V, x: V, weight: Weight, biases: Sequence[Weight] = ()) -> V:
        """total + linear(x, weight)"""

    def swiglu(self, x: V, gate: Weight, up: Weight) -> V:
        """silu(linear(x, gate)) * linear(x, up)"""

    def attention(
        self, qkv: V, layer: int, *, wanted_only: bool, window: int, norms: HeadNorms | None
    ) -> V:
        """Rotates queries and keys, writes every row's KV to its page, and attends causally.

        A query sees the last `window` keys, or with 0 all of them.
        With `wanted_only`, the result has only the rows that `keep_wanted` keeps.
        """

    def keep_wanted(self, x: V) -> V:
        """The rows whose output somebody needs."""

    def take_pooled(self, x: V) -> V:
        """Sets aside the rows that are wanted as hidden states. The others go on to logits."""


class Checkpoint(Protocol):
    """Where a back end reads weights from."""

    @property
    def name(self) -> str:
        """The same for every version of this checkpoint."""

    @property
    def digest(self) -> str:
        """Of every byte of the language model's tensors."""

    def require(self, shapes: Mapping[str, tuple[int, ...]]) -> None:
        """Raises SetupError unless it holds exactly these tensors."""

    def read(self, name: str, start: int, stop: int) -> NDArray[np.float32]:
        """A range of a tensor's first axis."""

    def mapped(self, name: str) -> tuple[NDArray[Any], str]:
        """A tensor's bits, of which nothing has been read yet, and their type in safetensors."""

    def confirm(self, name: str) -> None:
        """Raises SetupError if the tensor's file was written to while it was being read."""

"""Turns an architecture into a native program, by running its code once on stand-in values."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from baton._native import Ending, Machine
from baton.backends.native.packing import Bias, Matrix, Packed, Vector
from baton.backends.ops import HeadNorms, Weight
from baton.protocol.model import ModelConfig, Quantization

Tensors = Mapping[Any, NDArray[Any]]  # by `Packed`; None, for a part that is absent, finds nothing


@dataclass(frozen=True)
class Value:
    buffer: int
    write: int  # which write to the buffer this is; a later one ends its life
    norm: tuple[Vector, float] | None = None  # left for the layer that reads it to apply


class Trace:
    """Implements `Ops`. It learns which tensors are needed, and then builds with them."""

    def __init__(
        self,
        machine: Machine,
        pages: NDArray[np.uint32],
        config: ModelConfig,
        quantization: Quantization,
    ) -> None:
        self.tensors: dict[Packed, None] = {}  # in order of first use
        self.steps: list[tuple[str, Callable[[Tensors], None]]] = []
        self.pooled = -1  # the buffer that `take_pooled` fills
        self._machine = machine
        self._pages = pages
        self._heads = config.heads
        self._dim = config.head_dim
        self._matrix = partial(Matrix, quantization=quantization)
        # Layers reuse buffers: there is one for each kind and width of result.
        self._buffers: dict[tuple[str, int], int] = {}
        self._writes: dict[int, int] = {}

    def build(self, tensors: Mapping[Packed, NDArray[Any]]) -> None:
        for _, step in self.steps:
            step(tensors)

    def embed(self, table: Weight) -> Value:
        matrix = self._matrix((table,))
        self._need(matrix)
        out = self._buffer("embed", matrix.depth)
        self.steps.append(("embed", lambda tensors: self._machine.embed(tensors[matrix], out)))
        return self._write(out)

    def merge_media(self, x: Value, depth: int) -> Value:
        buffer = self._read(x)
        self.steps.append(("merge_media", lambda _: self._machine.merge_media(buffer, depth)))
        return self._write(buffer)

    def rms_norm(self, x: Value, scale: Weight, epsilon: float) -> Value:
        self._read(x)
        return replace(x, norm=(Vector(scale), epsilon))

    def linear(self, x: Value, *weights: Weight, biases: Sequence[Weight] = ()) -> Value:
        matrix = self._matrix(weights)
        out = self._buffer("linear", matrix.columns)
        return self._multiply(x, matrix, Ending.STORE, out, biases)

    def add_linear(
        self, total: Value, x: Value, weight: Weight, biases: Sequence[Weight] = ()
    ) -> Value:
        return self._multiply(x, self._matrix((weight,)), Ending.ADD, self._read(total), biases)

    def swiglu(self, x: Value, gate: Weight, up: Weight) -> Value:
        matrix = self._matrix((gate, up), alternate=True)
        return self._multiply(x, matrix, Ending.SWIGLU, self._buffer("swiglu", gate.shape[0]))

    def attention(
        self, qkv: Value, layer: int, *, wanted_only: bool, window: int, norms: HeadNorms | None
    ) -> Value:
        source, out = self._read(qkv), self._buffer("attention", self._heads * self._dim)
        arguments = (self._pages, layer, self._heads, source, out, wanted_only, window)
        query, key = (Vector(norms.query), Vector(norms.key)) if norms else (None, None)
        self._need(query, key)

        def step(tensors: Tensors) -> None:
            epsilon = norms.epsilon if norms else 0.0
            self._machine.attention(*arguments, tensors.get(query), tensors.get(key), epsilon)

        self.steps.append(("attention", step))
        self._write(source)  # rotated in place
        return self._write(out)

    def keep_wanted(self, x: Value) -> Value:
        buffer = self._read(x)
        self.steps.append(("keep_wanted", lambda _: self._machine.keep_wanted(buffer)))
        return self._write(buffer)

    def take_pooled(self, x: Value) -> Value:
        if x.norm is None:
            raise ValueError("hidden states are pooled after the last norm")
        buffer, (norm, epsilon) = self._read(replace(x, norm=None)), x.norm
        self._need(norm)
        self.pooled = self._buffer("pooled", norm.weight.shape[0])

        def step(tensors: Tensors) -> None:
            self._machine.take_pooled(buffer, tensors[norm], epsilon, self.pooled)

        self.steps.append(("take_pooled", step))
        return replace(self._write(buffer), norm=x.norm)

    def _multiply(
        self, x: Value, matrix: Matrix, ending: Ending, out: int, biases: Sequence[Weight] = ()
    ) -> Value:
        source = self._read(replace(x, norm=None))
        norm, epsilon = x.norm or (None, 0.0)
        bias = Bias(tuple(biases), matrix.columns) if biases else None
        self._need(norm, matrix, bias)

        def step(tensors: Tensors) -> None:
            scale, offsets = tensors.get(norm), tensors.get(bias)
            self._machine.linear(tensors[matrix], ending, source, out, scale, epsilon, offsets)

        self.steps.append(("+".join(part.name.split(".")[-2] for part in matrix.parts), step))
        return self._write(out)

    def _need(self, *tensors: Packed | None) -> None:
        self.tensors |= dict.fromkeys(filter(None, tensors))

    def _buffer(self, kind: str, width: int) -> int:
        if (kind, width) not in self._buffers:
            self._buffers[kind, width] = self._machine.buffer(width)
        return self._buffers[kind, width]

    def _write(self, buffer: int) -> Value:
        self._writes[buffer] = self._writes.get(buffer, 0) + 1
        return Value(buffer, self._writes[buffer])

    def _read(self, value: Value) -> int:
        if value.write != self._writes[value.buffer]:
            raise ValueError("this value's buffer has been written again")
        if value.norm:
            raise ValueError("only a linear layer can read a normalised value")
        return value.buffer

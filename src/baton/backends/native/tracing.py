"""Turns an architecture into a native program, by running its code once on stand-in values."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from baton._native import Ending, Machine
from baton.backends.native.packing import Matrix, Packed, Vector
from baton.backends.ops import Weight
from baton.protocol.model import ModelConfig, Quantization

Tensors = Mapping[Packed, NDArray[Any]]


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
        self._machine = machine
        self._pages = pages
        self._heads = config.heads
        self._dim = config.head_dim
        self._matrix = partial(Matrix, quantization=quantization)
        # Layers reuse buffers: there is one for each kind and width of result.
        self._buffers: dict[tuple[str, int], int] = {}
        self._writes: dict[int, int] = {}

    def build(self, tensors: Tensors) -> None:
        for _, step in self.steps:
            step(tensors)

    def embed(self, table: Weight) -> Value:
        matrix = self._matrix((table,))
        self.tensors[matrix] = None
        out = self._buffer("embed", matrix.depth)
        self.steps.append(("embed", lambda tensors: self._machine.embed(tensors[matrix], out)))
        return self._write(out)

    def rms_norm(self, x: Value, scale: Weight, epsilon: float) -> Value:
        self._read(x)
        return replace(x, norm=(Vector(scale), epsilon))

    def linear(self, x: Value, *weights: Weight) -> Value:
        matrix = self._matrix(weights)
        return self._multiply(x, matrix, Ending.STORE, self._buffer("linear", matrix.columns))

    def add_linear(self, total: Value, x: Value, weight: Weight) -> Value:
        return self._multiply(x, self._matrix((weight,)), Ending.ADD, self._read(total))

    def swiglu(self, x: Value, gate: Weight, up: Weight) -> Value:
        matrix = self._matrix((gate, up), alternate=True)
        return self._multiply(x, matrix, Ending.SWIGLU, self._buffer("swiglu", gate.shape[0]))

    def attention(self, qkv: Value, layer: int, *, wanted_only: bool) -> Value:
        source, out = self._read(qkv), self._buffer("attention", self._heads * self._dim)
        arguments = (self._pages, layer, self._heads, source, out, wanted_only)
        self.steps.append(("attention", lambda _: self._machine.attention(*arguments)))
        self._write(source)  # rotated in place
        return self._write(out)

    def keep_wanted(self, x: Value) -> Value:
        buffer = self._read(x)
        self.steps.append(("keep_wanted", lambda _: self._machine.keep_wanted(buffer)))
        return self._write(buffer)

    def _multiply(self, x: Value, matrix: Matrix, ending: Ending, out: int) -> Value:
        source = self._read(replace(x, norm=None))
        norm, epsilon = x.norm or (None, 0.0)
        if norm:
            self.tensors[norm] = None
        self.tensors[matrix] = None

        def step(tensors: Tensors) -> None:
            scale = tensors[norm] if norm else None
            self._machine.linear(tensors[matrix], ending, source, out, scale, epsilon)

        self.steps.append(("+".join(part.name.split(".")[-2] for part in matrix.parts), step))
        return self._write(out)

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

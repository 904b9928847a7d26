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


@dataclass(frozen=True)
class Value:
    buffer: int
    write: int  # counts the writes to the buffer; a later write makes this value invalid
    norm: tuple[Vector, float] | None = None  # an RMSNorm that the next linear layer will apply


class Trace:
    """Implements `Ops`. It records tensors and steps, and `build` makes the program of them."""

    def __init__(
        self,
        machine: Machine,
        pages: NDArray[np.uint32],
        config: ModelConfig,
        quantization: Quantization,
    ) -> None:
        self.tensors: dict[Packed, None] = {}  # in order of first use
        self.steps: list[tuple[str, partial[None]]] = []  # a label, and a call to the machine
        self.pooled = -1  # the buffer that `take_pooled` fills
        self._machine = machine
        self._pages = pages
        self._heads = config.heads
        self._dim = config.head_dim
        self._int8_kv = config.kv_type == "int8"
        self._matrix = partial(Matrix, quantization=quantization)
        # Layers reuse buffers: there is one for each kind and width of result.
        self._buffers: dict[tuple[str, int], int] = {}
        self._writes: dict[int, int] = {}

    def build(self, tensors: Mapping[Packed, NDArray[Any]]) -> None:
        for _, step in self.steps:
            step.func(*(tensors[a] if isinstance(a, Packed) else a for a in step.args))

    def embed(self, table: Weight) -> Value:
        matrix = self._matrix((table,))
        out = self._buffer("embed", matrix.depth)
        self._add("embed", self._machine.embed, matrix, out)
        return self._write(out)

    def merge_media(self, x: Value, depth: int) -> Value:
        buffer = self._read(x)
        self._add("merge_media", self._machine.merge_media, buffer, depth)
        return self._write(buffer)

    def rms_norm(self, x: Value, scale: Weight, epsilon: float) -> Value:
        self._read(x)
        self.tensors[Vector(scale)] = None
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
        arguments = (
            self._pages,
            self._int8_kv,
            layer,
            self._heads,
            source,
            out,
            wanted_only,
            window,
        )
        scales = (Vector(norms.query), Vector(norms.key)) if norms else (None, None)
        epsilon = norms.epsilon if norms else 0.0
        self._add("attention", self._machine.attention, *arguments, *scales, epsilon)
        self._write(source)  # rotated in place
        return self._write(out)

    def keep_wanted(self, x: Value) -> Value:
        buffer = self._read(x)
        self._add("keep_wanted", self._machine.keep_wanted, buffer)
        return self._write(buffer)

    def take_pooled(self, x: Value) -> Value:
        if x.norm is None:
            raise ValueError("hidden states are pooled after the last norm")
        buffer, (norm, epsilon) = self._read(replace(x, norm=None)), x.norm
        self.pooled = self._buffer("pooled", norm.weight.shape[0])
        self._add("take_pooled", self._machine.take_pooled, buffer, norm, epsilon, self.pooled)
        return replace(self._write(buffer), norm=x.norm)

    def _multiply(
        self, x: Value, matrix: Matrix, ending: Ending, out: int, biases: Sequence[Weight] = ()
    ) -> Value:
        source = self._read(replace(x, norm=None))
        norm, epsilon = x.norm or (None, 0.0)
        bias = Bias(tuple(biases), matrix.columns) if biases else None
        label = "+".join(part.name.split(".")[-2] for part in matrix.parts)
        self._add(label, self._machine.linear, matrix, ending, source, out, norm, epsilon, bias)
        return self._write(out)

    def _add(self, label: str, operation: Callable[..., None], *arguments: object) -> None:
        """Records a call for `build`, which replaces each `Packed` argument with its data."""
        self.tensors |= dict.fromkeys(each for each in arguments if isinstance(each, Packed))
        self.steps.append((label, partial(operation, *arguments)))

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

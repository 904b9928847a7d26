"""Turns an architecture into a native program, by running its code once on stand-in values."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby
from typing import Any

import numpy as np
from numpy.typing import NDArray

from baton._native import Ending, Machine
from baton.backends.native.packing import Bias, Matrix, Packed, Vector
from baton.backends.ops import HeadNorms, Weight
from baton.backends.quantized import Layout
from baton.protocol.model import ModelConfig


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
        layout_of: Callable[[Weight], Layout | None],
    ) -> None:
        self.tensors: dict[Packed, None] = {}  # in order of first use
        self.steps: list[tuple[str, partial[None]]] = []  # a label, and a call to the machine
        self.pooled = -1  # the buffer that `take_pooled` fills
        self._machine = machine
        self._pages = pages
        self._config = config
        self._layout_of = layout_of
        # Layers reuse buffers: there is one for each kind and width of result.
        self._buffers: dict[tuple[str, int], int] = {}
        self._writes: dict[int, int] = {}

    def build(self, tensors: Mapping[Packed, NDArray[Any]]) -> None:
        for _, step in self.steps:
            step.func(*(tensors[a] if isinstance(a, Packed) else a for a in step.args))

    def embed(self, table: Weight) -> Value:
        [matrix] = self._matrices(table)
        out = self._buffer("embed", matrix.depth)
        self._add("embed", self._machine.embed, *_arguments_for(matrix), out)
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
        *others, last = self._matrices(*weights)
        out = self._buffer("linear", sum(matrix.outputs for matrix in others) + last.columns)
        column = part = 0
        for matrix in (*others, last):
            own_biases = biases[part : part + len(matrix.parts)]
            self._multiply(x, weights, matrix, Ending.STORE, out, column, own_biases)
            column, part = column + matrix.outputs, part + len(matrix.parts)
        return self._write(out)

    def add_linear(
        self, total: Value, x: Value, weight: Weight, biases: Sequence[Weight] = ()
    ) -> Value:
        [matrix], out = self._matrices(weight), self._read(total)
        self._multiply(x, [weight], matrix, Ending.ADD, out, 0, biases)
        return self._write(out)

    def glu(self, x: Value, gate: Weight, up: Weight) -> Value:
        matrices, out = self._matrices(gate, up), self._buffer("swiglu", gate.shape[0])
        if len(matrices) == 1:
            self._multiply(x, [gate, up], replace(matrices[0], alternate=True), Ending.SWIGLU, out)
        else:
            self._multiply(x, [gate, up], matrices[0], Ending.STORE, out)
            self._multiply(x, [gate, up], matrices[1], Ending.GATED, out)
        return self._write(out)

    def attention(
        self, qkv: Value, layer: int, *, wanted_only: bool, window: int, norms: HeadNorms | None
    ) -> Value:
        heads, int8 = self._config.heads, self._config.kv_type == "int8"
        source, out = self._read(qkv), self._buffer("attention", heads * self._config.head_dim)
        arguments = (self._pages, int8, layer, heads, source, out, wanted_only, window)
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

    def _matrices(self, *weights: Weight) -> list[Matrix]:
        """Joins neighbours that have the same layout. A reordered weight has its own order."""

        def kind(weight: Weight) -> tuple[Layout | None, str]:
            layout = self._layout_of(weight)
            return layout, weight.name if layout and layout.reordered else ""

        return [Matrix(tuple(parts), layout) for (layout, _), parts in groupby(weights, kind)]

    def _multiply(
        self,
        x: Value,
        weights: Sequence[Weight],
        matrix: Matrix,
        ending: Ending,
        out: int,
        column: int = 0,
        biases: Sequence[Weight] = (),
    ) -> None:
        """`matrix` holds some or all of `weights`, and fills `out` from `column` on."""
        source = self._read(replace(x, norm=None))
        norm, epsilon = x.norm or (None, 0.0)
        bias = Bias(tuple(biases), matrix.columns) if biases else None
        label = "+".join(weight.name.split(".")[-2] for weight in weights)
        arguments = (*_arguments_for(matrix), ending, source, out, column, norm, epsilon, bias)
        self._add(label, self._machine.linear, *arguments)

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


def _arguments_for(matrix: Matrix) -> tuple[object, ...]:
    return matrix, matrix.columns, matrix.layout, matrix.order

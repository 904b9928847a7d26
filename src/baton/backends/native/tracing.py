"""Turns an architecture into a native program, by running its code once on stand-in values."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from baton import _native
from baton._native import Ending, Machine
from baton.backends.native.packing import Bias, Matrix, Packed, Vector
from baton.backends.ops import Activation, Expert, HeadNorms, Weight
from baton.backends.quantized import Layout
from baton.errors import SetupError
from baton.protocol.model import ModelConfig, Rope


@dataclass(frozen=True)
class Value:
    buffer: int
    write: int  # counts the writes to the buffer; a later write makes this value invalid
    norm: tuple[Vector, float] | None = None  # an RMSNorm that the operation which reads it applies


class Product(NamedTuple):
    """A matrix and what is done with its product, as the machine takes them."""

    matrix: Matrix
    columns: int
    layout: Layout | None
    order: Packed | None
    bias: Bias | None
    ending: Ending
    activation: _native.Activation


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
        self.ropes: dict[Rope, int] = {}  # each one's place among a step's rotary tables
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
            step.func(*_replaced(step.args, tensors.__getitem__))

    def embed(self, table: Weight) -> Value:
        [matrix] = self._matrices(table)
        out = self._buffer("embed", matrix.depth)
        self._add(
            "embed", self._machine.embed, matrix, matrix.columns, matrix.layout, matrix.order, out
        )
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
        column = 0
        for matrix in (*others, last):
            own, biases = biases[: len(matrix.parts)], biases[len(matrix.parts) :]
            self._multiply(x, weights, _product(matrix, Ending.STORE, own), out, column)
            column += matrix.outputs
        return self._write(out)

    def add_linear(
        self, total: Value, x: Value, weight: Weight, biases: Sequence[Weight] = ()
    ) -> Value:
        [matrix], out = self._matrices(weight), self._read(total)
        self._multiply(x, [weight], _product(matrix, Ending.ADD, biases), out)
        return self._write(out)

    def glu(self, x: Value, gate: Weight, up: Weight, activation: Activation = "silu") -> Value:
        out = self._buffer("glu", gate.shape[0])
        for product in self._gated(gate, up, (), activation):
            self._multiply(x, [gate, up], product, out)
        return self._write(out)

    def add(self, total: Value, x: Value, factor: float = 1.0) -> Value:
        out = self._read(total)
        self._add("add", self._machine.add, self._source(x), factor, out)
        return self._write(out)

    def scale(self, x: Value, factor: float) -> Value:
        buffer = self._read(x)
        self._add("scale", self._machine.scale, buffer, factor)
        return self._write(buffer)

    def experts(
        self,
        x: Value,
        scores: Value,
        experts: Sequence[Expert],
        *,
        chosen: int,
        renormalise: bool = True,
        activation: Activation = "silu",
    ) -> Value:
        width, inner = experts[0].down.shape
        if inner % _native.BLOCK or len(experts) > _native.MAX_EXPERTS:
            raise SetupError(
                f"a layer has {len(experts)} experts of width {inner}; the kernels take up to "
                f"{_native.MAX_EXPERTS}, whose width is a multiple of {_native.BLOCK}"
            )
        products = [
            [
                *self._gated(gate, up, biases[:2], activation),
                _product(self._matrices(down)[0], Ending.STORE, biases[2:]),
            ]
            for gate, up, down, biases in experts
        ]
        inputs, out = (self._source(x), self._read(scores)), self._buffer("experts", width)
        self._add(
            "experts", self._machine.experts, products, inner, chosen, renormalise, *inputs, out
        )
        return self._write(out)

    def attention(
        self,
        qkv: Value,
        layer: int,
        *,
        wanted_only: bool,
        window: int,
        norms: HeadNorms | None,
        scale: float | None = None,
        sinks: Weight | None = None,
    ) -> Value:
        config = self._config
        source, out = self._read(qkv), self._buffer("attention", config.heads * config.head_dim)
        self._add(
            "attention",
            self._machine.attention,
            *(self._pages, config.kv_type == "int8", layer, config.heads),
            *(source, out, wanted_only, window),
            *(
                (Vector(norms.query), Vector(norms.key), norms.epsilon)
                if norms
                else (None, None, 0.0)
            ),
            scale or 0.0,
            sinks and Vector(sinks),
            self.ropes.setdefault(config.rope_of(layer), len(self.ropes)),
        )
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

    def _gated(
        self, gate: Weight, up: Weight, biases: Sequence[Weight], activation: Activation
    ) -> list[Product]:
        first, *rest = self._matrices(gate, up)
        if not rest:
            return [_product(replace(first, alternate=True), Ending.GLU, biases, activation)]
        gates = _product(first, Ending.STORE, biases[:1])
        return [gates, _product(rest[0], Ending.GATED, biases[1:], activation)]

    def _multiply(
        self, x: Value, weights: Sequence[Weight], product: Product, out: int, column: int = 0
    ) -> None:
        """The product is of some or all of `weights`, and fills `out` from `column` on."""
        label = "+".join(weight.name.split(".")[-2] for weight in weights)
        self._add(label, self._machine.linear, product, self._source(x), out, column)

    def _source(self, x: Value) -> tuple[int, Vector | None, float]:
        norm, epsilon = x.norm or (None, 0.0)
        return self._read(replace(x, norm=None)), norm, float(epsilon)

    def _add(self, label: str, operation: Callable[..., None], *arguments: object) -> None:
        """Records a call for `build`, which replaces each `Packed` argument with its data."""
        _replaced(arguments, self.tensors.setdefault)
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
            raise ValueError("this operation cannot read a normalised value")
        return value.buffer


def _product(
    matrix: Matrix, ending: Ending, biases: Sequence[Weight], activation: Activation = "silu"
) -> Product:
    bias = Bias(tuple(biases), matrix.columns, matrix.alternate) if biases else None
    kind = _native.Activation[activation.upper()]
    return Product(matrix, matrix.columns, matrix.layout, matrix.order, bias, ending, kind)


def _replaced(arguments: Sequence[Any], change: Callable[[Packed], Any]) -> tuple[Any, ...]:
    """Applies `change` to each `Packed` among the arguments, however deeply it is nested."""

    def one(each: Any) -> Any:
        if isinstance(each, tuple | list):
            return _replaced(each, change)
        return change(each) if isinstance(each, Packed) else each

    return tuple(map(one, arguments))

"""Turns an architecture into a native program, by running its code once on stand-in values."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import groupby, takewhile
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from baton import _native
from baton._native import Ending, Machine
from baton.backends.native.packing import Bias, Matrix, Packed, Table, Vector
from baton.backends.ops import Activation, DeltaNet, Expert, HeadNorms, Weight
from baton.backends.quantized import Layout
from baton.errors import SetupError
from baton.protocol.model import ModelConfig, Rope
from baton.protocol.page_layout import page_layout


@dataclass(eq=False)
class Buffer:
    """Holds a value. Buffers that are never in use together share one of the machine's."""

    columns: int
    writes: int = 0
    is_read: bool = False
    number: int = -1  # the machine's, once the program is built

    @property
    def width(self) -> int:
        return self.columns + -self.columns % _native.BLOCK


@dataclass(frozen=True)
class Value:
    buffer: Buffer
    write: int  # a later write to the buffer makes this value invalid
    # If this is an RMSNorm: its input, weights and epsilon. Some operations can apply it as they
    # read, and if all do, the buffer is never filled.
    norm: "tuple[Value, Vector, float] | None" = None

    @property
    def is_valid(self) -> bool:
        return self.write == self.buffer.writes


class Step(NamedTuple):
    """A call to the machine. `build` replaces each `Packed` and `Buffer` among the arguments."""

    label: str
    operation: Callable[..., None]
    arguments: tuple[Any, ...]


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
        self, machine: Machine, config: ModelConfig, layout_of: Callable[[Weight], Layout | None]
    ) -> None:
        self.tensors: dict[Packed, None] = {}  # in order of first use
        self.steps: list[Step] = []
        self.ropes: dict[Rope, int] = {}  # each one's width, in the order of a step's rotary tables
        self.pooled = Buffer(0)  # filled by `take_pooled`
        self.states = Buffer(0)  # the rows that it leaves for the output layer
        # By a weight's name: each operation that multiplies by it, and its place in that product.
        self.products: dict[str, list[tuple[int, int, int]]] = {}
        self._machine = machine
        self._config = config
        self._layout_of = layout_of

    def build(self, tensors: Mapping[Packed, NDArray[Any]]) -> None:
        self.steps = [s for s in self.steps if s.label != "rms_norm" or s.arguments[-1].is_read]
        buffers = [dict.fromkeys(_among(step.arguments, Buffer)) for step in self.steps]
        last = {buffer: i for i, used in enumerate(buffers) for buffer in used}
        free: defaultdict[int, list[int]] = defaultdict(list)  # the machine's buffers, by width

        def resolve(each: Packed | Buffer) -> NDArray[Any] | int:
            if not isinstance(each, Buffer):
                return tensors[each]
            if each.number < 0:
                spare = free[each.width]
                each.number = spare.pop() if spare else self._machine.buffer(each.width)
            return each.number

        for i, step in enumerate(self.steps):
            step.operation(*_replaced(step.arguments, resolve))
            if isinstance(product := step.arguments[0], Product):
                for weight, column, leap in product.matrix.places():
                    self.products.setdefault(weight.name, []).append((i, column, leap))
            for buffer in buffers[i]:
                if last[buffer] == i and buffer not in (self.pooled, self.states):
                    free[buffer.width].append(buffer.number)

    def embed(self, table: Weight) -> Value:
        [matrix] = self._matrices(table)
        out = Buffer(matrix.depth)
        self._add("embed", matrix, matrix.columns, matrix.layout, matrix.order, out)
        return _write(out)

    def embed_positions(self, table: Weight, offset: int) -> Value:
        out = Buffer(table.shape[1])
        self._add("embed_positions", Table(table), offset, out)
        return _write(out)

    def embed_segments(self, table: Weight) -> Value:
        out = Buffer(table.shape[1])
        self._add("embed_segments", Table(table), out)
        return _write(out)

    def merge_media(self, x: Value, depth: int) -> Value:
        self._add("merge_media", _read(x), depth)
        return _write(x.buffer)

    def rms_norm(self, x: Value, scale: Weight | None, epsilon: float) -> Value:
        out, norm = Buffer(x.buffer.columns), scale and Vector(scale)
        self._add("rms_norm", _read(x), norm, epsilon, out)
        if norm and norm.weight.shape == (out.columns,):
            return replace(_write(out), norm=(x, norm, float(epsilon)))
        return _write(out)

    def layer_norm(self, x: Value, scale: Weight, bias: Weight | None, epsilon: float) -> Value:
        out = Buffer(x.buffer.columns)
        self._add("layer_norm", _read(x), Vector(scale), bias and Vector(bias), epsilon, out)
        return _write(out)

    def linear(self, x: Value, *weights: Weight, biases: Sequence[Weight] = ()) -> Value:
        out, column = Buffer(sum(weight.shape[0] for weight in weights)), 0
        for matrix in self._matrices(*weights):
            own, biases = biases[: len(matrix.parts)], biases[len(matrix.parts) :]
            self._multiply(x, weights, _product(matrix, Ending.STORE, own), out, column)
            column += matrix.outputs
        return _write(out)

    def add_linear(
        self, total: Value, x: Value, weight: Weight, biases: Sequence[Weight] = ()
    ) -> Value:
        [matrix] = self._matrices(weight)
        self._multiply(x, [weight], _product(matrix, Ending.ADD, biases), _read(total))
        return _write(total.buffer)

    def activated_linear(
        self, x: Value, weight: Weight, biases: Sequence[Weight], activation: Activation
    ) -> Value:
        [matrix], out = self._matrices(weight), Buffer(weight.shape[0])
        self._multiply(x, [weight], _product(matrix, Ending.ACTIVATED, biases, activation), out)
        return _write(out)

    def glu(self, x: Value, gate: Weight, up: Weight, activation: Activation = "silu") -> Value:
        out = Buffer(gate.shape[0])
        for product in self._gated(gate, up, (), activation):
            self._multiply(x, [gate, up], product, out)
        return _write(out)

    def add(self, total: Value, x: Value, factor: float = 1.0) -> Value:
        self._add("add", _source(x), factor, _read(total))
        return _write(total.buffer)

    def scale(self, x: Value, factor: float | Weight) -> Value:
        vector = Vector(factor) if isinstance(factor, Weight) else np.array([factor], np.float32)
        self._add("scale", _read(x), vector)
        return _write(x.buffer)

    def gate(self, x: Value, gates: Value, activation: Activation) -> Value:
        kind = _native.Activation[activation.upper()]
        self._add("gate", _read(x), _read(gates), gates.buffer.columns == 1, kind)
        return _write(x.buffer)

    def softcap(self, x: Value, cap: float) -> Value:
        self._add("softcap", _read(x), cap)
        return _write(x.buffer)

    def columns(self, x: Value, start: int, stop: int) -> Value:
        out = Buffer(stop - start)
        self._add("columns", _read(x), start, out)
        return _write(out)

    def experts(
        self,
        x: Value,
        scores: Value,
        experts: Sequence[Expert],
        *,
        chosen: int,
        renormalise: bool = True,
        activation: Activation = "silu",
        scales: Weight | None = None,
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
        routing, out = (chosen, renormalise, scales and Vector(scales)), Buffer(width)
        self._add("experts", products, inner, *routing, _source(x), _read(scores), out)
        return _write(out)

    def attention(
        self,
        qkv: Value,
        layer: int,
        *,
        wanted_only: bool,
        norms: HeadNorms | None,
        scale: float | None = None,
        sinks: Weight | None = None,
        shares_kv: bool = False,
    ) -> Value:
        config, group = self._config, self._config.attention_of(layer)
        out = Buffer(config.heads * group.head_dim)
        rotation = self._rotation(group.rope or config.rope, group.head_dim)
        query, key, epsilon, values = norms or (None, None, 0.0, False)
        self._add(
            "attention",
            *(page_layout(config).place(layer), config.heads, group.kv_heads),
            *(_read(qkv), out, wanted_only, shares_kv),
            (query and Vector(query), key and Vector(key), float(epsilon), values),
            *(scale or 0.0, sinks and Vector(sinks), *rotation),
        )
        _write(qkv.buffer)  # rotated in place
        return _write(out)

    def bidirectional_attention(
        self, qkv: Value, *, wanted_only: bool, rope: Rope | None, window: int
    ) -> Value:
        config = self._config
        out = Buffer(config.heads * config.head_dim)
        self._add(
            "bidirectional_attention",
            *(config.heads, config.kv_heads, _read(qkv), out, wanted_only, window),
            *(self._rotation(rope, config.head_dim) if rope else (0, 0)),
        )
        _write(qkv.buffer)  # rotated in place
        return _write(out)

    def delta_net(
        self, qkv: Value, betas: Value, steps: Value, layer: int, weights: DeltaNet
    ) -> Value:
        if (shape := self._config.recurrent) is None:
            raise ValueError("the model has no cache group for recurrent layers")
        out = Buffer(shape.value_heads * shape.value_dim)
        self._add(
            "delta_net",
            *(shape, shape.layers.index(layer), page_layout(self._config).stripe_bytes),
            [Vector(each) for each in weights.conv],
            *(Vector(weights.log_rates), Vector(weights.step_biases)),
            *(_read(qkv), _read(betas), _read(steps), out),
        )
        for overwritten in (qkv, betas, steps):
            _write(overwritten.buffer)
        return _write(out)

    def keep_wanted(self, x: Value) -> Value:
        self._add("keep_wanted", _read(x))
        return _write(x.buffer)

    def take_pooled(self, x: Value) -> Value:
        self.pooled, self.states = Buffer(x.buffer.columns), x.buffer
        self._add("take_pooled", _read(x), self.pooled)
        return _write(x.buffer)

    def _rotation(self, rope: Rope, head_dim: int) -> tuple[int, int]:
        """The widths of the rotary tables before this rope's, and its own width."""
        rotated = self.ropes.setdefault(rope, rope.dims or head_dim)
        return sum(self.ropes[each] for each in takewhile(rope.__ne__, self.ropes)), rotated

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
        self, x: Value, weights: Sequence[Weight], product: Product, out: Buffer, column: int = 0
    ) -> None:
        """The product is of some or all of `weights`, and fills `out` from `column` on."""
        label = "+".join(weight.name.split(".")[-2] for weight in weights)
        self._add("linear", product, _source(x), out, column, label=label)

    def _add(self, operation: str, *arguments: object, label: str = "") -> None:
        self.tensors |= dict.fromkeys(_among(arguments, Packed))
        self.steps.append(Step(label or operation, getattr(self._machine, operation), arguments))


def _write(buffer: Buffer) -> Value:
    buffer.writes += 1
    return Value(buffer, buffer.writes)


def _read(value: Value) -> Buffer:
    if not value.is_valid:
        raise ValueError("this value has been overwritten")
    value.buffer.is_read = True
    return value.buffer


def _source(x: Value) -> tuple[Buffer, Vector | None, float]:
    """The input of an operation that can apply an RMSNorm as it reads."""
    if x.norm and x.is_valid and x.norm[0].is_valid:
        source, weights, epsilon = x.norm
        return _read(source), weights, epsilon
    return _read(x), None, 0.0


def _product(
    matrix: Matrix, ending: Ending, biases: Sequence[Weight], activation: Activation = "silu"
) -> Product:
    bias = Bias(tuple(biases), matrix.columns, matrix.alternate) if biases else None
    kind = _native.Activation[activation.upper()]
    return Product(matrix, matrix.columns, matrix.layout, matrix.order, bias, ending, kind)


def _among(arguments: Sequence[Any], kind: Any) -> Iterator[Any]:
    """The arguments of one type, however deeply they are nested."""
    for each in arguments:
        if isinstance(each, tuple | list):
            yield from _among(each, kind)
        elif isinstance(each, kind):
            yield each


def _replaced(
    arguments: Sequence[Any], change: Callable[[Packed | Buffer], Any]
) -> tuple[Any, ...]:
    def one(each: Any) -> Any:
        if isinstance(each, tuple | list):
            return _replaced(each, change)
        return change(each) if isinstance(each, Packed | Buffer) else each

    return tuple(map(one, arguments))

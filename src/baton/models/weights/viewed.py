"""Reads a checkpoint through `Views`, so that each weight is a vector or a matrix by name."""

import functools
import math
from collections import defaultdict
from collections.abc import Mapping
from fractions import Fraction
from typing import Any, NamedTuple, Protocol

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from baton.backends.ops import Checkpoint
from baton.backends.quantized import F16, Layout, Quantized
from baton.errors import SetupError
from baton.models.weights.views import NUMBER, Part, View, Views
from baton.protocol.model import ModelConfig

Rows = NDArray[np.int64]


class Saved(Checkpoint, Protocol):
    """A checkpoint's files. A stack of matrices is read as one matrix, with all of their rows."""

    @property
    def shapes(self) -> Mapping[str, tuple[int, ...]]: ...

    @property
    def parameters(self) -> int: ...

    @property
    def tower(self) -> str: ...

    @property
    def tower_parameters(self) -> int: ...

    def mapped(self, name: str, rows: slice | None = None) -> tuple[NDArray[Any], str]: ...

    def resolve_tie(self, config: ModelConfig) -> ModelConfig: ...

    def check_unwritten(self) -> None: ...


class Place(NamedTuple):
    """Where one weight is."""

    view: View
    source: str
    number: int | None  # its place in a stack

    def saved_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        """The source's shape, without a stack's axis, that gives a weight of this shape."""
        shape = (int(shape[0] / self.share), *shape[1:])
        if self.view.squeezed:
            return shape[0], 1, *shape[1:]
        return shape[::-1] if self.view.transposed else shape

    @property
    def share(self) -> Fraction:
        """How much of the source, or of its member of a stack, the weight is."""
        if isinstance(part := self.view.rows, Part):
            return Fraction(part.sizes[part.number], sum(part.sizes))
        return Fraction(1, 1 if part == "all" else 2)

    def rows(self, count: int) -> Rows:
        """The weight's rows, out of this many."""
        rows: Rows = np.arange(count)
        if isinstance(part := self.view.rows, Part):
            first = sum(part.sizes[: part.number])
            runs = rows.reshape(-1, sum(part.sizes))
            rows = runs[:, first : first + part.sizes[part.number]].ravel()
        else:
            rows = {
                "all": rows,
                "first half": rows[: count // 2],
                "second half": rows[count // 2 :],
                "even": rows[::2],
                "odd": rows[1::2],
            }[part]
        return _in_order(rows, self.view.row_order)

    def columns(self, rows: NDArray[Any]) -> NDArray[Any]:
        """Puts the columns of some saved rows in the weight's order."""
        order = self.view.column_order
        return rows.take(_in_order(np.arange(rows.shape[1]), order), axis=1) if order else rows

    def select(self, whole: NDArray[Any]) -> NDArray[Any]:
        """Takes the source's values, or one member of a stack."""
        whole = whole.T if self.view.transposed else whole
        return np.asarray(_join([whole[run] for run in _runs(self.rows(len(whole)))]))


def places_of(views: Views, name: str) -> list[Place]:
    """The places where a weight may have been saved. There is at least one."""
    numbers, places = NUMBER.findall(name), []
    for view in views.get(NUMBER.sub("{}", name), ()):
        is_stack = view.source.count("{}") < len(numbers)
        number = int(numbers[-1]) if is_stack else None
        places.append(Place(view, view.source.format(*numbers), number))
    return places or [Place(View(name), name, None)]


def _in_order(places: Rows, order: tuple[int, ...]) -> Rows:
    return places.reshape(len(order), -1)[list(order)].ravel() if order else places


def _runs(rows: Rows) -> list[slice]:
    """The same rows as slices, so that each is one read. Every other row is one slice too."""
    steps = np.diff(rows)
    step = 2 if (steps == 2).all() else 1
    runs = np.split(rows, np.flatnonzero(steps != step) + 1)
    return [slice(int(run[0]), int(run[-1]) + 1, step) for run in runs]


def _join(pieces: list[Any]) -> Any:
    """A single piece is not copied, so a mapping stays one. Absent fields stay None."""
    return pieces[0] if len(pieces) == 1 or pieces[0] is None else np.concatenate(pieces)


class Viewed:
    """Implements `Checkpoint`."""

    def __init__(self, saved: Saved, views: Views) -> None:
        self.saved, self.views = saved, views
        self.name, self.digest, self.parameters = saved.name, saved.digest, saved.parameters
        self.tower, self.tower_parameters = saved.tower, saved.tower_parameters
        self.resolve_tie, self.check_unwritten = saved.resolve_tie, saved.check_unwritten
        self._place = functools.cache(self._find)
        self._rows = functools.lru_cache(maxsize=16)(Place.rows)  # a matrix is read in many parts
        # Each row of a transpose needs the whole matrix, so the last two are kept.
        self._read_whole = functools.lru_cache(maxsize=2)(saved.read)

    def require(self, shapes: Mapping[str, tuple[int, ...]]) -> None:
        sources: dict[str, tuple[int, ...]] = {}
        used: defaultdict[str, Fraction] = defaultdict(Fraction)
        members: dict[str, int] = {}
        for name, shape in shapes.items():
            place = self._place(name)
            source, shape = place.source, place.saved_shape(shape)
            if place.number is not None:
                shape = (place.number + 1, *shape)
            sources[source] = max(shape, sources.get(source, shape))  # the tallest stack
            used[source] += place.share
            members[source] = 1 if place.number is None else sources[source][0]
        self.saved.require(sources)
        for source, count in members.items():
            if used[source] < count:
                raise SetupError(f"{self.name}: the model uses only a part of {source}")

    def layout(self, name: str) -> Layout | None:
        """Groups of codes lie along a saved row, and cannot be taken apart.

        So a quantized matrix's transpose is expanded, and its columns stay in their saved order.
        """
        view, source, _ = self._place(name)
        layout = self.saved.layout(source)
        if view.plus_one or view.minus_exp or (view.transposed and layout != F16):
            return None
        if view.column_order and layout and layout != F16:
            return replace(layout, reordered=True)
        return layout

    def read(self, name: str, start: int, stop: int) -> NDArray[np.float32]:
        place = self._place(name)
        shape, member = self._member(place)
        if place.view.transposed or len(shape) == 1:
            whole = self._read_whole(place.source, member.start, member.stop).reshape(shape)
            values = place.select(whole)[start:stop].copy()
        else:
            read, runs = self.saved.read, self._saved_runs(place, start, stop)
            values = _join([read(place.source, r.start, r.stop)[:: r.step] for r in runs])
        if place.view.minus_exp:
            if (values >= 0).any():
                raise SetupError(f"{self.name} must hold {name} as -exp of it, which is negative")
            # In fp64, so that the result does not depend on the CPU's instructions.
            return np.log(-values.astype(np.float64)).astype(np.float32)
        values = np.ascontiguousarray(place.columns(values))
        return values + np.float32(1) if place.view.plus_one else values

    def read_quantized(self, name: str, start: int, stop: int) -> Quantized:
        place, layout = self._place(name), self.layout(name)
        assert layout
        if layout == F16 and (place.view.transposed or place.view.column_order):
            return Quantized(F16, self.read(name, start, stop).astype(np.float16))
        pieces = []
        for run in self._saved_runs(place, start, stop):
            found = self.saved.read_quantized(place.source, run.start, run.stop)
            arrays: list[Any] = list(found[1:])
            pieces.append(
                [a if a is None else np.ascontiguousarray(a[:: run.step]) for a in arrays]
            )
        return Quantized(layout, *(_join(list(each)) for each in zip(*pieces, strict=True)))

    def input_order(self, name: str) -> NDArray[np.int32]:
        view, source, _ = self._place(name)
        saved = self.saved.input_order(source)
        inputs = np.argsort(_in_order(np.arange(len(saved)), view.column_order))
        return inputs[saved].astype(np.int32)

    def mapped(self, name: str) -> tuple[NDArray[Any], str]:
        place = self._place(name)
        shape, member = self._member(place)
        is_computed = place.view.plus_one or place.view.minus_exp
        if is_computed or self.layout(name) != self.saved.layout(place.source):
            return self.read(name, 0, shape[-1 if place.view.transposed else 0]), "F32"
        if len(shape) > 1 and not place.view.transposed:
            pieces = []
            for run in self._saved_runs(place, 0, shape[0]):
                values, dtype = self.saved.mapped(place.source, slice(run.start, run.stop))
                pieces.append(values[:: run.step])
            return place.columns(_join(pieces)), dtype
        values, dtype = self.saved.mapped(place.source, member)
        return place.select(values.reshape(shape)), dtype

    def confirm(self, name: str) -> None:
        self.saved.confirm(self._place(name).source)

    def _find(self, name: str) -> Place:
        places = places_of(self.views, name)
        return next((place for place in places if place.source in self.saved.shapes), places[0])

    def _member(self, place: Place) -> tuple[tuple[int, ...], slice]:
        """The shape and the saved rows of the source, or of the weight's member of a stack."""
        shape = self.saved.shapes[place.source]
        if place.number is None:
            return shape, slice(0, shape[0])
        height = math.prod(shape[1:-1])  # in a stack of vectors, each is one row
        return shape[1:], slice(place.number * height, (place.number + 1) * height)

    def _saved_runs(self, place: Place, start: int, stop: int) -> list[slice]:
        """Where these rows of a matrix that is not transposed are in its source."""
        shape, member = self._member(place)
        return _runs(member.start + self._rows(place, shape[0])[start:stop])

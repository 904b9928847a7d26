"""A Jinja environment like transformers', with limits on the time and text of one rendering.

The result is a `Traced` string, in which characters from the template's source are trusted.
"""

import contextlib
import functools
import json
import re
import time
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from datetime import datetime
from operator import add
from typing import Any, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.filters import FILTERS
from jinja2.parser import Parser
from jinja2.runtime import Context, LoopContext
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace
from jinja2.visitor import NodeTransformer

from baton.text import cancel, traced
from baton.text.template import growth
from baton.text.traced import Traced

MAX_SECONDS = 2.0  # CPU time, so that load on the machine causes no refusals
MAX_CHARACTERS = 64 << 20  # text that passes through a macro counts again
_JSON_STRING = re.compile(r'"((?:[^"\\]+|\\.)*+)"')


@dataclass
class _Budget:
    deadline: float  # in this thread's CPU time
    characters: int
    next_check: float = 0.0  # when to read the CPU clock again; the wall clock is much cheaper

    def spend(self, characters: int = 0) -> None:
        self.characters -= characters
        if self.characters < 0:
            _refuse("it writes too much text")
        if (now := time.monotonic()) < self.next_check:
            return
        self.next_check = now + 0.005
        if time.thread_time() > self.deadline:
            _refuse("it takes too long")
        cancel.check()

    def spend_on_printing(self, value: object) -> None:
        """Charges for printing a container, which may hold one long text or list many times."""
        waiting = [value]
        while waiting:
            value = waiting.pop()
            if isinstance(value, dict | list | tuple):
                items = [*value, *value.values()] if isinstance(value, dict) else value
                self.spend(sum(len(item) if isinstance(item, str) else 1 for item in items))
                waiting += (item for item in items if not isinstance(item, str))


_budget: ContextVar[_Budget] = ContextVar("budget")
_now = ContextVar("now", default=0)


class _Safe(Traced):
    """A text after the filter `safe`. As in Jinja, what `+` adds to it has its HTML escaped."""

    __slots__ = ()


class _GenerationTag(Extension):
    """`{% generation %}` marks text for training. Here it only has to pass its body through."""

    tags = {"generation"}  # noqa: RUF012 (Jinja declares it so)

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(value: object, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter escapes HTML, which the model was not trained on."""
    encoder, budget = json.JSONEncoder(ensure_ascii=ensure_ascii, **options), _budget.get()
    if not options:
        budget.spend_on_printing(value)
        return _traced_json(encoder, value, encoder.encode(value))
    budget.spend(growth.size(encoder.indent))
    parts = []
    for part in encoder.iterencode(value):  # an indent or a separator is repeated for each
        budget.spend(len(part))
        parts.append(part)
    return _traced_json(encoder, value, "".join(parts))


def _traced_json(encoder: json.JSONEncoder, value: object, text: str) -> str:
    """Gives `text`, which is `value` as JSON, the marks of the strings in `value`."""

    def strings(each: object) -> Iterator[object]:
        if isinstance(each, dict):
            for key in sorted(each) if encoder.sort_keys else each:
                yield key
                yield from strings(each[key])
        elif isinstance(each, list | tuple):
            for item in each:
                yield from strings(item)
        elif isinstance(each, str):
            yield each

    parts, start = [], 0
    for string, found in zip(strings(value), _JSON_STRING.finditer(text), strict=False):
        if isinstance(string, Traced):
            inner = traced.escaped(string, lambda run: encoder.encode(run)[1:-1])
            parts += [text[start : found.start(1)], inner]
            start = found.end(1)
    return same if (same := traced.concat([*parts, text[start:]])) == text else text


def _listed(args: Iterable[object]) -> list[Any]:
    """Turns iterators into lists, since measuring an iterator would consume it."""
    return [list(arg) if isinstance(arg, Iterator) else arg for arg in args]


def _user_kwargs(kwargs: dict[str, Any]) -> dict[str, Any]:
    """The keyword arguments, without those that Jinja adds to a call."""
    return {k: v for k, v in kwargs.items() if k not in ("_loop_vars", "_block_vars")}


def _metered(function: Callable[..., Any], cost: Callable[..., int]) -> Callable[..., Any]:
    own = int(hasattr(function, "jinja_pass_arg"))  # Jinja may pass a context first

    @functools.wraps(function)
    def metered(*args: Any, **kwargs: Any) -> Any:
        listed = _listed(args)
        _budget.get().spend(cost(*listed[own:], **kwargs))
        return function(*listed, **kwargs)

    return metered


# `pass_context` stops Jinja from evaluating these filters at compile time.
@jinja2.pass_context
def _each(_: Context, values: Iterable[object]) -> Iterator[object]:
    budget = _budget.get()
    for value in values:
        budget.spend()
        yield value


@jinja2.pass_context
def _written(_: Context, value: object) -> object:
    text = _text(value)
    _budget.get().spend(len(text))
    return text


@jinja2.pass_context
def _concatenated(_: Context, values: list[object]) -> str:
    """`a ~ b ~ c`"""
    texts = list(map(_text, values))
    _budget.get().spend(growth.of_sum(texts))
    return traced.concat(texts)


@jinja2.pass_context
def _added(_: Context, values: list[Any]) -> Any:
    """`a + b + c`"""
    if isinstance(values[0], int):
        return functools.reduce(add, values)
    _budget.get().spend(growth.of_sum(values))
    if traced.STRINGS.issuperset(map(type, values)):
        return traced.concat(values)
    if _Safe in map(type, values):
        texts = (v if type(v) is _Safe else traced.escaped(v, FILTERS["escape"]) for v in values)
        return _Safe(traced.concat(texts))
    total = functools.reduce(add, values)
    # A `Markup` string escapes HTML in what is added to it. If that changed nothing, keep the
    # trace.
    return same if isinstance(total, str) and (same := traced.concat(values)) == total else total


def _text(value: object) -> str:
    if isinstance(value, str):
        return value
    _budget.get().spend_on_printing(value)
    return str(value)


def _tracing_filters(filters: dict[str, Any]) -> dict[str, Any]:
    """Jinja's own versions of these would lose track of trusted text."""
    join, indent, title, safe = (filters[name] for name in ("join", "indent", "title", "safe"))

    @functools.wraps(join)
    def joined(context: object, value: object, d: object = "", attribute: object = None) -> Any:
        return join(context, value, Traced(str(d)), attribute)

    def indented(text: str, *args: Any, **kwargs: Any) -> Any:
        result = indent(text, *args, **kwargs)
        if not isinstance(text, Traced):
            return result
        pairs = zip((text + "\n").splitlines(), (result + "\n").splitlines(), strict=False)
        lines = [new.removesuffix(old) + old for old, new in pairs]
        return same if (same := Traced("\n").join(lines)) == result else result

    center, wordwrap = filters["center"], filters["wordwrap"]

    @functools.wraps(wordwrap)
    def wrapped(environment: object, text: str, *args: Any, **kwargs: Any) -> str:
        return traced.respaced(text, wordwrap(environment, text, *args, **kwargs))

    return {
        "center": lambda text, width=80: traced.respaced(str(text), center(text, width)),
        "wordwrap": wrapped,
        "join": joined,
        "indent": indented,
        "title": lambda text: traced.recased(str(text), title(text)),
        "safe": lambda text: _Safe(text) if isinstance(text, Traced) else safe(text),
    }


class _Instrument(NodeTransformer):
    """Rewrites a template: its literals become trusted, and loops, `+` and `~` spend the budget."""

    def __init__(self) -> None:
        self.strings: list[Traced] = []

    def visit_Const(self, node: nodes.Const) -> nodes.Expr:
        return self._trusted(node.value) if isinstance(node.value, str) else node

    def visit_TemplateData(self, node: nodes.TemplateData) -> nodes.Expr:
        return self._trusted(node.data)

    # A key, or a string that is only compared, is never written. It stays a constant, for speed.
    def visit_Getitem(self, node: nodes.Getitem) -> nodes.Node:
        node.node, node.arg = self.visit(node.node), self._unless_constant(node.arg)
        return node

    def visit_Operand(self, node: nodes.Operand) -> nodes.Node:
        node.expr = self._unless_constant(node.expr)
        return node

    def visit_For(self, node: nodes.For) -> nodes.For:
        self.generic_visit(node)
        node.iter = self._filter("_each", node.iter)
        return node

    def visit_Concat(self, node: nodes.Concat) -> nodes.Expr:
        return self._filter("_concatenated", nodes.List(list(map(self.visit, node.nodes))))

    def visit_Add(self, node: nodes.Expr) -> nodes.Expr:
        terms = []
        while isinstance(node, nodes.Add):
            terms.append(node.right)
            node = node.left
        return self._filter("_added", nodes.List(list(map(self.visit, [node, *terms[::-1]]))))

    def _unless_constant(self, node: nodes.Expr) -> Any:
        return node if isinstance(node, nodes.Const) else self.visit(node)

    def _trusted(self, text: str) -> nodes.Expr:
        """A constant can only be a plain `str`, so the compiled template looks the string up."""
        self.strings.append(traced.trust(text))
        strings = nodes.EnvironmentAttribute("strings")
        return nodes.Filter(
            nodes.Const(len(self.strings) - 1), "_string", [strings], [], None, None
        )

    def _filter(self, name: str, value: nodes.Node) -> nodes.Expr:
        return nodes.Filter(value, name, [], [], None, None)


@contextlib.contextmanager
def clock_at(unix_time: int) -> Iterator[None]:
    """Sets the time that templates see, so that a request's prompt is the same on a later day."""
    token = _now.set(unix_time)
    try:
        yield
    finally:
        _now.reset(token)


def _strftime_now(form: str) -> str:
    return datetime.fromtimestamp(_now.get() or time.time()).strftime(form)


class Sandbox(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset({"*", "**", "%"})
    concat = staticmethod(traced.concat)

    def __init__(self, names: dict[str, str]) -> None:
        super().__init__(
            trim_blocks=True,
            lstrip_blocks=True,
            extensions=[loopcontrols, _GenerationTag],
            finalize=_written,
        )
        self._instrument = _Instrument()
        self.strings = self._instrument.strings
        self.filters |= _tracing_filters(self.filters)
        self.filters.update(tojson=_to_json, string=_text, _string=lambda at, strings: strings[at])
        self.filters.update(_each=_each, _added=_added, _concatenated=_concatenated)
        self.filters |= {n: _metered(self.filters[n], cost) for n, cost in growth.FILTERS.items()}
        del self.globals["lipsum"]
        self.globals.update(names, raise_exception=_refuse, strftime_now=_strftime_now)

    def load(self, source: str) -> jinja2.Template:
        tree = self._instrument.visit(self.parse(source)).set_lineno(1)
        return self.from_string(tree.set_environment(self))

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        # Jinja's general check takes most of the time of a template that loops over a namespace.
        if type(obj) in (Namespace, LoopContext):
            return not attr.startswith("_")
        return super().is_safe_attribute(obj, attr, value)

    def call(self, context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        method = getattr(function, "__wrapped__", function)  # Jinja wraps `format`
        text, added = getattr(method, "__self__", None), 0
        if isinstance(text, str) and (cost := growth.METHODS.get(method.__name__)):
            args = tuple(_listed(args))
            added = cost(text, *args, **_user_kwargs(kwargs))
        _budget.get().spend(added)
        if isinstance(text, Traced) and method.__name__ in ("format", "format_map"):
            call = functools.partial(super().call, context, function)
            return traced.fill(text, call, *args, **_user_kwargs(kwargs))
        return super().call(context, function, *args, **kwargs)

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        _budget.get().spend(growth.of_operator(operator, left, right))
        if isinstance(left, int) and isinstance(right, int):
            bits = {"*": left.bit_length() + right.bit_length(), "**": left.bit_length() * right}
            if bits.get(operator, 0) > 4096:
                _refuse("it computes too large a number")
        return super().call_binop(context, operator, left, right)


def render(template: jinja2.Template, values: dict[str, Any]) -> Traced:
    _budget.set(_Budget(time.thread_time() + MAX_SECONDS, MAX_CHARACTERS))
    return traced.concat(template.generate(values))

"""Jinja as transformers sets it up, with a bound on the time and text of one rendering."""

import functools
import json
import time
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from datetime import datetime
from typing import Any, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment

from baton.text import growth

MAX_SECONDS = 2.0  # of this thread's CPU time, so a busy machine refuses nothing more
MAX_CHARACTERS = 64 << 20  # text that passes through a macro counts again


@dataclass
class _Budget:
    deadline: float
    characters: int

    def spend(self, characters: int = 0) -> None:
        self.characters -= characters
        if self.characters < 0:
            _refuse("it writes too much text")
        if time.thread_time() > self.deadline:
            _refuse("it takes too long")


_budget: ContextVar[_Budget] = ContextVar("budget")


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
        return encoder.encode(value)
    budget.spend(growth.size(encoder.indent))
    pieces = []
    for piece in encoder.iterencode(value):  # an indent or a separator is repeated for each
        budget.spend(len(piece))
        pieces.append(piece)
    return "".join(pieces)


def _listed(args: Iterable[object]) -> list[Any]:
    """An iterator could not be measured and then used."""
    return [list(arg) if isinstance(arg, Iterator) else arg for arg in args]


def _metered(function: Callable[..., Any], cost: Callable[..., int]) -> Callable[..., Any]:
    own = int(hasattr(function, "jinja_pass_arg"))  # Jinja puts an argument of its own first

    @functools.wraps(function)
    def metered(*args: Any, **kwargs: Any) -> Any:
        listed = _listed(args)
        _budget.get().spend(cost(*listed[own:], **kwargs))
        return function(*listed, **kwargs)

    return metered


# Asking for the context keeps Jinja from calling these two while it compiles.
@jinja2.pass_context
def _each(_: Context, values: Iterable[object]) -> Iterator[object]:
    budget = _budget.get()
    for value in values:
        budget.spend()
        yield value


@jinja2.pass_context
def _written(_: Context, value: object) -> object:
    value = value if isinstance(value, str) else str(value)
    _budget.get().spend(len(value))
    return value


class Sandbox(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset({"*", "**", "%"})

    def __init__(self, names: dict[str, str]) -> None:
        super().__init__(
            trim_blocks=True,
            lstrip_blocks=True,
            extensions=[loopcontrols, _GenerationTag],
            finalize=_written,
        )
        self.filters.update(tojson=_to_json, _each=_each)
        self.filters |= {n: _metered(self.filters[n], cost) for n, cost in growth.FILTERS.items()}
        del self.globals["lipsum"]
        self.globals.update(
            names, raise_exception=_refuse, strftime_now=lambda form: datetime.now().strftime(form)
        )

    def load(self, source: str) -> jinja2.Template:
        tree = self.parse(source)
        for loop in list(tree.find_all(nodes.For)):
            loop.iter = nodes.Filter(loop.iter, "_each", [], [], None, None, lineno=loop.lineno)
        return self.from_string(tree.set_environment(self))  # type: ignore[arg-type]

    def call(self, context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        method = getattr(function, "__wrapped__", function)  # Jinja wraps `format`
        text, added = getattr(method, "__self__", None), 0
        if isinstance(text, str) and (cost := growth.METHODS.get(method.__name__)):
            args = tuple(_listed(args))
            given = {k: v for k, v in kwargs.items() if k not in ("_loop_vars", "_block_vars")}
            added = cost(text, *args, **given)
        _budget.get().spend(added)
        return super().call(context, function, *args, **kwargs)

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        _budget.get().spend(growth.of_operator(operator, left, right))
        whole = isinstance(left, int) and isinstance(right, int)
        if operator == "**" and whole and left.bit_length() * right > 4096:
            _refuse("it computes too large a number")
        return super().call_binop(context, operator, left, right)


def render(template: jinja2.Template, values: dict[str, Any]) -> str:
    _budget.set(_Budget(time.thread_time() + MAX_SECONDS, MAX_CHARACTERS))
    return template.render(values)

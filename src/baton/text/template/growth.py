"""Upper bounds on the text that a template's filter, operator or string method can add.

sandbox.py charges these to the rendering's budget before the call, so no call can exhaust memory.
"""

import re
from collections.abc import Callable, Iterable, Mapping, Sized
from typing import Any

_ITEM = 8  # an item of a list takes the memory of this many characters
_PERCENT_FIELD = re.compile(r"%(?:\([^()]*\))?([-+ #\d.*]*)")
_BRACE_FIELD = re.compile(r"\{[^:{}]*:?([^:}]*)")


def size(value: object) -> int:
    """A width, given as a number or as a text."""
    return abs(value) if isinstance(value, int) else len(value) if isinstance(value, Sized) else 0


def _padded(_: object, *args: object, **kwargs: object) -> int:
    return sum(map(size, [*args, *kwargs.values()]))


def _indented(text: object, width: object = 4, *_: object, **__: object) -> int:
    return (len(str(text).splitlines()) + 1) * size(width)


def _expanded(text: str, tabsize: int = 8) -> int:
    return text.count("\t") * size(tabsize)


def _wrapped(
    text: object, width: int = 0, breaks: bool = True, wrapstring: object = "", **_: object
) -> int:
    return size(text) * size(wrapstring)


def _replaced(text: object, old: object, new: object, *_: object, **__: object) -> int:
    return str(text).count(str(old)) * len(str(new))


def _joined(items: object, d: object = "", *_: object, **__: object) -> int:
    return size(items) * len(str(d)) + of_sum(items if isinstance(items, list | tuple) else ())


def _rounded(_: object, precision: int = 0, *__: object, **___: object) -> int:
    return size(precision) ** 2  # `round` computes 10 ** precision


def _fields(field: re.Pattern[str], form: object, values: list[Any]) -> int:
    """The most that a format string can add. Widths come from its specs or from the values."""
    specs = field.findall(str(form))
    written = sum(int(digits[:20]) for spec in specs for digits in re.findall(r"[1-9]\d*", spec))
    numbers = [int(v) for v in values if isinstance(v, int) or str(v).isdecimal()]
    passed = sum("*" in spec or "{" in spec for spec in specs)
    longest = max((len(value) for value in values if isinstance(value, str)), default=0)
    repeated = max(len(specs) - 1, 0) * longest  # any field may show the longest value
    return written + passed * max(map(abs, numbers), default=0) + repeated


def _percent(form: object, *args: object, **kwargs: object) -> int:
    return _fields(_PERCENT_FIELD, form, [*args, *kwargs.values()])


def _braces(form: object, *args: object, **kwargs: object) -> int:
    return _fields(_BRACE_FIELD, form, [*args, *kwargs.values()])


def _mapped(form: object, values: Mapping[str, object]) -> int:
    return _braces(form, *values.values())


def of_sum(values: Iterable[object]) -> int:
    """The size of all values but the largest, so a text built in steps is charged only once."""
    sizes = [
        len(value) * (1 if isinstance(value, str) else _ITEM)
        for value in values
        if isinstance(value, str | list | tuple)
    ]
    return sum(sizes) - max(sizes, default=0)


def of_operator(operator: str, left: Any, right: Any) -> int:
    if operator == "%" and isinstance(left, str):
        return _percent(left, *(right if isinstance(right, tuple) else [right]))
    for value, times in ((left, right), (right, left)):
        if operator == "*" and isinstance(value, Sized) and isinstance(times, int):
            return len(value) * max(times, 0)
    return 0


# Each estimate takes the same arguments as the filter or method that it is listed under.
FILTERS: dict[str, Callable[..., int]] = {
    "batch": _padded,
    "center": _padded,
    "format": _percent,
    "indent": _indented,
    "join": _joined,
    "replace": _replaced,
    "round": _rounded,
    "slice": _padded,
    "wordwrap": _wrapped,
}
METHODS: dict[str, Callable[..., int]] = {
    **dict.fromkeys(["center", "ljust", "rjust", "zfill"], _padded),
    "expandtabs": _expanded,
    "format": _braces,
    "format_map": _mapped,
    "join": lambda separator, items: _joined(items, separator),
    "replace": _replaced,
}

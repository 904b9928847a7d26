"""Strings that remember which of their characters may spell a control token.

A chat template's own text is trusted, and a client's text is not. A `Traced` string equals the
plain one, so a template can inspect it as usual. Joining and slicing keep each character's mark. A
plain `str` is untrusted, so an operation that is not traced here can lose trust but never grant it.
"""

import re
from collections.abc import Callable, Iterable
from typing import Any

_TRUSTED, _UNTRUSTED = b"x", b"\0"  # in a mask, any byte but zero is trusted


class Traced(str):
    __slots__ = ("_mask",)
    _mask: bytes  # a byte for each character

    def __new__(cls, text: str, mask: bytes | None = None) -> "Traced":
        self = str.__new__(cls, text)
        self._mask = _mask_of(text) if mask is None else mask
        return self

    def __str__(self) -> str:
        return self  # Jinja calls `str` on all that it writes

    def __getitem__(self, key: Any) -> "Traced":
        mask = self._mask[key]
        return Traced(super().__getitem__(key), bytes([mask]) if isinstance(mask, int) else mask)

    def __add__(self, other: str) -> "Traced":
        return concat((self, other)) if type(other) in STRINGS else NotImplemented

    def __radd__(self, other: str) -> "Traced":
        return concat((other, self)) if type(other) in STRINGS else NotImplemented

    def __mul__(self, times: Any) -> "Traced":
        return Traced(super().__mul__(times), self._mask * times)

    __rmul__ = __mul__

    def __mod__(self, values: Any) -> str:
        values = values if isinstance(values, tuple) else (values,)
        return fill(
            self, lambda *args: plain(self) % (args[0] if len(args) == 1 else args), *values
        )

    def join(self, texts: Iterable[str]) -> "Traced":
        texts = list(texts)
        return Traced(super().join(texts), self._mask.join(map(_mask_of, texts)))

    def replace(self, old: str, new: str, count: Any = -1) -> "Traced":
        if not old:
            return Traced(super().replace(old, new, count))
        return Traced(new).join(self.split(old, count))

    def split(self, sep: str | None = None, maxsplit: Any = -1) -> list[str]:
        return self._traced_parts(super().split(sep, maxsplit), len(sep or ""))

    def rsplit(self, sep: str | None = None, maxsplit: Any = -1) -> list[str]:
        return self._traced_parts(super().rsplit(sep, maxsplit), len(sep or ""))

    def splitlines(self, keepends: bool = False) -> list[str]:
        return self._traced_parts(super().splitlines(keepends))

    def partition(self, sep: str) -> Any:
        return tuple(self._traced_parts(super().partition(sep)))

    def rpartition(self, sep: str) -> Any:
        return tuple(self._traced_parts(super().rpartition(sep)))

    def lstrip(self, chars: str | None = None) -> "Traced":
        return self[len(self) - len(super().lstrip(chars)) :]

    def rstrip(self, chars: str | None = None) -> "Traced":
        return self[: len(super().rstrip(chars))]

    def strip(self, chars: str | None = None) -> "Traced":
        kept = super().strip(chars)
        if len(kept) == len(self):
            return self
        start = len(self) - len(super().lstrip(chars))
        return self[start : start + len(kept)]

    def removeprefix(self, prefix: str) -> "Traced":
        return self[len(prefix) :] if self.startswith(prefix) else self

    def removesuffix(self, suffix: str) -> "Traced":
        return self[: len(super().removesuffix(suffix))]

    def upper(self) -> str:
        return recased(self, super().upper())

    def lower(self) -> str:
        return recased(self, super().lower())

    def capitalize(self) -> str:
        return recased(self, super().capitalize())

    def title(self) -> str:
        return recased(self, super().title())

    def _traced_parts(self, parts: Iterable[str], gap: int = 0) -> list[str]:
        """Traces substrings that come in order, at least `gap` characters apart."""
        if self._mask.count(_UNTRUSTED) == len(self):
            return list(parts)
        found: list[str] = []
        start = 0
        for part in parts:
            start = self.find(part, start)
            found.append(Traced(part, self._mask[start : start + len(part)]))
            start += len(part) + gap
        return found


STRINGS = frozenset({str, Traced})  # not Jinja's Markup, which escapes what is added to it


def _mask_of(text: str) -> bytes:
    return text._mask if isinstance(text, Traced) else _UNTRUSTED * len(text)


def plain(text: str) -> str:
    """The same characters as an ordinary `str`."""
    return str.__str__(text)


def trust(text: str) -> Traced:
    return Traced(text, _TRUSTED * len(text))


def trust_matches(text: str, matches: Iterable[re.Match[str]]) -> Traced:
    mask = bytearray(_mask_of(text))
    for found in matches:
        mask[found.start() : found.end()] = _TRUSTED * len(found[0])
    return Traced(text, bytes(mask))


def is_trusted(text: str, start: int = 0, end: int | None = None) -> bool:
    return isinstance(text, Traced) and text._mask.find(_UNTRUSTED, start, end) < 0


def concat(texts: Iterable[str]) -> Traced:
    texts = list(texts)
    return Traced("".join(texts), b"".join(map(_mask_of, texts)))


def recased(text: str, result: str) -> str:
    """Copies the marks of `text` to `result`, which differs from it only in letter case."""
    return Traced(result, _mask_of(text)) if len(result) == len(text) else result


def respaced(text: str, result: str) -> str:
    """Copies the marks of `text` to `result`, if the two differ only in whitespace."""
    if (words := concat(text.split())) != "".join(result.split()):
        return result
    marks = iter(words._mask)
    return Traced(result, bytes(0 if char.isspace() else next(marks) for char in result))


def escaped(text: str, escape: Callable[[str], str]) -> Traced:
    """Applies `escape` to each trusted or untrusted run of `text`, and keeps the run's mark."""
    runs = re.finditer(b"\0+|([^\0]+)", _mask_of(text))
    return concat((trust if r[1] else plain)(escape(text[r.start() : r.end()])) for r in runs)


def fill(form: str, format_with: Callable[..., str], /, *args: Any, **kwargs: Any) -> str:
    """Calls `format_with`, which puts values into `form`, and traces the result.

    The same call with each value's mask in its place gives the result's mask.
    """
    text = format_with(*args, **kwargs)
    if not is_trusted(form):
        return text
    try:
        mask = format_with(*map(_masked, args), **{k: _masked(v) for k, v in kwargs.items()})
    except Exception:  # a mask cannot stand in for every value, such as a width given as text
        return text
    return Traced(text, mask.encode("ascii", "replace")) if len(mask) == len(text) else text


def _masked(value: object) -> object:
    return value if isinstance(value, int | float) else _Masked(value)


class _Masked:
    """Formats as a value's mask. So do its items and attributes, as in `%(role)s` or `{m.role}`."""

    def __init__(self, value: Any) -> None:
        self._value = value

    def __getitem__(self, key: object) -> object:
        return _masked(self._value[key])

    def __getattr__(self, name: str) -> object:
        return _masked(getattr(self._value, name))

    def __str__(self) -> str:
        return _mask_of(str(self._value)).decode()

    def __repr__(self) -> str:
        return _UNTRUSTED.decode() * len(repr(self._value))

    def __format__(self, spec: str) -> str:
        return format(str(self), spec)

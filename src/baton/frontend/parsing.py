"""Parses JSON into a typed request. Unknown fields are ignored."""

import re
from typing import Any, TypeVar

import msgspec

from baton.errors import RequestError
from baton.frontend.requests import Request, unsupported
from baton.text.grammar.schemas import is_deeper_than

MAX_DEPTH = 64
_SPARE_VALUES = 100_000

R = TypeVar("R", bound=Request)


def decode(body: bytes, context_tokens: int = 0) -> dict[str, Any]:
    # Decoding holds the GIL, which stalls every stream, for a time that grows with the number of
    # values. So limit that number first.
    limit = _SPARE_VALUES + 2 * context_tokens
    if len(body) > limit and _has_more_values(body, limit):
        message = f"the body has more than {limit} commas and brackets outside its strings"
        raise RequestError(message, status=413)
    too_deep = RequestError(f"the body is nested more than {MAX_DEPTH} levels deep")
    try:
        fields = msgspec.json.decode(body)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise RequestError(f"the body is not valid JSON: {error}") from error
    except RecursionError as error:
        raise too_deep from error
    if not isinstance(fields, dict):
        raise RequestError("the body must be a JSON object")
    if sum(map(body.count, b"[{")) > MAX_DEPTH and is_deeper_than(fields, MAX_DEPTH):
        raise too_deep
    return fields


def convert(fields: dict[str, Any], kind: type[R]) -> R:
    # Accept a whole float as an integer: sliders and spreadsheets send a `top_k` of 40.0.
    fields = {name: int(value) if _is_whole(value) else value for name, value in fields.items()}
    try:
        request = msgspec.convert(fields, kind, strict=False)  # so "8" is a number, too
    except msgspec.ValidationError as error:
        raise _field_error(error) from error
    for name, neutral in kind.unsupported.items():
        if fields.get(name) not in (None, *neutral):
            raise unsupported(name)
    return request


def _has_more_values(body: bytes, limit: int) -> bool:
    """Counts the commas and opening brackets that are outside strings."""
    if sum(map(body.count, b",[{")) <= limit:
        return False
    unescaped = body.replace(b"\\\\", b"").replace(b'\\"', b"")
    if unescaped.count(b'"') > 4 * limit:  # a value and its key have at most four
        return True
    outside = b"".join(unescaped.split(b'"')[::2])
    return sum(map(outside.count, b",[{")) > limit


def _is_whole(value: object) -> bool:
    return isinstance(value, float) and value.is_integer() and abs(value) <= 2**53


def _field_error(error: msgspec.ValidationError) -> RequestError:
    problem, path = str(error), ""
    if located := re.fullmatch(r"(.*) - at `\$\.(.*)`", problem, re.DOTALL):
        problem, path = located.groups()
    if missing := re.fullmatch(r"Object missing required field `(\w+)`", problem):
        path = f"{path}.{missing[1]}".lstrip(".")
        return RequestError(f"{path} is required", param=path)
    problem = problem.replace("Invalid enum value", "Unsupported value")
    return RequestError(f"{path}: {problem[:200]}", param=path or None)

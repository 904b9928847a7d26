"""Looks up what groups.py declares about a setting, to read its value or show its help."""

import ast
import functools
import inspect
from dataclasses import Field, fields
from itertools import pairwise
from typing import Annotated, Any, NamedTuple, get_args, get_origin

from msgspec import Meta

from baton.config import groups
from baton.config.settings import Settings


class Setting(NamedTuple):
    annotation: Any  # as declared
    kind: Any  # the annotation without `| None` and `Annotated`
    limits: Meta
    placeholder: str | None
    default: Any  # `dataclasses.MISSING` if a factory makes it
    group: type


def _describe(field: Field[Any], group: type) -> Setting:
    given = get_args(field.type)[0] if type(None) in get_args(field.type) else field.type
    kind, *notes = get_args(given) if get_origin(given) is Annotated else [given]
    limits = next((note for note in notes if isinstance(note, Meta)), Meta())
    placeholder = next((note for note in notes if isinstance(note, str)), None)
    return Setting(field.type, kind, limits, placeholder, field.default, group)


_GROUPS = [*(each for each in vars(groups).values() if each in Settings.__mro__), Settings]
_DERIVED = ("given", "quant_method", "more_models")  # no flag or keyword has these names
_FIELDS = {field.name: field for field in fields(Settings) if field.name not in _DERIVED}
# In the order of groups.py, which `--help` follows.
SETTINGS = {
    name: _describe(_FIELDS[name], group)
    for group in _GROUPS
    for name in filter(_FIELDS.get, inspect.get_annotations(group))
}


@functools.cache
def help_texts() -> dict[str, str]:
    """The string under each field. Python discards these, so they are read from the source."""
    return {
        ast.unparse(field.target): ast.literal_eval(text.value)
        for group in ast.parse(inspect.getsource(groups)).body
        if isinstance(group, ast.ClassDef)
        for field, text in pairwise(group.body)
        if isinstance(field, ast.AnnAssign) and isinstance(text, ast.Expr)
    }

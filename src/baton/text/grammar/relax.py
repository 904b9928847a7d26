"""Removes from schemas the keywords that llguidance cannot enforce, and keeps the rest.

Only llguidance knows what it can enforce, so the keywords are found by trial. Each trial is a fork,
because it may overflow the stack. This module is run as a script: a list of schemas comes on stdin,
and the relaxed list goes to stdout.
"""

import functools
import json
import os
import sys
from collections.abc import Callable
from typing import TypeVar

from baton.text.grammar.schemas import ANNOTATIONS, NESTING, Schema, subschemas
from baton.text.grammar.trial import STACK, try_grammar

T = TypeVar("T")

_SECONDS = 5  # of CPU time for all trials; later schemas are then returned as they are
# In each pair, the second keyword covers whatever the first does not match. If the first is
# removed, the second must go too, or the schema would become stricter.
_LEFTOVERS = (
    ("properties", "additionalProperties"),
    ("patternProperties", "additionalProperties"),
    ("prefixItems", "items"),
)


def _relax(schemas: list[Schema]) -> None:
    faulty = [schema for schema in schemas if not (_has_time() and _compiles(schema))]
    # Most faults are in one subschema's own keywords, which are quick to try in isolation.
    for inner in subschemas(faulty):
        if not _has_time():
            return
        own = {k: v for k, v in inner.items() if k not in (*NESTING, *ANNOTATIONS, "$ref")}
        for key in _refused_keywords(json.dumps(own)):
            del inner[key]
        if isinstance(properties := inner.get("properties"), dict):
            properties |= {k: {} for k, v in properties.items() if not isinstance(v, dict | bool)}
    for schema in faulty:
        if _has_time():
            _remove_refused(schema)


@functools.cache
def _refused_keywords(text: str) -> list[str]:
    schema = json.loads(text)
    keys = sorted(schema, key=lambda key: key != "type")  # in a conflict, the type is kept
    kept = _accepted(keys, lambda chosen: _compiles({key: schema[key] for key in chosen}))
    return [key for key in keys if key not in kept]


def _remove_refused(schema: Schema) -> None:
    """Removes keywords whose fault spans subschemas, such as a `$ref` with no target."""
    nodes = [(inner, dict(inner)) for inner in subschemas(schema)]
    keywords = [(number, key) for number, (inner, _) in enumerate(nodes) for key in inner]
    keywords.sort(key=lambda keyword: keyword[1] == "$ref")  # a `$ref` needs its target first

    def keep(chosen: list[tuple[int, str]]) -> Schema:
        wanted = set(chosen)
        for number, (inner, whole) in enumerate(nodes):
            inner.clear()
            inner |= {key: value for key, value in whole.items() if (number, key) in wanted}
            for first, second in _LEFTOVERS:
                if first in whole and first not in inner:
                    inner.pop(second, None)
        return schema

    keep(_accepted(keywords, lambda chosen: _compiles(keep(chosen))))


def _accepted(items: list[T], passes: Callable[[list[T]], bool]) -> list[T]:
    """Returns items that pass together. Groups are tried in order, and halved when they fail."""
    accepted: list[T] = []
    groups = [items] if items else []
    while groups and _has_time():
        group = groups.pop()
        if passes(accepted + group):
            accepted += group
        elif half := len(group) // 2:
            groups += [group[half:], group[:half]]
    return accepted


def _has_time() -> bool:
    return sum(os.times()[:4]) < _SECONDS


def _compiles(schema: Schema) -> bool:
    if child := os.fork():
        return os.waitpid(child, 0)[1] == 0
    try:
        part = {"json_schema": schema | {"x-guidance": {"lenient": True}}}
        passed, _ = try_grammar([part], 0, STACK * 3 // 4)  # the whole reply's grammar is deeper
        os._exit(not passed)
    finally:
        os._exit(1)


if __name__ == "__main__":
    given = json.load(sys.stdin.buffer)
    _relax(given)
    json.dump(given, sys.stdout)

"""Turns an argument that a model wrote outside JSON into JSON, by the type in the tool's schema."""

import functools
import json
import re
from collections.abc import Iterator
from typing import Any

import msgspec

from baton.text.grammar.schemas import Schema
from baton.text.tools.formats import TYPES, Parameter, Parameters, type_of
from baton.text.tools.markup import KEY

KEY_PATTERN = r"[\w.$@+-]"
_MAX_BRANCHES = 256  # subschemas that are looked at for one value
_MAX_DEPTH = 64  # of nested tags
_CONSTANTS = {"True": "true", "False": "false", "None": "null"}
_ESCAPE = re.compile(r'\\u[0-9a-fA-F]{4}|\\x[0-9a-fA-F]{2}|\\.?|["\x00-\x1f]', re.DOTALL)


def branches(schema: object, root: Schema) -> Iterator[tuple[str, Schema]]:
    """Each JSON type that a schema allows, with the subschema that describes its values."""
    waiting = [schema]
    for _ in range(_MAX_BRANCHES):
        if not waiting:
            return
        if (each := waiting.pop()) is False:
            continue
        node: Schema = each if isinstance(each, dict) else {}
        key = next((k for k in ("$ref", "anyOf", "oneOf", "allOf") if k in node), None)
        parts = [_resolve(node[key], root)] if key == "$ref" else node.get(key or "")
        if isinstance(parts, list) and (key != "allOf" or len(parts) == 1):
            shared = {k: v for k, v in node.items() if k != key}
            waiting += [shared | part if isinstance(part, dict) else part for part in parts[::-1]]
        else:
            yield from ((kind, node) for kind in sorted(_own_types(node)))


def types_of(schema: object, root: Schema) -> frozenset[str]:
    return frozenset(kind for kind, _ in branches(schema, root)) or TYPES


def member_schema(schema: object, key: str, root: Schema) -> object:
    """The schema of an object's property."""
    for kind, node in branches(schema, root):
        listed = node.get("properties")
        if kind == "object" and isinstance(listed, dict) and key in listed:
            return listed[key]
    return schema.get("additionalProperties") if isinstance(schema, dict) else None


def _own_types(node: Schema) -> frozenset[str]:
    listed = [node["const"]] if "const" in node else node.get("enum")
    if isinstance(listed, list):
        return frozenset(map(type_of, listed))
    named = node.get("type")
    names = named if isinstance(named, list) else [named]
    return frozenset(kind for kind in TYPES if kind in names) or TYPES


def _resolve(reference: object, root: Schema) -> object:
    node: Any = root
    for step in str(reference).split("/")[1:]:
        step = step.replace("~1", "/").replace("~0", "~")
        node = node.get(step) if isinstance(node, dict) else None
    return node


def escape(text: str) -> str:
    """The inside of a JSON string."""
    return json.dumps(text, ensure_ascii=False)[1:-1]


def respell(text: str) -> str:
    """The inside of a Python or JSON string, as the inside of a JSON string."""

    def one(found: re.Match[str]) -> str:
        written = found[0]
        if len(written) == 4:
            return "\\u00" + written[2:]
        if len(written) == 6 or (len(written) == 2 and written[1] in '"\\/bfnrt'):
            return written
        return "'" if written == "\\'" else escape(written)

    return _ESCAPE.sub(one, text)


def to_json(text: str, types: frozenset[str], quote: str = "") -> str:
    """Reads `text` as one of `types`. Anything else stays a string, for the tool to judge."""
    if types != {"string"}:
        for attempt in (text.strip(), _literals(quote).sub(_literal, text.strip())):
            try:
                kind = type_of(msgspec.json.decode(attempt))
            except (msgspec.DecodeError, RecursionError):
                continue
            if "string" not in types or (
                kind != "string" and (kind in types or (kind == "integer" and "number" in types))
            ):
                return attempt
    return f'"{escape(text)}"'


@functools.cache
def _literals(quote: str) -> re.Pattern[str]:
    """Finds the strings, bare keys and words of a Python-like value."""
    mark = re.escape(quote) or "(?!)"
    return re.compile(
        rf"{mark}(?P<raw>.*?)(?:{mark}|\Z)"
        r"""|"(?P<double>(?:[^"\\]+|\\.)*+)"?|'(?P<single>(?:[^'\\]+|\\.)*+)'?"""
        r"""|(?<=[{,])(?P<key>[^{}\[\],"'<]+):"""
        rf"|(?P<word>{KEY_PATTERN}++)",
        re.DOTALL,
    )


def _literal(found: re.Match[str]) -> str:
    if key := found["key"]:
        return f'"{escape(key.strip())}":'
    if word := found["word"]:
        return _CONSTANTS.get(word, word)
    if found["raw"] is not None:
        return f'"{escape(found["raw"])}"'
    return f'"{respell(found["double"] or found["single"] or "")}"'


def nested_to_json(text: str, schema: object, root: Schema, how: Parameters, depth: int = 0) -> str:
    """Reads a value whose arrays and objects have a pair of tags around each member."""
    assert how.nested
    types = types_of(schema, root)
    members = _members(text, how.nested) if types & {"array", "object"} else None
    if members is None or depth > _MAX_DEPTH or (not members and "string" in types):
        return to_json(text, types)
    if "array" in types and all(key == how.item for key, _ in members):
        items = next(node for kind, node in branches(schema, root) if kind == "array").get("items")
        values = (nested_to_json(value, items, root, how, depth + 1) for _, value in members)
        return f"[{', '.join(values)}]"
    pairs = (
        f'"{key}": {nested_to_json(value, member_schema(schema, key, root), root, how, depth + 1)}'
        for key, value in members
    )
    return f"{{{', '.join(pairs)}}}"


def _members(text: str, form: Parameter) -> list[tuple[str, str]] | None:
    """The keys and texts of the outermost members, or None if `text` is not made of members."""
    closing = re.escape(form.after).replace(KEY, f"{KEY_PATTERN}+")
    opening = re.escape(form.before).replace(KEY, f"({KEY_PATTERN}+)")
    members, depth, key, start, end = [], 0, "", 0, 0
    for tag in re.finditer(f"{closing}|{opening}", text):
        depth += 1 if tag[1] else -1
        if tag[1] and depth == 1:
            if text[end : tag.start()].strip():
                return None
            key, start = tag[1], tag.end()
        elif not tag[1] and depth == 0:
            members.append((key, text[start : tag.start()]))
            end = tag.end()
    return members if depth == 0 and not text[end:].strip() else None

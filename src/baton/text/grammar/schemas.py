"""Walks JSON schemas, and rewrites them into equivalent ones that llguidance accepts."""

import sys
from collections.abc import Iterator
from typing import Any

Schema = dict[str, Any]

_SCHEMA_MAPS = ("properties", "patternProperties", "$defs", "definitions")
_SCHEMAS = ("items", "prefixItems", "additionalItems", "additionalProperties")
_COMBINERS = ("allOf", "anyOf", "oneOf")
# The keywords whose values hold other schemas.
NESTING = (*_SCHEMA_MAPS, *_SCHEMAS, *_COMBINERS)

ANNOTATIONS = ("title", "description", "$comment", "default", "examples", "deprecated")
_COUNTS = ("minLength", "maxLength", "minItems", "maxItems", "minProperties", "maxProperties")
_ENFORCED_FORMATS = (
    *("date-time", "time", "date", "duration", "email"),
    *("hostname", "ipv4", "ipv6", "uuid", "uri"),
)
# Formats that constrain nothing: hints for forms, and pydantic's for secrets, bytes and paths.
_FREE_FORMATS = ("", "textarea", "password", "binary", "path", "file-path", "directory-path")


def subschemas(schema: object) -> Iterator[Schema]:
    """Yields a schema and all nested schemas, but not data such as `const` or `default`."""
    if isinstance(schema, list):
        for inner in schema:
            yield from subschemas(inner)
    elif isinstance(schema, dict):
        yield schema
        for key, value in schema.items():
            if key in _SCHEMA_MAPS and isinstance(value, dict):
                yield from subschemas(list(value.values()))
            elif key in _SCHEMAS or key in _COMBINERS:
                yield from subschemas(value)


def is_deeper_than(value: dict[str, Any], levels: int) -> bool:
    """Whether decoded JSON nests objects and lists more than `levels` deep."""
    level: list[Any] = [value]
    for _ in range(levels):
        inner = (v for each in level for v in (each.values() if type(each) is dict else each))
        if not (level := [each for each in inner if type(each) in (dict, list)]):
            return False
    return True


def simplify(schema: Schema) -> None:
    """Removes or respells keywords that llguidance would refuse. The meaning stays the same."""
    for inner in subschemas(schema):
        for key in [key for key in inner if _constrains_nothing(inner, key)]:
            del inner[key]
        if _allows_anything(inner.get("not")):  # how zod writes `never` and `undefined`
            del inner["not"]
            inner["enum"] = []
        for key in _COUNTS:
            if isinstance(count := inner.get(key), float) and count.is_integer():
                inner[key] = int(count)


def _constrains_nothing(schema: Schema, key: str) -> bool:
    value = schema[key]
    if value is None:
        return key != "const"
    match key:
        case "propertyNames":  # every name is a string
            if isinstance(value, dict) and value.get("type") == "string":
                value = {name: each for name, each in value.items() if name != "type"}
            return _allows_anything(value)
        case "unevaluatedProperties":
            return _allows_anything(value) or schema.get("additionalProperties") is not None
        case "unevaluatedItems":
            return _allows_anything(value) or isinstance(schema.get("items"), dict | bool)
        case "uniqueItems" | "not":
            return value is False
        case "dependencies" | "dependentRequired" | "dependentSchemas":
            return not value
        case "if":
            return "then" not in schema and "else" not in schema
        case "then" | "else":
            return "if" not in schema
        case "minContains" | "maxContains":
            return "contains" not in schema
        case "minimum":
            return bool(value == -sys.float_info.max)
        case "maximum":
            return bool(value == sys.float_info.max)
        case "format":
            # zod gives its own formats a name, and spells each one out in a pattern.
            parts = [schema, *subschemas(schema.get("allOf"))]
            is_spelt_out = any(part.get("pattern") for part in parts)
            return value in _FREE_FORMATS or (is_spelt_out and value not in _ENFORCED_FORMATS)
        case _:
            return False


def _allows_anything(schema: object) -> bool:
    return schema is True or (isinstance(schema, dict) and schema.keys() <= {*ANNOTATIONS})

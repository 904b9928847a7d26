"""Reads the description of replies that a folder may have in tokenizer_config.json.

transformers calls it `response_template`, and once called it `response_schema`. Its patterns become
markup, so the streaming parser and the grammar apply. A pattern is understood if it is fixed text
with optional blanks and a group for the name, the key or the value.
"""

import re
from dataclasses import replace
from typing import Any

from baton.text.tools.formats import (
    KEYWORDS,
    Markers,
    Parameter,
    Parameters,
    ToolCallFormat,
    object_head,
)
from baton.text.tools.markup import KEY, NAME

_VALUE = "\ue00f"
_GROUPS = {"name": NAME, "key": KEY}
_PIECE = re.compile(
    r"\((?!\?[^P])(?:\?P<(?P<group>\w+)>)?(?:\[(?:\\.|[^\]])*\]|\\.|[^()])*\)"
    r"|(?P<blank>\\s[*+?]|\\n[*?]|\(\?s\))|(?P<newline>\\n)"
    r"|\\(?P<escaped>\W)|(?P<plain>[^\\()\[\]|*+?.^$])|(?P<other>.)",
    re.DOTALL,
)
_REASONING = ("reasoning_content", "thinking", "reasoning")
Spec = dict[str, Any]


def read_response_template(config: Spec) -> tuple[Markers | None, ToolCallFormat | None]:
    """The reasoning markers and the call format. Each is None if absent or not understood."""
    markers = call_format = None
    fields = _fields(config)
    for name, field in fields.items():
        try:
            if name in _REASONING:
                markers = Markers(_anchor(field, "open"), _anchor(field, "close"))
            elif name == "tool_calls":
                call_format = _call_format(field)
        except (ValueError, LookupError, TypeError, AttributeError):  # it may hold any JSON
            continue
    return markers if markers and markers.think and markers.end_think else None, call_format


def _fields(config: Spec) -> Spec:
    template, schema = config.get("response_template"), config.get("response_schema")
    if isinstance(template, dict):
        return fields if isinstance(fields := template.get("fields"), dict) else {}
    properties = schema.get("properties") if isinstance(schema, dict) else None
    found = {}
    for name, node in properties.items() if isinstance(properties, dict) else ():
        try:
            opening, closing = _markup(node.get("x-regex-iterator") or node["x-regex"]).split(
                _VALUE
            )
        except (ValueError, LookupError, TypeError, AttributeError):
            continue
        content = "json" if "'x-parser': 'json'" in str(node) else "text"
        found[name] = {"open": opening, "close": closing, "content": content}
    return found


def _call_format(field: Spec) -> ToolCallFormat:
    opening, closing = _anchor(field, "open"), _anchor(field, "close")
    content, options = field.get("content"), field.get("content_args") or {}
    opener, named, rest = opening.partition(NAME)
    each = ToolCallFormat(opener, named + rest, "", closing + opener, closing)
    if not opener or _VALUE in opening + closing:
        raise ValueError
    if content == "python-call-list":
        return ToolCallFormat(opener + "[", f"{NAME}(", "", "), ", ")]" + closing, KEYWORDS)
    if content == "xml-inline" and named:
        before, after = _markup(options["tag_pattern"]).split(_VALUE)
        # A pattern that skips blanks around a value describes one that has its own lines.
        gap = "\n" * ("\\s*(?P<value>" in options["tag_pattern"])
        return replace(each, parameters=Parameters((Parameter(before + gap, gap + after),)))
    if content != "json":
        raise ValueError
    if named and options.get("string_delims"):
        quote = options["string_delims"][0][0]
        text = Parameter(f"{KEY}:{quote}", quote, frozenset({"string"}))
        how = Parameters((Parameter(f"{KEY}:", ""), text)[::-1], ",", quote=quote)
        closing = "}" + closing
        return ToolCallFormat(opener, each.head + "{", "", closing + opener, closing, how)
    if named:
        return each
    if field.get("transform_each"):
        return ToolCallFormat(opener + "[", object_head(), "}", ", ", "]" + closing)
    return replace(each, head=object_head(), tail="}")


def _anchor(field: Spec, key: str) -> str:
    if f"{key}_pattern" in field:
        return _markup(field[f"{key}_pattern"])
    given = field.get(key, "")
    return str(given[0] if isinstance(given, list) else given)


def _markup(pattern: str) -> str:
    def spell(piece: re.Match[str]) -> str:
        if piece["other"]:
            raise ValueError
        if piece["blank"] or piece["newline"]:
            return "\n" if piece["newline"] else ""
        return piece["escaped"] or piece["plain"] or _GROUPS.get(piece["group"], _VALUE)

    return _PIECE.sub(spell, pattern)

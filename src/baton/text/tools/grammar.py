"""The grammar of a whole reply: reasoning, then calls or a structured answer.

llguidance's lexer takes the longest match and never goes back. So two alternatives that can begin
with the same text must cut it into the same lexemes.
"""

import functools
import json
import re
from typing import Any

from msgspec.structs import replace

from baton.errors import RequestError
from baton.text.conversation import Conversation, Function
from baton.text.grammar.compile import (
    compile_parts,
    compile_structure,
    copy_schema,
    literal,
    relax_schemas,
    spacing,
    structure_part,
)
from baton.text.grammar.schemas import Schema, subschemas
from baton.text.tools.formats import (
    ARGS,
    END_THINK,
    HERMES,
    LLAMA,
    MISTRAL_ARGS,
    THINK,
    Thinking,
    ToolCallFormat,
)

_ANY = "(?s:.*)"
# The spacing that templates give calls, and so the one that models are trained on.
_CALL_SPACING = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


def reply_grammar(
    conversation: Conversation, call_format: ToolCallFormat, thinking: Thinking, ids: dict[str, int]
) -> str | None:
    """`ids` has the tags that are single tokens, which a grammar must refer to by id."""
    choice = conversation.choice
    functions = [] if choice == "none" else conversation.functions
    if isinstance(choice, Function):
        functions = [function for function in functions if function.name == choice.name]
    build = functools.partial(_grammar, conversation, call_format, thinking, ids)
    try:
        return build(functions)
    except RequestError as error:
        if error.status != 400 or all(function.strict for function in functions):
            raise

    # A function that is not strict is held to as much of its schema as can be enforced.
    loose = [function for function in functions if not function.strict]
    schemas = [_arguments(function) for function in loose]

    def build_with(parameters: list[Schema]) -> str | None:
        changed = {f.name: replace(f, parameters=p) for f, p in zip(loose, parameters, strict=True)}
        return build([changed.get(function.name, function) for function in functions])

    # This raises if the fault lies elsewhere, as in a strict function.
    unconstrained = build_with([{"type": "object"}] * len(loose))
    schemas = relax_schemas(schemas, "tools")
    for schema in schemas:  # stop `_arguments` from closing an object that lost its `$ref`
        schema.setdefault("additionalProperties", True)
    for attempt in (schemas, list(map(_outline, schemas))):  # together they may be too complex
        try:
            return build_with(attempt)
        except RequestError as error:
            if error.status != 400:
                raise
    return unconstrained


def _grammar(
    conversation: Conversation,
    call_format: ToolCallFormat,
    thinking: Thinking,
    ids: dict[str, int],
    functions: list[Function],
) -> str | None:
    choice, structure = conversation.choice, conversation.structure
    param = conversation.structure_param
    rules = _Rules(call_format, ids)
    several = conversation.parallel and not isinstance(choice, Function)
    parts = []
    if choice not in ("auto", "none"):
        answer = rules.calls(functions, several, _CALL_SPACING)
    elif structure is not None:
        alone = compile_structure(structure, param)  # first, so its errors do not blame the tools
        if not functions and thinking == "never":
            return alone
        parts.append({"name": "structure", **structure_part(structure, param)})
        answer = "@structure"
        if functions:
            blanks = spacing(structure) if call_format is LLAMA else _CALL_SPACING
            answer += " | " + rules.calls(functions, several, blanks)
    elif any(function.strict for function in functions):
        answer = rules.text_then(rules.calls(functions, several, _CALL_SPACING, opened=True))
    else:
        return None
    lines = [f"start: {rules.reasoning(thinking)} ({answer})", *rules.lines]
    parts.insert(0, {"name": "reply", "lark_grammar": "\n".join(lines)})
    return compile_parts(parts, "tools" if functions else param, max(ids.values(), default=0) + 1)


class _Rules:
    """Each method returns a Lark expression, and adds the rules that it needs to `lines`."""

    def __init__(self, call_format: ToolCallFormat, ids: dict[str, int]) -> None:
        self.lines: list[str] = []
        self._call_format = call_format
        self._ids = ids

    def reasoning(self, thinking: Thinking) -> str:
        if thinking == "never":
            return ""
        thought = self._through("thought", END_THINK) + r' "\n\n"'
        return thought if thinking == "open" else f"({self._tag(THINK)} {thought})?"

    def calls(
        self, functions: list[Function], several: bool, blanks: dict[str, Any], opened: bool = False
    ) -> str:
        """With `opened`, the first opener is left to the caller."""
        call_format = self._call_format
        self.lines.append("call: " + " | ".join(self._call(f, blanks) for f in functions))
        opener = self._tag(call_format.opener)
        if call_format is HERMES:
            self.lines.append(rf'closed: "\n"? call "\n"? {self._tag(call_format.closer)}')
            first, more, end = "closed", rf'"\n" {opener} closed', ""
        elif call_format is LLAMA:
            first, more, end = "call", '"; " call', ""
            opener = opener + "?" if call_format.opener in self._ids else ""
        elif call_format is MISTRAL_ARGS:
            first, more, end = "call", f"{opener} call", ""
        else:
            first, more, end = '" "? "[" call', '", " call', '"]"'
        return f"{'' if opened else opener} {first} {f'({more})*' if several else ''} {end}"

    def text_then(self, calls: str) -> str:
        """Free text, until the model opens a call."""
        opener = self._call_format.opener
        if self._call_format is not LLAMA:
            return f"{self._through('text', opener)} {calls} | TEXT"
        # A Llama call needs no opener, so free text must not start with a brace, or the lexer would
        # read the call as text.
        self.lines.append(f"TEXT: /[^{{]{_ANY}/ & ~/\\s*\\{{{_ANY}/ & {_without(opener)}")
        if opener not in self._ids:
            return f"TEXT? | {calls}"
        return f"TEXT? | (TEXT? {self._tag(opener)})? {calls}"

    def _through(self, rule: str, tag: str) -> str:
        """Matches any text through the first `tag`. `rule` in capitals matches the text alone."""
        self.lines.append(f"{rule.upper()}: /{_ANY}/ & {_without(tag)}")
        if tag in self._ids:
            return f"{rule.upper()} {self._tag(tag)}"
        self.lines.append(f"{rule}[lazy]: /{_ANY}/ {literal(tag)}")
        return rule

    def _tag(self, tag: str) -> str:
        return f"<[{self._ids[tag]}]>" if tag in self._ids else literal(tag)

    def _call(self, function: Function, blanks: dict[str, Any]) -> str:
        schema, head = _arguments(function), ""
        if self._call_format is MISTRAL_ARGS:
            head = f"{literal(function.name)} {self._tag(ARGS)} "
        else:
            key = self._call_format.key
            for inner in subschemas(schema):
                if isinstance(ref := inner.get("$ref"), str) and ref[:2] in ("#", "#/"):
                    inner["$ref"] = f"#/properties/{key}{ref[1:]}"
            schema = {
                "type": "object",
                "properties": {"name": {"const": function.name}, key: schema},
                "required": ["name", key],
                "additionalProperties": False,
            }
        loose = not function.strict
        schema["x-guidance"] = blanks | {"lenient": loose, "coerce_one_of": loose}
        return f"{head}%json {json.dumps(schema)}"


def _without(tag: str) -> str:
    pattern = re.escape(tag).replace("/", r"\/")
    return f"~/{_ANY}{pattern}{_ANY}/"


def _outline(schema: Schema) -> Schema:
    """Only the names of a function's parameters, and which of them are required."""
    outline = {"type": "object", "required": schema.get("required", [])}
    if isinstance(listed := schema.get("properties"), dict):
        is_closed = (
            schema.get("additionalProperties") is False and "patternProperties" not in schema
        )
        outline |= {
            "properties": dict.fromkeys(listed, True),
            "additionalProperties": not is_closed,
        }
    return outline


def _arguments(function: Function) -> Schema:
    schema = copy_schema(function.parameters or {"properties": {}}, "tools")
    for key in ("$id", "$schema", "x-guidance"):
        schema.pop(key, None)
    schema["type"] = "object"
    # A function has no use for arguments that it does not list, and a small model invents them.
    listed, required = schema.get("properties"), schema.get("required", [])
    if (
        isinstance(listed, dict)
        and isinstance(required, list)
        and all(isinstance(name, str) and name in listed for name in required)
        and schema.keys().isdisjoint(("$ref", "allOf", "anyOf", "oneOf", "minProperties"))
    ):
        schema.setdefault("additionalProperties", False)
    return schema

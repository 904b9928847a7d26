"""The grammar of a whole reply: reasoning, then calls or a structured answer."""

import functools
from typing import Any

from msgspec.structs import replace

from baton.errors import RequestError
from baton.text.conversation import INPUT, Conversation, Function
from baton.text.grammar.compile import (
    compile_parts,
    compile_structure,
    copy_schema,
    relax_schemas,
    spacing,
    structure_part,
)
from baton.text.grammar.schemas import Schema, subschemas
from baton.text.tools.formats import Markers, Thinking, ToolCallFormat
from baton.text.tools.markup import NAME
from baton.text.tools.parameter_grammar import ParameterGrammar
from baton.text.tools.rules import ANY, Rules, as_regex


def reply_grammar(
    conversation: Conversation,
    call_format: ToolCallFormat,
    markers: Markers,
    thinking: Thinking,
    ids: dict[str, int],
) -> str | None:
    """`ids` has the markup's special tokens, which a grammar must refer to by id."""
    functions = conversation.callable_functions()
    build = functools.partial(_grammar, conversation, call_format, markers, thinking, ids)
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
    markers: Markers,
    thinking: Thinking,
    ids: dict[str, int],
    functions: list[Function],
) -> str | None:
    choice, structure = conversation.choice, conversation.structure
    param = conversation.structure_param
    rules = Rules(ids, short_ids=call_format.ids == "short")
    several = conversation.parallel and not isinstance(choice, Function)
    reply = _Reply(rules, call_format, markers, functions, several)
    if choice not in ("auto", "none"):
        answer = reply.calls()
    elif structure is not None:
        alone = compile_structure(structure, param)  # first, so its errors do not blame the tools
        if not functions and thinking == "never" and not markers.content:
            return alone
        rules.parts.append({"name": "structure", **structure_part(structure, param)})
        answer = f"{reply.opening} @structure {reply.ending}"
        if functions:
            answer += " | " + reply.calls(spacing(structure))
    elif functions and (conversation.allowed is not None or any(f.strict for f in functions)):
        answer = reply.text_or_calls()
    elif conversation.functions and conversation.allowed is not None:  # listed, but none allowed
        answer = reply.text()
    else:
        return None
    lines = [f"start: {reply.reasoning(thinking)} ({answer})", *rules.lines]
    parts = [{"name": "reply", "lark_grammar": "\n".join(lines)}, *rules.parts]
    return compile_parts(parts, "tools" if functions else param, max(ids.values(), default=0) + 1)


class _Reply:
    """Each method returns a Lark expression."""

    def __init__(
        self,
        rules: Rules,
        call_format: ToolCallFormat,
        markers: Markers,
        functions: list[Function],
        several: bool,
    ) -> None:
        self._rules, self._call_format, self._markers = rules, call_format, markers
        self._functions, self._several = functions, several
        self.opening = rules.markup(markers.content[0]) if markers.content else ""
        self.ending = f"{rules.markup(markers.end_content)}?" if markers.end_content else ""
        # The spacing that the template gives JSON, and so the one that the model is trained on.
        item, key = call_format.json_separators
        self._spacing = {"whitespace_flexible": False, "item_separator": item, "key_separator": key}

    def reasoning(self, thinking: Thinking) -> str:
        if thinking == "never":
            return ""
        thought = self._rules.through(self._markers.end_think)
        opening = self._rules.markup(self._markers.think.rstrip())
        return thought if thinking == "open" else f"({opening} {thought})?"

    def calls(self, beside: dict[str, Any] | None = None) -> str:
        """A reply of calls alone. `beside` is the spacing of a JSON answer that is allowed too."""
        rules, call_format = self._rules, self._call_format
        lead = rules.markup(call_format.lead)
        if not (call_format.is_marked or self._markers.content):
            lead = self._token_bridge() and f"{self._token_bridge()}?"
        return f"{lead} {rules.markup(call_format.opener)} {self._opened(beside)}"

    def text(self) -> str:
        """A reply that does not open a call."""
        marker = self._call_format.after_content
        free = self._rules.text_without(marker) if marker else f"/{ANY}/"
        return f"{self.opening} {self._rules.define(free, 'TEXT')} {self.ending}"

    def text_or_calls(self) -> str:
        rules, call_format = self._rules, self._call_format
        marker, opened = call_format.after_content, self._opened()
        if self._markers.content:
            openings = " | ".join(rules.markup(each) or '""' for each in self._markers.content)
            text = rules.define(rules.text_without(marker), "TEXT")
            after = f"{text} {self.ending}"
            after += f" | {rules.through(marker)} {opened}" if marker else ""
            return f"{self.calls()} | ({openings}) ({after})"
        if call_format.is_marked:
            text = rules.define(rules.text_without(marker), "TEXT")
            return f"{text} {self.ending} | {rules.through(marker)} {opened}"
        # These calls need no marker, so free text must not start as they do, or the lexer would
        # read a call as text.
        first = as_regex((call_format.opener + call_format.head)[0])
        free = f"/[^{first}]{ANY}/ & ~/\\s*{first}{ANY}/"
        text = rules.define(f"{free} & {rules.text_without(marker)}", "TEXT")
        bridged = f"({text}? {self._token_bridge()})?" if self._token_bridge() else ""
        return f"{text}? | {bridged} {rules.markup(call_format.opener)} {opened}"

    def _token_bridge(self) -> str:
        bridge = self._call_format.bridge
        return self._rules.markup(bridge) if self._rules.is_token(bridge) else ""

    def _opened(self, beside: dict[str, Any] | None = None) -> str:
        """The calls after the opener."""
        rules, call_format = self._rules, self._call_format
        call = rules.define(" | ".join(self._call(each, beside) for each in self._functions))
        more = ""
        if self._several and call_format.separator is not None:
            more = f"({rules.markup(call_format.separator)} {call})*"
        return f"{call} {more} {rules.markup(call_format.closer)}"

    def _call(self, function: Function, beside: dict[str, Any] | None) -> str:
        rules, call_format, schema = self._rules, self._call_format, _arguments(function)
        keys, grammar = call_format.object_keys, function.input_grammar
        if parameters := call_format.parameters:
            body = ParameterGrammar(rules, parameters, function, schema, self._spacing).arguments()
        elif grammar:
            opening = rules.markup(f'{{"{INPUT}"{call_format.json_separators[1]}"')
            body = f"{opening} " + rules.custom_input(grammar, '"', quoted=True) + ' "}"'
        elif beside is not None and keys and not call_format.is_marked:
            # The call and the answer both begin with a brace, so they need the same lexemes.
            return rules.json(_whole_call(function.name, schema, *keys), beside, function.strict)
        else:
            body = rules.json(schema, self._spacing, function.strict)
        heads = (call_format.head, *call_format.other_heads)
        *openings, tail = (
            rules.markup(each.replace(NAME, function.name)) for each in (*heads, call_format.tail)
        )
        return f"({' | '.join(openings)}) {body} {tail}"


def _whole_call(name: str, schema: Schema, name_key: str, arguments_key: str) -> Schema:
    for inner in subschemas(schema):
        if isinstance(ref := inner.get("$ref"), str) and ref[:2] in ("#", "#/"):
            inner["$ref"] = f"#/properties/{arguments_key}{ref[1:]}"
    return {
        "type": "object",
        "properties": {name_key: {"const": name}, arguments_key: schema},
        "required": [name_key, arguments_key],
        "additionalProperties": False,
    }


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

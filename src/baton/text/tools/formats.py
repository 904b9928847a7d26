"""Describes how a model writes reasoning, content and tool calls.

One description drives the parser, the grammar and the writing of earlier calls. It is normally
learned from the chat template (learn.py). Those written out below serve the templates that show no
call, and the names of --tool-call-parser.
"""

import functools
import hashlib
import json
import re
from dataclasses import dataclass, replace
from typing import Any, Literal

from baton.text.tools.markup import ID, INDEX, KEY, NAME, SLOTS, landmark
from baton.text.traced import concat, trust

# Whether a reply has no reasoning block, may open one, or starts inside one.
Thinking = Literal["never", "maybe", "open"]

TYPES = frozenset({"string", "integer", "number", "boolean", "null", "array", "object"})
_PYTHON_TYPES = {str: "string", int: "integer", float: "number", bool: "boolean", list: "array"}


def type_of(value: object) -> str:
    return "null" if value is None else _PYTHON_TYPES.get(type(value), "object")


@dataclass(frozen=True)
class Markers:
    """The markup around reasoning and around content."""

    think: str = "<think>\n"
    end_think: str = "\n</think>\n\n"
    content: tuple[str, ...] = ()  # the ways to open content; the usual one is first
    end_content: str = ""


@dataclass(frozen=True)
class Parameter:
    """The markup around an argument of one of these JSON types.

    A string stands between the two as it is. If `after` is empty, it is quoted and escaped instead.
    """

    before: str
    after: str
    types: frozenset[str] = TYPES


@dataclass(frozen=True)
class Parameters:
    """Arguments that are written one by one: in tags, or as Python's keyword arguments."""

    forms: tuple[Parameter, ...]
    separator: str = ""
    constants: tuple[str, str, str] = ("true", "false", "null")
    quote: str = ""  # if set, it encloses the strings in arrays and objects, and keys are bare
    nested: Parameter | None = None  # if set, the members of arrays and objects are tagged so
    item: str = ""  # the key of an array's nested members
    sorted: bool = False

    def form(self, kind: str) -> Parameter:
        return next((form for form in self.forms if kind in form.types), self.forms[0])

    def write(self, arguments: dict[str, Any]) -> str:
        written = []
        for key in sorted(arguments) if self.sorted else arguments:
            form = self.form(type_of(value := arguments[key]))
            written.append(self._member(form, key, value))
        return trust(self.separator).join(written)

    def _member(self, form: Parameter, key: str, value: object) -> str:
        text = value if isinstance(value, str) and form.after else self._value(value)
        return concat([fill(form.before, {KEY: key}), text, fill(form.after, {KEY: key})])

    def _value(self, value: object) -> str:
        if value is None or isinstance(value, bool):
            return self.constants[(True, False, None).index(value)]
        if self.nested and isinstance(value, list | dict):
            pairs = value.items() if isinstance(value, dict) else [(self.item, v) for v in value]
            return concat(self._member(self.nested, *pair) for pair in pairs)
        if self.quote and isinstance(value, str):
            return trust(self.quote) + value + trust(self.quote)
        if self.quote and isinstance(value, list):
            return "[" + trust(",").join(map(self._value, value)) + "]"
        if self.quote and isinstance(value, dict):
            return "{" + trust(",").join(k + ":" + self._value(v) for k, v in value.items()) + "}"
        return json.dumps(value, ensure_ascii=False)


@dataclass(frozen=True)
class ToolCallFormat:
    """Calls are written `opener head ARGUMENTS tail separator head ARGUMENTS tail closer`."""

    opener: str
    head: str
    tail: str = ""
    separator: str | None = None  # None if a reply has one call at most
    closer: str = ""
    parameters: Parameters | None = None  # None if the arguments are a JSON object
    json_separators: tuple[str, str] = (", ", ": ")
    bridge: str = ""  # comes between content and the opener
    lead: str = ""  # comes before the opener in a reply with no content
    # What the model may write in place of `opener` and of `head`.
    other_openers: tuple[str, ...] = ()
    other_heads: tuple[str, ...] = ()
    ids: Literal["any", "short", "named"] = "any"  # see `fit_id`
    stops: tuple[str, ...] = ()  # tokens that end a reply, whatever the model's config says

    @functools.cached_property
    def object_keys(self) -> tuple[str, str] | None:
        """If a call is one JSON object, the keys of its name and of its arguments."""
        name = re.search(rf'"(\w+)":\s*"{NAME}"', self.head + self.tail)
        arguments = re.fullmatch(r'\{.*"(\w+)":\s*', self.head, re.DOTALL)
        return (name[1], arguments[1]) if name and arguments and not self.parameters else None

    @functools.cached_property
    def is_marked(self) -> bool:
        """Whether the opener tells calls from text. If not, they come first or after the bridge."""
        return len(mark := landmark(self.opener)) > 2 and not re.fullmatch(r"\w+=", mark)

    @functools.cached_property
    def after_content(self) -> str:
        """The markup by which calls are found in the middle of a reply. It may be empty."""
        return self.bridge + self.opener if self.is_marked or self.bridge.strip() else ""

    @property
    def markup(self) -> list[str]:
        texts = [self.lead, self.bridge, self.opener, self.head, *self.other_heads, self.tail]
        if parameters := self.parameters:
            forms = filter(None, (*parameters.forms, parameters.nested))
            texts += [parameters.quote, parameters.separator, *(f.before + f.after for f in forms)]
        return [*texts, *self.other_openers, self.separator or "", self.closer]

    def new_id(self, seed: str) -> str:
        given = "call_" + hashlib.sha256(seed.encode()).hexdigest()[:24]
        return self.fit_id(given) if self.ids == "short" else given

    def fit_id(self, given: str, name: str = "", number: int = 0) -> str:
        """Makes an id that the template accepts, for the conversation's call of this number.

        Mistral's need exactly nine letters or digits. Kimi's are the only place for the name.
        """
        if self.ids == "named":
            return f"functions.{name}:{number}"
        if self.ids == "any" or re.fullmatch("[a-zA-Z0-9]{9}", given):
            return given
        return hashlib.sha256(given.encode()).hexdigest()[:9]

    def write(self, calls: list[tuple[str, str]]) -> str:
        """Writes calls as the model would. Each call is a name and its arguments' JSON."""
        written = []
        for index, (name, arguments) in enumerate(calls):
            slots = {NAME: name, ID: f"call{index:05}", INDEX: str(index)}
            body = self._arguments(arguments)
            written.append(concat([fill(self.head, slots), body, fill(self.tail, slots)]))
        between = self.closer + self.opener if self.separator is None else self.separator
        return trust(self.opener) + trust(between).join(written) + trust(self.closer)

    def _arguments(self, text: str) -> str:
        try:
            value = json.loads(text) if self.parameters else None
            return self.parameters.write(value) if self.parameters and type(value) is dict else text
        except (ValueError, RecursionError):
            return text


def fill(markup: str, slots: dict[str, str]) -> str:
    """Fills the slots. Only the markup itself may spell control tokens."""
    parts = re.split(f"([{''.join(SLOTS)}])", markup)
    return concat(slots[part] if part in slots else trust(part) for part in parts)


def object_head(name_key: str = "name", arguments_key: str = "arguments") -> str:
    return f'{{"{name_key}": "{NAME}", "{arguments_key}": '


HERMES = ToolCallFormat(
    "<tool_call>\n",
    object_head(),
    "}",
    "\n</tool_call>\n<tool_call>\n",
    "\n</tool_call>",
    bridge="\n",
)
LLAMA = ToolCallFormat("", object_head("name", "parameters"), "}", "; ", bridge="<|python_tag|>")
MISTRAL_LIST = ToolCallFormat("[TOOL_CALLS][", object_head(), "}", ", ", "]", ids="short")
MISTRAL_ARGS = ToolCallFormat("[TOOL_CALLS]", f"{NAME}[ARGS]", "", "[TOOL_CALLS]", ids="short")
GRANITE = ToolCallFormat(
    "<|tool_call|>[", object_head(), "}", ", ", "]", other_openers=("<tool_call>[",)
)
# Granite 3.1 is told to write <|tool_call|>, but was trained on another tag, and on sorted keys.
GRANITE_3_1 = replace(
    GRANITE,
    opener="<tool_call>[",
    head='{"arguments": ',
    tail=f', "name": "{NAME}"}}',
    other_openers=(GRANITE.opener,),
)
KIMI = ToolCallFormat(
    "<|tool_calls_section_begin|><|tool_call_begin|>functions.",
    f"{NAME}:{INDEX}<|tool_call_argument_begin|>",
    separator="<|tool_call_end|><|tool_call_begin|>functions.",
    closer="<|tool_call_end|><|tool_calls_section_end|>",
)
KEYWORDS = Parameters((Parameter(f"{KEY}=", ""),), ", ", ("True", "False", "None"))
PYTHONIC = ToolCallFormat("[", f"{NAME}(", "", "), ", ")]", KEYWORDS)
LFM = replace(PYTHONIC, opener="<|tool_call_start|>[", closer=")]<|tool_call_end|>")

# gpt-oss writes a call's recipient after the channel, where its template writes it before. It also
# has a channel for text before a call, which the template never writes.
_NEXT_MESSAGE = "<|end|><|start|>assistant"
HARMONY_MARKERS = Markers(
    "<|channel|>analysis<|message|>",
    _NEXT_MESSAGE,
    ("<|channel|>final<|message|>", "<|channel|>commentary<|message|>"),
)
HARMONY = ToolCallFormat(
    "",
    f"<|channel|>commentary to=functions.{NAME} <|constrain|>json<|message|>",
    bridge=_NEXT_MESSAGE,
    other_heads=(
        f" to=functions.{NAME}<|channel|>commentary <|constrain|>json<|message|>",
        f"<|channel|>analysis to=functions.{NAME} <|constrain|>json<|message|>",
    ),
    stops=("<|call|>", "<|return|>"),
)

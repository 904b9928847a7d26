"""Tools and `tool_choice`, for chat completions and responses.

A model knows only functions, so every kind of tool is offered to it as one. A hosted tool, which
OpenAI would run itself, is not offered at all.
"""

import re
from collections.abc import Iterable, Iterator
from typing import Annotated, Any, Literal, NamedTuple

from msgspec import Meta, Struct

from baton.errors import RequestError
from baton.frontend.requests import Name, unsupported
from baton.text.conversation import INPUT, Function, InputGrammar, as_json

ToolMode = Literal["none", "auto", "required", "any"]
Choice = Literal["none", "auto", "required"] | Function
LOCAL_SHELL = "local_shell"

_OFFERED = ("function", "custom", "namespace", LOCAL_SHELL)
_INPUT_SCHEMA = {"type": "object", "properties": {INPUT: {"type": "string"}}, "required": [INPUT]}
_SHELL_FUNCTION = Function(
    LOCAL_SHELL,
    "Runs a command on the user's computer, and returns its output.",
    {
        "type": "object",
        "properties": {
            "command": {
                "type": "array",
                "items": {"type": "string"},
                "minItems": 1,
                "description": "The program, and then its arguments.",
            },
            "working_directory": {"type": "string"},
            "timeout_ms": {"type": "integer", "minimum": 1},
        },
        "required": ["command"],
    },
    strict=True,
)


class InputFormat(Struct, omit_defaults=True):
    type: Literal["text", "grammar"]
    grammar: InputGrammar | None = None  # chat nests the next two fields here
    syntax: Literal["lark", "regex"] | None = None
    definition: str | None = None

    def __post_init__(self) -> None:
        if self.grammar:
            self.syntax, self.definition = self.grammar.syntax, self.grammar.definition
            self.grammar = None
        if self.type == "grammar" and not self.read():
            raise ValueError("a grammar needs a syntax and a definition")

    def read(self) -> InputGrammar | None:
        if self.type == "grammar" and self.syntax and self.definition is not None:
            return InputGrammar(self.syntax, self.definition)
        return None


class ToolFields(Struct):
    name: Name
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None
    format: InputFormat | None = None


class SingleTool(Struct, omit_defaults=True):
    """A tool in either form: nested under its type as in chat, or flat as in /v1/responses.

    It is made flat when it is read. `tool_choice` refers to a tool in the same forms.
    """

    type: Annotated[str, Meta(max_length=64)] | None = None
    function: ToolFields | None = None
    custom: ToolFields | None = None
    name: Name | None = None  # bounded, since a namespace's is copied for each of its tools
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None
    format: InputFormat | None = None
    namespace: str | None = None  # only in a reference to a tool

    def __post_init__(self) -> None:
        self.type = self.type or ("custom" if self.custom else "function")
        if nested := self.function or self.custom:
            for field in ToolFields.__struct_fields__:
                setattr(self, field, getattr(nested, field))
            self.function = self.custom = None
        if self.name is None and self.type in ("function", "custom", "namespace"):
            field = "function" if self.type == "function" else "name"
            raise ValueError(f"Object missing required field `{field}`")
        # No hosted tool has a name, so this is a misspelt type. Choosing an MCP tool takes one.
        if self.name is not None and self.type not in (*_OFFERED, "mcp"):
            raise ValueError("the type of a tool with a name is function, custom or namespace")

    def as_function(self, name: str, preface: str) -> Function:
        description = "\n\n".join(filter(None, [preface, self.description])) or None
        if self.type == "function":
            return Function(name, description, self.parameters, self.strict)
        if grammar := self.format.read() if self.format else None:
            what = "Lark grammar" if grammar.syntax == "lark" else "regular expression"
            rule = f"`{INPUT}` must match this {what}:\n{grammar.definition}"
            description = f"{description}\n\n{rule}" if description else rule
        return Function(name, description, _INPUT_SCHEMA, True, grammar)


class Tool(SingleTool, omit_defaults=True):
    tools: list[SingleTool] | None = None  # a namespace's


class AllowedTools(Struct):
    mode: Literal["auto", "required"]
    tools: list[SingleTool]


class ToolChoice(SingleTool, omit_defaults=True):
    """One tool that must be called, or, with the type `allowed_tools`, those that may be."""

    allowed_tools: AllowedTools | None = None  # chat nests the next two fields here
    mode: Literal["auto", "required"] | None = None
    tools: list[SingleTool] | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if nested := self.allowed_tools:
            self.mode, self.tools, self.allowed_tools = nested.mode, nested.tools, None
        if self.type == "allowed_tools" and (self.mode is None or self.tools is None):
            raise ValueError("allowed_tools needs a mode and tools")


class Offer(NamedTuple):
    """A tool as the client knows it, and the function that stands for it in the prompt."""

    type: str
    name: str
    namespace: str | None
    function: Function


class Toolset:
    def __init__(self, tools: Iterable[Tool]) -> None:
        self.tools = [tool for tool in tools if tool.type in _OFFERED]
        offers = [offer for tool in self.tools for offer in _offers(tool)]
        self.functions = [offer.function for offer in offers]
        self.by_function = {offer.function.name: offer for offer in offers}
        # The functions that a reference means, by its namespace and name.
        self._meant: dict[tuple[str | None, str | None], list[str]] = {}
        for offer in offers:
            for key in {(offer.namespace, offer.name), (offer.namespace, None), (None, offer.name)}:
                self._meant.setdefault(key, []).append(offer.function.name)
        # A bare name means a namespace's tool only if no tool outside a namespace has it.
        self._meant |= {(None, o.name): [o.function.name] for o in offers if not o.namespace}

    def choose(self, given: ToolMode | ToolChoice | None) -> tuple[Choice, frozenset[str] | None]:
        """A conversation's `choice` and `allowed`."""
        if not isinstance(given, ToolChoice):
            return "required" if given == "any" else given or "auto", None
        is_list = given.type == "allowed_tools"
        references = (given.tools or []) if is_list else [given]
        keys = {_key(reference) for reference in references if reference.type in _OFFERED}
        if missing := keys - self._meant.keys():
            name = min(name or namespace or "" for namespace, name in missing)
            message = f"tool_choice names {name[:200]!r}, which is not in tools"
            raise RequestError(message, param="tool_choice")
        names = frozenset(name for key in keys for name in self._meant[key])
        if is_list and given.mode == "auto":
            return "auto", names
        if not names and references:
            raise unsupported("tool_choice", f"this server cannot run {references[0].type}")
        if not names:
            raise RequestError("tool_choice requires a call, but allows none", param="tool_choice")
        return ("required", names) if is_list or len(names) > 1 else (Function(min(names)), None)


def _key(reference: SingleTool) -> tuple[str | None, str | None]:
    if reference.type == "namespace":
        return reference.name, None
    return reference.namespace, LOCAL_SHELL if reference.type == LOCAL_SHELL else reference.name


def _offers(tool: Tool) -> Iterator[Offer]:
    if tool.type == LOCAL_SHELL:
        yield Offer(LOCAL_SHELL, LOCAL_SHELL, None, _SHELL_FUNCTION)
        return
    namespace = tool.name if tool.type == "namespace" else None
    members = (tool.tools or []) if tool.type == "namespace" else [tool]
    # A template has no place for a namespace's description, so its first tool carries it.
    preface = f"About {namespace}: {tool.description}" if namespace and tool.description else ""
    for member in members:
        if member.type not in ("function", "custom") or member.name is None:
            raise RequestError("a namespace holds function and custom tools", param="tools")
        function = member.as_function(function_name(namespace, member.name), preface)
        yield Offer(member.type, member.name, namespace, function)
        preface = ""


def function_name(namespace: str | None, name: str) -> str:
    """The name that the model sees. Some formats give a dot a meaning, so it has none."""
    return f"{namespace.removesuffix('__')}__{name}" if namespace else name


def input_arguments(text: str) -> str:
    """The arguments of the function call that stands for a custom tool's call."""
    return as_json({INPUT: text})


_INPUT_START = re.compile(rf'\s*\{{\s*"{INPUT}"\s*:\s*"')
# Whole characters of a JSON string. The first half of a surrogate pair waits for the second.
_CHARACTERS = re.compile(
    r'(?:[^"\\]+|\\[^u]|\\u(?![dD][89abAB]..(?:\\(?:u.{0,3})?)?\Z)[^"]{4})*+', re.DOTALL
)
_ESCAPE = re.compile(r"\\(?:u([0-9a-fA-F]{4})|(.))", re.DOTALL)
_ESCAPED = {"b": "\b", "f": "\f", "n": "\n", "r": "\r", "t": "\t"}


class InputReader:
    """The reverse of `input_arguments`, for arguments that are still arriving."""

    def __init__(self) -> None:
        self._unread = ""
        self._started = False

    def add(self, arguments: str) -> str:
        self._unread += arguments
        if not self._started:
            if not (start := _INPUT_START.match(self._unread)):
                return ""
            self._started, self._unread = True, self._unread[start.end() :]
        whole = _CHARACTERS.match(self._unread)
        assert whole
        self._unread = self._unread[whole.end() :]
        text = _ESCAPE.sub(_unescape, whole[0])
        return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def _unescape(escape: re.Match[str]) -> str:
    return chr(int(escape[1], 16)) if escape[1] else _ESCAPED.get(escape[2], escape[2])

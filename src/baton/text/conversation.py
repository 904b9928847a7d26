"""A chat request in a neutral form, independent of both the API route and the model."""

import json
from itertools import groupby
from typing import Any, Literal

import msgspec

from baton.protocol.media import Item, Modality
from baton.text.grammar.compile import Structure
from baton.text.traced import Traced, concat


class InputGrammar(msgspec.Struct):
    """The texts that a custom tool takes."""

    syntax: Literal["lark", "regex"]
    definition: str


INPUT = "input"  # the name of a custom tool's only parameter


class Function(msgspec.Struct):
    """A tool that the model may call.

    OpenAI's custom tools take one free text, not JSON. No template knows of them, so each is a
    function whose only parameter is the string `INPUT`.
    """

    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None
    # What the value of `INPUT` must match, however the model's format quotes it. A function that
    # has one is also `strict`.
    input_grammar: InputGrammar | None = None

    def as_tool(self) -> dict[str, Any]:
        """The form that a template takes. Some fail without a description or parameters."""
        parameters = self.parameters or {"type": "object", "properties": {}}
        inner = {"name": self.name, "description": self.description or "", "parameters": parameters}
        return {"type": "function", "function": inner}


class Call(msgspec.Struct):
    id: str
    name: str
    arguments: str


class MediaPart(msgspec.Struct):
    modality: Modality
    item: Item
    param: str  # the path of its field in the request, for errors


Content = str | list[str | MediaPart]


def parts_of(content: Content) -> list[str | MediaPart]:
    return [content] if isinstance(content, str) else content


def text_of(content: Content) -> str:
    if isinstance(content, str):
        return Traced(content)
    return Traced("\n").join(part for part in content if isinstance(part, str))


def join(gap: str, *contents: Content) -> Content:
    """Like `str.join`, for contents. Texts that become adjacent merge into one part."""
    runs: list[list[str | MediaPart]] = [[]]  # the texts within one run are merged
    for index, content in enumerate(contents):
        first, *others = parts_of(content)
        runs[-1] += [gap, first] if index else [first]
        runs += ([part] for part in others)
    parts: list[str | MediaPart] = []
    for run in runs:
        for is_text, group in groupby(run, lambda part: isinstance(part, str)):
            alike: list[Any] = list(group)
            parts += [concat(alike)] if is_text else alike
    return parts[0] if len(parts) == 1 and isinstance(parts[0], str) else parts


def as_json(value: object) -> str:
    """JSON as models write it: a space after each comma and colon, and no needless escapes."""
    return json.dumps(value, ensure_ascii=False)


class Turn(msgspec.Struct):
    role: str  # system, user, assistant or tool
    content: Content = ""  # a list is never empty
    name: str | None = None
    calls: list[Call] = []
    call_id: str | None = None
    reasoning: str | None = None


class Conversation(msgspec.Struct, kw_only=True):
    turns: list[Turn]
    functions: list[Function] = []
    choice: Literal["none", "auto", "required"] | Function = "auto"
    # If given, only the functions with these names may be called. The prompt still lists them all,
    # so it does not change, and the grammar must keep the model from calling the others.
    allowed: frozenset[str] | None = None
    # The names of functions that the turns define. The prompt's list of tools leaves them out, so
    # that loading one in mid-conversation keeps the cached prefix.
    deferred: frozenset[str] = frozenset()
    parallel: bool = True
    structure: Structure | None = None
    structure_param: str = "response_format"
    # Whether a later system turn must stay where it is. Some templates gather them at the top, so
    # each new one would change the cached prefix.
    system_in_place: bool = False
    template_kwargs: dict[str, Any] = {}
    add_generation_prompt: bool = True
    continue_final_message: bool = False

    def callable_functions(self) -> list[Function]:
        """The functions that this reply may call."""
        if self.choice == "none":
            return []
        names = {self.choice.name} if isinstance(self.choice, Function) else self.allowed
        return [function for function in self.functions if names is None or function.name in names]

    def media(self) -> list[MediaPart]:
        parts = (part for turn in self.turns for part in parts_of(turn.content))
        return [part for part in parts if isinstance(part, MediaPart)]

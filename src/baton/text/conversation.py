"""A chat request, apart from the API that brought it and the model that will read it."""

from typing import Any, Literal

import msgspec

from baton.text.grammars import Structure


class Function(msgspec.Struct):
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class Call(msgspec.Struct):
    id: str
    name: str
    arguments: str


class Turn(msgspec.Struct):
    role: str  # system, user, assistant or tool
    content: str = ""
    name: str | None = None
    calls: list[Call] = []
    call_id: str | None = None
    reasoning: str | None = None


class Conversation(msgspec.Struct, kw_only=True):
    turns: list[Turn]
    functions: list[Function] = []
    choice: Literal["none", "auto", "required"] | Function = "auto"
    parallel: bool = True
    structure: Structure | None = None
    structure_param: str = "response_format"
    template_kwargs: dict[str, Any] = {}
    add_generation_prompt: bool = True
    continue_final_message: bool = False

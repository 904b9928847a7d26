"""Writes a conversation's prompt, making up for what the model's template cannot do.

What a template can do is found by rendering a small conversation and looking at the result.
"""

import json
import re
from typing import Any

import msgspec

from baton.protocol.errors import RequestError
from baton.text.contents import ContentWriter
from baton.text.conversation import Call, Content, Conversation, Function, Turn, join
from baton.text.notation import HERMES, LLAMA, MISTRAL_ARGS, MISTRAL_LIST, Notation
from baton.text.template import ChatTemplate

_FUNCTION = Function(
    "probe_offered",
    "A probe.",
    {"type": "object", "properties": {"x": {"type": "string", "description": "A text."}}},
)
_CALLS = [Call(f"probe000{n}", f"probe_called{n}", '{"x": "y"}') for n in range(2)]
_QUESTION = Turn("user", "A question.")
_SIGNS = {
    HERMES: r'<tool_call>\s*\{\s*"name":\s*"probe_called',
    MISTRAL_LIST: r'\[TOOL_CALLS\]\s*\[\{\s*"name":\s*"probe_called',
    MISTRAL_ARGS: r"\[TOOL_CALLS\]\s*probe_called",
    LLAMA: r'\{\s*"name":\s*"probe_called0",\s*"parameters"',
}


class Prompter:
    def __init__(self, template: ChatTemplate, notations: list[Notation], forced: bool) -> None:
        """Takes the one of `notations` that the template writes, or else the first.

        A template with a notation of its own is not shown the tools, unless that is `forced`.
        """
        self._template = template
        self._content = ContentWriter(template)
        offer, history = self._probe([_QUESTION], True), self._history(1, True)
        seen = [n for n in notations if re.search(_SIGNS[n], history)]
        if not history and HERMES in notations and HERMES.opener in offer:
            seen = [HERMES]
        self.notation = (seen or notations)[0]
        understood = forced or bool(seen)
        self._offers = understood and _FUNCTION.name in offer
        # How many calls it can write in a turn (two stands for any), with tools and without.
        self._writes = {
            tools: sum(understood and bool(self._history(n, tools)) for n in (1, 2))
            for tools in (False, True)
        }
        self._has_system = "probe" in self._probe([Turn("system", "probe"), _QUESTION], False)

    def write(self, conversation: Conversation) -> str:
        turns = _name_results(conversation.turns, self.notation)
        functions = [] if conversation.choice == "none" else conversation.functions
        tools = [_tool(function) for function in functions] if self._offers else []
        if (writes := self._writes[bool(tools)]) < 2:
            turns = _one_call_a_turn(turns) if writes else _as_text(turns, self.notation)
        if functions and not tools:
            turns = self._with_offer(turns, functions)
        return self._template.render(
            self._messages(turns),
            tools or None,
            kwargs=conversation.template_kwargs,
            add_generation_prompt=conversation.add_generation_prompt,
            continue_final_message=conversation.continue_final_message,
        )

    def _messages(self, turns: list[Turn]) -> list[dict[str, Any]]:
        return [_message(turn, self._content.write(turn.content)) for turn in turns]

    def _with_offer(self, turns: list[Turn], functions: list[Function]) -> list[Turn]:
        listed = "\n".join(json.dumps(_tool(f)["function"], ensure_ascii=False) for f in functions)
        example = self.notation.write([("function_name", '{"argument_name": "value"}')])
        offer: Content = (
            f"You can call these functions:\n{listed}\n\nTo call one, reply in this form:\n"
            f"{example}\nIts result will be sent to you. If you need no function, just answer."
        )
        if turns and turns[0].role == "system":
            offer, turns = join("\n\n", turns[0].content, offer), turns[1:]
        if self._has_system:
            return [Turn("system", offer), *turns]
        if turns and turns[0].role == "user":
            offer, turns = join("\n\n", offer, turns[0].content), turns[1:]
        return [Turn("user", offer), *turns]

    def _history(self, count: int, tools: bool) -> str:
        """A prompt with `count` earlier calls, if the template writes them and their results."""
        calls = _CALLS[:count]
        results = [Turn("tool", f"result_{c.id}", c.name, call_id=c.id) for c in calls]
        text = self._probe([_QUESTION, Turn("assistant", calls=calls), *results], tools)
        return text if all(c.name in text and f"result_{c.id}" in text for c in calls) else ""

    def _probe(self, turns: list[Turn], tools: bool) -> str:
        messages = self._messages(turns)
        try:
            return self._template.render(messages, [_tool(_FUNCTION)] if tools else None)
        except RequestError:
            return ""


def _tool(function: Function) -> dict[str, Any]:
    """Some templates fail without a description or parameters."""
    described = {
        "name": function.name,
        "description": function.description or "",
        "parameters": function.parameters or {"type": "object", "properties": {}},
    }
    return {"type": "function", "function": described}


def _message(turn: Turn, content: object) -> dict[str, Any]:
    """Templates ask whether a key is there, so none is there with nothing to say."""
    calls = [
        {"id": c.id, "type": "function", "function": {"name": c.name, "arguments": _arguments(c)}}
        for c in turn.calls
    ]
    optional = {
        "name": turn.name,
        "tool_calls": calls,
        "tool_call_id": turn.call_id,
        "reasoning": turn.reasoning,
        "reasoning_content": turn.reasoning,
    }
    return {"role": turn.role, "content": content} | {k: v for k, v in optional.items() if v}


def _arguments(call: Call) -> dict[str, Any] | str:
    """An object. What a model got wrong stays a text, so that it can be told and try again."""
    try:
        return msgspec.json.decode(call.arguments.strip() or "{}", type=dict[str, Any])
    except (msgspec.DecodeError, RecursionError):
        return call.arguments


def _name_results(turns: list[Turn], notation: Notation) -> list[Turn]:
    """Gives each result its function's name, and every id the form that the template wants."""
    names: dict[str, str] = {}
    named = []
    for turn in turns:
        if turn.calls:
            names |= {call.id: call.name for call in turn.calls}
            calls = [Call(notation.fit_id(c.id), c.name, c.arguments) for c in turn.calls]
            turn = msgspec.structs.replace(turn, calls=calls)
        elif turn.call_id is not None:
            name, call_id = turn.name or names.get(turn.call_id), notation.fit_id(turn.call_id)
            turn = msgspec.structs.replace(turn, name=name, call_id=call_id)
        named.append(turn)
    return named


def _one_call_a_turn(turns: list[Turn]) -> list[Turn]:
    """Moves each call but a turn's first to just before its result."""
    spread: list[Turn] = []
    waiting: dict[str | None, Turn] = {}
    for turn in turns:
        if turn.role != "tool":
            spread += waiting.values()
            waiting = {call.id: Turn("assistant", calls=[call]) for call in turn.calls[1:]}
            turn = msgspec.structs.replace(turn, calls=turn.calls[:1])
        elif turn.call_id in waiting:
            spread.append(waiting.pop(turn.call_id))
        spread.append(turn)
    return [*spread, *waiting.values()]


def _as_text(turns: list[Turn], notation: Notation) -> list[Turn]:
    """Calls become what the assistant said, and each run of results one turn of the user's."""
    written: list[Turn] = []
    results: list[Content] = []
    for turn in turns:
        if turn.role == "tool":
            results.append(join(" ", f"Result of {turn.name or 'the call'}:", turn.content))
            continue
        if results and turn.role == "user":  # some templates insist that roles alternate
            results.append(turn.content)
            continue
        if results:
            written.append(Turn("user", join("\n\n", *results)))
            results = []
        if turn.calls:
            calls = notation.write([(c.name, c.arguments or "{}") for c in turn.calls])
            text = join("\n", turn.content, calls) if turn.content else calls
            turn = msgspec.structs.replace(turn, content=text, calls=[])
        written.append(turn)
    return [*written, Turn("user", join("\n\n", *results))] if results else written

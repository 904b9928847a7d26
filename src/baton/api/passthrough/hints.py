"""Guesses the prompt tokens of a forwarded request, so that the router can find its cached prefix.

A wrong guess only costs a cache hit. No media are fetched or read: the guess stops at the first
media part.
"""

from collections.abc import Callable
from typing import Any

import msgspec

from baton.frontend.admission import ServedModel, check_ids, render_unconstrained, tokenize
from baton.frontend.openai.chat import ChatRequest
from baton.frontend.openai.common import Json
from baton.frontend.openai.responses import ResponsesRequest
from baton.text.conversation import Conversation

Guess = Callable[[ServedModel, Json], list[int]]

_CUT = "BATON_GUESSES_NO_FURTHER"
_TEXTS = ("text", "input_text", "output_text", "reasoning_text", "refusal")
_CHAT_FIELDS = (
    "tools",
    "chat_template_kwargs",
    "reasoning_effort",
    "add_generation_prompt",
    "continue_final_message",
)
_RESPONSE_FIELDS = ("instructions", "tools", "reasoning", "chat_template_kwargs")


def hint(guess: Guess | None, model: ServedModel, fields: Json) -> tuple[int, ...]:
    """The guessed prompt. It is never empty, and leaves room in the context for one token."""
    try:
        ids = guess(model, fields)[: model.max_length - 1] if guess else []
        check_ids(model, ids, "prompt")
    except Exception:  # the fields may hold anything, and only vLLM is to judge them
        ids = []
    return tuple(ids) or (0,)


def of_prompt(model: ServedModel, fields: Json) -> list[int]:
    """For a completion or an embedding. If there are several prompts, uses the first."""
    prompt: Any = fields.get("prompt") or fields.get("input") or fields.get("token_ids")
    if isinstance(prompt, list) and not isinstance(prompt[0], int):
        prompt = prompt[0]
    if not isinstance(prompt, str):
        return msgspec.convert(prompt, list[int])
    special = fields.get("add_special_tokens") is not False
    return tokenize(model, prompt, "prompt", add_special_tokens=special)


def of_chat(model: ServedModel, fields: Json) -> list[int]:
    kept = {name: fields.get(name) for name in _CHAT_FIELDS}
    chat = msgspec.convert(kept | {"messages": _before_media(fields["messages"])}, ChatRequest)
    return _of_conversation(model, chat.as_conversation({}))


def of_response(model: ServedModel, fields: Json) -> list[int]:
    kept, items = {name: fields.get(name) for name in _RESPONSE_FIELDS}, fields["input"]
    kept["input"] = items if isinstance(items, str) else _before_media(items)
    return _of_conversation(model, msgspec.convert(kept, ResponsesRequest).as_conversation({}))


def of_messages(model: ServedModel, fields: Json) -> list[int]:
    """For Anthropic's Messages API, which vLLM converts to a chat."""
    system = fields.get("system") or ""
    system = system if isinstance(system, str) else "".join(block["text"] for block in system)
    messages = [{"role": "system", "content": system}] if system else []
    for message in fields["messages"]:
        messages += _as_chat(message)
    tools = [
        {"function": tool | {"parameters": tool.get("input_schema")}}
        for tool in fields.get("tools") or ()
    ]
    return of_chat(model, fields | {"messages": messages, "tools": tools})


def _as_chat(message: Json) -> list[Json]:
    if isinstance(message["content"], str):
        return [message]
    results, calls, parts, reasoning = [], [], [], ""
    for block in message["content"]:
        match block["type"]:
            case "tool_result":
                content, call = block.get("content") or "", block["tool_use_id"]
                results.append({"role": "tool", "content": content, "tool_call_id": call})
            case "tool_use":
                function = {"name": block["name"], "arguments": block["input"]}
                calls.append({"id": block["id"], "function": function})
            case "thinking":
                reasoning += block["thinking"]
            case _:
                parts.append(block)
    rest = {"role": message["role"], "content": parts, "tool_calls": calls, "reasoning": reasoning}
    return [*results, rest] if parts or calls else results


def _before_media(messages: list[Json]) -> list[Json]:
    """The messages up to the first part that is not text. That part is replaced by `_CUT`."""
    for index, message in enumerate(messages):
        field = "output" if "output" in message else "content"
        parts = message.get(field)
        for count, part in enumerate(parts if isinstance(parts, list) else []):
            if isinstance(part, dict) and part.get("type", "text") not in _TEXTS:
                kept = [*message[field][:count], {"type": "text", "text": _CUT}]
                return [*messages[:index], message | {field: kept}]
    return messages


def _of_conversation(model: ServedModel, conversation: Conversation) -> list[int]:
    rendered = render_unconstrained(model, conversation)
    text = rendered.source.partition(_CUT)[0]
    return tokenize(model, text, "messages", add_special_tokens=rendered.lacks_start)

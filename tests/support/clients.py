"""Calls through the openai SDK that also check the stream against the whole reply."""

from openai.types.chat import ChatCompletion, ChatCompletionChunk
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

from tests.support.server import events

_EVENT = TypeAdapter(ResponseStreamEvent)
CITY = {
    "type": "object",
    "properties": {"city": {"type": "string", "enum": ["Oslo", "Rome"]}},
    "required": ["city"],
}
WEATHER = {"name": "weather", "parameters": CITY}


def user(text):
    return {"role": "user", "content": text}


def chat(server, messages, *, extra=None, **fields):
    fields = {"model": "m", "messages": messages, "temperature": 0, "max_tokens": 48} | fields
    create = server.openai.chat.completions.with_raw_response.create
    raw = create(**fields, extra_body=extra)
    whole = ChatCompletion.model_validate_json(raw.text, strict=True)
    raw = create(**fields, extra_body=extra, stream=True, stream_options={"include_usage": True})
    *chunks, last = [
        ChatCompletionChunk.model_validate(chunk.to_dict(), strict=True) for chunk in raw.parse()
    ]
    assert (last.choices, last.usage.total_tokens) == ([], whole.usage.total_tokens)
    for choice in whole.choices:
        parts = [part for chunk in chunks for part in chunk.choices if part.index == choice.index]
        _assert_joined(parts, choice)
    return whole


def _assert_joined(parts, choice):
    message, deltas = choice.message, [part.delta for part in parts]
    assert [delta.role for delta in deltas] == ["assistant"] + [None] * (len(parts) - 1)
    assert [p.finish_reason for p in parts] == [None] * (len(parts) - 1) + [choice.finish_reason]
    for field in ("content", "reasoning", "reasoning_content"):
        joined = "".join(getattr(delta, field, None) or "" for delta in deltas)
        assert joined == (getattr(message, field, None) or "")
    if choice.logprobs:
        assert [e for part in parts for e in part.logprobs.content] == choice.logprobs.content
    calls = []
    for piece in (piece for delta in deltas for piece in delta.tool_calls or ()):
        if piece.id:
            calls.append([piece.function.name, ""])
        calls[piece.index][1] += piece.function.arguments
    assert calls == [[c.function.name, c.function.arguments] for c in message.tool_calls or ()]


def respond(server, input, *, extra=None, **fields):
    fields = {"model": "m", "input": input, "temperature": 0, "max_output_tokens": 48} | fields
    create = server.openai.responses.with_streaming_response.create
    with create(**fields, extra_body=extra) as raw:
        whole = Response.model_validate_json(raw.read(), strict=True)
    with create(**fields, extra_body=extra, stream=True) as raw:
        said = [
            _EVENT.validate_python(e, strict=True)
            for e in events(map(str.encode, raw.iter_lines()))
        ]
    assert [event.sequence_number for event in said] == list(range(len(said)))
    assert (said[0].type, said[-1].type) == ("response.created", f"response.{whole.status}")
    items = said[-1].response.output
    assert [event.item for event in said if event.type == "response.output_item.done"] == items
    for streamed, item in zip(items, whole.output, strict=True):
        ids = {"id", "call_id"}
        assert streamed.model_dump(exclude=ids) == item.model_dump(exclude=ids)
        deltas = [e.delta for e in said if e.type.endswith(".delta") and e.item_id == streamed.id]
        assert "".join(deltas) == _streamed_text(item)
    return whole


def _streamed_text(item):
    match item.type:
        case "function_call":
            return item.arguments
        case "custom_tool_call":
            return item.input
        case "local_shell_call":
            return ""
    return item.content[0].text

"""/v1/messages, through the anthropic SDK. `ask` holds replies and events to the SDK's types."""

import itertools
import json
from typing import Literal

import anthropic
import pytest
from anthropic.types import ErrorResponse, Message, RawMessageStreamEvent
from pydantic import BaseModel, TypeAdapter

from baton.api.body import MAX_BODY_BYTES
from baton.frontend.anthropic.request import MessagesRequest
from baton.frontend.parsing import convert
from tests.support.clients import CITY, WEATHER, chat, user
from tests.support.server import events

MESSAGES, COUNT = "/v1/messages", "/v1/messages/count_tokens"
EVENT = TypeAdapter(RawMessageStreamEvent)
TOOL = {"name": "weather", "input_schema": CITY, "strict": True}
SEARCH = {"type": "web_search_20250305", "name": "web_search"}
ONE_CALL = {"type": "any", "disable_parallel_tool_use": True}
CALL_WEATHER = ONE_CALL | {"type": "tool", "name": "weather"}
GREEDY = {"temperature": 0}
PAGE_TOKENS = 32


class Place(BaseModel):
    city: Literal["Oslo", "Rome"]


def client(server, key=None):
    key = key or server.key or "none"
    return anthropic.Anthropic(base_url=server.url, api_key=key, max_retries=0)


def text(words):
    return {"type": "text", "text": words}


def assistant(content):
    return {"role": "assistant", "content": content}


def prompt_tokens(reply):
    return reply.usage.input_tokens + reply.usage.cache_read_input_tokens


def ask(server, messages, *, extra=None, **fields):
    """Also checks that the stream helper builds the same reply, and that the count is right."""
    sdk, extra = client(server).messages, GREEDY | (extra or {})
    fields = {"model": "m", "messages": messages, "max_tokens": 8} | fields
    raw = sdk.with_raw_response.create(**fields, extra_body=extra)
    whole = Message.model_validate_json(raw.read(), strict=True)
    with sdk.stream(**fields, extra_body=extra) as stream:
        streamed = stream.get_final_message()
    ids = {"id": True, "usage": True, "content": {"__all__": {"id", "parsed_output"}}}
    assert streamed.model_dump(exclude=ids) == whole.model_dump(exclude=ids)
    assert streamed.usage.output_tokens == whole.usage.output_tokens
    counted = {k: v for k, v in fields.items() if k not in ("max_tokens", "stop_sequences")}
    assert sdk.count_tokens(**counted).input_tokens == prompt_tokens(whole)
    assert prompt_tokens(streamed) == prompt_tokens(whole)
    return whole


def refusal(server, route, body, status=400, **options):
    with server.open(route, body, **options) as response:
        reply = ErrorResponse.model_validate_json(response.read(), strict=True)
        assert response.status == status, reply
        return reply.error


def test_it_answers_as_chat_does(smol_server):
    question = user("What is the capital of France?")
    system = [text("Be brief.") | {"cache_control": {"type": "ephemeral"}}]
    reply = ask(smol_server, [question], system=system, max_tokens=24)
    said = chat(smol_server, [{"role": "system", "content": "Be brief."}, question])
    assert (reply.stop_reason, reply.content[0].text) == (
        "end_turn",
        said.choices[0].message.content,
    )
    assert prompt_tokens(reply) + reply.usage.output_tokens == said.usage.total_tokens


def test_a_prefilled_turn_is_continued_up_to_a_stop_sequence(smol_server):
    messages = [user("Count to ten."), assistant("1, 2, 3,")]
    reply = ask(smol_server, messages, stop_sequences=[", 6"], max_tokens=24)
    assert (reply.stop_reason, reply.stop_sequence) == ("stop_sequence", ", 6")
    assert reply.content[0].text == " 4, 5"


def test_every_kind_of_block_is_the_conversation_that_chat_would_have(server):
    document = {"type": "document", "title": "T", "source": {"type": "text", "data": "D"}}
    use = {"type": "tool_use", "name": "weather", "input": {"city": "Oslo"}}
    hosted = [
        {"type": "redacted_thinking", "data": "x"},
        {"type": "server_tool_use", "id": "s", "name": "web_fetch", "input": {}},
        {"type": "web_fetch_tool_result", "tool_use_id": "s", "content": {"type": "x"}},
    ]
    results = [
        {"type": "tool_result", "tool_use_id": "a", "content": [text("Snow")]},
        {"type": "tool_result", "tool_use_id": "b", "content": "Offline", "is_error": True},
    ]
    messages = [
        user([document, text("Hi")]),
        {"role": "system", "content": "For a while.", "clear_at": "next_user_message"},
        assistant([*hosted, text("Wait."), use | {"id": "a"}, use | {"id": "b"}]),
        user([*results, text("So?")]),
        {"role": "system", "content": "Be brief."},
    ]
    system = [text("x-anthropic-billing-header: cc_version=2; cch=1a2b3;"), text("A."), text("B.")]
    reply = ask(server, messages, system=system, tools=[SEARCH, TOOL | {"strict": False}])
    function = {"name": "weather", "arguments": '{"city": "Oslo"}'}
    same = [
        {"role": "system", "content": "A.\n\nB."},
        user("T\nD\nHi"),
        assistant("Wait.") | {"tool_calls": [{"id": id, "function": function} for id in "ab"]},
        {"role": "tool", "tool_call_id": "a", "content": "Snow"},
        {"role": "tool", "tool_call_id": "b", "content": "Error: Offline"},
        user("So?"),
        {"role": "system", "content": "Be brief."},
    ]
    said = chat(server, same, tools=[{"type": "function", "function": WEATHER}], max_tokens=8)
    assert prompt_tokens(reply) == said.usage.prompt_tokens
    assert reply.content[0].text == said.choices[0].message.content


def test_a_message_s_thinking_blocks_are_one_reasoning():
    thoughts = [{"type": "thinking", "thinking": part} for part in ("One, ", "two.")]
    request = convert({"messages": [assistant(thoughts), user("So?")]}, MessagesRequest)
    assert [turn.reasoning for turn in request.as_conversation({}).turns] == ["One, two.", None]


@pytest.mark.parametrize("eager", [False, True])
def test_a_chosen_tool_is_called_and_its_events_have_the_sdks_types(server, eager):
    tools = [TOOL | {"eager_input_streaming": eager}, TOOL | {"name": "other"}, SEARCH]
    fields = {"tools": tools, "tool_choice": CALL_WEATHER}
    fields |= {"messages": [user("Hi")], "max_tokens": 80}
    reply = ask(server, **fields)
    [call] = reply.content
    assert (reply.stop_reason, call.name) == ("tool_use", "weather")
    Place.model_validate(call.input)
    with server.open(MESSAGES, fields | GREEDY | {"stream": True}) as response:
        said = [EVENT.validate_python(event, strict=True) for event in events(response)]
    blocks = [f"content_block_{kind}" for kind in ("start", "delta", "stop")]
    order = [kind for kind, _ in itertools.groupby(event.type for event in said)]
    assert order == ["message_start", *blocks, "message_delta", "message_stop"]
    assert (
        said[0].message.usage.cache_read_input_tokens == said[-2].usage.cache_read_input_tokens > 0
    )
    pieces = [event.delta.partial_json for event in said[2:-3] if event.delta.partial_json]
    assert (json.loads("".join(pieces)), len(pieces) > 1) == (call.input, eager)


def test_the_input_of_a_broken_call_is_still_an_object(server):
    fields = {"tools": [TOOL], "tool_choice": ONE_CALL, "stop_sequences": ["Oslo", "Rome"]}
    [call] = ask(server, [user("Hi")], max_tokens=80, **fields).content
    assert "".join(call.input["INVALID_JSON"].split()) == '{"city":"'


def test_with_no_tool_chosen_none_is_offered(server):
    reply = ask(server, [user("Hi")], tools=[TOOL], tool_choice={"type": "none"})
    assert reply.content == ask(server, [user("Hi")]).content


@pytest.mark.parametrize("stream", [False, True])
def test_each_turn_of_the_sdks_tool_loop_computes_only_its_new_tokens(server, stream):
    cities = []

    @anthropic.beta_tool
    def weather(city: Literal["Oslo", "Rome"]) -> str:
        """The weather in a city."""
        cities.append(city)
        return f"Report {len(cities)}: " + "snow and then rain, " * 20

    runner = client(server).beta.messages.tool_runner(
        model="m",
        system=f"You are an agent. Streaming is {stream}. " * 20,
        messages=[user("Hi")],
        tools=[weather],
        tool_choice=ONE_CALL,
        max_tokens=80,
        max_iterations=10,
        stream=stream,
        extra_body=GREEDY,
    )
    replies = [turn.get_final_message() if stream else turn for turn in runner]
    assert len(replies) == 10
    assert cities[:9] == [reply.content[0].input["city"] for reply in replies[:9]]
    for before, reply in itertools.pairwise(replies):
        legs = server.legs({"id": reply.id})
        assert [leg["stage"] for leg in legs] == ["prefill", "decode"]
        computed = sum(leg["computed_prompt_tokens"] for leg in legs)
        new = prompt_tokens(reply) - prompt_tokens(before)
        assert max(computed, reply.usage.input_tokens) <= new + 2 * PAGE_TOKENS


def test_loading_a_deferred_tool_keeps_the_cached_prefix(server):
    finder = {"name": "find", "description": "Loads a tool. " * 30}
    deferred = TOOL | {"defer_loading": True}
    messages = [user("Is it cold? " * 40)]
    before = ask(server, messages, tools=[finder])
    assert prompt_tokens(ask(server, messages, tools=[deferred, finder])) == prompt_tokens(before)
    hosted = {"type": "tool_search_tool_bm25_20251119", "name": "tool_search_tool_bm25"}
    listed = ask(server, messages, tools=[deferred, finder, hosted])
    assert prompt_tokens(listed) > prompt_tokens(before)

    reference = {"type": "tool_reference", "tool_name": "weather"}
    messages += [
        assistant([{"type": "tool_use", "id": "1", "name": "find", "input": {}}]),
        user([{"type": "tool_result", "tool_use_id": "1", "content": [reference]}]),
    ]
    body = {"messages": messages, "tools": [deferred, finder], "max_tokens": 80}
    after = server.call(MESSAGES, body | GREEDY | {"tool_choice": CALL_WEATHER})
    assert after["usage"]["cache_read_input_tokens"] >= prompt_tokens(before) - 2 * PAGE_TOKENS
    assert after["content"][0]["name"] == "weather"
    turn = convert(body, MessagesRequest).as_conversation({}).turns[-1]
    assert json.dumps(CITY) in turn.content


def test_a_limit_of_zero_warms_the_cache(server):
    fields = {"model": "m", "messages": [user("Keep this warm. " * 40)]}
    warmed = client(server).messages.create(**fields, max_tokens=0)
    assert (warmed.content, warmed.stop_reason, warmed.usage.output_tokens) == ([], "max_tokens", 0)
    assert warmed.usage.cache_read_input_tokens == 0
    assert client(server).messages.create(**fields, max_tokens=1).usage.input_tokens <= PAGE_TOKENS


def test_the_sdk_parses_an_answer_whole_and_streamed(server):
    fields = {"model": "m", "messages": [user("Hi")], "max_tokens": 48, "extra_body": GREEDY}
    parsed = client(server).messages.parse(**fields, output_format=Place).parsed_output
    assert isinstance(parsed, Place)
    with client(server).messages.stream(**fields, output_format=Place) as stream:
        assert stream.get_final_message().parsed_output == parsed


def test_thinking_is_a_block_that_may_be_sent_back_even_if_omitted(llama_server):
    word, closer = map(llama_server.token, ["the", "</think>"])
    extra = {"logit_bias": {word: 100, closer: 85}, "frequency_penalty": 2}
    extra |= {"structured_outputs": {"choice": ["yes"]}}
    shown, omitted = (
        ask(llama_server, [user("Hi")], thinking=thinking, max_tokens=48, extra=extra)
        for thinking in (
            {"type": "enabled", "budget_tokens": 1024},
            {"type": "adaptive", "display": "omitted"},
        )
    )
    thought, answer = shown.content
    assert (set(thought.thinking.split()), answer.text) == ({"the"}, "yes")
    assert shown.usage.output_tokens_details.thinking_tokens == len(thought.thinking.split())
    assert (omitted.content[0].thinking, omitted.content[1]) == ("", answer)
    for reply in shown, omitted:
        body = {"messages": [user("Hi"), assistant(reply.to_dict()["content"]), user("So?")]}
        turn = convert(body, MessagesRequest).as_conversation({}).turns[1]
        assert (turn.reasoning, turn.content) == (thought.thinking, "yes")


def test_a_full_context_is_told_from_the_limit(llama_server):
    body = {"messages": [user("the " * 700)], "ignore_eos": True, "max_tokens": 32000}
    assert llama_server.call(MESSAGES, body)["stop_reason"] == "model_context_window_exceeded"
    assert llama_server.call(MESSAGES, body | {"max_tokens": 2})["stop_reason"] == "max_tokens"
    error = refusal(llama_server, MESSAGES, {"messages": [user("the " * 800)]})
    assert error.message.startswith("prompt is too long")


def test_an_aborted_stream_has_no_stop_reason(server):
    fields = {"model": "m", "messages": [user("Hi")], "max_tokens": 30000}
    with client(server).messages.stream(**fields, extra_body={"ignore_eos": True}) as stream:
        server.call(f"/cluster/requests/{next(stream).message.id}", method="DELETE")
        assert stream.get_final_message().stop_reason is None


def source(kind, **fields):
    return {"messages": [user([{"type": kind, "source": fields}])]}


@pytest.mark.parametrize("route", [MESSAGES, COUNT])
@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"messages": []}, "messages"),
        ({"messages": [user([{"type": "text"}])]}, "messages[0].content[0].text is required"),
        ({"messages": [user([{"type": "tool_use"}])]}, "user message cannot have a tool_use"),
        ({"messages": [user([{"type": "container_upload"}])]}, "'container_upload'"),
        (source("image", type="base64", data="AAAA"), "takes only text"),
        (source("image", type="file", file_id="f"), "content[0].source is not supported"),
        (source("document", type="base64", data="AAAA"), "send a document's text"),
        ({"tools": [{"input_schema": CITY}]}, "tools[0].name is required"),
        ({"tools": [SEARCH], "tool_choice": {"type": "any"}}, "cannot run"),
        ({"tools": [TOOL, SEARCH], "tool_choice": SEARCH | {"type": "tool"}}, "cannot run"),
    ],
)
def test_bad_input_is_named(server, route, fields, words):
    error = refusal(server, route, {"messages": [user("Hi")]} | fields)
    assert (error.type, words in error.message) == ("invalid_request_error", True), error


def test_every_error_on_these_routes_has_anthropics_shape(server, llama_server):
    body = {"messages": [user("Hi")], "max_tokens": 1}
    with pytest.raises(anthropic.AuthenticationError) as raised:
        client(llama_server, "wrong").messages.create(model="m", **body)
    assert ErrorResponse(**raised.value.body).error.type == "authentication_error"
    both = {"Authorization": "Bearer other", "x-api-key": llama_server.key}
    assert llama_server.call(MESSAGES, body, headers=both)["type"] == "message"
    elsewhere = {"Origin": "http://localhost:3001"}
    assert refusal(server, MESSAGES, body, 403, headers=elsewhere).type == "permission_error"
    assert refusal(server, COUNT, body | {"model": "x"}, 404).type == "not_found_error"
    assert refusal(server, f"{MESSAGES}/batches", body, 404).type == "not_found_error"
    for sent, status in [(b"{", 400), (None, 405), (b" " * (MAX_BODY_BYTES + 1), 413)]:
        assert refusal(server, MESSAGES, sent, status).type == "invalid_request_error"

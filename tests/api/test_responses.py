"""/v1/responses, through the openai SDK. `respond` holds replies and events to the SDK's types."""

from typing import Literal

import openai
import pytest
from pydantic import BaseModel

from tests.support.clients import WEATHER, chat, respond, user

TOOLS = [{"type": "function", "strict": True, **WEATHER}]


class Place(BaseModel):
    city: Literal["Oslo", "Rome"]


def test_it_answers_as_chat_does(smol_server):
    question, system = "What is the capital of France?", "Be brief."
    fields = {"include": ["message.output_text.logprobs"], "top_logprobs": 2, "store": True}
    reply = respond(smol_server, question, instructions=system, metadata={"a": "b"}, **fields)
    messages = [{"role": "system", "content": system}, user(question)]
    said = chat(smol_server, messages, logprobs=True, top_logprobs=2)
    assert (reply.status, reply.output_text) == ("completed", said.choices[0].message.content)
    assert (reply.usage.total_tokens, reply.store) == (said.usage.total_tokens, True)
    scores = [entry.to_dict() for entry in said.choices[0].logprobs.content[:-1]]  # without EOS
    assert [entry.to_dict() for entry in reply.output[0].content[0].logprobs] == scores


def test_an_answer_that_is_cut_off_is_incomplete(server):
    reply = respond(server, [user([{"type": "input_text", "text": "Hi"}])], max_output_tokens=2)
    assert (reply.status, reply.output[0].status) == ("incomplete", "incomplete")
    assert (reply.incomplete_details.reason, reply.usage.output_tokens) == ("max_output_tokens", 2)


def test_the_sdk_parses_an_answer_whole_and_streamed(server):
    fields = {"model": "m", "input": "Hi", "temperature": 0, "text_format": Place}
    parsed = server.openai.responses.parse(**fields).output_parsed
    assert isinstance(parsed, Place)
    with server.openai.responses.stream(**fields) as stream:
        assert stream.get_final_response().output_parsed == parsed


@pytest.mark.parametrize("choice", ["required", {"type": "function", "name": "weather"}], ids=str)
def test_a_tool_loop_is_the_conversation_that_chat_would_have(server, choice):
    fields = {"tools": TOOLS, "parallel_tool_calls": False, "max_output_tokens": 80}
    asked = respond(server, "Hi", tool_choice=choice, **fields)
    [call] = asked.output
    assert (call.name, asked.to_dict()["tool_choice"]) == ("weather", choice)
    Place.model_validate_json(call.arguments)
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "Snow"}
    told = respond(server, [user("Hi"), call, result], max_output_tokens=4)
    function = {"name": call.name, "arguments": call.arguments}
    messages = [
        user("Hi"),
        {"role": "assistant", "tool_calls": [{"id": call.call_id, "function": function}]},
        {"role": "tool", "tool_call_id": call.call_id, "content": "Snow"},
    ]
    assert told.output_text == chat(server, messages, max_tokens=4).choices[0].message.content


def test_the_sdk_parses_a_streamed_call(server):
    tools = [openai.pydantic_function_tool(Place)]
    fields = {"tool_choice": "required", "parallel_tool_calls": False, "temperature": 0}
    with server.openai.responses.stream(model="m", input="Hi", tools=tools, **fields) as stream:
        [call] = stream.get_final_response().output
    assert isinstance(call.parsed_arguments, Place)


def test_reasoning_is_an_item_that_may_be_sent_back(llama_server):
    word, closer = map(llama_server.token, ["the", "</think>"])
    extra = {"logit_bias": {word: 100, closer: 85}, "frequency_penalty": 2}
    extra |= {"structured_outputs": {"choice": ["yes"]}}
    reply = respond(llama_server, "Hi", reasoning={"effort": "low"}, extra=extra)
    words = reply.output[0].content[0].text.split()
    assert ([item.type for item in reply.output], set(words)) == (["reasoning", "message"], {"the"})
    assert reply.usage.output_tokens_details.reasoning_tokens == len(words)
    plain = [user("Hi"), {"role": "assistant", "content": "yes"}, user("So?")]
    again = respond(llama_server, [user("Hi"), *reply.output, user("So?")], max_output_tokens=3)
    assert again.output_text == chat(llama_server, plain, max_tokens=3).choices[0].message.content
    chained = respond(llama_server, "So?", previous_response_id=reply.id, max_output_tokens=3)
    assert chained.output_text == again.output_text


def test_an_aborted_stream_ends_as_cancelled(server):
    stream = server.openai.responses.create(
        model="m", input="Hi", stream=True, extra_body={"ignore_eos": True}
    )
    server.call(f"/cluster/requests/{next(stream).response.id}", method="DELETE")
    *_, last = stream
    assert (last.type, last.response.status) == ("response.incomplete", "cancelled")


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("previous_response_id", "resp_1"),
        ("conversation", "conv_1"),
        ("prompt", {"id": "p"}),
        ("tool_choice", {"type": "web_search"}),
        ("input", [user([{"type": "input_image", "image_url": "data:,"}])]),
    ],
)
def test_what_the_server_lacks_is_refused_by_name(server, field, value):
    with pytest.raises(openai.BadRequestError) as refused:
        server.openai.responses.create(**{"model": "m", "input": "Hi", field: value})
    assert refused.value.param.startswith(field)

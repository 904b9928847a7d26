"""Stored responses on one server, through the SDKs."""

import agents
import openai
import pytest
from openai.types.responses import Response, ResponseItemList

from tests.support.clients import WEATHER, user
from tests.support.server import paused
from tests.support.tools import eventually

SHORT = {"model": "m", "temperature": 0, "max_output_tokens": 6}
LONG = {"model": "m", "input": "Hi", "extra_body": {"ignore_eos": True, "seed": 1}}


@pytest.fixture
def responses(server):
    return server.openai.responses


def dumped(events):
    return [event.to_dict() for event in events]


def ended(responses, id):
    return eventually(lambda: (now := responses.retrieve(id)).status != "in_progress" and now)


def test_a_chain_is_the_whole_conversation_without_the_old_instructions(responses):
    tools = {"tools": [{"type": "function", "strict": True, **WEATHER}], "tool_choice": "required"}
    tools |= {"parallel_tool_calls": False, "max_output_tokens": 80}
    first = responses.create(input="Hi", instructions="Be long.", **SHORT)
    *_, last = responses.create(
        input="And?", previous_response_id=first.id, stream=True, **SHORT | tools
    )
    [call] = last.response.output
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "Snow"}
    third = responses.create(input=[result], previous_response_id=last.response.id, **SHORT)
    assert (third.previous_response_id, third.store) == (last.response.id, True)
    assert responses.retrieve(third.id) == third

    whole = [user("Hi"), *first.output, user("And?"), call, result]
    named = [{"type": "item_reference", "id": i.id} if hasattr(i, "id") else i for i in whole]
    for items in (whole, named):
        again = responses.create(input=items, store=False, **SHORT)
        assert again.output_text == third.output_text
        assert again.usage.input_tokens == third.usage.input_tokens

    listed = list(responses.input_items.list(third.id, order="asc", limit=2))
    assert [item.type for item in listed] == ["message"] * 3 + [call.type, result["type"]]
    assert list(responses.input_items.list(third.id)) == listed[::-1]
    page = responses.input_items.with_raw_response.list(third.id).http_response
    ResponseItemList.model_validate(page.json())

    with pytest.raises(openai.BadRequestError) as refused:
        responses.create(input=[{"role": "user"}], previous_response_id=first.id, **SHORT)
    assert refused.value.param == "input[0].content"
    responses.delete(first.id)
    with pytest.raises(openai.BadRequestError, match=first.id) as refused:
        responses.create(input="So?", previous_response_id=third.id, **SHORT)
    assert refused.value.code == "previous_response_not_found"


async def test_an_agent_sends_only_what_is_new(server):
    agent = agents.Agent("Guide", model="m", model_settings=agents.ModelSettings(0, max_tokens=80))
    agent.model_settings.extra_body = {"structured_outputs": {"choice": ["yes"]}}
    async with openai.AsyncOpenAI(**server.client_options) as client:
        provider = agents.OpenAIProvider(openai_client=client)
        config = agents.RunConfig(model_provider=provider, tracing_disabled=True)
        first = await agents.Runner.run(agent, "Hi", run_config=config)
        second = await agents.Runner.run(
            agent, "So?", previous_response_id=first.last_response_id, run_config=config
        )
    items = server.openai.responses.input_items.list(second.last_response_id, order="asc")
    assert [item.content[0].text for item in items] == ["Hi", "yes", "So?"]


@pytest.mark.parametrize("stream", [False, True])
def test_store_false_keeps_nothing(responses, stream):
    reply = responses.create(input="Hi", store=False, stream=stream, **SHORT)
    reply = list(reply)[-1].response if stream else reply
    assert reply.store is False
    with pytest.raises(openai.NotFoundError):
        responses.retrieve(reply.id)


def test_a_background_response_can_be_polled_and_streamed(responses):
    begun = responses.create(background=True, max_output_tokens=40, **LONG)
    assert (begun.status, begun.background) == ("in_progress", True)
    events = dumped(responses.retrieve(begun.id, stream=True))
    done = Response.model_validate(responses.retrieve(begun.id).to_dict())
    assert done.output_text == responses.create(max_output_tokens=40, **LONG).output_text
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    assert events[-1]["response"] == done.to_dict()
    for after in (0, 7, len(events) - 1, 9999):
        rest = responses.retrieve(begun.id, stream=True, starting_after=after)
        assert dumped(rest) == events[after + 1 :]
    with responses.stream(response_id=begun.id, starting_after=7) as stream:
        assert next(stream).sequence_number == 8
    assert responses.cancel(begun.id).status == done.status


def test_a_stream_stops_when_it_is_closed_and_goes_on_when_it_is_read(server, responses):
    with responses.create(stream=True, max_output_tokens=900, **LONG) as stream:
        events = dumped(next(stream) for _ in range(8))
    id = events[0]["response"]["id"]
    assert ended(responses, id).status == "incomplete"
    server.wait_idle()
    events += dumped(responses.retrieve(id, stream=True, starting_after=7))
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    text = "".join(event.get("delta", "") for event in events)
    assert text == responses.create(max_output_tokens=900, **LONG).output_text
    assert text == responses.retrieve(id).output_text


def test_cancel_and_delete_stop_the_work(server, responses):
    first, second = server.workers()
    with paused(first), paused(second):
        cancelled, deleted = (responses.create(background=True, **LONG).id for _ in range(2))
        with pytest.raises(openai.BadRequestError, match="has not finished"):
            responses.create(previous_response_id=cancelled, **LONG)
        stream = responses.retrieve(cancelled, stream=True)
        assert responses.cancel(cancelled).status == "cancelled"
        assert list(stream)[-1].response == responses.cancel(cancelled)
        stream = responses.retrieve(deleted, stream=True)
        next(stream)
        responses.delete(deleted)
        assert "deleted" in list(stream)[-1].response.error.message
    with pytest.raises(openai.NotFoundError):
        responses.delete(deleted)
    server.wait_idle()


def test_bad_calls_name_their_cause(server, responses):
    path = f"/v1/responses/{responses.create(input='Hi', **SHORT).id}"
    for query in ("?stream=true", "?stream=2", "/input_items?limit=0", "/input_items?order=up"):
        assert server.refusal(path + query, None)["param"] in query
    assert "background" in server.refusal(f"{path}/cancel", {})["message"]
    server.refusal("/v1/responses/a.%3E", None, 404)
    body = {"input": [{"type": "item_reference", "id": "msg_1"}]}
    assert server.refusal("/v1/responses", body, 404)["param"] == "input[0].id"
    body = {"input": "Hi", "background": True, "store": False}
    assert server.refusal("/v1/responses", body)["param"] == "store"

"""The OpenAI Agents SDK and LangChain."""

from typing import Literal

import agents
import openai
import pytest
from langchain_core.tools import tool
from langchain_openai import ChatOpenAI, OpenAIEmbeddings
from pydantic import BaseModel

City = Literal["Oslo", "Rome"]


class Place(BaseModel):
    """A city."""

    city: City


@pytest.mark.parametrize("streamed", [False, True], ids=["whole", "streamed"])
@pytest.mark.parametrize("responses", [True, False], ids=["responses", "chat"])
async def test_an_agent_calls_a_tool_and_gives_a_typed_answer(server, responses, streamed):
    asked = []

    @agents.function_tool
    def weather(city: City) -> str:
        """The weather in a city."""
        asked.append(city)
        return "Snow"

    # The SDK stops requiring a call after the first. The bias then rules out another.
    opener = server.token("{")
    settings = agents.ModelSettings(
        temperature=0,
        tool_choice="required",
        parallel_tool_calls=False,
        extra_body={"logit_bias": {opener: 100}},
    )
    agent = agents.Agent(
        name="Guide",
        instructions="Be brief.",
        model="m",
        model_settings=settings,
        tools=[weather],
        output_type=Place,
    )
    async with openai.AsyncOpenAI(**server.client_options) as client:
        provider = agents.OpenAIProvider(openai_client=client, use_responses=responses)
        config = agents.RunConfig(model_provider=provider, tracing_disabled=True)
        if streamed:
            result = agents.Runner.run_streamed(agent, "Hi", run_config=config)
            assert "raw_response_event" in [event.type async for event in result.stream_events()]
        else:
            result = await agents.Runner.run(agent, "Hi", run_config=config)
    assert len(asked) == 1
    assert isinstance(result.final_output, Place)
    kinds = ["tool_call_item", "tool_call_output_item", "message_output_item"]
    assert [item.type for item in result.new_items] == kinds


@pytest.fixture(params=[False, True], ids=["chat", "responses"])
def model_of(request):
    return lambda server, **fields: ChatOpenAI(
        model="m", temperature=0, use_responses_api=request.param, **server.client_options, **fields
    )


def test_langchain_invokes_and_streams(smol_server, model_of):
    model, question = model_of(smol_server, stream_usage=True), "What is the capital of France?"
    whole, (first, *rest) = model.invoke(question), model.stream(question)
    joined = sum(rest, first)
    assert whole.text == joined.text == "The capital of France is Paris."
    assert whole.usage_metadata["total_tokens"] == joined.usage_metadata["total_tokens"]


def test_langchain_runs_a_tool_loop(server, model_of):
    @tool
    def weather(city: City) -> str:
        """The weather in a city."""
        return "Snow"

    bound = model_of(server).bind_tools([weather], tool_choice="any", parallel_tool_calls=False)
    asked, (first, *rest) = bound.invoke("Hi"), bound.stream("Hi")
    [call], [streamed] = asked.tool_calls, sum(rest, first).tool_calls
    assert (call["name"], call["args"]) == ("weather", streamed["args"])
    told = model_of(server, max_tokens=3).invoke(["Hi", asked, weather.invoke(call)])
    assert told.usage_metadata["output_tokens"] == 3


@pytest.mark.parametrize("method", ["json_schema", "function_calling"])
def test_langchain_gets_structured_output(server, model_of, method):
    model = model_of(server).with_structured_output(Place, method=method)
    assert isinstance(model.invoke("Hi"), Place)


def test_langchain_embeds(server):
    # With the check on, it would send the ids of OpenAI's own tokeniser.
    model = OpenAIEmbeddings(model="m", check_embedding_ctx_length=False, **server.client_options)
    expected = server.call("/v1/embeddings", {"input": "Hi"})["data"][0]["embedding"]
    assert model.embed_query("Hi") == expected

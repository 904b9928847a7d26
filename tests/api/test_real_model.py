"""A real model behind the official client, split as `make serve` splits it."""

import subprocess

import pytest

from tests.support.server import BATON

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]


@pytest.fixture
def server(smol_server):
    return smol_server


def complete(server, prompt, **fields):
    """The unstreamed reply, once it is seen to equal the streamed one."""
    fields = {"model": "m", "prompt": prompt, "temperature": 0, "logprobs": 2} | fields
    create = server.openai.completions.create
    whole = create(**fields)
    *chunks, last = create(**fields, stream=True, stream_options={"include_usage": True})
    [choice], parts = whole.choices, [chunk.choices[0] for chunk in chunks]
    assert "".join(part.text for part in parts) == choice.text
    assert [p.finish_reason for p in parts] == [None] * (len(parts) - 1) + [choice.finish_reason]
    for field, values in choice.logprobs:
        assert [value for part in parts for value in getattr(part.logprobs, field)] == values
        assert len(values) == whole.usage.completion_tokens
    assert (last.choices, last.usage.total_tokens) == ([], whole.usage.total_tokens)
    return whole


def test_chat_streams_a_sensible_answer_from_two_workers(server):
    server.call("/reset_prefix_cache", {})
    create = server.openai.chat.completions.create
    chunks = list(create(model="m", messages=QUESTION, temperature=0, stream=True))
    text = "".join(chunk.choices[0].delta.content for chunk in chunks)
    assert text == "The capital of France is Paris."
    assert chunks[0].choices[0].delta.role == "assistant"
    prefill, decode = server.legs({"id": chunks[0].id})
    assert prefill["worker"] != decode["worker"]
    assert decode["ended_ms"] >= decode["first_token_ms"] >= prefill["first_token_ms"]

    whole = create(model="m", messages=QUESTION, temperature=0)
    assert (whole.choices[0].message.content, whole.choices[0].finish_reason) == (text, "stop")
    assert decode["fetched_tokens"] == whole.usage.prompt_tokens
    assert decode["computed_prompt_tokens"] == 0
    assert whole.usage.prompt_tokens_details.cached_tokens == 32


def test_ignore_eos_runs_to_the_limit(server):
    reply = server.openai.chat.completions.create(
        model="m",
        messages=QUESTION,
        temperature=0,
        max_completion_tokens=12,
        extra_body={"ignore_eos": True},
    )
    assert (reply.usage.completion_tokens, reply.choices[0].finish_reason) == (12, "length")


def test_a_stop_string_across_tokens_ends_text_usage_and_logprobs(server):
    full = complete(server, "1, 2, 3,", max_tokens=12).choices[0]
    assert full.text == " 4, 5, 6, 7,"
    assert full.logprobs.text_offset == list(range(12))
    stopped = complete(server, "1, 2, 3,", max_tokens=12, stop=["never", "5, 6"])
    assert (stopped.choices[0].text, stopped.choices[0].finish_reason) == (" 4, ", "stop")
    assert stopped.choices[0].logprobs.token_logprobs == full.logprobs.token_logprobs[:8]


def test_the_start_of_a_stop_string_is_flushed_at_the_end(server):
    assert complete(server, "1, 2, 3,", max_tokens=3, stop="4,x").choices[0].text == " 4,"


def test_characters_that_span_tokens_arrive_whole(server):
    prompt = "猫" + " 猫" * 5  # three tokens each
    assert complete(server, prompt, max_tokens=6).choices[0].text == " 猫 猫"
    assert complete(server, prompt, max_tokens=5).choices[0].text == " 猫 \N{REPLACEMENT CHARACTER}"


@pytest.mark.parametrize("fields", [{"max_tokens": 1}, {"stop": "Paris"}], ids=str)
def test_the_first_token_may_end_the_answer(server, fields):
    assert complete(server, "The capital of France is", **fields).usage.completion_tokens == 1
    server.wait_idle()


def test_baton_chat_keeps_the_conversation(server):
    command = [*BATON, "chat", "--url", server.url, "--temperature", "0", "--max-tokens", "20"]
    turns = "My name is Ada.\nWhat is my name?\n"
    assert "Ada" in subprocess.check_output(command, input=turns, text=True).splitlines()[-1]
    refused = subprocess.run([*command[:-1], "-3", "Hi"], capture_output=True, text=True)
    assert (refused.returncode, "max_tokens: Expected" in refused.stderr) == (1, True)

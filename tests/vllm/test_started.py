"""A prefill server and a decode server that Baton starts. The last test kills one."""

import itertools
import json
import os
import signal

import psutil
import pytest

from tests.support.server import SPLIT, events
from tests.support.tools import PROSE, SMOL, eventually

GREEDY = {"temperature": 0, "return_token_ids": True}


@pytest.fixture(scope="module")
def pair(vllm, smol):
    with vllm.serve(SMOL, *SPLIT) as server:
        yield server
        family = psutil.Process(server.process.pid).children(recursive=True)
    assert not [p for p in psutil.wait_procs(family, 5)[1] if p.status() != psutil.STATUS_ZOMBIE]


def stream(server, prompt, **fields):
    body = {"prompt": prompt, "stream": True, "ignore_eos": True, **GREEDY, **fields}
    return server.open("/v1/completions", body)


def ids(chunks):
    return [token for chunk in chunks for token in chunk["choices"][0]["token_ids"]]


def test_the_workers_are_the_servers(pair):
    workers = pair.workers()
    assert [(w["role"], w["backend"]) for w in workers] == [("prefill", "vllm"), ("decode", "vllm")]
    for worker in workers:
        words = psutil.Process(worker["pid"]).cmdline()
        assert worker["url"] == f"http://127.0.0.1:{words[words.index('--port') + 1]}"
        assert worker["pages"]["total"] >= 2048 / 32


def test_a_prompt_is_read_on_one_server_and_answered_on_the_other(pair, vllm):
    first, second = pair.workers()
    reply = pair.complete(PROSE * 2, max_tokens=8, **GREEDY)
    length = reply["usage"]["prompt_tokens"]
    prefill, decode = pair.legs(reply)
    assert (prefill["worker"], prefill["computed_prompt_tokens"]) == (first["id"], length)
    assert (decode["worker"], decode["fetched_tokens"]) == (second["id"], length)
    assert (prefill["output_tokens"], decode["output_tokens"]) == (0, 8)
    assert "Alice was beginning" in reply["choices"][0]["text"]
    if vllm.is_real:
        page_bytes = 30 * 2 * 3 * 64 * 4
        assert vllm.metric(second, "nixl_bytes_transferred_sum") >= length * page_bytes
        assert vllm.metric(second, "nixl_num_failed_transfers_total") == 0
        assert vllm.metric(second, "external_prefix_cache_hits_total") == length

    again = pair.complete(PROSE * 2 + " Alice", max_tokens=2, **GREEDY)
    cached = again["usage"]["prompt_tokens_details"]["cached_tokens"]
    assert cached == length // 128 * 128
    assert pair.legs(again)[1]["fetched_tokens"] == length + 1 - cached


def test_a_reset_empties_the_caches(pair):
    pair.complete(PROSE + " Reset.", max_tokens=2, **GREEDY)
    eventually(lambda: all(w["pages"]["cached"] for w in pair.workers()))
    pair.wait_idle()
    assert pair.call("/reset_prefix_cache", b"") == {"success": True}
    eventually(lambda: not any(w["pages"]["cached"] for w in pair.workers()))


def test_a_chat_ends_at_the_models_own_stop(pair):
    messages = [{"role": "user", "content": "What is the capital of France?"}]
    reply = pair.openai.chat.completions.create(
        model="m", messages=messages, temperature=0, logprobs=True, top_logprobs=2
    )
    [choice] = reply.choices
    assert "Paris" in choice.message.content
    assert choice.finish_reason == "stop"
    for each in choice.logprobs.content:
        assert (each.token, each.logprob) == (
            each.top_logprobs[0].token,
            each.top_logprobs[0].logprob,
        )
        assert len(each.top_logprobs) == 2


def test_prompt_logprobs_come_from_one_server(pair):
    reply = pair.complete("One, two, three,", max_tokens=2, echo=True, logprobs=1, **GREEDY)
    scores = reply["choices"][0]["logprobs"]["token_logprobs"]
    assert scores[0] is None
    assert len(scores) == reply["usage"]["total_tokens"]
    assert [leg["stage"] for leg in pair.legs(reply)] == ["both"]


def test_seeded_choices_differ(pair):
    reply = pair.complete("A tale:", max_tokens=12, n=2, seed=7, temperature=1.5)
    assert len({choice["text"] for choice in reply["choices"]}) == 2


def test_schemas_and_tools_are_enforced(pair):
    schema = {"properties": {"city": {"enum": ["Oslo", "Rome"]}}, "required": ["city"]}
    schema |= {"type": "object", "additionalProperties": False}
    asked = {"messages": [{"role": "user", "content": "Name a city."}], "temperature": 0}
    shape = {"type": "json_schema", "json_schema": {"name": "city", "schema": schema}}
    tools = [{"type": "function", "function": {"name": "visit", "parameters": schema}}]

    def message(**fields):
        return pair.call("/v1/chat/completions", asked | fields)["choices"][0]["message"]

    assert json.loads(message(response_format=shape)["content"])["city"] in ("Oslo", "Rome")
    one = {"tools": tools, "parallel_tool_calls": False}
    [call] = message(**one, tool_choice="required")["tool_calls"]
    assert json.loads(call["function"]["arguments"]).keys() == {"city"}
    either = message(**one, structured_outputs={"choice": ["north", "south"]})
    assert either["content"] in ("north", "south") or either["tool_calls"]


def test_what_vllm_cannot_do_is_refused_by_name(pair):
    assert "--passthrough" in pair.refusal("/v1/embeddings", {"input": "a"})["message"]
    many = {"prompt": "a", "min_tokens": 1, "max_tokens": 1, "stop_token_ids": list(range(200))}
    assert "stop_token_ids" in pair.refusal("/v1/completions", many)["message"]
    assert "--profiler-config" in pair.refusal("/start_profile", b"", 409)["message"]


def test_a_client_that_leaves_ends_its_request_in_vllm(pair, vllm):
    decoder = pair.workers()[1]
    with stream(pair, "Count for ever: 1, 2,", max_tokens=2000) as response:
        list(itertools.islice(events(response), 3))
        assert vllm.metric(decoder, "num_requests_running") == 1
    eventually(lambda: vllm.metric(decoder, "num_requests_running") == 0, 10)
    pair.wait_idle()


def test_streams_outlive_their_decode_server_or_end_with_a_reason(pair):
    prompt, (prefiller, decoder) = "The days of the week are Monday,", pair.workers()
    whole = pair.complete(prompt, max_tokens=49, **GREEDY)["choices"][0]["token_ids"]
    family = psutil.Process(decoder["pid"]).children(recursive=True)
    grammar = {"structured_outputs": {"regex": "[a-z ]{1500}"}, "max_tokens": 1500}
    with stream(pair, "Words:", **grammar) as bound:
        constrained = events(bound)
        next(constrained)
        with stream(pair, prompt, max_tokens=48) as free:
            plain = events(free)
            chunks = list(itertools.islice(plain, 8))
            os.kill(decoder["pid"], signal.SIGKILL)
            chunks += plain
        error = list(constrained)[-1]["error"]
    assert ids(chunks) == whole[:48]  # in float32, and with clear-cut choices
    *_, lost, resumed = pair.legs(chunks[0])
    assert (lost["worker"], resumed["worker"]) == (decoder["id"], prefiller["id"])
    assert lost["output_tokens"] + resumed["output_tokens"] == 48
    assert error["code"] == "cannot_continue"
    assert "grammar" in error["message"]
    assert not [p for p in psutil.wait_procs(family, 5)[1] if p.status() != psutil.STATUS_ZOMBIE]
    assert pair.wait_for(2, 900)[1]["id"] != decoder["id"]

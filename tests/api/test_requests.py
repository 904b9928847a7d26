import http.client
import json
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from baton.api.body import MAX_BODY_BYTES
from baton.frontend.openai.completions import CompletionRequest
from baton.frontend.parsing import convert
from tests.support.models import write_model
from tests.support.server import Server, paused
from tests.support.tools import eventually

TEXT, CHAT = "/v1/completions", "/v1/chat/completions"
VALID = {TEXT: {"prompt": "Hi"}, CHAT: {"messages": [{"role": "user", "content": "Hi"}]}}


@contextmanager
def posted(server, body, headers=None):
    connection = http.client.HTTPConnection(server.url.removeprefix("http://"), timeout=60)
    connection.request("POST", TEXT, json.dumps(body), headers or {})
    try:
        yield connection
    finally:
        connection.close()


@pytest.mark.parametrize(
    ("route", "field", "value"),
    [
        *[(TEXT, "prompt", bad) for bad in (None, "", [], 5, [-1], [49200], [2**70], [1, "a"])],
        pytest.param(TEXT, "prompt", [1] * 32768, id="too many ids"),
        pytest.param(TEXT, "prompt", "a" * 3_000_000, id="too much text"),
        *[(TEXT, "max_tokens", bad) for bad in (0, -3, 1.5, "eight", True)],
        *[(TEXT, "temperature", bad) for bad in (-0.1, 2.1, "hot")],
        *[(TEXT, "stop", bad) for bad in (5, [5], ["a"] * 65)],
        (TEXT, "top_p", 1.01),
        (TEXT, "top_k", -2),
        (TEXT, "seed", 2**64),
        (TEXT, "logprobs", 21),
        (TEXT, "stream", "yes"),
        *[(TEXT, "n", bad) for bad in (0, 129)],
        (TEXT, "frequency_penalty", 2.5),
        (TEXT, "repetition_penalty", 0),
        (TEXT, "min_p", 1.5),
        (TEXT, "min_tokens", 40000),
        (TEXT, "best_of", 2),
        (TEXT, "suffix", "."),
        (TEXT, "cache_salt", "s" * 1025),
        (TEXT, "structured_outputs", {"regex": "("}),
        pytest.param(TEXT, "prompt", ["a"] * 2049, id="too many prompts"),
        *[(TEXT, "stop_token_ids", bad) for bad in ([-1], [49200], [1] * 257)],
        *[(TEXT, "logit_bias", bad) for bad in ({"a": 1}, {"49200": 1}, {"1": 101})],
        (CHAT, "top_logprobs", 2),
        (CHAT, "tool_choice", "required"),
        (CHAT, "chat_template", "{{ 1 }}"),
        (CHAT, "messages", []),
        (CHAT, "messages", [{"role": "pirate", "content": "Arr"}]),
        (CHAT, "messages", [{"role": "user"}]),
        (CHAT, "messages", [{"content": "Hi"}]),
        (CHAT, "messages", [{"role": "user", "content": [{"type": "image_url"}]}]),
        (CHAT, "messages", [{"role": "assistant", "function_call": {"arguments": "{}"}}]),
        (CHAT, "tools", [{"type": "function"}]),
        (CHAT, "response_format", {"type": "json_schema"}),
        (CHAT, "response_format", {"type": "json_schema", "json_schema": {"schema": {"type": 5}}}),
    ],
)
def test_bad_input_gets_a_400_that_names_the_field(server, route, field, value):
    error = server.refusal(route, VALID[route] | {"stream": True, field: value})
    assert error["param"].startswith(field)
    assert field in error["message"]


@pytest.mark.parametrize(
    "body",
    [
        b"",
        b"{",
        b"[]",
        b'{"prompt": "\xff"}',
        b'{"prompt": "\\ud800"}',
        b'{"top_p": NaN}',
        pytest.param(b"[" * 100_000, id="deep"),
        pytest.param(b'{"prompt": "a", "x": %b}' % (b"[" * 64 + b"]" * 64), id="65 levels"),
    ],
)
def test_a_body_that_is_not_a_json_object_gets_a_400(server, body):
    assert "the body" in server.refusal(TEXT, body)["message"]


def test_a_whole_number_may_be_written_with_a_point():
    request = convert({"prompt": "a", "top_k": 40.0, "temperature": 1.0}, CompletionRequest)
    assert repr((request.top_k, request.temperature)) == "(40, 1.0)"


def test_a_large_body_is_refused_before_it_is_read(server):
    with posted(server, {}, {"Content-Length": MAX_BODY_BYTES + 1}) as connection:
        assert connection.getresponse().status == 413


def test_a_body_of_very_many_values_is_refused_before_it_is_decoded(server):
    assert "commas" in server.refusal(TEXT, {"prompt": [[]] * 100_000}, 413)["message"]


def test_a_client_that_leaves_with_a_request_pipelined_frees_everything(server):
    body = json.dumps({"prompt": [12], "max_tokens": 32000, "ignore_eos": True, "stream": True})
    request = f"POST {TEXT} HTTP/1.1\r\nContent-Length: {len(body)}\r\n\r\n{body}"
    with socket.create_connection(("127.0.0.1", int(server.url.rpartition(":")[2]))) as client:
        client.sendall(2 * request.encode())
        eventually(lambda: server.workers()[1]["running"])
    server.wait_idle()
    assert "Traceback" not in server.log


def test_what_does_not_exist_gets_a_404(server):
    assert server.refusal(TEXT, {"prompt": "a", "model": "x"}, 404)["code"] == "model_not_found"
    assert server.refusal("/cluster/requests/x", None, 404)["param"] == "id"
    assert server.refusal("/nowhere", None, 404)["message"] == "Not Found"


@pytest.mark.parametrize(
    "fields",
    [
        {"temperature": 1e-300},
        {"top_k": 1},
        {"top_p": 0, "seed": -(2**63)},
        {"temperature": 0, "top_k": 10**30, "seed": 2**64 - 1, "stop": [""], "user": "u", "n": 1},
        dict.fromkeys(["stop", "seed", "n", "stream", "logprobs", "max_tokens"]) | {"top_k": 1},
    ],
    ids=str,
)
def test_the_edge_of_a_range_is_its_natural_limit(server, fields):
    greedy = server.complete("Hi", temperature=0)["choices"]
    assert server.complete(["Hi"], **fields)["choices"] == greedy


def test_the_routes_that_describe_the_server(server):
    assert [model.id for model in server.openai.models.list()] == ["m"]
    assert (server.call("/health"), server.call("/ready")) == (
        {"status": "ok"},
        {"status": "ready"},
    )
    described = [(w["role"], w["state"], w["backend"]) for w in server.workers()]
    assert described == [("prefill", "ready", "native"), ("decode", "ready", "native")]


def test_requests_with_one_client_id_and_no_seed_are_served_apart(server):
    body, headers = {"prompt": "Hi", "request_id": "same"}, {"X-Request-Id": "same"}
    with posted(server, body, headers) as one, posted(server, body, headers) as two:
        first, second = json.load(one.getresponse()), json.load(two.getresponse())
    assert first["id"] != second["id"]
    assert first["choices"] != second["choices"]


@pytest.mark.parametrize("length", [1, 31, 32, 33, 63, 64, 65, 255, 256, 257])
def test_lengths_around_a_page_or_a_chunk(server, unsplit, length):
    request = {"prompt": [length] * length, "max_tokens": 40, "seed": 1, "logprobs": 1}
    reply = server.complete(**request)
    assert reply["choices"] == unsplit.complete(**request)["choices"]
    assert server.legs(reply)[1]["fetched_tokens"] == length


@pytest.fixture(scope="module")
def unsplit(tiny):
    flags = ["--kv-tokens", 320, "--max-num-queued-reqs", 300, "--worker-timeout", 600]
    with Server(tiny, *flags) as server:
        yield server


@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.parametrize(("worker", "length"), [(0, 30000), (1, 5)], ids=["prefill", "decode"])
def test_a_client_that_leaves_frees_everything(server, stream, worker, length):
    prompt = [10 + stream] * length
    body = {"prompt": prompt, "max_tokens": 32768 - length, "ignore_eos": True, "stream": stream}
    before = server.workers()[worker]["pages"]["cached"]
    with posted(server, body):
        eventually(lambda: server.workers()[worker]["running"])
    server.wait_idle()
    assert server.workers()[worker]["pages"]["cached"] - before < 900, "it ran to its end"


def test_a_stream_that_waits_is_kept_alive_and_may_leave_the_queue(server):
    prefill, _ = server.workers()
    with paused(prefill), posted(server, {"prompt": "Hi", "stream": True}) as connection:
        assert connection.getresponse().readline() == b": keep-alive\n"
        assert server.workers()[1]["pages"]["pinned"] == 1
    server.wait_idle()


def test_a_client_that_never_reads_holds_nobody_up(server):
    body = {"prompt": "Hi", "max_tokens": 4000, "ignore_eos": True, "stream": True, "logprobs": 20}
    with posted(server, body) as connection:
        connection.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        eventually(lambda: server.workers()[1]["running"])
        server.wait_idle(60)
        assert server.complete("Hi")["usage"]["completion_tokens"] == 16


def test_hundreds_wait_on_a_small_pool_and_the_next_gets_a_429(unsplit):
    def ask(_):
        with unsplit.open(TEXT, {"prompt": [1] * 40, "max_tokens": 2}) as response:
            return response.status, response.headers["Retry-After"]

    [worker] = unsplit.workers()
    with ThreadPoolExecutor(301) as pool:
        with paused(worker):
            asked = [pool.submit(ask, i) for i in range(301)]
            eventually(lambda: any(future.done() for future in asked))
        assert sorted(future.result() for future in asked) == [(200, None)] * 300 + [(429, "1")]


@pytest.mark.parametrize("limit", ["max_tokens", "max_completion_tokens"])
@pytest.mark.parametrize("route", [TEXT, CHAT])
def test_an_answer_ends_when_the_context_fills(unsplit, route, limit):
    reply = unsplit.call(route, VALID[route] | {limit: 32000, "ignore_eos": True})
    assert (reply["usage"]["total_tokens"], reply["choices"][0]["finish_reason"]) == (320, "length")


def test_a_response_is_incomplete_when_the_context_fills(unsplit):
    body = {"input": "Hi", "max_output_tokens": 32000, "ignore_eos": True}
    reply = unsplit.call("/v1/responses", body)
    assert (reply["usage"]["total_tokens"], reply["status"]) == (320, "incomplete")


def test_what_the_pool_could_never_hold_is_refused_and_a_default_limit_shrinks(unsplit):
    assert "320 tokens" in unsplit.refusal(TEXT, {"prompt": [1] * 320})["message"]
    assert unsplit.call(CHAT, VALID[CHAT] | {"ignore_eos": True})["usage"]["total_tokens"] == 320


def test_defaults_come_from_generation_config(smol, tmp_path):
    write_model(tmp_path, tokenizer=smol)
    (tmp_path / "generation_config.json").write_text('{"top_k": 1, "max_new_tokens": 5}')
    with Server(tmp_path) as server:
        reply = server.complete([5, 6])
        assert reply["choices"] == server.complete([5, 6], temperature=0, max_tokens=5)["choices"]
        assert reply["choices"] != server.complete([5, 6], top_k=-1, seed=1)["choices"]


def test_a_number_or_a_switch_may_be_written_as_text(server):
    reply = server.complete("12", max_tokens="8", top_p="5e-1", echo="true")
    assert reply["usage"]["completion_tokens"] == 8
    assert reply["choices"][0]["text"].startswith("12")

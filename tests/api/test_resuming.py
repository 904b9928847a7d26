"""Streams that are cut, and resumed with Last-Event-ID."""

import json
import random
import re
import signal

import pytest

from tests.support.adapters import write_adapter
from tests.support.clients import CITY, WEATHER, user
from tests.support.models import write_model
from tests.support.server import Server, paused
from tests.support.streams import assert_resumes, opened, read_events, refused, stream

TEXT, CHAT, MESSAGES = "/v1/completions", "/v1/chat/completions", "/v1/messages"
HI = {"messages": [user("Hi")], "max_tokens": 8, "ignore_eos": True}
USAGE = {"stream_options": {"include_usage": True}}
TOOLS = [{"type": "function", "function": WEATHER | {"name": name}} for name in ("rain", "sun")]
CALL = {"tools": TOOLS, "tool_choice": "required", "parallel_tool_calls": False, "max_tokens": 40}
USE = {"tools": [{"name": "weather", "input_schema": CITY}], "tool_choice": {"type": "any"}}
ECHO = {"prompt": "Hi you", "echo": True, "logprobs": 2}
LONG = {"prompt": "Hi", "max_tokens": 30000, "ignore_eos": True}
# Each has a route, a body, and something that its stream must contain.
KINDS = {
    "prompts": (TEXT, {"prompt": ["Hi", "Hi"], "n": 2, "max_tokens": 3} | USAGE, b'"index":3'),
    "echo": (TEXT, ECHO | {"n": 2, "max_tokens": 3}, b"Hi you"),
    "only echo": (TEXT, ECHO | {"max_tokens": 0}, b"Hi you"),
    "stop": (TEXT, {"prompt": "Hi", "guided_regex": "[a-c]🎻END!on", "stop": "END!"}, b'"END!"'),
    "logprobs": (CHAT, HI | {"logprobs": True, "frequency_penalty": 1}, b'"logprob":'),
    "call": (CHAT, HI | CALL | USAGE | {"seed": 1}, b'"id":"call_'),
    "reasoning": (CHAT, HI | {"reasoning_effort": "low", "seed": 1}, b'"reasoning":'),
    "thinking": (MESSAGES, HI | {"thinking": {"type": "adaptive"}, "seed": 1}, b"signature_delta"),
    "tool use": (MESSAGES, HI | USE | {"max_tokens": 30, "seed": 1}, b'"type":"tool_use"'),
}


def forget(server):
    server.open("/reset_prefix_cache", b"").close()


def response_id(event):
    return re.search(rb'"id":"([^"]+)"', event.data)[1].decode()


def computed(server, event):
    """The tokens that workers gave the stream's latest attempt."""
    return sum(leg["output_tokens"] for leg in server.legs({"id": response_id(event)}))


@pytest.mark.parametrize("kind", KINDS)
def test_a_stream_resumes_after_every_event(server, llama_server, kind):
    (route, body, mark), chance = KINDS[kind], random.Random(kind)
    server = server if "tools" in body else llama_server  # whose model reasons
    whole = stream(server, route, body)
    assert mark in b"".join(event.data for event in whole)
    for cut in range(1, len(whole) + 1):
        if chance.random() < 0.5:
            forget(server)
        whole = assert_resumes(server, route, body, whole, cut)


def test_hundreds_of_choices_have_short_ids(llama_server):
    body = {"prompt": ["a", "b", "c"], "n": 70, "max_tokens": 3} | USAGE
    whole, chance = stream(llama_server, TEXT, body), random.Random(0)
    assert max(len(event.id) for event in whole) < 110
    for _ in range(2):
        whole = assert_resumes(llama_server, TEXT, body, whole, chance.randrange(1, len(whole)))
        forget(llama_server)


def test_running_usage_goes_on_from_what_was_sent(llama_server):
    options = {"include_usage": True, "continuous_usage_stats": True}
    body = {"prompt": "a", "n": 3, "max_tokens": 3, "ignore_eos": True, "stream_options": options}
    rest = stream(llama_server, TEXT, body, stream(llama_server, TEXT, body)[3].id)
    counts = re.findall(rb'"completion_tokens":(\d+)', b"".join(event.data for event in rest))
    assert list(map(int, counts)) == [5, 6, 7, 8, 9, 9]


def test_known_tokens_are_not_computed_again(llama_server):
    body = {"prompt": "Hi", "max_tokens": 50, "ignore_eos": True}
    whole = stream(llama_server, TEXT, body)
    assert_resumes(llama_server, TEXT, body, whole, 20)
    assert computed(llama_server, whole[0]) == 0
    forget(llama_server)
    assert_resumes(llama_server, TEXT, body, whole, 20)
    assert computed(llama_server, whole[0]) == 50


def test_a_resume_ends_the_old_connection_and_goes_on_from_its_tokens(server):
    with opened(server, TEXT, LONG) as old:
        events = read_events(old)
        had = [next(events) for _ in range(100)]
        with opened(server, TEXT, LONG, had[49].id) as new:
            rest = old.read()
            assert b"stream_resumed" in rest
            known = 100 + rest.count(b"\nid: ")
            events = read_events(new)
            again = [next(events) for _ in range(known - 45)]
            assert again[:50] == had[50:]
            server.call(f"/cluster/requests/{response_id(had[0])}", method="DELETE")
            total = 50 + len(again) + len(list(events))
    assert 0 < computed(server, had[0]) <= total - known
    server.wait_idle()


def test_an_id_that_does_not_fit_is_refused(llama_server):
    body = {"prompt": "Hi", "max_tokens": 4, "ignore_eos": True}
    whole = stream(llama_server, TEXT, body)
    good = whole[1].id
    version, head, _, digest = good.split(".")
    for bad in ("7", "é", good[:-1], good + "0", "1." + "9" * 5000, f"1.{head}.0.{digest}"):
        assert "is not the id of an event" in refused(llama_server, TEXT, body, bad, 400)
    for count in ("1", "3", "9999999999"):
        wrong = f"{version}.{head}.{count}.{digest}"
        assert "did not give the events" in refused(llama_server, TEXT, body, wrong)
    assert "number of choices" in refused(llama_server, TEXT, body, f"1.{head}.1-1.{digest}")
    assert "another release" in refused(llama_server, TEXT, body, "2" + good[1:])
    assert "another request" in refused(llama_server, TEXT, body | {"top_p": 0.9}, good)
    assert "another request" in refused(llama_server, MESSAGES, HI, good)
    headers = llama_server.headers | {"Last-Event-ID": good}
    assert llama_server.refusal(TEXT, body, headers=headers)["param"] == "Last-Event-ID"
    assert_resumes(llama_server, TEXT, dict(reversed(body.items())) | {"n": None}, whole, 2)


def test_a_mismatch_that_is_found_late_is_the_only_event(server):
    body = {"prompt": "Hi", "max_tokens": 4, "ignore_eos": True}
    wrong = stream(server, TEXT, body)[1].id[:-12] + "0" * 12
    forget(server)
    with paused(server.workers()[0]):
        response = opened(server, TEXT, body, wrong)
    with response:
        comment, error, _, done, _ = response.read().decode().splitlines()
    assert (response.status, comment, done) == (200, ": keep-alive", "data: [DONE]")
    assert json.loads(error.removeprefix("data: "))["error"]["code"] == "cannot_resume"


def test_ids_can_be_turned_off(server):
    body = {"prompt": "Hi", "max_tokens": 2, "stream": True}
    with server.open(TEXT, body, headers={"Baton-Resumable": "false"}) as response:
        assert "Baton-Resumable" not in response.headers
        assert b"\nid: " not in response.read()


def test_a_restarted_server_resumes_only_what_it_would_repeat(tmp_path, smol):
    model = write_model(tmp_path / "model", tokenizer=smol, vocab_size=49200)
    other = write_model(tmp_path / "other", tokenizer=smol, vocab_size=49200, seed=1)
    adapters = [write_adapter(tmp_path / f"a{seed}", model, seed=seed) for seed in (0, 1)]
    template = "{{ strftime_now('%c') }}{% for m in messages %}{{ m.content }}{% endfor %}"
    flags = ["alice", "bob", "--chat-template", template, "--shutdown-timeout", 0.1]
    flags += ["--lora-modules", f"a={adapters[0]}", "--kv-tokens", 32768]
    asked = [(CHAT, HI | CALL | {"n": 2}), (MESSAGES, HI), (CHAT, HI | {"model": "a"})]

    with Server(model, *flags, "--allow-mixed", key="operator") as first:
        wholes = [stream(first, *request, key="alice") for request in asked]
        assert_resumes(first, MESSAGES, HI, wholes[1], 3, "alice")
        forget(first)
        assert "--allow-mixed" in refused(first, MESSAGES, HI, wholes[1][2].id, key="alice")
        with opened(first, TEXT, LONG) as response:
            had = [event for event, _ in zip(read_events(response), range(5), strict=False)]
            first.process.send_signal(signal.SIGTERM)
            assert response.read().endswith(b"}\nretry: 1000\n\ndata: [DONE]\n\n")
        assert first.process.wait(20) == 0

    with Server(model, *flags, key="operator") as second:
        with opened(second, TEXT, LONG, had[3].id) as response:
            assert next(read_events(response)) == had[4]
        for request, whole in zip(asked, wholes, strict=True):
            assert "another API key" in refused(second, *request, whole[2].id, key="bob")
            assert_resumes(second, *request, whole, len(whole) // 2, "alice")
        loading = {"lora_name": "a", "lora_path": str(adapters[1]), "load_inplace": True}
        second.open("/v1/load_lora_adapter", loading).close()
        assert "the adapter" in refused(second, *asked[2], wholes[2][2].id, key="alice")
        second.call("/update_weights_from_disk", {"model_path": str(other)})
        assert "weights" in refused(second, *asked[1], wholes[1][2].id, key="alice")

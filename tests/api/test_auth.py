"""The key, CORS, limits and the log."""

import asyncio
import re
import threading
from types import SimpleNamespace

import msgspec
import openai
import psutil
import pytest

from baton.errors import RequestError
from baton.frontend import executors, service, tracker
from baton.frontend.openai.completions import CompletionRequest
from baton.protocol.joining import JOIN_PATH, join_request
from tests.support.clients import WEATHER, user

TEXT, CHAT = "/v1/completions", "/v1/chat/completions"
ORIGIN = "http://localhost:3000"


def test_every_route_but_the_probes_and_joining_needs_the_key(llama_server):
    paths = llama_server.call("/openapi.json")["paths"] | {"/openapi.json": ["get"], "/x": ["get"]}
    del paths[JOIN_PATH]
    wrong = [{}, {"Authorization": "Bearer sesam"}, {"Authorization": "Basic sesame"}]
    for path, methods in paths.items():
        for method, headers in [(m.upper(), h) for m in methods for h in wrong]:
            route = re.sub("{.*}", "m", path)
            with llama_server.open(route, method=method, headers=headers) as response:
                assert response.status == (200 if path in ("/health", "/ready") else 401), path
    with pytest.raises(openai.AuthenticationError, match="missing or wrong"):
        llama_server.openai.with_options(api_key="wrong").models.list()
    assert llama_server.key not in llama_server.log


def test_joining_needs_the_cluster_token_and_not_the_key(llama_server):
    body = msgspec.json.encode(join_request("not the cluster's token"))
    for headers in ({}, llama_server.headers):
        error = llama_server.refusal(JOIN_PATH, body, 401, headers=headers)
        assert "the cluster token is wrong" in error["message"]
    assert "1024 bytes" in llama_server.refusal(JOIN_PATH, b" " * 1025, headers={})["message"]


@pytest.mark.parametrize("body", [b"{}", b'{"proof": "\xff\xff"}', b'{"a":' + b"[" * 1010], ids=len)
def test_a_malformed_request_to_join_is_the_callers_error(llama_server, body):
    assert "for `baton worker`" in llama_server.refusal(JOIN_PATH, body, headers={})["message"]


def test_only_the_origins_that_were_asked_for_are_let_in(server, llama_server):
    def allowed(server, origin):
        asking = {"Origin": origin, "Access-Control-Request-Method": "POST"}
        with (
            server.open(TEXT, method="OPTIONS", headers=asking) as preflight,
            server.open("/v1/models", headers=server.headers | {"Origin": origin}) as reply,
        ):
            return {r.headers["Access-Control-Allow-Origin"] for r in (preflight, reply)}

    assert allowed(llama_server, ORIGIN) == {ORIGIN}
    assert allowed(llama_server, "http://localhost:3001") == allowed(server, ORIGIN) == {None}


def schema(schema):
    return {"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}}


def tools(count, **fields):
    functions = [WEATHER | {"name": f"f{i}"} | fields for i in range(count)]
    return {"tools": [{"type": "function", "function": function} for function in functions]}


OVER_A_LIMIT = {
    "n": (TEXT, {"n": 129}, "128"),
    "prompts": (TEXT, {"prompt": ["a"] * 2049}, "2048"),
    "sequences": (TEXT, {"prompt": ["a"] * 17, "n": 128}, "2048"),
    "echoes": (TEXT, {"prompt": [5] * 1600, "n": 128, "echo": True, "logprobs": 20}, "4194304"),
    "stops": (TEXT, {"stop": ["a"] * 65}, "64"),
    "stop": (TEXT, {"stop": "a" * 1025}, "1024"),
    "biases": (TEXT, {"logit_bias": dict.fromkeys(range(1025), 1)}, "1024"),
    "text": (TEXT, {"prompt": "a " * 4_000_000}, "32768"),
    "messages": (CHAT, {"messages": [user("a")] * 4097}, "4096"),
    "schema": (CHAT, schema({"description": "a" * (128 << 10)}), "131072"),
    "nesting": (CHAT, {"structured_outputs": {"json": '{"not":' * 200 + "{}" + "}" * 200}}, "100"),
    "regex": (CHAT, {"structured_outputs": {"regex": "a" * 16385}}, "16384"),
    "choices": (CHAT, {"structured_outputs": {"choice": ["a"] * 1025}}, "1024"),
    "functions": (CHAT, tools(129), "128"),
    "tools": (CHAT, tools(1, description="a" * (512 << 10)), "524288"),
    "kwargs": (CHAT, {"chat_template_kwargs": {"a": "a" * (256 << 10)}}, "262144"),
}


@pytest.mark.parametrize(("route", "fields", "limit"), OVER_A_LIMIT.values(), ids=OVER_A_LIMIT)
def test_each_limit_is_named_and_costs_little(server, route, fields, limit):
    def spent():
        return sum(psutil.Process(server.process.pid).cpu_times()[:4])

    before = spent()
    assert (
        limit in server.refusal(route, {"prompt": "a", "messages": [user("a")]} | fields)["message"]
    )
    assert spent() - before < 0.5


async def test_the_wait_for_a_grammar_is_bounded(monkeypatch):
    done = threading.Event()

    class Slow(CompletionRequest):
        def admit(self, _):
            done.wait(30)
            raise RequestError("too complex")

    monkeypatch.setattr(executors, "MAX_WAITING", 5)
    start = service.Service(
        SimpleNamespace(names=["m"], generates=True),
        SimpleNamespace(router=None, observers=[]),
        tracker.RequestTracker(),
    ).start
    asked = [asyncio.create_task(start(Slow(prompt="a", guided_regex="a"))) for _ in range(6)]
    await asyncio.wait(asked[-1:])
    done.set()
    errors = await asyncio.gather(*asked, return_exceptions=True)
    assert [error.status for error in errors] == [400] * 5 + [429]


def test_prompts_stay_out_of_the_log(server):
    secret = "xyzzy"
    server.complete(secret)
    server.call(CHAT, {"messages": [user(secret)], "max_tokens": 1})
    server.call("/v1/embeddings", {"input": secret})
    server.refusal(CHAT, {"messages": [{"role": secret}]})
    server.refusal(TEXT, {"prompt": secret, "structured_outputs": {"regex": f"({secret}"}})
    assert secret not in server.log

"""`baton serve --passthrough`, in front of servers that echo what they are sent."""

import http.client
import json
import os
import re
import shlex
import signal
import sys
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import pytest

from baton.api.passthrough.forwarding import FORWARDED_ROUTES
from baton.api.passthrough.routes import MAX_BODY_BYTES
from tests.support.server import Server
from tests.support.tools import ROOT, SMOL, eventually
from tests.support.vllm_echo import EVENT

pytestmark = pytest.mark.slow

TEXT, ID = "/v1/completions", "x-baton-request-id"
STREAM = {"act": {"events": 2, "hangs": True}}
ADAPTER = {"lora_name": "a", "lora_path": "a", "load_inplace": True}


def serve(*flags):
    command = shlex.join([sys.executable, str(ROOT / "tests/support/vllm_echo.py")])
    own = ["--engine", "vllm", "--vllm-command", command, "--max-model-len", 2048]
    return Server(SMOL, *own, *flags, key="sesame")


@pytest.fixture(scope="module")
def front(smol):
    with serve("--passthrough", "--log-format", "json", "--max-num-queued-reqs", 1) as server:
        yield server


def seen(worker):
    with urllib.request.urlopen(f"{worker['url']}/seen") as response:
        return json.load(response)


def counted(server):
    with server.open("/metrics") as response:
        text = response.read().decode()
    tokens = re.findall(r"(?m)^baton:(\w+)_tokens_total\S+ (\S+)", text)
    requests = re.findall(r'(?m)^baton:requests_total\S+outcome="(\w+)"\S+ (\S+)', text)
    return {name: float(count) for name, count in tokens + requests}


def test_every_listed_route_gets_the_body_and_no_credentials(front):
    body = b"--b\r\n\xff\x00"
    sent = {"content-type": "multipart/form-data; boundary=b", "traceparent": "00-1"}
    kept = {"cookie": "a", "x-api-key": "sesame", "x-data-parallel-rank": "1", **front.headers}
    for path in (route.path for route in FORWARDED_ROUTES if route.method == "POST"):
        reply = front.call(f"{path}?a=b", body, headers=sent | kept)
        assert (reply["path"], reply["body"].encode("latin-1")) == (path, body)
        assert sent.items() <= reply["headers"].items()
        assert not {name.lower() for name in kept} & reply["headers"].keys()
    assert front.call("/v1/models")["data"][0]["owned_by"] == "vllm"
    assert {route.path for route in FORWARDED_ROUTES} < front.call("/openapi.json")["paths"].keys()


def test_batons_guards_hold(front):
    [worker] = front.workers()
    before = seen(worker)
    front.refusal(TEXT, {}, 401, headers={})
    front.refusal(TEXT, {"kv_transfer_params": {}})
    front.refusal(TEXT, {}, 413, headers=front.headers | {"content-length": MAX_BODY_BYTES + 1})
    for path in ("/collective_rpc", "/sleep", "/v1/completions/../../sleep"):
        front.refusal(path, {}, 404)
    for path in ("/start_profile", "/stop_profile", "/v1/load_lora_adapter"):
        front.refusal(path, ADAPTER, 401, headers={})
        front.refusal(path, ADAPTER, 403, headers=front.headers | {"origin": "http://localhost:1"})
    front.refusal("/start_profile", b"[")
    assert front.refusal("/v1/load_lora_adapter", {"lora_name": "a"})["param"] == "lora_path"
    assert seen(worker) == before


def test_replies_come_untouched_and_count_as_they_say(front):
    before = counted(front)
    with front.open(TEXT, {"act": {"events": 3}}) as response:
        assert response.headers["content-type"] == "text/event-stream"
        assert response.read() == EVENT % f"cmpl-{response.headers[ID]}".encode() * 3
    with front.open(TEXT, {"act": {"status": 422}}) as response:
        assert (response.status, json.load(response)["path"]) == (422, TEXT)
    for _ in range(2):
        with front.open(TEXT, {}, headers=front.headers | {"x-request-id": "mine"}) as response:
            reply, name = json.load(response), response.headers[ID]
        assert reply["id"] == "cmpl-mine"
        assert front.legs(reply) == front.legs({"id": name}) != []
    added = {name: count - before[name] for name, count in counted(front).items()}
    expected = {"completed": 3, "invalid": 1, "prompt": 21, "cached": 6, "generation": 9}
    assert expected.items() <= added.items()
    assert re.search(f"request_ended.*{name}", front.log)


def test_a_request_ends_when_its_client_leaves_or_it_is_deleted(front):
    [worker] = front.workers()
    for prefix in (None, "", "cmpl-"):
        with front.open(TEXT, STREAM) as response:
            name = response.headers[ID]
            eventually(lambda: seen(worker)["running"])
            if prefix is not None:
                ended = front.call(f"/cluster/requests/{prefix}{name}", method="DELETE")
                assert ended == {"aborted": [name]}
                assert response.read().endswith(b'"code":"aborted"}}\n\ndata: [DONE]\n\n')
        eventually(lambda: not seen(worker)["running"])

    connection = http.client.HTTPConnection(front.url.removeprefix("http://"))
    connection.request("POST", TEXT, json.dumps({"act": {"hangs": True}}), front.headers)
    eventually(lambda: seen(worker)["running"])
    front.refusal(TEXT, {}, 429)
    with front.open("/v1/messages", {}) as refused:
        assert (refused.status, json.load(refused)["error"]["type"]) == (429, "rate_limit_error")
    connection.close()
    eventually(lambda: not seen(worker)["running"])


def test_a_death_ends_each_stream_in_its_style_and_what_had_not_begun_is_placed_again(smol):
    with serve("--passthrough") as front, ThreadPoolExecutor() as pool:
        [worker] = front.workers()
        streams = [front.open(path, STREAM) for path in (TEXT, "/v1/responses", "/v1/messages")]
        named = front.headers | {"x-request-id": "silent"}
        silent = pool.submit(front.refusal, TEXT, {"act": {"hangs": True}}, 499, headers=named)
        eventually(lambda: seen(worker)["running"] == 4)
        os.kill(worker["pid"], signal.SIGKILL)
        chunk, response, message = (
            stream.read().decode().split("\n\n")[2:-1] for stream in streams
        )
        assert json.loads(chunk[0][6:])["error"]["code"] == "cannot_continue"
        assert chunk[1] == "data: [DONE]"
        for [event], fields in [(response, {"sequence_number": 2}), (message, {})]:
            data = json.loads(event.removeprefix("event: error\ndata: "))
            assert (fields | {"type": "error"}).items() <= data.items()
            assert "was lost" in data["error"]["message"]
        assert data["error"]["type"] == "overloaded_error"
        [successor] = front.wait_ready(without=[worker])
        eventually(lambda: seen(successor)["running"] == 1)
        front.call("/cluster/requests/silent", method="DELETE")
        assert silent.result()["code"] == "aborted"


def test_admin_actions_reach_every_server_from_any_frontend(smol):
    actions = [
        ("/start_profile", json.dumps({"max_iterations": 2})),
        ("/stop_profile", ""),
        ("/v1/load_lora_adapter", json.dumps(ADAPTER)),
        ("/v1/unload_lora_adapter", json.dumps({"lora_name": "a"})),
    ] * 4  # the kernel picks a frontend for each
    with serve("--passthrough", "--workers", 2, "--api-server-count", 2) as front:
        for path, body in actions:
            assert front.call(path, body.encode()) == {"success": True}
        for worker in front.workers():
            assert [(each["path"], each["body"]) for each in seen(worker)["requests"]] == actions
        for _ in range(8):
            assert front.legs(front.call(TEXT, {}))
            failure = front.refusal("/start_profile", {"act": {"status": 409}}, 409)
            assert all(worker["id"] in failure["message"] for worker in front.workers())


def test_batons_own_workers_have_no_admin_actions(server):
    assert "start_profile" in server.refusal("/start_profile", b"", 409)["message"]

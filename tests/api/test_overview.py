"""What the dashboard is made from: its files, and the routes that it polls."""

import json
from types import SimpleNamespace

from baton.api import dashboard
from baton.telemetry import history
from tests.support.clients import user
from tests.support.tools import eventually


def test_the_files_need_no_key_and_allow_nothing_from_elsewhere(llama_server):
    for path, file in dashboard.FILES.items():
        with llama_server.open(path, headers={}) as reply:
            assert reply.read() == file.read_bytes()
            assert reply.headers["content-security-policy"].startswith("default-src 'none'")
        with llama_server.open(path, headers={"If-None-Match": reply.headers["etag"]}) as again:
            assert again.status == 304
    for path in ("/static/", "/static/../dashboard.py", "/static/../cluster"):
        llama_server.refusal(path, None, 401, headers={})
        llama_server.refusal(path, None, 404)


def test_a_name_that_points_at_loopback_needs_the_key_to_use_the_controls(server, llama_server):
    def status(server, origin):
        headers = server.headers | {"Origin": origin, "Host": origin.partition("://")[2]}
        with server.open("/cluster/workers/nobody/drain", {}, headers=headers) as reply:
            return reply.status

    for name in ("site.example:8000", "127.0.0.1.example", "localhost.example"):
        assert status(server, f"http://{name}") == 403
        assert status(llama_server, f"http://{name}") == 404
    assert status(server, "https://site.example") == 403
    for origin in ("http://localhost:8000", "http://[::1]:80", "https://proxy.example", server.url):
        assert status(server, origin) == 404


def test_a_request_is_counted_and_listed_without_its_text(server):
    secret, before = "xyzzy", server.call("/cluster/overview")
    body = {"messages": [user(secret)], "max_tokens": 3, "ignore_eos": True, "request_id": secret}
    reply = server.call("/v1/chat/completions", body)
    search = f"/cluster/requests?search={reply['id'][-12:]}"
    eventually(lambda: server.call(search)["requests"][0]["outcome"] == "completed")
    [listed], after = server.call(search)["requests"], server.call("/cluster/overview")
    prefill, decode = server.legs(reply)

    assert (listed["id"], listed["output_tokens"]) == (reply["id"], 3)
    assert listed["prompt_tokens"] == reply["usage"]["prompt_tokens"]
    assert listed["first_token_ms"] == prefill["first_token_ms"] >= prefill["computing_ms"]
    assert listed["workers"] == [prefill["worker"], decode["worker"]]
    assert listed["workers"] in [[flow["source"], flow["target"]] for flow in after["flows"]]
    assert decode["transfer_ms"] > 0 == prefill["transfer_ms"]
    assert (after["task"], after["pools"]) == ("chat", {"prefill": 1, "decode": 1})
    assert after["ttft"]["counts"][-1] - before["ttft"]["counts"][-1] == 1
    assert after["gap"]["counts"][-1] - before["gap"]["counts"][-1] == 2

    server.refusal("/v1/chat/completions", {"messages": [{"role": secret}]})
    latest = server.call("/cluster/requests")["requests"]
    assert (latest[0]["outcome"], latest[0]["status"]) == ("invalid", 400)
    assert secret not in json.dumps([latest, after, prefill, decode])


def test_a_running_request_outlasts_any_number_of_quicker_ones():
    requests, seqs = history.RecentRequests(), [SimpleNamespace(arrived=0.0, legs=[])]
    requests.add("slow", "", seqs, 1, "m")
    for number in range(history.RECENT_SEQUENCES + 1):
        requests.add(name := f"quick-{number}", "", seqs, 1, "m")
        requests.alias(name, f"vllm-{number}")
        requests.end(name, "", "completed", None, "m")
    assert requests.describe("slow").summary.outcome == "running"
    assert requests.describe("quick-0") is requests.describe("vllm-0") is None
    assert requests.describe("quick-1").summary.id == requests.describe("vllm-1").id == "vllm-1"
    assert len(requests.search("")) == history.LISTED_REQUESTS

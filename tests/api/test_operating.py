"""Metrics, cache resets, logs and `baton status`."""

import json
import os
import signal
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.support.clients import user
from tests.support.server import BATON, SPLIT, Server, events
from tests.support.tools import eventually

ENDLESS = {"prompt": [5] * 9, "max_tokens": 700, "n": 16, "ignore_eos": True, "stream": True}


def scrape(server):
    with server.open("/metrics") as response:
        families = text_string_to_metric_families(response.read().decode())
    samples = [sample for family in families for sample in family.samples]
    assert {sample.labels["model_name"] for sample in samples} == {"m"}

    def total(name, **labels):
        return sum(
            s.value for s in samples if s.name == name and labels.items() <= s.labels.items()
        )

    return total


def cached(reply):
    return reply["usage"]["prompt_tokens_details"]["cached_tokens"]


def test_metrics_agree_with_the_replies(server):
    server.wait_idle()
    before = scrape(server)
    replies = [server.complete([7] * 100, max_tokens=5, cache_salt="metrics") for _ in range(2)]
    server.refusal("/v1/completions", b"{")
    server.refusal("/v1/completions", {"prompt": ""})
    after = scrape(server)

    def grown(name, **labels):
        return after(f"baton:{name}", **labels) - before(f"baton:{name}", **labels)

    legs = [leg for reply in replies for leg in server.legs(reply)]
    assert grown("prompt_tokens_total") == 200
    assert grown("generation_tokens_total") == 10
    assert grown("cached_tokens_total") == sum(map(cached, replies)) > 0
    for name in ("fetched_tokens", "computed_prompt_tokens"):
        assert grown(f"{name}_total") == sum(leg[name] for leg in legs) > 0
    for name, count in [
        ("time_to_first_token", 2),
        ("request_queue_time", 2),
        ("inter_token_latency", 8 - sum(leg["accepted_tokens"] for leg in legs)),
        ("transfer", 2),
    ]:
        assert grown(f"{name}_seconds_count") == grown(f"{name}_seconds_bucket", le="+Inf") == count
        assert grown(f"{name}_seconds_sum") > 0
    assert grown("hand_offs_total", cause="policy") == grown("routes_total", stage="prefill") == 2
    assert grown("requests_total", outcome="completed") == 2
    assert grown("requests_total", outcome="invalid") == 2
    assert replies[0]["id"] not in server.log


def test_drafts_are_counted_alike_in_usage_legs_and_metrics(server):
    body = {"messages": [user("Hi")], "logit_bias": {server.token(" the"): 100}, "n": 2}
    body |= {"max_tokens": 30, "prediction": {"type": "content", "content": " the" * 40}}

    def ask(**fields):
        server.wait_idle()
        before, reply = scrape(server), server.call("/v1/chat/completions", body | fields)
        details = reply["usage"]["completion_tokens_details"]
        # A worker checks no drafts while its steps seem too slow for them.
        return details["accepted_prediction_tokens"] and (before, reply, *details.values())

    before, reply, accepted, rejected = eventually(ask)
    after, legs = scrape(server), server.legs(reply)
    assert [choice["message"]["content"] for choice in reply["choices"]] == [" the" * 30] * 2
    assert (reply["usage"]["completion_tokens"], rejected) == (60, 0)
    drafted = sum(leg["drafted_tokens"] for leg in legs)
    assert accepted <= sum(leg["accepted_tokens"] for leg in legs) == drafted
    for name, count in [
        ("vllm:spec_decode_num_draft_tokens_total", drafted),
        ("vllm:spec_decode_num_accepted_tokens_total", drafted),
        ("baton:inter_token_latency_seconds_count", 58 - drafted),
    ]:
        assert after(name) - before(name) == count

    # The stop string ends among one step's tokens, and those after it are not in the answer.
    _, reply, accepted, _ = eventually(lambda: ask(stop=" the" * 3, n=1))
    assert (reply["choices"][0]["message"]["content"], reply["usage"]["completion_tokens"]) == (
        "",
        3,
    )
    assert accepted <= 2


def test_gauges_follow_a_stream_until_its_client_leaves(server):
    aborted = scrape(server)("baton:requests_total", outcome="aborted")
    with server.open("/v1/completions", ENDLESS) as response:
        next(events(response))
        now = scrape(server)
        assert now("vllm:num_requests_running") >= 1
        assert now("vllm:num_requests_running") + now("vllm:num_requests_waiting") == 16
        eventually(lambda: 0 < scrape(server)("vllm:kv_cache_usage_perc") <= 1)
    eventually(lambda: scrape(server)("baton:requests_total", outcome="aborted") == aborted + 1)
    assert scrape(server)("vllm:num_requests_running") == 0
    eventually(lambda: scrape(server)("vllm:kv_cache_usage_perc") == 0)


@pytest.mark.parametrize("route", ["/reset_prefix_cache", "/clear_kv_blocks"])
def test_a_reset_under_load_changes_no_answer(server, route):
    requests = [
        {"prompt": [9] * 100 + [20 + n] * 70, "max_tokens": 30, "temperature": 0} for n in range(8)
    ]
    quiet = [reply["choices"] for reply in server.complete_together(requests)]
    with ThreadPoolExecutor(1) as pool:
        load, resets = pool.submit(server.complete_together, requests * 2), 0
        while not load.done():
            resets += server.call(route, b"")["success"]
    assert resets > 1
    assert [reply["choices"] for reply in load.result()] == quiet * 2
    server.complete(**requests[0])
    assert cached(server.complete(**requests[0])) > 0
    server.call(route, b"")
    assert [worker["pages"]["cached"] for worker in server.workers()] == [0, 0]
    assert cached(server.complete(**requests[0])) == 0


@pytest.mark.parametrize("launcher", ["process", "thread"])
def test_json_logs_name_the_request_at_every_hop(tiny, launcher):
    with Server(tiny, *SPLIT, "--log-format", "json", "--launcher", launcher) as server:
        body = {"prompt": "xyzzy", "max_tokens": 3, "ignore_eos": True}
        reply = server.call("/v1/completions", body, headers={"X-Request-Id": "mine"})
        server.wait_idle()
        first, second = (leg["worker"] for leg in server.legs(reply))
        lines = list(map(json.loads, server.log.splitlines()))
        assert "xyzzy" not in server.log
    lines = [line for line in lines if line.get("request_id") == reply["id"]]

    def story(worker):
        return [(x["event"], x.get("outcome")) for x in lines if x.get("worker") == worker]

    routed, received = ("leg_routed", None), ("leg_received", None)
    assert lines[0]["client_request_id"] == "mine"
    assert story(None) == [("request_admitted", None), ("request_ended", "completed")]
    assert story(first) == [routed, received, ("leg_ended", "released")]
    assert story(second) == [received, routed, received, ("leg_ended", "length")]
    assert all(line["reason"] for line in lines if line["event"] == "leg_routed")


def test_a_scrape_asks_no_worker_and_counts_overload_and_departures(tiny):
    with Server(
        tiny, "--workers", 2, "--max-num-queued-reqs", 1, "--worker-timeout", 600
    ) as server:
        workers = server.workers()
        assert all(scrape(server)("baton:worker_pages", worker=w["id"]) for w in workers)
        with ThreadPoolExecutor(1) as pool:
            try:
                for worker in workers:
                    os.kill(worker["pid"], signal.SIGSTOP)
                asked = pool.submit(server.complete, "a", max_tokens=2)
                eventually(lambda: scrape(server)("vllm:num_requests_waiting") == 1)
                server.refusal("/v1/completions", {"prompt": "b"}, 429)
            finally:
                for worker in workers:
                    os.kill(worker["pid"], signal.SIGCONT)
            asked.result()
        assert scrape(server)("baton:requests_total", outcome="overloaded") == 1
        os.kill(workers[0]["pid"], signal.SIGKILL)
        eventually(lambda: not scrape(server)("baton:worker_pages", worker=workers[0]["id"]))


def status(url, *flags):
    command = [*BATON, "status", "--url", url, *flags]
    return subprocess.run(command, capture_output=True, text=True, check=False)


def test_status_lists_the_workers(llama_server):
    url, workers = llama_server.url, llama_server.workers()
    _, *rows = status(url, "--api-key", "sesame").stdout.splitlines()
    assert [row.split()[:3] for row in rows] == [[w["id"], w["role"], "ready"] for w in workers]
    listed = json.loads(status(url, "--api-key", "sesame", "--json").stdout)["workers"]
    assert [w["pid"] for w in listed] == [w["pid"] for w in workers]


def test_status_says_what_is_wrong(llama_server):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        nobody = f"127.0.0.1:{deaf.getsockname()[1]}"
        for url, advice in [(llama_server.url, "--api-key"), (nobody, "no server answers")]:
            result = status(url)
            assert result.returncode == 1
            assert advice in result.stderr
            assert "Traceback" not in result.stderr

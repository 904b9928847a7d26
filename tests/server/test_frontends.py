"""`--api-server-count`: several frontends on one port, which must look like one server."""

import json
import os
import re
import signal
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from http.client import HTTPConnection
from urllib.parse import urlsplit

import psutil
import pytest

from baton import LLM, SamplingParams, SetupError
from baton.config.settings import Settings
from baton.server.main import serve
from tests.support.broker import NatsServer
from tests.support.frontends import frontends, successor_of
from tests.support.server import BATON, SPLIT, Joiner, Process, Server, events, is_gone, paused
from tests.support.streams import assert_resumes, stream
from tests.support.tools import PROSE, eventually

TEXT = "/v1/completions"
SMALL = ["--kv-tokens", 32768]
ASK = {"prompt": PROSE, "max_tokens": 20, "seed": 1, "ignore_eos": True}
LONG = ASK | {"max_tokens": 1500, "stream": True}
ENDLESS = LONG | {"max_tokens": 30000}


def text(chunks):
    return "".join(chunk["choices"][0]["text"] for chunk in chunks)


def cached(reply):
    return reply["usage"]["prompt_tokens_details"]["cached_tokens"]


def assert_nothing_fell(before, after):
    counts = {key: value for key, (kind, value) in before.items() if kind != "gauge"}
    assert counts
    assert not {key for key, value in counts.items() if after[key][1] < value}


def free_ports(count):
    """The first of so many in a row."""
    while True:
        with ExitStack() as stack:
            first = stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1]
            try:
                for port in range(first + 1, first + count):
                    stack.enter_context(socket.create_server(("127.0.0.1", port)))
            except OSError:
                continue
            return first


@pytest.fixture(scope="module")
def three(tiny):
    flags = ["--api-server-count", 3, "--worker-timeout", 600, "--kv-events", free_ports(2)]
    with Server(tiny, *SPLIT, *SMALL, *flags, key="sesame") as server:
        yield server


def test_every_frontend_gives_the_same_answers_from_the_same_workers(three):
    assert len({each.pid for each in frontends(three)}) == 3
    replies = [each.complete(**ASK, cache_salt="same") for each in frontends(three)]
    assert len({text([reply]) for reply in replies}) == 1
    assert [cached(reply) > 0 for reply in replies] == [False, True, True]
    workers = [worker["id"] for worker in three.workers()]
    for each in frontends(three):
        assert each.call("/ready", headers={}) == {"status": "ready"}
        assert each.call("/v1/models") == three.call("/v1/models")
        assert [worker["id"] for worker in each.workers()] == workers
        assert all([leg["worker"] for leg in each.legs(reply)] == workers for reply in replies)
        each.refusal("/cluster/requests/unknown", None, 404)


def test_another_frontend_resumes_a_stream(three):
    first, second, _ = frontends(three)
    body = {"prompt": "Hi", "n": 2, "max_tokens": 6, "ignore_eos": True}
    assert_resumes(second, TEXT, body, stream(first, TEXT, body, key=three.key), 5, three.key)


def test_every_frontend_asks_for_the_key_and_shows_it_to_nobody(three):
    for each in frontends(three):
        for route, body in [(TEXT, ASK), ("/metrics", None), ("/cluster/scale", {"decode": 2})]:
            each.refusal(route, body, 401, headers={})
        for version, status in [(10**30, 409), ("x", 400)]:
            each.refusal("/cluster/join", {"proof": "", "protocol_version": version}, status)
    for each in frontends(three):
        process = psutil.Process(each.pid)
        assert three.key not in str([process.cmdline(), process.environ()])
    assert three.key not in three.log


def test_any_frontend_aborts_requests_wherever_they_run(three):
    everyone, headers = frontends(three), three.headers | {"X-Request-Id": "mine"}
    for asked in everyone[:2]:
        with ExitStack() as stack:
            replies = [
                stack.enter_context(f.open(TEXT, ENDLESS, headers=headers)) for f in everyone
            ]
            names = [next(events(reply))["id"] for reply in replies]
            assert asked.total("vllm:num_requests_running") == 3
            aborted = asked.call("/cluster/requests/mine", method="DELETE")["aborted"]
            assert sorted(aborted) == sorted(names)
            for reply in replies:
                assert list(events(reply))[-1]["choices"][0]["finish_reason"] == "abort"
        asked.refusal("/cluster/requests/mine", None, 404, method="DELETE")


def test_a_reset_through_one_frontend_holds_for_all(three):
    first, second, third = frontends(three)
    first.complete(**ASK)
    assert cached(third.complete(**ASK)) > 0
    assert second.call("/reset_prefix_cache", b"") == second.call("/reset_mm_cache", b"")
    assert cached(third.complete(**ASK)) == 0


def test_metrics_count_every_frontend_and_each_worker_once(three):
    everyone = frontends(three)
    grows = {
        "baton:generation_tokens_total": 60,
        "baton:time_to_first_token_seconds_count": 3,
        "baton:inter_token_latency_seconds_count": 57,
        "baton:hand_offs_total": 3,
        "baton:requests_total": 6,
    }
    wanted = {name: everyone[0].total(name) + count for name, count in grows.items()}
    for each in everyone:
        legs = each.legs(each.complete(**ASK))
        accepted = sum(leg["accepted_tokens"] for leg in legs)  # they came with no gap
        wanted["baton:inter_token_latency_seconds_count"] -= accepted
        each.refusal(TEXT, b"{")
    pages = sum(worker["pages"]["total"] for worker in three.workers())
    for each in everyone:
        eventually(lambda each=each: {name: each.total(name) for name in grows} == wanted)
        assert each.total("baton:worker_pages") == pages
    with ThreadPoolExecutor(1) as pool:
        load, before = pool.submit(three.complete_together, [ASK] * 24), everyone[0].scrape()
        while not load.done():
            for each in everyone:
                assert_nothing_fell(before, before := each.scrape())
    assert len(load.result()) == 24


@pytest.mark.slow
def test_pools_are_changed_through_a_replica_under_another_s_stream(three):
    _, asked, streaming = frontends(three)
    expected = text([three.complete(**LONG | {"stream": False})])
    prefill, decode = three.workers()
    assert asked.refusal("/cluster/workers/nobody/drain", b"", 404)["param"] == "id"
    listed = asked.call("/cluster/scale", {"decode": 2})["workers"]
    assert [worker["state"] for worker in listed] == ["ready", "ready", "starting"]
    asked.wait_for(3)
    with streaming.open(TEXT, LONG) as reply:
        stream = events(reply)
        chunks = [next(stream) for _ in range(3)]
        drained = asked.legs(chunks[0])[-1]["worker"]
        asked.call(f"/cluster/workers/{drained}/drain", b"")
        assert text([*chunks, *stream]) == expected
    _, decode = asked.wait_for(2)
    assert decode["id"] != drained
    for worker, role in [(prefill, "decode"), (decode, "prefill")]:
        asked.call(f"/cluster/workers/{worker['id']}/role", {"role": role})
    legs = streaming.legs(streaming.complete(**ASK, cache_salt="swapped"))
    assert [leg["worker"] for leg in legs] == [decode["id"], prefill["id"]]


@pytest.mark.slow
def test_connections_wait_while_every_frontend_is_replaced(three):
    everyone, workers = frontends(three), [worker["pid"] for worker in three.workers()]
    assert three.process.pid not in [each.pid for each in everyone]
    expected = text([three.complete(**ASK)])
    for each in everyone:
        os.kill(each.pid, signal.SIGSTOP)
    with ExitStack() as stack:
        address = urlsplit(three.url).netloc
        waiting = [stack.enter_context(closing(HTTPConnection(address))) for _ in range(12)]
        for connection in waiting:
            connection.request("POST", TEXT, json.dumps(ASK), three.headers)
        for each in everyone:
            os.kill(each.pid, signal.SIGKILL)
        assert {text([json.load(each.getresponse())]) for each in waiting} == {expected}
    assert [successor_of(each).pid for each in everyone]
    eventually(lambda: len(frontends(three)) == 3, 60)
    assert [worker["pid"] for worker in three.workers()] == workers


@pytest.mark.slow
def test_a_replica_that_dies_or_freezes_is_replaced_and_the_others_go_on(tiny):
    with Server(tiny, *SMALL, "--api-server-count", 2, "--worker-timeout", 2) as server:
        victim, first = frontends(server)
        expected = text([victim.complete(**LONG | {"stream": False})])
        with first.open(TEXT, LONG) as reply, victim.open(TEXT, ENDLESS) as lost:
            stream = events(reply)
            chunks = [next(stream)]
            next(events(lost))
            before = first.scrape()
            os.kill(victim.pid, signal.SIGKILL)
            assert text([*chunks, *stream]) == expected
        assert first.call("/ready")
        frozen = successor_of(victim)
        assert expected.startswith(text([frozen.complete(**ASK)])[:20])
        assert_nothing_fell(before, before := frozen.scrape())
        os.kill(frozen.pid, signal.SIGSTOP)
        assert_nothing_fell(before, first.scrape())
        last = successor_of(frozen)
        assert "frontend-1 has ended: signal 9 (Killed). Starting another in 0 s" in server.log
        assert "frontend-1 has ended: it stopped answering. Starting another in" in server.log
        assert not psutil.pid_exists(frozen.pid)
        assert_nothing_fell(before, last.scrape())
        assert last.total("vllm:num_requests_running") == 0
        server.wait_idle(30)  # the dead one's sequence is given up


@pytest.mark.slow
def test_sigterm_lets_a_replica_s_stream_finish(tiny):
    with Server(tiny, *SMALL, "--api-server-count", 2, "--worker-timeout", 600) as server:
        first, second = frontends(server)
        expected = text([first.complete(**LONG | {"stream": False})])
        children, [worker] = psutil.Process(server.process.pid).children(), server.workers()
        with second.open(TEXT, LONG) as reply:
            stream = events(reply)
            chunks = [next(stream)]
            with paused(worker):
                server.process.terminate()
                eventually(lambda: "finishing what is running" in server.log)
                assert "shutting down" in first.refusal("/ready", None, 503)["message"]
            assert text([*chunks, *stream]) == expected
        assert server.process.wait(20) == 0
        assert all(map(is_gone, children))


@pytest.mark.slow
@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_however_the_primary_ends_no_replica_is_left(tiny, ending):
    with Server(tiny, *SMALL, "--api-server-count", 2, "--shutdown-timeout", 0.2) as server:
        children = psutil.Process(server.process.pid).children()
        with frontends(server)[0].open(TEXT, ENDLESS) as reply:
            stream = events(reply)
            next(stream)
            server.process.send_signal(ending)
            assert "shutting down" in list(stream)[-1]["error"]["message"]
        assert server.process.wait(20) == (-ending if ending == signal.SIGKILL else 0)
        eventually(lambda: all(map(is_gone, children)))


@pytest.mark.slow
@pytest.mark.parametrize("moment", ["KV pool limits", "shares the port", " at http://"])
def test_ctrl_c_held_down_at_a_terminal_ends_all_quietly(tiny, moment):
    flags = ["--port", 0, "--workers", 2, "--kv-tokens", 4096, "--api-server-count", 3]
    with Process([*BATON, "serve", tiny, *flags], start_new_session=True) as server:
        first = psutil.Process(server.process.pid)
        eventually(lambda: moment in server.log and len(first.children()) == 5, 240)
        children = first.children()
        eventually(lambda: os.killpg(first.pid, signal.SIGINT) or server.process.poll() is not None)
        assert server.process.returncode == 0
        assert all(map(is_gone, children))
        news = "the weights are|KV pool limits|serving |has joined|shares the port|: role both"
        news += "|: tool calls: "
        assert [line for line in server.log.splitlines() if not re.search(news, line)] == []


@pytest.mark.slow
def test_a_joiner_serves_every_frontend_and_none_is_ready_before(tiny):
    port = free_ports(3)
    flags = ["--workers", 0, "--api-server-count", 2, "--cluster-port", port]
    with Server(tiny, *flags) as server:
        assert "1 of any role" in server.refusal("/ready", None, 503)["message"]
        with Joiner(tiny, server.url, *SMALL) as joiner:
            eventually(server.is_ready, 60)
            first, second = frontends(server)
            assert text([first.complete(**ASK)]) == text([second.complete(**ASK)])
            assert all(f"frontend at tcp://127.0.0.1:{port + n}" in joiner.log for n in range(3))


@pytest.mark.slow
def test_each_frontend_meets_workers_through_the_broker(tiny):
    with NatsServer() as broker, Joiner(tiny, broker.url, "--prefill", 1, "--decode", 1, *SMALL):
        flags = ["--workers", 0, "--min-workers", 2, "--split", "always", "--prefill-queue"]
        with Server(tiny, *flags, "--cluster", broker.url, "--api-server-count", 2) as server:
            eventually(server.is_ready, 60)
            first, second = frontends(server)
            reply = second.complete(**ASK)
            assert first.legs(reply)[-1]["fetched_tokens"] == reply["usage"]["prompt_tokens"]
            assert text([reply]) == text([first.complete(**ASK)])
        with LLM(tiny, workers=0, cluster=broker.url) as llm:
            params = SamplingParams(max_tokens=20, seed=1, ignore_eos=True)
            assert llm.generate(PROSE, params)[0].outputs[0].text == text([reply])


def test_a_replica_s_error_at_start_reaches_the_user(tiny):
    port = free_ports(3)
    command = [*BATON, "serve", tiny, "--port", 0, "--api-server-count", 2, "--cluster-port", port]
    with socket.create_server(("127.0.0.1", port + 1)):
        # The pipe closes only when no child is left to hold it.
        result = subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=60)
    assert result.returncode == 1
    said = f"frontend-1 could not start: cannot listen for workers on 127.0.0.1 port {port + 1}"
    assert said in result.stderr
    assert "Traceback" not in result.stderr


def test_replicas_that_workers_could_not_reach_are_refused(monkeypatch):
    monkeypatch.setenv("RAY_ADDRESS", "auto")
    for options, advice in [
        ({"cluster_port": 65535}, "--cluster-port"),
        ({"launcher": "ray"}, "--advertise-host"),
    ]:
        with pytest.raises(SetupError, match=advice):
            serve(Settings("m", port=0, api_server_count=2, **options))


def test_another_server_cannot_take_a_share_of_the_port(tiny, three):
    port = urlsplit(three.url).port
    command = [*BATON, "serve", tiny, "--port", port, "--api-server-count", 2]
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=60)
    assert f"port {port}: Address already in use" in result.stderr

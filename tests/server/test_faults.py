"""Worker processes die, freeze and stick in the middle of answers, which stay the same."""

import os
import secrets
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from tests.support.faults import HELD_AT, POISON, FaultyServer
from tests.support.tools import eventually


def test_the_crowd_is_held_inside_what_it_is_meant_to_be(faulty):
    texts = {kind: answer["text"] for (kind, _), answer in faulty.expected.items()}
    assert (texts["character"], texts["stop"]) == ("🎻" * 12, "go")
    assert len(faulty.call("/tokenize", {"prompt": "🎻" * 12})["tokens"]) >= 48
    assert HELD_AT % 4
    assert faulty.expected["tool", 0]["finish"] == ["tool_calls"]
    assert len(faulty.expected["choices", 1]["logprobs"]) == 70


def test_answers_outlive_the_decode_worker_from_pages_that_a_peer_has(faulty):
    [victim] = [w for w in faulty.scale(prefill=1, decode=1) if w["role"] == "decode"]
    with faulty.midway() as crowd:
        os.kill(victim["pid"], signal.SIGKILL)
        eventually(lambda: victim["id"] not in crowd.holders())
    assert len(crowd.after(victim)) == len(crowd.paths())
    assert all(leg["cached_tokens"] + leg["fetched_tokens"] for leg in crowd.after(victim))
    assert sorted(w["role"] for w in faulty.scale(prefill=1, decode=1)) == ["decode", "prefill"]


@pytest.mark.slow
def test_overlapped_steps_give_the_same_answers_across_a_kill(
    faulty, bytewise, tmp_path, monkeypatch
):
    monkeypatch.setenv("BATON_OVERLAP", "1")
    with FaultyServer(bytewise, tmp_path, "--split", "always") as server:
        assert server.expected == faulty.expected
        [victim] = [w for w in server.scale(prefill=1, decode=1) if w["role"] == "decode"]
        with server.midway() as crowd:
            os.kill(victim["pid"], signal.SIGKILL)
            eventually(lambda: victim["id"] not in crowd.holders())
        assert len(crowd.after(victim)) == len(crowd.paths())


def test_a_prefill_worker_dies_in_the_middle_of_a_transfer(faulty):
    [victim] = [w for w in faulty.scale(prefill=1, decode=1) if w["role"] == "prefill"]
    request = {"prompt": list(range(20, 620)) * 2, "seed": 1, "logprobs": 1}
    (fetched := faulty.faults / "fetched").unlink(missing_ok=True)
    with ThreadPoolExecutor() as pool:
        with faulty.fault("hold", -700):
            future = pool.submit(faulty.complete, **request)
            eventually(fetched.exists)
            os.kill(victim["pid"], signal.SIGKILL)
            faulty.wait_ready(without=[victim])
        reply = future.result()
    first, second = faulty.legs(reply)
    assert (first["worker"], first["output_tokens"]) == (victim["id"], 0)
    assert 0 < second["fetched_tokens"] == 1200 - second["computed_prompt_tokens"] < 1200
    assert reply["choices"] == faulty.complete(**request, cache_salt="afresh")["choices"]
    faulty.wait_idle()


def test_when_all_die_at_once_streams_wait_and_old_caches_are_forgotten(faulty):
    victims = faulty.scale(both=2)
    with faulty.midway() as crowd:
        faulty.complete([7] * 200, max_tokens=1)
        for victim in victims:
            os.kill(victim["pid"], signal.SIGKILL)
        eventually(lambda: len(faulty.wait_ready(without=victims)) == 2)
    assert sum(len(crowd.after(victim)) for victim in victims) >= len(crowd.paths())
    [leg] = faulty.legs(faulty.complete([7] * 200, max_tokens=1))
    assert leg["computed_prompt_tokens"] == 200


def test_a_worker_that_restarts_at_the_same_address_is_a_stranger(faulty):
    def prefiller():
        return next(worker for worker in faulty.wait_ready() if worker["role"] == "prefill")

    faulty.scale(prefill=1, decode=1)
    requests = [{"prompt": [start] * 100, "seed": 1, "logprobs": 1} for start in (30, 31)]
    expected = [faulty.complete(**request, cache_salt="before")["choices"] for request in requests]
    with faulty.fault("address", address := secrets.token_hex(8)):
        for request, choices in zip(requests, expected, strict=True):
            os.kill((victim := prefiller())["pid"], signal.SIGKILL)
            eventually(lambda gone=victim: len(faulty.wait_ready(without=[gone])) == 2)
            sockets = psutil.Process(prefiller()["pid"]).net_connections("unix")
            assert any(address in socket.laddr for socket in sockets)
            reply = faulty.complete(**request)
            assert (reply["choices"], faulty.legs(reply)[1]["fetched_tokens"]) == (choices, 100)
    faulty.wait_idle()


def test_a_frozen_worker_and_a_stuck_one_are_replaced(faulty):
    frozen, stuck = faulty.scale(both=2)
    with faulty.midway() as crowd:
        os.kill(frozen["pid"], signal.SIGSTOP)
        (faulty.faults / f"stick-{stuck['pid']}").touch()
    assert crowd.after(frozen)
    assert crowd.after(stuck)
    eventually(lambda: len(faulty.wait_ready(without=[frozen, stuck])) == 2)
    assert not any(psutil.pid_exists(worker["pid"]) for worker in (frozen, stuck))
    assert f"{frozen['id']} (both) has ended: it was silent" in faulty.log
    assert f"{stuck['id']} (both) has ended: its step made no progress" in faulty.log


def test_a_paused_frontend_condemns_nobody(faulty):
    pids = [worker["pid"] for worker in faulty.scale(both=2)]
    with faulty.midway():
        faulty.process.send_signal(signal.SIGSTOP)
        time.sleep(1.8)  # longer than --worker-timeout
        faulty.process.send_signal(signal.SIGCONT)
    assert [worker["pid"] for worker in faulty.workers()] == pids


def test_a_request_that_kills_workers_fails_alone(faulty):
    pids = [worker["pid"] for worker in faulty.scale(both=2)]
    with ThreadPoolExecutor() as pool:
        with faulty.midway() as crowd:
            future = pool.submit(faulty.refusal, "/v1/completions", {"prompt": POISON}, 500)
            eventually(lambda: not all(map(psutil.pid_exists, pids)))
        assert "3 workers in a row" in future.result()["message"]
    assert any(len(path) > 1 for path in crowd.paths())
    assert len(faulty.scale(both=2)) == 2


def test_a_replacement_that_never_starts_is_given_up_on(bytewise, tmp_path):
    with FaultyServer(bytewise, tmp_path) as server, server.fault("stillborn"):
        os.kill(server.workers()[0]["pid"], signal.SIGKILL)
        server.refusal("/v1/completions", {"prompt": "Hi"}, 503)
        assert server.process.wait(20) != 0
        assert "worker-3 could not start: exit code 3" in server.log


def test_sigterm_to_every_process_lets_what_is_running_or_queued_finish(bytewise, tmp_path):
    with FaultyServer(bytewise, tmp_path, "--workers", 2) as server, ThreadPoolExecutor() as pool:
        pids = [worker["pid"] for worker in server.workers()]
        with server.midway():
            # It needs more pages than are free, so it is still queued at the signal.
            queued = pool.submit(server.complete, [9] * 4000, max_tokens=2)
            eventually(lambda: any(worker["waiting"] for worker in server.workers()))
            for pid in [server.process.pid, *pids]:
                os.kill(pid, signal.SIGTERM)
            eventually(lambda: "finishing what is running" in server.log)
            assert "shutting down" in server.refusal("/ready", None, 503)["message"]
            server.refusal("/v1/completions", {"prompt": "Hi"}, 503)
            server.refusal("/cluster/scale", {"both": 3}, 503)
            server.workers()  # they have been woken since the signal, and so have asked to leave
        assert queued.result()["usage"]["completion_tokens"] == 2
        assert server.process.wait(20) == 0
        assert not any(map(psutil.pid_exists, pids))

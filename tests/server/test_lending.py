"""Long prefills, on a prefill worker that may borrow its neighbour's cores."""

import contextlib
import http.client
import json
import os
import time

import psutil
import pytest

from tests.support.models import write_model
from tests.support.server import SPLIT, Server
from tests.support.tools import eventually

FLAGS = [*SPLIT, "--step-tokens", 32768, "--kv-tokens", 32768]


@pytest.fixture(scope="module")
def deep(bytewise, tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("deep"), tokenizer=bytewise, num_hidden_layers=12)


@pytest.fixture(scope="module")
def server(deep):
    with Server(deep, *FLAGS, "--worker-timeout", 1) as server:
        yield server


def seconds_on(cpus, worker):
    """The CPU time of the worker's threads that may run only there."""
    seconds = 0
    for thread in psutil.Process(worker["pid"]).threads():
        with contextlib.suppress(ProcessLookupError):  # one that served a connection may end
            if os.sched_getaffinity(thread.id) <= set(cpus):
                seconds += thread.user_time + thread.system_time
    return seconds


def prefill(server, length):
    """The reply, and the share of the prefill worker's CPU time spent on its neighbour's cores."""
    worker, neighbour = server.workers()

    def used():
        return [seconds_on(cpus, worker) for cpus in (neighbour["cpus"], os.sched_getaffinity(0))]

    before = used()
    reply = server.complete([length % 97] * length, max_tokens=2, seed=1, logprobs=3)
    borrowed, total = (end - start for start, end in zip(before, used(), strict=True))
    return reply, borrowed / total


def test_an_idle_neighbour_s_cores_are_used_unless_that_is_turned_off(deep, server):
    lent, share = prefill(server, 4000)
    assert share > 0.1
    with Server(deep, *FLAGS, "--no-lend-cores") as selfish:
        alone, share = prefill(selfish, 4000)
    assert share == 0
    assert lent["choices"] == alone["choices"]


def test_cores_are_not_borrowed_while_their_owner_works(server):
    body = {"prompt": [5], "max_tokens": 20000, "ignore_eos": True, "stream": True}
    with server.open("/v1/completions", body):
        eventually(lambda: server.workers()[1]["running"])
        _, share = prefill(server, 4001)
        assert server.workers()[1]["running"]
    assert share < 0.1
    server.wait_idle()


def test_a_decode_worker_lends_between_its_steps_while_prompts_queue(deep):
    flags = "--prefill", 1, "--decode", 1, "--split", "auto", "--kv-tokens", 32768
    with Server(deep, *flags) as server, contextlib.ExitStack() as replies:

        def send(prompt, max_tokens):
            body = {"prompt": prompt, "max_tokens": max_tokens, "ignore_eos": True, "stream": True}
            client = http.client.HTTPConnection(server.url.removeprefix("http://"))
            replies.callback(client.close)
            client.request("POST", "/v1/completions", json.dumps(body))

        worker, neighbour = server.workers()
        send([5], 20000)
        eventually(lambda: server.workers()[1]["running"])
        before = seconds_on(neighbour["cpus"], worker)
        for token in range(4):
            send([token] * 30000, 1)
        eventually(lambda: seconds_on(neighbour["cpus"], worker) > before + 0.1)
        assert server.workers()[1]["running"]


def test_a_step_longer_than_the_timeout_is_not_taken_for_a_stuck_one(server):
    for length in (8000, 12000, 18000, 32000):  # until one is long enough on this machine
        leg, _ = server.legs(prefill(server, length)[0])
        assert (leg["worker"], leg["computed_prompt_tokens"]) == ("worker-0", length)
        if leg["first_token_ms"] - leg["started_ms"] > 1200:
            break
    assert "has ended" not in server.log


def test_an_idle_server_uses_next_to_no_cpu(server):
    prefill(server, 2000)
    processes = [psutil.Process(worker["pid"]) for worker in server.workers()]
    before = sum(sum(process.cpu_times()[:2]) for process in processes)
    time.sleep(0.5)
    assert sum(sum(process.cpu_times()[:2]) for process in processes) - before < 0.1

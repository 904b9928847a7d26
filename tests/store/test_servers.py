"""Stored responses outlive frontends and servers."""

import contextlib
import json
import os
import shutil
import signal
import sqlite3
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import openai
import pytest

from baton.store.sqlite import FILE_NAME
from tests.support.broker import NatsServer
from tests.support.frontends import frontends
from tests.support.models import write_model
from tests.support.server import Server, events, paused
from tests.support.tools import eventually

pytestmark = pytest.mark.slow

PATH = "/v1/responses"
SAMPLE = Path(__file__).with_name("version-1")
LONG = {"input": "Hi", "ignore_eos": True, "max_output_tokens": 800}
ONE_WORKER = ["--workers", 1, "--cpus", max(os.sched_getaffinity(0)), "--worker-timeout", 600]
ANN, BOB = "the key of Ann", "the key of Bob"
SHORT = {"input": "Hi", "max_output_tokens": 1}
SHORT_LEASE = """
import sys

if "baton.server.replicas.replica" in sys.orig_argv:
    from baton.api.responses import job

    job.LEASE_SECONDS, job._SAVE_SECONDS = 1.5, 0.25
"""
ANSWERS = {}  # the tiny model's to LONG, by seed


def streamed(server, id, after=-1):
    with server.open(f"{PATH}/{id}?stream=true&starting_after={after}") as response:
        yield from events(response)


def read_to_a_delta(stream):
    seen = []
    while not seen or "delta" not in seen[-1]:
        seen.append(next(stream))
    return seen


def answer(server, seed):
    if seed not in ANSWERS:
        ANSWERS[seed] = server.call(PATH, LONG | {"seed": seed})["output"][0]["content"][0]["text"]
    return ANSWERS[seed]


def assert_answer(server, seen, seed):
    """The events are one answer's, with none missing or repeated."""
    assert [event["sequence_number"] for event in seen] == list(range(len(seen)))
    assert len({event["item_id"] for event in seen if "item_id" in event}) == 1
    assert "".join(event.get("delta", "") for event in seen) == answer(server, seed)


def assert_whole(server, seen, seed):
    assert_answer(server, seen, seed)
    assert seen[-1]["response"] == server.call(f"{PATH}/{seen[0]['response']['id']}")


@pytest.mark.parametrize("kind", ["shared memory", "nats"])
def test_another_frontend_finishes_the_work_of_one_that_died(tiny, kind, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(SHORT_LEASE)
    env = os.environ | {"PYTHONPATH": str(tmp_path)}
    with contextlib.ExitStack() as stack:
        flags = ["--api-server-count", 2, *ONE_WORKER]
        if kind == "nats":
            flags += ["--cluster", (broker := stack.enter_context(NatsServer())).url]
        server = stack.enter_context(Server(tiny, *flags, env=env))
        doomed, other = eventually(lambda: len(both := frontends(server)) == 2 and both)
        [worker] = server.workers()
        with paused(worker):
            cancelled = doomed.call(PATH, LONG | {"background": True})["id"]
            assert other.call(f"{PATH}/{cancelled}/cancel", {})["status"] == "cancelled"
            streams = []
            for seed, background in enumerate([True, False]):
                body = LONG | {"seed": seed, "background": background, "stream": True}
                streams.append(events(stack.enter_context(doomed.open(PATH, body))))
        seen = list(map(read_to_a_delta, streams))
        with paused(worker):
            ids = [each[0]["response"]["id"] for each in seen]
            follower = streamed(other, ids[0])
            followed = read_to_a_delta(follower)  # so some output ids have been saved
            eventually(
                lambda: all(other.call(f"{PATH}/{id}")["status"] == "in_progress" for id in ids)
            )
            os.kill(doomed.pid, signal.SIGKILL)
        assert_whole(other, followed + list(follower), 0)
        for seed, (id, start) in enumerate(zip(ids, seen, strict=True)):
            assert_whole(other, start + list(streamed(other, id, len(start) - 1)), seed)
        if kind == "nats":
            assert_an_outage_fails_only_who_asked_for_the_store(other, broker, worker)
            assert server.log.count("is answered with `store: false`") == 1
        server.process.send_signal(signal.SIGINT)  # the dead frontend's pages are held for 10 s
        assert server.process.wait(60) == 0


def assert_an_outage_fails_only_who_asked_for_the_store(server, broker, worker):
    def streaming(**fields):
        return events(stack.enter_context(server.open(PATH, fields | {"stream": True})))

    with contextlib.ExitStack() as stack:
        with paused(worker):
            plain, stored = streaming(**LONG, seed=0), streaming(**SHORT, store=True)
            broker.stop()
        assert_answer(server, seen := list(plain), 0)
        assert (seen[0]["response"]["store"], seen[-1]["response"]["store"]) == (True, False)
        assert list(stored)[-1]["type"] == "response.failed"
        assert_only_who_asked_is_refused(server, SHORT, 503, "store_unavailable")

        with paused(worker):  # and a stream outlives the loss of its record
            broker.start()
            eventually(lambda: next(streaming(**SHORT))["response"]["store"])
            plain = streaming(**SHORT)
            server.call(f"{PATH}/{next(plain)['response']['id']}", method="DELETE")
        last = list(plain)[-1]["response"]
        assert (last["usage"]["output_tokens"], last["store"]) == (1, False)


def assert_only_who_asked_is_refused(server, body, status, code):
    for asked in ({"store": True}, {"store": True, "stream": True}, {"background": True}):
        assert server.refusal(PATH, body | asked, status)["code"] == code
    with server.open(PATH, body | {"stream": True}) as response:
        replies = [event["response"] for event in events(response) if "response" in event]
    replies += [server.call(PATH, body | asked) for asked in ({}, {"store": False})]
    assert [reply["store"] for reply in replies] == [False] * 5
    assert [reply["usage"]["output_tokens"] for reply in replies[2:]] == [1] * 3


def begin_and_pause(server, stack, **fields):
    """Returns the first events of a background response, which then makes no progress."""
    [worker] = server.workers()
    with server.open(PATH, LONG | {"background": True, "stream": True} | fields) as response:
        seen = read_to_a_delta(events(response))
        os.kill(worker["pid"], signal.SIGSTOP)
    stack.callback(_end, worker["pid"])
    return seen


def _end(pid):
    with contextlib.suppress(ProcessLookupError):
        os.kill(pid, signal.SIGKILL)


def write_until_killed(server):
    """Kills the server while clients store responses. Returns those that it acknowledged."""
    acknowledged, enough = [], threading.Event()

    def write():
        with contextlib.suppress(openai.APIConnectionError):
            while True:
                made = server.openai.responses.create(input="Hi", max_output_tokens=1)
                acknowledged.append(made)
                if len(acknowledged) >= 30:
                    enough.set()

    with ThreadPoolExecutor(4) as pool:
        writers = [pool.submit(write) for _ in range(4)]
        enough.wait(60)
        server.process.kill()
        server.process.wait()
    assert [writer.result() for writer in writers] == [None] * 4
    return acknowledged


def test_a_state_dir_outlives_its_servers(tiny, smol, tmp_path):
    state = shutil.copytree(SAMPLE, tmp_path / "state")
    flags = ["--state-dir", state, *ONE_WORKER]
    flags += ["--response-store-days", 100_000]  # the sample grows old

    changed = write_model(tmp_path / "changed", tokenizer=smol, seed=1, vocab_size=49200)
    with Server(changed, BOB, *flags, key=ANN) as server:
        with paused(server.workers()[0]), server.open(PATH, LONG | {"stream": True}) as response:
            unfinished = next(events(response))["response"]["id"]
            response.close()
            eventually(lambda: server.call(f"{PATH}/{unfinished}")["status"] == "incomplete")
        sample = json.loads((SAMPLE / "expected.json").read_text())
        for id, expected in sample.items():
            assert server.call(f"{PATH}/{id}") == expected["response"]
            assert server.call(f"{PATH}/{id}/input_items") == expected["input_items"]
            if "events" in expected:
                assert list(streamed(server, id)) == expected["events"]
            server.call(PATH, {"input": "So?", "previous_response_id": id, "max_output_tokens": 1})
        acknowledged = write_until_killed(server)
    assert not any(ANN.encode() in path.read_bytes() for path in state.iterdir())

    # The keys change places, and the cluster token is another.
    flags += ["--cluster-token", "a new token for the cluster"]
    with Server(tiny, ANN, *flags, key=BOB) as server, contextlib.ExitStack() as stack:
        id = acknowledged[0].id
        for route, method in [("", "GET"), ("", "DELETE"), ("/cancel", "POST")]:
            server.refusal(f"{PATH}/{id}{route}", None, 404, method=method)
        server.refusal(PATH, {"input": "So?", "previous_response_id": id})
        server.refusal(PATH, {"input": [{"id": acknowledged[0].output[0].id}]}, 404)
        anns = server.openai.with_options(api_key=ANN).responses
        assert [anns.retrieve(each.id) for each in acknowledged] == acknowledged
        *_, last = anns.retrieve(unfinished, stream=True)
        assert last.type == "response.failed"
        assert "weights or arithmetic have changed" in last.response.error.message
        seen = begin_and_pause(server, stack, seed=0)
        server.process.terminate()
        eventually(lambda: "finishing" in server.log)
        stack.close()
        assert server.process.wait(60) == 0

    flags += ["--response-store-gb", 0.001, "--max-num-queued-reqs", 1]
    with Server(tiny, *flags, key=BOB) as server, contextlib.ExitStack() as stack:
        id = seen[0]["response"]["id"]
        assert_whole(server, seen + list(streamed(server, id, len(seen) - 1)), 0)
        assert server.legs({"id": id})  # this server computed the rest
        with paused(server.workers()[0]):
            queued = server.call(PATH, LONG | {"background": True})["id"]
            server.refusal(PATH, LONG | {"background": True}, 429)
            server.call(f"{PATH}/{queued}", method="DELETE")
        server.wait_idle()
        assert_a_full_store_fails_only_who_asked_for_it(server)
        id = begin_and_pause(server, stack)[0]["response"]["id"]
        server.process.send_signal(signal.SIGINT)
        eventually(lambda: server.process.poll() is not None or not stack.close())
        server.process.wait(60)
    with contextlib.closing(sqlite3.connect(state / FILE_NAME)) as db:
        [(head,)] = db.execute("SELECT head FROM heads WHERE id = ?", [id])
    assert json.loads(head)["handed_on"]


def assert_a_full_store_fails_only_who_asked_for_it(server):
    def holding(size):
        return SHORT | {"metadata": {"a": os.urandom(size).hex()}}

    assert_only_who_asked_is_refused(server, holding(1 << 20), 507, "store_full")
    # The store has room for a stream's start, which repeats this, but not for its end.
    body = holding(1 << 18) | {"stream": True}
    with server.open(PATH, body | {"store": True}) as response:
        assert "is full" in list(events(response))[-1]["response"]["error"]["message"]
    with server.open(PATH, body) as response:
        first, *_, last = (event.get("response") for event in events(response))
    assert (first["store"], last["store"], last["usage"]["output_tokens"]) == (True, False, 1)

    def is_gone():
        with server.open(f"{PATH}/{first['id']}") as response:
            return response.status == 404

    eventually(is_gone)

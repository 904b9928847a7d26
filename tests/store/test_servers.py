"""Stored responses outlive frontends and servers."""

import contextlib
import json
import os
import shutil
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import openai
import pytest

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


def streamed(server, id, after=-1):
    with server.open(f"{PATH}/{id}?stream=true&starting_after={after}") as response:
        yield from events(response)


def read_to_a_delta(stream):
    seen = []
    while not seen or "delta" not in seen[-1]:
        seen.append(next(stream))
    return seen


def assert_whole(server, seen, seed):
    """The events are one answer's, with none missing or repeated."""
    assert [event["sequence_number"] for event in seen] == list(range(len(seen)))
    assert len({event["item_id"] for event in seen if "item_id" in event}) == 1
    expected = server.call(PATH, LONG | {"seed": seed})["output"][0]["content"][0]["text"]
    assert "".join(event.get("delta", "") for event in seen) == expected
    assert seen[-1]["response"] == server.call(f"{PATH}/{seen[0]['response']['id']}")


@pytest.mark.parametrize("kind", ["shared memory", "nats"])
def test_another_frontend_finishes_the_work_of_one_that_died(tiny, kind):
    with contextlib.ExitStack() as stack:
        flags = ["--api-server-count", 2, *ONE_WORKER]
        if kind == "nats":
            flags += ["--cluster", stack.enter_context(NatsServer()).url]
        server = stack.enter_context(Server(tiny, *flags))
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
            assert {other.call(f"{PATH}/{id}")["status"] for id in ids} == {"in_progress"}
            os.kill(doomed.pid, signal.SIGKILL)
        assert_whole(other, followed + list(follower), 0)
        for seed, (id, start) in enumerate(zip(ids, seen, strict=True)):
            assert_whole(other, start + list(streamed(other, id, len(start) - 1)), seed)
        server.process.send_signal(signal.SIGINT)  # the dead frontend's pages are held for 10 s
        assert server.process.wait(60) == 0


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

    with Server(tiny, BOB, *flags, key=ANN) as server:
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
        seen = begin_and_pause(server, stack, seed=3)
        server.process.terminate()
        eventually(lambda: "finishing" in server.log)
        stack.close()
        assert server.process.wait(60) == 0

    with Server(tiny, *flags, key=BOB) as server, contextlib.ExitStack() as stack:
        id = seen[0]["response"]["id"]
        assert_whole(server, seen + list(streamed(server, id, len(seen) - 1)), 3)
        assert server.legs({"id": id})  # this server computed the rest
        id = begin_and_pause(server, stack)[0]["response"]["id"]
        server.process.send_signal(signal.SIGINT)
        eventually(lambda: server.process.poll() is not None or not stack.close())
        server.process.wait(60)

    changed = write_model(tmp_path / "changed", tokenizer=smol, seed=1, vocab_size=49200)
    flags += ["--response-store-gb", 0.001, "--max-num-queued-reqs", 1]
    with Server(changed, *flags, key=BOB) as server:
        *_, last = streamed(server, id)
        assert last["type"] == "response.failed"
        assert "weights or arithmetic have changed" in last["response"]["error"]["message"]
        body = {"input": "Hi", "max_output_tokens": 1, "metadata": {"a": os.urandom(1 << 20).hex()}}
        assert server.refusal(PATH, body, 507)["code"] == "store_full"
        server.call(PATH, body | {"store": False})
        with paused(server.workers()[0]):
            queued = server.call(PATH, LONG | {"background": True})["id"]
            server.refusal(PATH, LONG | {"background": True}, 429)
            server.call(f"{PATH}/{queued}", method="DELETE")

"""Servers on the torch back end, against the native one. Their ranks talk over gloo on loopback."""

import os
import signal
from itertools import islice

import psutil
import pytest

from tests.support import streams
from tests.support.adapters import write_adapter
from tests.support.drafts import DraftForcer
from tests.support.hosts import Namespace
from tests.support.models import write_model
from tests.support.server import BATON, Joiner, Process, Server, events, is_gone
from tests.support.tools import PROSE, eventually, require_module

pytestmark = pytest.mark.slow

SMALL = ["--kv-tokens", 2048, "--split", "always"]
# Each is longer than a page, and leaves no doubt about what follows.
CLEAR_CUT = [
    ", ".join(map(str, range(1, 16))) + ",",
    f"{PROSE[:200]}\n{PROSE[:61]}",
]
GREEDY = {"temperature": 0, "max_tokens": 8, "logprobs": 0}
# The tiny model's own choices are near ties, so it is left one token to choose.
FORCED = GREEDY | {"prompt": PROSE[:300], "logit_bias": {"500": 100}}


@pytest.fixture(autouse=True)
def only_loopback(monkeypatch, smol):
    require_module("torch")
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    with Namespace() as namespace, namespace.entered():
        yield


def assert_handed_off(server, request, expected, prefill, decode):
    server.call("/reset_prefix_cache", b"")
    reply = server.complete(**request)
    first, second = server.legs(reply)
    assert (first["worker"], second["worker"]) == (prefill["id"], decode["id"])
    assert second["fetched_tokens"] > 0
    assert_close(reply["choices"][0], expected["choices"][0])


def assert_close(choice, expected):
    assert choice["text"] == expected["text"]
    ours, theirs = (each["logprobs"]["token_logprobs"] for each in (choice, expected))
    assert ours == pytest.approx(theirs, abs=0.1)


def give_roles(server, prefill, decode):
    for role, worker in {"prefill": prefill, "decode": decode}.items():
        server.call(f"/cluster/workers/{worker['id']}/role", {"role": role})


def ranks_of(worker):
    first = psutil.Process(worker["pid"])
    return [first, *first.children()]


def test_slices_of_three_and_one_hand_off_both_ways_with_the_native_answer(smol, tmp_path):
    """With right and wrong drafts, though the native answer had none."""
    drafts = DraftForcer(tmp_path)
    env = os.environ | drafts.env
    requests = [GREEDY | {"prompt": prompt} for prompt in CLEAR_CUT]
    with Server(smol, *SMALL, "--no-speculate", env=env) as native:
        expected = [native.complete(**request) for request in requests]
    flags = ["--backend", "torch", "--prefill-slices", 3, "--decode-slices", 1, "--speculate"]
    with Server(smol, *SMALL, *flags, env=env) as server, drafts.checking("random"):
        three, one = workers = server.workers()
        assert [(each["backend"], each["ranks"]) for each in workers] == [
            ("torch", 3),
            ("torch", 1),
        ]
        assert len(ranks := ranks_of(three)) == 3
        for pair in [(three, one), (one, three)]:
            give_roles(server, *pair)
            for request, answer in zip(requests, expected, strict=True):
                assert_handed_off(server, request, answer, *pair)
    assert all(map(is_gone, ranks))


def test_back_ends_mix_only_if_allowed_and_more_ranks_than_kv_heads_hand_off(tiny):
    with Server(tiny, *SMALL) as native:
        expected = native.complete(**FORCED)
        with Joiner(tiny, native.url, "--backend", "torch") as joiner:
            assert joiner.process.wait(120) == 1
            assert "arithmetic is torch-cpu, where the cluster has native" in joiner.log
            assert "--allow-mixed" in joiner.log
    flags = ["--prefill-backend", "torch", "--prefill-slices", 4, "--decode", 1, "--allow-mixed"]
    with Server(tiny, *SMALL, *flags) as server:
        four, native = workers = server.workers()
        assert [each["backend"] for each in workers] == ["torch", "native"]
        for pair in [(four, native), (native, four)]:
            give_roles(server, *pair)
            assert_handed_off(server, FORCED, expected, *pair)


def test_slices_with_4_bit_weights_and_int8_kv_hand_off(tiny):
    flags = [*SMALL, "--backend", "torch", "--quantization", "int4", "--kv-cache-dtype", "int8"]
    with Server(tiny, *flags) as alone:
        expected = alone.complete(**FORCED)
        # A stream resumes only from tokens that are known, since these workers promise no repeat.
        whole = streams.stream(alone, "/v1/completions", FORCED)
        streams.assert_resumes(alone, "/v1/completions", FORCED, whole, 3)
        alone.call("/reset_prefix_cache", b"")
        assert "torch on a CPU" in streams.refused(alone, "/v1/completions", FORCED, whole[2].id)
    with Server(tiny, *flags, "--prefill-slices", 2, "--decode-slices", 1) as server:
        workers = server.workers()
        for pair in [workers, workers[::-1]]:
            give_roles(server, *pair)
            assert_handed_off(server, FORCED, expected, *pair)


def test_a_slice_is_replaced_whole_when_a_rank_dies_or_freezes(tiny):
    flags = ["--decode-backend", "torch", "--decode-slices", 2, "--prefill", 1, "--allow-mixed"]
    request = FORCED | {"max_tokens": 600, "stream": True, "ignore_eos": True}
    # The answer is one token over and over, so drafts could finish it before the fault.
    with Server(tiny, *SMALL, *flags, "--worker-timeout", 3, "--no-speculate") as server:
        worker, answers = server.workers()[1], []
        for fault, cause in [
            (signal.SIGKILL, "its rank 1 has ended: signal 9"),
            (signal.SIGSTOP, "its step made no progress"),
        ]:
            ranks = ranks_of(worker)
            with server.open("/v1/completions", request) as reply:
                chunks = list(islice(stream := events(reply), 3))
                os.kill(ranks[1].pid, fault)
                chunks += stream
            _, broken, *later = server.legs(chunks[0])
            assert (broken["worker"], bool(later)) == (worker["id"], True)
            logprobs = [chunk["choices"][0]["logprobs"]["token_logprobs"] for chunk in chunks]
            answers.append([value for some in logprobs for value in some])
            eventually(lambda: cause in server.log and all(map(is_gone, ranks)))  # noqa: B023
            if fault == signal.SIGKILL:
                worker = server.wait_for(2, 120)[1]
        assert len(answers[0]) == 600
        assert answers[0] == pytest.approx(answers[1], abs=0.1)


def test_a_rank_that_cannot_start_says_why(tiny, tmp_path):
    """Only the second rank reads the end of this tensor."""

    def spoil(tensors):
        tensors["lm_head.weight"][-1] = float("nan")

    folder = write_model(tmp_path, tokenizer=tiny, vocab_size=49200, edit=spoil)
    flags = ["--port", 0, "--backend", "torch", "--decode-slices", 2]
    with Process([*BATON, "serve", folder, *SMALL, *flags]) as failing:
        assert failing.process.wait(120) == 1
        assert "could not start: its rank 1 has ended: lm_head.weight" in failing.log


def test_an_adapter_outlives_a_swap_and_both_match_the_native_back_end(bytewise, tmp_path):
    old, new = (write_model(tmp_path / str(n), tokenizer=bytewise, seed=n) for n in range(2))
    flags = ["--kv-tokens", 2048, "--lora-modules", f"a={write_adapter(tmp_path / 'a', old)}"]

    def scores(server, model):
        ask = {"model": model, "prompt": PROSE[:60], "max_tokens": 0, "echo": True, "logprobs": 0}
        return server.call("/v1/completions", ask)["choices"][0]["logprobs"]["token_logprobs"][1:]

    with Server(new, *flags) as native, Server(old, *flags, "--backend", "torch") as server:
        before = scores(server, "a")
        server.call("/update_weights_from_disk", {"model_path": str(new)})
        for model in ("m", "a"):
            assert scores(server, model) == pytest.approx(scores(native, model), abs=0.1)
        for other in (before, scores(server, "m")):
            assert scores(server, "a") != pytest.approx(other, abs=0.3)

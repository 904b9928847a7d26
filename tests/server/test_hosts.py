"""A frontend, a prefill worker and a decode worker, each on a host of its own."""

import os
import re
import signal
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace

import pytest

from baton.protocol.credentials import derive
from tests.support.faults import Saboteur
from tests.support.hosts import hosts
from tests.support.models import write_model
from tests.support.server import BATON, Joiner, Server
from tests.support.tools import PROSE, require_module

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="namespaces")]

SECRET = "a-token-that-must-never-travel"
TOKEN = ["--cluster-token", SECRET]
SMALL = ["--kv-tokens", 16384]
ASK = {"prompt": PROSE[:600], "max_tokens": 20, "seed": 1, "logprobs": 0}
LONG = ASK | {"max_tokens": 1000, "ignore_eos": True}
# These hosts share a kernel, and UCX would find its way round the network through that.
ENV = {"UCX_TLS": "tcp"}


def text(reply):
    return reply["choices"][0]["text"]


@pytest.fixture(scope="module")
def expected(tiny):
    with Server(tiny, *SMALL) as alone:
        return alone.complete(**ASK)["choices"], text(alone.complete(**LONG))


def on(host, **env):
    return {"command": [*host.command, *BATON], "env": os.environ | ENV | env}


class Cluster:
    def __init__(self, stack, model, transfer, expected):
        self.transfer, self.expected = transfer, expected
        front, *others = stack.enter_context(hosts(3))
        stack.enter_context(front.entered())
        flags = ["--workers", 0, "--split", "always", "--worker-timeout", 3, *TOKEN]
        self.server = stack.enter_context(
            Server(model, "--host", front.address, *flags, **on(front))
        )
        self.front, self.roles = front, {}
        self.saboteur = Saboteur(Path(stack.enter_context(tempfile.TemporaryDirectory())))
        # With no flag, hosts find by themselves that they cannot share memory.
        flags = [*SMALL, *TOKEN, *["--transfer", "nixl"] * (transfer == "nixl")]
        for role, host in zip(["prefill", "decode"], others, strict=True):
            place = on(host, **self.saboteur.env)
            joiner = Joiner(model, self.server.url, "--role", role, *flags, **place)
            self.roles[role] = SimpleNamespace(host=host, joiner=stack.enter_context(joiner))

    def worker(self, role):
        return next(each for each in self.server.workers() if each["role"] == role)

    def check_hand_off(self):
        """The answer is a single worker's, and all of the prompt's KV came over the network."""
        self.server.call("/reset_prefix_cache", b"")
        reply = self.server.complete(**ASK)
        assert reply["choices"] == self.expected[0]
        prefill, decode = self.server.legs(reply)
        assert (prefill["stage"], decode["stage"]) == ("prefill", "decode")
        assert decode["fetched_tokens"] == reply["usage"]["prompt_tokens"]
        assert decode["computed_prompt_tokens"] == 0
        used = re.findall(r"pulling from ([\d.]+):\d+ over (\w+)", self.roles["decode"].joiner.log)
        assert used == [(self.roles["prefill"].host.address, self.transfer)]

    def check_an_answer_that_loses_its_decoder(self, meanwhile):
        """Its host is cut off in the middle of a long answer, and until that has ended."""
        worker = self.worker("decode")
        with (
            self.saboteur.held_answer(self.server, LONG) as (first, rest, release),
            self.roles["decode"].host.cut_off(),
        ):
            release()
            meanwhile(worker)
            assert "".join(map(text, [first, *rest])) == self.expected[1]
            assert [each["role"] for each in self.server.wait_for(1)] == ["prefill"]
        *_, lost, last = self.server.legs(first)
        assert lost["worker"] == worker["id"] != last["worker"]


@pytest.mark.parametrize("transfer", ["tcp", "nixl"])
def test_answers_are_a_single_workers_whatever_the_network_does(tiny, expected, transfer):
    if transfer == "nixl":
        require_module("nixl_cu12")
    with ExitStack() as stack:
        cluster = Cluster(stack, tiny, transfer, expected)
        server, (prefill, decode) = cluster.server, cluster.roles.values()
        pids = {worker["pid"] for worker in server.wait_for(2)}
        cluster.check_hand_off()

        with prefill.host.delayed(0.02), decode.host.delayed(0.02):
            start = time.monotonic()
            server.workers()
            assert time.monotonic() - start >= 0.04
            cluster.check_hand_off()

        cluster.check_an_answer_that_loses_its_decoder(lambda _: None)
        assert {worker["pid"] for worker in server.wait_for(2)} == pids
        cluster.check_hand_off()

        def lose_host(worker):
            os.kill(worker["pid"], signal.SIGKILL)
            decode.joiner.process.kill()
            decode.joiner.process.wait()

        cluster.check_an_answer_that_loses_its_decoder(lose_host)
        assert server.complete(**ASK)["choices"] == expected[0]


@pytest.mark.parametrize("transfer", ["tcp", "nixl"])
def test_the_network_sees_no_token_and_no_control_message(tiny, expected, transfer):
    if transfer == "nixl":
        require_module("nixl_cu12")
    with ExitStack() as stack:
        cluster = Cluster(stack, tiny, transfer, expected)
        host = cluster.roles["decode"].host
        with host.captured() as flows:  # in time for its joining, since Python is slow to start
            name = cluster.server.wait_for(2) and cluster.worker("decode")["id"]
            cluster.check_hand_off()
    everything = b"".join(flows.values())
    assert b"POST /cluster/join" in everything
    assert b"Open" in everything
    assert (b"Region" in everything) == (transfer == "nixl")
    assert SECRET.encode() not in everything
    assert derive(SECRET, b"control") not in everything
    control = [flow for flow in flows.values() if flow.startswith(b"\xff") and b"CURVE" in flow]
    assert len(control) == 4  # two sockets, both ways
    for word in (name, "Hello", "Heartbeat", "Reserve", "Token", "temperature"):
        assert word.encode() not in everything


def test_a_missing_or_wrong_token_or_model_is_refused_clearly(tiny, smol, tmp_path):
    retrained = write_model(tmp_path, tokenizer=smol, vocab_size=49200, seed=1)
    with hosts(2) as (front, other), front.entered(), ExitStack() as stack:
        flags = ["--host", front.address, "--workers", 0, *TOKEN]
        server = stack.enter_context(Server(tiny, *flags, **on(front)))
        cases = {
            "which needs a cluster token": (tiny, server.url),
            "the cluster token is wrong": (tiny, server.url, "--cluster-token", "x" * 16),
            "the digest of its checkpoint's weights": (retrained, server.url, *TOKEN),
        }
        joiners = {
            said: stack.enter_context(Joiner(*case, *SMALL, **on(other)))
            for said, case in cases.items()
        }
        for said, joiner in joiners.items():
            assert joiner.process.wait(60) == 1
            assert said in joiner.log
        assert server.workers() == []

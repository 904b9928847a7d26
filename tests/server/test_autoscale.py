"""`--autoscale`, on worker processes."""

import itertools
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import psutil
import pytest

from tests.support.server import Joiner, Server
from tests.support.tools import eventually

SMALL = ["--kv-tokens", 32768, "--cluster-token", "0123456789abcdef"]
ASKS = [{"prompt": [100 + n] * 1800, "max_tokens": 3, "seed": n, "logprobs": 1} for n in range(8)]


def hasty(patch=""):
    """The command `baton`, with a planner that waits for a second where it would a minute."""
    script = f"""
from baton.controller import autoscale
from baton.cli import main
from baton.cluster.host import topology as host
autoscale.PACE = autoscale.Pace(0.02, 0.3, 0.5, role=0.2, grow=0.3, shrink=1, retry=0.05)
{patch}
main()
"""
    return [sys.executable, "-c", script]


@pytest.fixture(scope="module")
def expected(tiny):
    with Server(tiny, *SMALL) as alone:
        return [alone.complete(**ask)["choices"] for ask in ASKS]


@contextmanager
def long_prompts(server, expected):
    """Keeps a queue of them, however quick the machine is, and checks every answer."""
    done = threading.Event()

    def ask(number):
        for turn in itertools.takewhile(lambda _: not done.is_set(), range(10_000)):
            reply = server.complete(**ASKS[number], cache_salt=str(turn))
            assert reply["choices"] == expected[number]

    with ThreadPoolExecutor(len(ASKS)) as pool:
        users = [pool.submit(ask, number) for number in range(len(ASKS))]
        try:
            yield
        finally:
            done.set()
            for user in users:
                user.result()


@pytest.mark.slow
@pytest.mark.parametrize("joined", [0, 2])
def test_a_queue_of_prompts_turns_a_decoder_to_prefill_and_no_answer_changes(
    tiny, expected, joined
):
    pools = ["--prefill", 1, "--decode", 2 - joined, "--autoscale", f"{3 - joined}:{3 - joined}"]
    with ExitStack() as stack:
        server = Server(tiny, *pools, "--split", "always", "--ttft-target", 10, *SMALL)
        stack.enter_context(server)
        if joined:
            stack.enter_context(Joiner(tiny, server.url, "--decode", joined, *SMALL))
        before = server.wait_for(3)
        with long_prompts(server, expected):
            eventually(lambda: [w["role"] for w in server.workers()].count("prefill") == 2, 60)
            assert server.complete(**ASKS[0])["choices"] == expected[0]
        assert "the role prefill, because the TTFT target needs" in server.log
        assert {w["pid"] for w in server.workers()} == {w["pid"] for w in before}


@pytest.mark.slow
def test_it_grows_under_load_and_shrinks_when_idle(tiny, expected):
    flags = ["--autoscale", "1:2", "--ttft-target", 10]  # a quick CPU would meet the default
    with Server(tiny, *flags, *SMALL, command=hasty()) as server:
        with long_prompts(server, expected):
            grown = server.wait_for(2)
            assert [worker["role"] for worker in grown] == ["both", "both"]
            eventually(lambda: all(worker["running"] for worker in server.workers()))
        server.wait_for(1)
        eventually(lambda: sum(psutil.pid_exists(worker["pid"]) for worker in grown) == 1)
        assert "autoscale: starting 1 both, because" in server.log
        assert "autoscale: stopping worker-" in server.log
        assert server.complete(**ASKS[0])["choices"] == expected[0]


@pytest.mark.slow
@pytest.mark.parametrize("workers", [0, 3])
def test_pools_outside_the_range_are_brought_into_it(tiny, expected, workers):
    with Server(tiny, "--workers", workers, "--autoscale", "1:1", *SMALL) as server:
        server.wait_for(1)
        eventually(server.is_ready)
        assert f"it keeps {workers}, and --autoscale is 1:1" in server.log
        assert server.complete(**ASKS[0])["choices"] == expected[0]


def test_a_refusal_is_logged_once_however_often_it_is_tried(tiny, expected):
    patch = """
import sys
from baton.controller.controller import Controller
host.free_memory = lambda: 400 << 20
scale = Controller.scale
Controller.scale = lambda *arguments: print("tried", file=sys.stderr) or scale(*arguments)
"""
    with Server(tiny, "--autoscale", "2:2", *SMALL, command=hasty(patch)) as server:
        eventually(lambda: server.log.count("tried\n") >= 4)
        assert server.log.count("there is no memory for 1 more worker") == 1
        assert server.complete(**ASKS[0])["choices"] == expected[0]

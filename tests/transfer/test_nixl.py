"""UCX looks for addresses by itself, so these run in network namespaces."""

import os
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest

from baton import extras
from baton.errors import SetupError
from tests.support.hosts import Namespace, hosts
from tests.support.tools import ROOT, eventually, require_module


@pytest.mark.slow
def test_nixl(tmp_path):
    require_module("nixl_cu12")
    options = ["-q", "-p", "no:cacheprovider", f"--basetemp={tmp_path}"]
    names = ["nixl_pulls.py", "nixl_embeddings.py", "nixl_staged.py"]
    files = map(Path(__file__).with_name, names)  # in one process, since each imports torch
    with Namespace() as alone:
        subprocess.run(
            [*alone.command, sys.executable, "-m", "pytest", *options, *files],
            env=os.environ | {"UCX_TLS": "tcp", "HF_HUB_OFFLINE": "1"},
            check=True,
            timeout=200,
        )


def test_a_gpu_gets_the_build_for_its_cuda(monkeypatch):
    monkeypatch.setattr(extras, "_is_installed", lambda module: module == "nixl_cu12")
    assert extras.find_nixl() == extras.find_nixl("12.8") == "nixl_cu12"
    with pytest.raises(SetupError, match=r"CUDA 13\.0: run `pip install nixl-cu13`"):
        extras.find_nixl("13.0")


class Peer:
    def __init__(self, stack, host):
        require_module("nixl_cu12")
        self.process = subprocess.Popen(
            [*host.command, sys.executable, "-m", "tests.transfer.nixl_peer", host.address],
            env=os.environ | {"UCX_TLS": "tcp", "PYTHONPATH": str(ROOT)},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        stack.enter_context(self.process)
        stack.callback(self.process.kill)
        self.host, self.endpoint = host, self.process.stdout.readline().strip()

    def ask(self, *words):
        print(*words, file=self.process.stdin, flush=True)
        return self.process.stdout.readline().strip()

    def stops_cleanly(self):
        self.process.stdin.close()
        return self.process.wait(10) == 0


@pytest.mark.slow
def test_a_read_that_is_cut_off_fails_in_time_and_never_lands_in_a_page():
    with hosts(3) as made, ExitStack() as stack:
        taker, holder, other = (Peer(stack, host) for host in made)
        for _ in ("while it connects", "once it is connected"):
            assert taker.ask("pause", holder.endpoint) == "about to read"
            with holder.host.cut_off():
                assert "went silent" in taker.ask("go")
                assert taker.ask("reads") == "1"
            eventually(lambda: taker.ask("reads") == "0")
            assert taker.ask("written") == "False"
            assert taker.ask("pull", holder.endpoint) == "nixl"

        assert taker.ask("pause", holder.endpoint) == "about to read"
        with holder.host.cut_off():
            assert "went silent" in taker.ask("go")
            assert taker.ask("pull", other.endpoint) == "nixl"
            assert taker.stops_cleanly()
        assert other.ask("pull", holder.endpoint) == "nixl"


@pytest.mark.slow
def test_either_side_outlives_the_others_death_in_a_read():
    with hosts(3) as made, ExitStack() as stack:
        first, second, third = (Peer(stack, host) for host in made)
        assert first.ask("pull", second.endpoint) == "nixl"
        assert first.ask("pause", second.endpoint) == "about to read"
        second.process.kill()
        second.process.wait()
        assert first.ask("go").startswith(("a NIXL read failed", "the connection was cut short"))
        eventually(lambda: first.ask("reads") == "0")
        assert first.ask("pull", third.endpoint) == "nixl"

        assert first.ask("pause", third.endpoint) == "about to read"
        first.process.kill()
        first.process.wait()
        assert third.ask("pull", third.endpoint) == "nixl"
        assert third.stops_cleanly()

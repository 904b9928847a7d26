"""These tests run against recorded exchanges, or against real servers if $VLLM names a command."""

import os
import re
import shlex
import sys
import urllib.request
from typing import NamedTuple

import pytest

from tests.support import vllm_recording
from tests.support.server import Server
from tests.support.tools import ROOT


class Vllm(NamedTuple):
    is_real: bool
    command: list[str]
    arguments: list[str]

    def serve(self, model, *flags, more=()):
        own = ["--engine", "vllm", "--vllm-command", shlex.join(self.command)]
        sizes = ["--max-model-len", 2048, "--kv-tokens", 8192]
        return Server(model, *own, *sizes, *flags, "--", *self.arguments, *more, patience=900)

    def metric(self, worker, name):
        with urllib.request.urlopen(f"{worker['url']}/metrics") as response:
            lines = re.findall(rf"(?m)^vllm:{name}{{.*}} (\S+)$", response.read().decode())
        assert lines
        return sum(map(float, lines))


@pytest.fixture(scope="session")
def vllm(tmp_path_factory):
    arguments = ["--enforce-eager", "--dtype", "float32"]
    if not (command := os.environ.get("VLLM")):
        yield Vllm(False, [sys.executable, str(ROOT / "tests/support/vllm_replay.py")], arguments)
    elif not os.environ.get("RECORD"):
        yield Vllm(True, shlex.split(command), arguments)
    else:
        folder = tmp_path_factory.mktemp("tapped")
        tap = ["env", f"VLLM_RECORD={folder}", f"PYTHONPATH={ROOT}/tests/support/vllm_tap"]
        yield Vllm(
            True, [*tap, *shlex.split(command)], [*arguments, "--middleware", "baton_tap.Tap"]
        )
        vllm_recording.save(folder)

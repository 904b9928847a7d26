import shlex
import sys

import pytest

from baton import log as logs
from baton.cli import main
from baton.server import joiner
from baton.server import main as server


@pytest.fixture
def run_line(monkeypatch):
    """The settings that a command line would be run with, or its error."""

    def run_line(line):
        found = []
        monkeypatch.setattr(server, "serve", found.append)
        monkeypatch.setattr(joiner, "work", found.append)
        monkeypatch.setattr(sys, "argv", ["baton", *shlex.split(line)])
        with pytest.raises(SystemExit) as ending:
            main()
        return found[0] if found else ending.value.code

    monkeypatch.setattr(logs, "configure", lambda *_: None)
    monkeypatch.delenv("BATON_API_KEY", raising=False)
    monkeypatch.delenv("VLLM_API_KEY", raising=False)
    return run_line


@pytest.fixture
def read(run_line):
    return lambda line: run_line(f"serve {line}")

import shlex
import sys

import pytest

from baton import log as logs
from baton.cli import main
from baton.server import joiner
from baton.server import main as server
from tests.support.faults import FaultyServer
from tests.support.models import write_llama2_tokenizer, write_model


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


@pytest.fixture(scope="session")
def bytewise(tmp_path_factory):
    """Its tokeniser spells digits and rare characters a byte at a time."""
    folder = tmp_path_factory.mktemp("bytewise")
    write_llama2_tokenizer(folder, special=["<tool_call>", "</tool_call>"])
    return write_model(folder, eos_token_id=2)


@pytest.fixture(scope="session")
def faulty(bytewise, tmp_path_factory):
    """It starts as one quiet worker. Each test scales it to the pools that it needs."""
    flags = ["--split", "always", "--worker-timeout", 1.5]
    with FaultyServer(bytewise, tmp_path_factory.mktemp("faults"), *flags) as server:
        yield server

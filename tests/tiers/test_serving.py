"""Servers with tiers. Reading beats computing for SmolLM2, as it would not for a tiny model."""

import contextlib
import fcntl
import os
import shutil
import signal
from pathlib import Path

import pytest

from baton.models.config import read_config
from baton.protocol.page_layout import page_layout
from baton.tiers.folder import SUBFOLDER
from tests.support.hosts import Namespace
from tests.support.server import Server
from tests.support.tiers import ALWAYS_READ
from tests.support.tools import eventually, require_module

pytestmark = pytest.mark.slow

BLOCKS = 6
USER = {"Authorization": "Bearer user"}
RESET = "/reset_prefix_cache"
STALLING = """
import os, time
import baton.worker.tiers as w

def writev(file, parts, whole=os.writev):
    size = whole(file, parts[:1])
    while os.path.exists({stall!r}):
        time.sleep(0.01)
    return size + whole(file, parts[1:])

def close(tiers, close=w.Tiers.close):
    open({stall!r} + ".closing", "w").close()
    close(tiers)

os.writev, w.Tiers.close, w._CLEAR_SECONDS = writev, close, 0.1
"""


def customize(monkeypatch, folder, code):
    """Every process that starts from now on runs the code first."""
    (folder / "sitecustomize.py").write_text(code)
    monkeypatch.setenv("PYTHONPATH", str(folder), prepend=os.pathsep)


def ask(server, number, headers=None):
    """The logprobs of a prompt's answer, and how many of its tokens were computed."""
    prompt = list(range(1000 * number, 1000 * number + 32 * BLOCKS + 5))
    body = {"prompt": prompt, "max_tokens": 2, "temperature": 0, "logprobs": 3, "ignore_eos": True}
    reply = server.call("/v1/completions", body, headers=headers)
    computed = sum(leg["computed_prompt_tokens"] for leg in server.legs(reply))
    return reply["choices"][0]["logprobs"], computed


def tiers(server):
    return [tier for worker in server.workers() for tier in worker["tiers"]]


def wait_for_blocks(server, count):
    eventually(lambda: {tier["blocks"] for tier in tiers(server)} == {count})


def files(folder):
    return sorted(folder.rglob("*.kv"))


def test_the_disk_outlives_a_server_and_its_faults_change_no_answer(smol, tmp_path):
    # The pool holds one prompt, so each evicts the last.
    folder, everything = tmp_path / "kv", 32 * BLOCKS + 5
    flags = "user", "--kv-cache-dir", folder, "--kv-tokens", 32 * (BLOCKS + 1)
    with Server(smol, *flags, "--workers", 2, key="operator") as server:
        expected, computed = ask(server, 1, USER)
        assert computed == everything
        wait_for_blocks(server, BLOCKS)  # on both workers

    with contextlib.ExitStack() as held, Server(smol, *flags, key="operator") as server:
        assert ask(server, 1, USER) == (expected, 5)
        assert ask(server, 1) == (expected, everything)  # users share nothing
        wait_for_blocks(server, 2 * BLOCKS)
        [tier] = tiers(server)
        assert (tier["read_tokens"], tier["capacity_bytes"]) == (32 * BLOCKS, 10 << 30)
        assert tier["used_bytes"] > 2 * tier["read_bytes"] == 2 * tier["written_bytes"] > 0
        with server.open("/metrics") as response:
            assert b"baton:worker_tier_read_tokens_total{" in response.read()

        for path in files(folder):
            path.write_bytes(path.read_bytes()[::-1])
        assert ask(server, 1, USER) == ask(server, 1) == (expected, everything)
        assert server.log.count("a block is damaged") == 1
        eventually(lambda: tiers(server)[0]["written_blocks"] == 3 * BLOCKS)
        assert ask(server, 1, USER) == (expected, 5)

        (folder / SUBFOLDER).chmod(0o750)  # so the worker will not touch it
        assert "could not be emptied" in server.refusal(RESET, b"", 503)["message"]
        assert files(folder)
        (folder / SUBFOLDER).chmod(0o700)
        server.call(RESET, b"")
        assert not files(folder)
        assert ask(server, 1, USER) == (expected, everything)
        wait_for_blocks(server, BLOCKS)

        shutil.rmtree(folder / SUBFOLDER, ignore_errors=True)
        wait_for_blocks(server, 0)
        assert ask(server, 1) == (expected, everything)
        ask(server, 2)
        wait_for_blocks(server, 2 * BLOCKS)

        # Opening a pipe hangs a read, and the lock hangs every write. Both last past the exit.
        for path in files(folder):
            path.unlink()
            os.mkfifo(path)
        held.callback(os.close, lock := os.open(folder / SUBFOLDER, os.O_RDONLY))
        fcntl.flock(lock, fcntl.LOCK_EX)
        assert ask(server, 1) == (expected, everything)


def test_a_kill_tears_no_block_and_an_orderly_stop_loses_none(tiny, tmp_path, monkeypatch):
    """A write stops half way through its file for as long as the file `stall` exists."""
    folder, stall = tmp_path / "kv", tmp_path / "stall"
    customize(monkeypatch, tmp_path, ALWAYS_READ + STALLING.format(stall=str(stall)))
    flags = "--kv-cache-dir", folder, "--kv-tokens", 1024

    with Server(tiny, *flags) as server:
        [worker] = server.workers()
        first, _ = ask(server, 1)
        wait_for_blocks(server, BLOCKS)
        stall.touch()
        second, _ = ask(server, 2)
        eventually(lambda: len(files(folder)) > BLOCKS)
        os.kill(worker["pid"], signal.SIGKILL)
        server.process.kill()
        server.process.wait()
    stall.unlink()

    with Server(tiny, *flags) as server:
        wait_for_blocks(server, 2 * BLOCKS)  # the index has those that were never written
        assert ask(server, 1) == (first, 5)
        assert ask(server, 2) == (second, 32 * BLOCKS + 5)
        eventually(lambda: tiers(server)[0]["written_blocks"] == BLOCKS)

        stall.touch()
        ask(server, 3)
        assert "is not empty after" in server.refusal(RESET, b"", 503)["message"]
        stall.unlink()
        eventually(lambda: not files(folder))

        stall.touch()
        ask(server, 4)
        ask(server, 5)
        server.process.send_signal(signal.SIGTERM)
        eventually(Path(f"{stall}.closing").exists)
        stall.unlink()
        assert server.process.wait(20) == 0
    assert len(files(folder)) == 2 * BLOCKS


def test_a_torch_slice_has_both_tiers(tiny, tmp_path, monkeypatch):
    require_module("torch")
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    customize(monkeypatch, tmp_path, ALWAYS_READ)
    page = page_layout(read_config(tiny)).page_bytes
    flags = ["--backend", "torch", "--decode-slices", 2, "--kv-tokens", 32 * (BLOCKS + 1)]
    flags += ["--kv-cache-dir", tmp_path / "kv", "--kv-offloading-size", 2 * BLOCKS * page / 2**30]
    with Namespace() as namespace, namespace.entered(), Server(tiny, *flags) as server:

        def ask_and_save(number, written):
            logprobs, computed = ask(server, number)
            eventually(lambda: min(t["written_blocks"] for t in tiers(server)) >= written * BLOCKS)
            return logprobs["token_logprobs"], computed

        def tokens_read():
            return {tier["name"]: tier["read_tokens"] for tier in tiers(server)}

        first, second = ask_and_save(1, 1)[0], ask_and_save(2, 2)[0]
        assert ask_and_save(1, 2) == (pytest.approx(first, abs=1e-3), 5)
        assert tokens_read() == {"host": 32 * BLOCKS, "disk": 0}
        ask_and_save(3, 3)  # the host tier has room for two prompts
        assert ask_and_save(2, 3) == (pytest.approx(second, abs=1e-3), 5)
        assert tokens_read() == {"host": 32 * BLOCKS, "disk": 32 * BLOCKS}

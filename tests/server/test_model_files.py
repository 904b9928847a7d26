"""A server keeps to the model that it started with, and reads no more of it than it needs."""

import os
import shutil
import signal
from pathlib import Path

import pytest

from baton.config.options import read_settings
from baton.controller.plan.plan import LaunchPlan
from baton.errors import SetupError
from baton.models.hub import small_files
from baton.protocol.workers import Placement, WorkerSpec
from tests.server.test_media_faults import CHAT, body, said
from tests.support.media_models import write_media_model
from tests.support.models import write_llama2_tokenizer, write_model
from tests.support.server import Joiner, Server
from tests.support.tools import SMOL, eventually

pytestmark = pytest.mark.slow

SMALL = ["--kv-tokens", 2048]
TOKEN = ["--cluster-token", "t" * 16]


@pytest.fixture
def model(tmp_path, smol):
    return write_model(tmp_path / "model", tokenizer=smol, vocab_size=49200)


def save_over(model, save=shutil.copyfile):
    """Other weights, another config and another tokeniser."""
    tokenizer = write_llama2_tokenizer(model.parent / "tokenizer")
    for file in write_model(model.parent / "next", tokenizer=tokenizer, seed=1).iterdir():
        save(file, model / file.name)


def answer(server, **fields):
    return server.complete("Hello there", temperature=0, **fields)["choices"][0]["text"]


def ready(server):
    return [worker["pid"] for worker in server.workers() if worker["state"] == "ready"]


def restart(server, number):
    [pid] = ready(server)
    os.kill(pid, number)
    eventually(lambda: len(server.workers()) == 1 and ready(server) not in ([], [pid]), 120)


@pytest.mark.parametrize(
    ("backend", "save"),
    [("native", shutil.copyfile), ("native", os.replace), ("torch", shutil.copyfile)],
)
def test_workers_that_start_after_an_overwrite_serve_the_first_model(model, backend, save):
    with Server(model, "--backend", backend, *SMALL) as server:
        expected = answer(server)
        save_over(model, save)
        chosen = {"structured_outputs": {"choice": ["red apples"]}, "ignore_eos": False}
        assert answer(server, **chosen) == "red apples"
        for number in (signal.SIGTERM, signal.SIGKILL):
            restart(server, number)
            assert answer(server) == expected
        [first] = server.workers()
        server.call("/cluster/scale", {"both": 2})
        eventually(lambda: len(ready(server)) == 2, 120)
        server.call(f"/cluster/workers/{first['id']}/drain", {})
        assert answer(server) == expected


def test_media_are_read_as_before_after_an_overwrite(tmp_path):
    model = write_media_model(tmp_path / "model", "smolvlm")
    with Server(model, *SMALL) as server:
        expected = said(server.call(CHAT, body()))
        for file in filter(Path.is_file, model.iterdir()):
            file.write_bytes(b"")
        restart(server, signal.SIGKILL)
        assert said(server.call(CHAT, body())) == expected


def test_no_vllm_server_starts_from_a_folder_that_has_changed(model):
    plan = LaunchPlan(read_settings({"model": model, "engine": "vllm", "vllm_command": "true"}))
    spec = WorkerSpec("w", "both", "", "", (), "", None, plan.limits, Placement(1))
    spec = plan.engine.complete(spec)
    plan.engine.check_can_start(spec)
    write_model(model, vocab_size=49200, seed=1)
    with pytest.raises(SetupError, match="has changed since the server started"):
        plan.engine.check_can_start(spec)
    plan.engine.close()


@pytest.mark.parametrize("damaged", [False, True])
def test_a_worker_that_could_not_be_replaced_is_kept(model, tmp_path, damaged):
    with Server(model, "--cache-dir", tmp_path / "cache", *SMALL) as server:
        expected, [pid] = answer(server), ready(server)
        save_over(model)
        packed = next(tmp_path.glob("cache/*.weights"))
        size = packed.stat().st_size
        packed.unlink()
        if damaged:
            packed.write_bytes(bytes(size))
        os.kill(pid, signal.SIGTERM)
        eventually(lambda: "not stopping" in server.log)
        refusal = server.refusal("/cluster/scale", {"both": 2}, 409)
        assert "has changed since the server started" in refusal["message"]
        assert (ready(server), answer(server)) == ([pid], expected)
    assert not list(tmp_path.glob("cache/snapshots/*/"))


def test_a_frontend_without_weights_keeps_to_those_of_its_first_worker(model, smol, tmp_path):
    (bare := tmp_path / "bare").mkdir()
    for file in small_files(model):
        shutil.copy(file, bare)
    retrained = write_model(tmp_path / "retrained", tokenizer=smol, vocab_size=49200, seed=1)
    with Server(bare, "--workers", 0, *TOKEN) as server:
        with Joiner(model, server.url, *TOKEN, *SMALL):
            eventually(lambda: ready(server), 120)
            assert answer(server)
        with Joiner(retrained, server.url, *TOKEN, *SMALL) as stranger:
            assert stranger.process.wait(120) == 1
            assert "the model differs" in stranger.log


def test_a_frontend_fetches_no_weights_until_it_starts_a_worker(tmp_path):
    home = os.environ | {"HF_HUB_CACHE": str(tmp_path)}
    with Server(SMOL, "--workers", 0, *SMALL, env=home) as server:
        assert list(tmp_path.rglob("tokenizer.json"))
        assert not list(tmp_path.rglob("*.safetensors"))
        server.call("/cluster/scale", {"both": 1})
        eventually(lambda: ready(server), 300)
        assert answer(server)

import asyncio
import os
import re
import shutil
import signal
import subprocess
import uuid

import psutil
import pytest

from baton.cli.verify_backend import backend_flags
from baton.errors import SetupError
from baton.verify.server import PrivateServer
from tests.support.adapters import write_adapter
from tests.support.encoder_models import write_encoder
from tests.support.server import BATON
from tests.support.tools import eventually

# A frontend that hands a sequence on with another seed.
WRONG_SEED = """
import sys

if "baton.server.replicas.replica" in sys.orig_argv:
    from msgspec.structs import replace

    from baton.router.handoff import RoutedSequence

    right = RoutedSequence.sequence

    def wrong(seq):
        sequence = right(seq)
        if not sequence.output:
            return sequence
        return replace(sequence, sampling=replace(sequence.sampling, seed=1))

    RoutedSequence.sequence = wrong
"""


@pytest.fixture
def verify(tiny):
    """Starts the command. Afterwards, nothing that it started may be left."""
    mark, started = uuid.uuid4().hex, []

    def start(*flags, **env):
        command = [*BATON, "verify", tiny, *flags, "--seconds=1", "--seed=3", "--worker-timeout=2"]
        env = os.environ | env | {"VERIFY_TEST": mark}
        started.append(subprocess.Popen(command, env=env, stdout=subprocess.PIPE, text=True))
        return started[-1]

    yield start
    for process in started:
        process.terminate()
        process.wait(30)
    environments = (p.info["environ"] or {} for p in psutil.process_iter(["environ"]))
    assert not any(each.get("VERIFY_TEST") == mark for each in environments)


@pytest.mark.slow
def test_answers_survive_every_kind_of_fault(verify, tiny, tmp_path):
    """Two adapters share one slot, and a reranker is served beside their model."""
    reranker = write_encoder(tmp_path / "reranker", labels=1)
    adapters = [f"{n}={write_adapter(tmp_path / n, tiny, seed=ord(n))}" for n in "ab"]
    flags = [f"--draft-model={tiny}", "--max-loras=1", *(f"--lora-modules={a}" for a in adapters)]
    out, _ = (process := verify(reranker, *flags)).communicate(timeout=200)
    assert process.returncode == 0, out
    for case in ("greedy (a)", "choices (b)", f"short texts ({reranker})"):
        assert case in out
    for kind in ("kill", "freeze", "stall", "drain", "sigterm", "role", "scale", "frontend"):
        assert re.search(rf"^{kind} +[1-9]", out, re.M), out
    assert re.search(r"^identical +([1-9]\d*) of \1 answers", out, re.M), out
    assert re.search(r"^resumed +[1-9].* after [1-9]\d* cuts", out, re.M), out
    assert re.search(r"^changed hands +[1-9]", out, re.M), out
    assert re.search(r"^drafts +[1-9][\d,]* tokens accepted", out, re.M), out
    assert "0 sequences, 0 pages, 0 leases, 0 descriptors, 0 processes" in out
    assert "skipped" not in out


@pytest.mark.slow
def test_a_hand_off_that_changes_an_answer_fails_the_run(verify, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(WRONG_SEED)
    out, _ = (process := verify(PYTHONPATH=str(tmp_path))).communicate(timeout=200)
    assert process.returncode == 1, out
    assert "FAILED: an answer differed" in out
    recorded, replayed = re.findall(r"^  (?:recorded|replayed) +(.*)", out, re.M)
    assert recorded != replayed
    assert re.search(r"To repeat it: baton verify .* --seed=3 .*--worker-timeout=2", out)


def test_a_back_end_that_promises_no_bits_is_refused(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    said = subprocess.run([*BATON, "verify", "m", "--backend", "torch"], capture_output=True)
    assert said.returncode == 1
    assert b"promises only on an NVIDIA GPU" in said.stderr


@pytest.mark.slow
def test_a_model_that_runs_on_transformers_is_refused(tiny, monkeypatch, tmp_path):
    from transformers import GPT2Config

    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    shutil.copy(tiny / "tokenizer.json", tmp_path)
    GPT2Config(architectures=["GPT2LMHeadModel"], n_layer=1).save_pretrained(tmp_path)
    with pytest.raises(SetupError, match="only for Baton's own families"):
        backend_flags("torch", str(tmp_path), None)


@pytest.mark.parametrize(("gpus", "each"), [("0", 4), ("0,1,2", 2), ("0,1,2,3", 1)])
def test_gpus_have_room_for_the_worker_that_a_fault_adds(tiny, monkeypatch, gpus, each):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", gpus)
    assert backend_flags("torch", str(tiny), None) == [f"--workers-per-gpu={each}"]


def test_a_file_in_the_working_directory_is_not_run_as_the_server(tmp_path, monkeypatch):
    (tmp_path / "baton.py").write_text("raise SystemExit('a namesake')")
    monkeypatch.chdir(tmp_path)
    with PrivateServer("./absent", []) as server, pytest.raises(SetupError, match="no folder"):
        asyncio.run(server.connect())


def test_ctrl_c_leaves_no_process(verify):
    process = verify()
    eventually(lambda: len(psutil.Process(process.pid).children(recursive=True)) > 1, 60)
    process.send_signal(signal.SIGINT)
    assert process.wait(30) == 130

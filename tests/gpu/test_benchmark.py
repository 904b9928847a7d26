"""benchmarks/gpu.py and `make test-gpu`, as far as they go without a GPU."""

import asyncio
import importlib
import json
import os
import subprocess
import sys

import pytest

from baton.bench.jobs import Job, Outcome
from benchmarks.gpu_model import SIZES, decode_bytes, prefill_operations, write_config, write_model
from tests.support.tools import ROOT

NO_GPU = {"CUDA_VISIBLE_DEVICES": ""}


@pytest.fixture
def script(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    return importlib.import_module("benchmarks.gpu")


def run(*command):
    return subprocess.run(
        command, cwd=ROOT, env=os.environ | NO_GPU, capture_output=True, text=True
    )


@pytest.mark.slow
def test_the_benchmark_runs_at_a_tiny_size(tmp_path):
    flags = "--size=tiny", "--rounds=1", "--bandwidth=10", "--peak=0.1", f"--output={tmp_path}/t"
    done = run(sys.executable, "benchmarks/gpu.py", *flags)
    assert done.returncode == 0, done.stdout + done.stderr
    said = done.stdout
    assert [said.count(s) for s in ("% of the bandwidth", "% of the peak", "ready in")] == [2, 1, 2]
    assert said.count(" ms against ") == 3
    assert (tmp_path / "t").read_text() == said


@pytest.mark.slow
def test_the_baseline_computes_what_the_triton_kernels_do(tmp_path):
    tiny = SIZES["tiny"]
    write_model(tmp_path, tiny._replace(fields=tiny.fields | {"vocab_size": 512}), "cpu")
    code = (
        "from tests.gpu.interpreter import *; teach_bf16(); shorten_loops(); "
        "import gpu_baseline; sizes = gpu_baseline.SIZES; "
        "sizes['tiny'] = sizes['tiny']._replace(streams=2, context=3, answer=2, prompt=6); "
        "gpu_baseline.main()"
    )
    variables = "TRITON_INTERPRET=1", "PYTHONPATH=benchmarks", "OMP_NUM_THREADS=1"
    done = run("env", *variables, sys.executable, "-c", code, tmp_path, "--size=tiny", "--rounds=1")
    assert done.returncode == 0, done.stderr
    differences = [step["difference"] for step in json.loads(done.stdout)]
    assert differences == pytest.approx([0, 0, 0], abs=0.03)


async def test_a_row_that_fails_or_hangs_does_not_lose_the_next(script, capsys):
    async def fail():
        raise RuntimeError("no memory\nand details")

    async def measure():
        return script.Figure("3 s", True)

    table = script.Table(0.4, None)
    for name, row in [("a", fail), ("b", asyncio.Event().wait), ("c", measure)]:
        await table.add(name, "5 s", row)
    assert table.has_failed
    assert capsys.readouterr().out.splitlines() == [
        "| a | no memory | 5 s | FAILED |",
        "| b | out of time | 5 s | FAILED |",
        "| c | 3 s | 5 s | met |",
    ]


def test_decoding_is_timed_only_while_every_stream_runs(script):
    early, late = (Outcome(Job(100, 5), 0, [*range(at, at + 5)], 5) for at in (0, 2))
    assert script.steady_decode([early, late]) == (2, 103.5 + 101.5)
    with pytest.raises(RuntimeError, match="never all ran at once"):
        script.steady_decode([early, Outcome(Job(100, 2), 0, [7, 8], 2)])


def test_an_unknown_card_needs_its_figures(script):
    assert script.sheet_of("NVIDIA H100 80GB HBM3", None, 800) == (3350, 800)
    with pytest.raises(SystemExit, match="give --bandwidth and --peak"):
        script.sheet_of("another", 1000, None)


def test_it_counts_the_work_of_llama_3_8b(tmp_path):
    """A step reads neither the embedding table nor, to speak of, the norms."""
    config, used = write_config(tmp_path, SIZES["8b"]), 8_030_261_248 - 128256 * 4096
    assert decode_bytes(config, 0) == pytest.approx(2 * used, rel=1e-4)
    assert decode_bytes(config, 1) - decode_bytes(config, 0) == 128 * 1024
    assert prefill_operations(config, 1) == pytest.approx(2 * used, rel=1e-4)


@pytest.mark.slow
def test_make_says_so_where_there_is_no_gpu():
    done = run("make", "test-gpu", f"PYTHON={sys.executable}")
    assert done.returncode != 0
    assert "sees no GPU" in done.stderr

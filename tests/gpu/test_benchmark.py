import runpy
import subprocess
import sys

import pytest

from tests.support.tools import ROOT


@pytest.fixture(scope="module")
def script():
    return runpy.run_path(str(ROOT / "benchmarks/gpu.py"))


def test_the_benchmark_runs_at_a_tiny_size(script, device, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["", "--size=tiny", "--rounds=1", f"--device={device.type}"])
    script["main"]()
    said = capsys.readouterr().out
    assert (said.count("% of bandwidth"), said.count("% of peak")) == (2, 1)


def test_it_counts_the_weights_of_llama_3_8b(script):
    """Of which a step reads neither the embedding table nor, to speak of, the norms."""
    read, operations = script["work_of"](script["llama_config"]("8b"), 1, 1, 0, 2)
    assert [read, operations] == pytest.approx([2 * (8_030_261_248 - 128256 * 4096)] * 2, rel=1e-4)


@pytest.mark.slow
def test_make_says_so_where_there_is_no_gpu(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    command = ["make", "test-gpu", f"PYTHON={sys.executable}"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode != 0
    assert "sees no GPU" in done.stderr

"""The Triton kernels, with no GPU. Triton reads its variables once, so each has its own process."""

import json
import os
import re
import subprocess
import sys

import pytest

from tests.gpu import sampling_cases
from tests.support.tools import ROOT, require_module

SHARED_BYTES = {80: 163 * 1024, 90: 227 * 1024}  # the most that one program may have


def run(*arguments, **variables):
    require_module("triton")
    command, variables = [sys.executable, "-m", *arguments], os.environ | variables
    done = subprocess.run(command, cwd=ROOT, env=variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.parametrize(
    "names",
    [
        "kernels sampling_kernels",
        pytest.param(
            "adapters encoders experts layouts quantized same_bits", marks=pytest.mark.slow
        ),
    ],
)
def test_in_the_interpreter(names):
    variables = {"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
    files = [f"tests/gpu/test_{name}.py" for name in names.split()]
    said = run("pytest", "-q", "-m", "triton", *files, **variables)
    assert re.search(r"\d+ passed", said)
    assert "skipped" not in said


@pytest.mark.slow
@pytest.mark.parametrize("capability", SHARED_BYTES)
def test_every_kernel_compiles_before_serving_and_fits(capability, tmp_path):
    said = run("tests.gpu.compiling", str(capability), TRITON_CACHE_DIR=str(tmp_path))
    kernels = [json.loads(line) for line in said.splitlines()]
    names = [kernel["name"] for kernel in kernels]
    own = {"_norm", "_product", "_rotate_and_store", "_attend", "_merge", "_add_parts"}
    own |= {"_gate", "_convolve", "_recur", "_shrink", "_expand"}
    own |= {"_choose", "_group", "_mix"} if capability == 90 else set()
    assert set(names) == own | sampling_cases.KERNELS
    # One binary serves prompts and decodes alike, for each of the six kinds of heads.
    assert names.count("_convolve") == names.count("_recur") == 1
    assert names.count("_attend") == names.count("_rotate_and_store") == 6
    # There are two kinds of norm, and two products with adapters of any rank.
    assert names.count("_norm") == names.count("_shrink") == names.count("_expand") == 2
    for kernel in kernels:
        assert kernel["is_trial"], kernel
        assert kernel["shared"] <= SHARED_BYTES[capability], kernel
        assert kernel["spilled"] == 0, kernel
        if kernel["name"] in ("_attend", "_product"):
            is_tall = capability == 90 and kernel["dim"] != 512  # wgmma takes 64 rows
            assert kernel["products"] == ["wgmma" if is_tall else "mma"], kernel
            assert kernel["prefetches"] or kernel["steps"] == 1, kernel  # one tile has no next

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
    "name",
    [
        "kernels",
        "sampling_kernels",
        pytest.param("experts", marks=pytest.mark.slow),
        pytest.param("quantized", marks=pytest.mark.slow),
        pytest.param("same_bits", marks=pytest.mark.slow),
    ],
)
def test_in_the_interpreter(name):
    variables = {"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
    said = run("pytest", "-q", "-m", "triton", f"tests/gpu/test_{name}.py", **variables)
    assert re.search(r"\d+ passed", said)
    assert "skipped" not in said


@pytest.mark.slow
@pytest.mark.parametrize("capability", SHARED_BYTES)
def test_every_kernel_compiles_before_serving_and_fits(capability, tmp_path):
    said = run("tests.gpu.compiling", str(capability), TRITON_CACHE_DIR=str(tmp_path))
    kernels = [json.loads(line) for line in said.splitlines()]
    names = [kernel["name"] for kernel in kernels]
    own = {"_rms_norm", "_product", "_rotate_and_store", "_attend", "_merge", "_add_parts"}
    own |= {"_choose", "_group", "_mix"} if capability == 90 else set()
    assert set(names) == own | sampling_cases.KERNELS
    # One binary serves prompts and decodes alike, for each of the four kinds of heads.
    assert names.count("_rms_norm") == 1
    assert names.count("_attend") == names.count("_rotate_and_store") == 4
    for kernel in kernels:
        assert kernel["is_trial"], kernel
        assert kernel["shared"] <= SHARED_BYTES[capability], kernel
        assert kernel["spilled"] == 0, kernel
        if kernel["name"] in ("_attend", "_product"):
            assert kernel["products"] == ["wgmma" if capability == 90 else "mma"], kernel
            assert kernel["prefetches"], kernel

"""The Triton kernels, with no GPU. Triton reads its variables once, so each has its own process."""

import json
import os
import re
import subprocess
import sys

import pytest

from tests.support.tools import ROOT, require_module

SHARED_BYTES = {80: 163 * 1024, 90: 227 * 1024}  # the most that one program may have


def run(*arguments, **variables):
    require_module("triton")
    command, variables = [sys.executable, "-m", *arguments], os.environ | variables
    done = subprocess.run(command, cwd=ROOT, env=variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_every_kernel_matches_the_plain_one_in_the_interpreter():
    variables = {"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
    said = run("pytest", "-q", "tests/gpu/test_kernels.py", **variables)
    assert re.search(r"\d+ passed, 1 deselected", said)


@pytest.mark.slow
@pytest.mark.parametrize("capability", SHARED_BYTES)
def test_every_kernel_compiles_once_and_fits(capability, tmp_path):
    said = run("tests.gpu.compiling", str(capability), TRITON_CACHE_DIR=str(tmp_path))
    kernels = [json.loads(line) for line in said.splitlines()]
    names = {"_rms_norm", "_silu_mul", "_rotate", "_write_kv", "_attend", "_merge"}
    assert {kernel["name"] for kernel in kernels} == names
    for kernel in kernels:
        assert kernel["step"] == 0, kernel
        assert kernel["shared"] <= SHARED_BYTES[capability], kernel
        assert kernel["spilled"] == 0, kernel
        if kernel["name"] == "_attend":
            assert kernel["tensor_cores"], kernel
            assert kernel["prefetches"], kernel

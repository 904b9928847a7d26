"""Instruction sets that this CPU lacks, checked in emulation against those that it has."""

import platform
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.tools import ROOT, require


def hashes(name, *options, runner=()):
    cmake, build = Path(sys.executable).with_name("cmake"), ROOT / "build" / name
    subprocess.run([cmake, "-S", ROOT, "-B", build, "-DCMAKE_CXX_FLAGS=-O2", *options], check=True)
    subprocess.run([cmake, "--build", build, "--parallel", "2"], check=True)
    output = subprocess.check_output([*runner, build / "tests/kernels/compare"], text=True)
    return dict(line.split() for line in output.splitlines())


@pytest.fixture(scope="module")
def here():
    return hashes("compare")


@pytest.mark.slow
def test_every_instruction_set_gives_the_same_bits(here):
    if platform.machine() == "x86_64":
        assert {"avx512_emulated", "avx512bf16_emulated"} <= here.keys()
    assert here["portable"] != "0", "the results hold a NaN"
    assert here == dict.fromkeys(here, here["portable"])


@pytest.mark.skipif(platform.machine() != "x86_64", reason="an Arm machine runs NEON itself")
@pytest.mark.slow
def test_neon_gives_the_same_bits_as_x86(here):
    arm = hashes(
        "compare-arm",
        "-DCMAKE_SYSTEM_NAME=Linux",
        "-DCMAKE_SYSTEM_PROCESSOR=aarch64",
        f"-DCMAKE_CXX_COMPILER={require('aarch64-linux-gnu-g++')}",
        "-DCMAKE_EXE_LINKER_FLAGS=-static",
        runner=[require("qemu-aarch64")],
    )
    assert {"neon", "neondot"} <= arm.keys()
    assert arm == dict.fromkeys(arm, here["portable"])

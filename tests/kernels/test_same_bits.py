"""Instruction sets that this CPU lacks, checked in emulation against those that it has."""

import platform
import subprocess

import pytest

from tests.kernels.building import ARM_COMPILER, build, build_for_arm
from tests.support.tools import require


def hashes(*command):
    output = subprocess.check_output(command, text=True)
    return dict(line.split() for line in output.splitlines())


@pytest.fixture(scope="module")
def here():
    return hashes(build())


@pytest.mark.slow
def test_every_instruction_set_gives_the_same_bits(here):
    if platform.machine() == "x86_64":
        assert {"avx512_emulated", "avx512bf16_emulated"} <= here.keys()
    assert here["portable"] != "0", "the results hold a NaN"
    assert here == dict.fromkeys(here, here["portable"])


@pytest.mark.skipif(platform.machine() != "x86_64", reason="an Arm machine runs NEON itself")
@pytest.mark.slow
def test_neon_gives_the_same_bits_as_x86(here):
    require(ARM_COMPILER)
    arm = hashes(require("qemu-aarch64"), build_for_arm())
    assert {"neon", "neondot"} <= arm.keys()
    assert arm == dict.fromkeys(arm, here["portable"])

"""Builds compare.cpp for this CPU and for Arm.

CI runs this file while pip is still installing, so it needs only cmake and the standard library.
"""

import platform
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
ARM_COMPILER = "aarch64-linux-gnu-g++"


def build(name="compare", *options):
    """Returns the program. Only what has changed is compiled again."""
    cmake, folder = Path(sys.executable).with_name("cmake"), ROOT / "build" / name
    subprocess.run([cmake, "-S", ROOT, "-B", folder, "-DCMAKE_CXX_FLAGS=-O2", *options], check=True)
    subprocess.run([cmake, "--build", folder, "--parallel", "2"], check=True)
    return folder / "tests/kernels/compare"


def build_for_arm():
    return build(
        "compare-arm",
        "-DCMAKE_SYSTEM_NAME=Linux",
        "-DCMAKE_SYSTEM_PROCESSOR=aarch64",
        f"-DCMAKE_CXX_COMPILER={shutil.which(ARM_COMPILER)}",
        "-DCMAKE_EXE_LINKER_FLAGS=-static",
    )


if __name__ == "__main__":
    build()
    if platform.machine() == "x86_64":
        build_for_arm()

"""Prepares a machine for `make test-gpu`. It runs before Baton is installed.

host.py check FOLDER           checks for a GPU, and layers an environment over this Python
host.py install FOLDER         installs Baton and what the tests need in that environment
host.py gather FOLDER VERSION  downloads those packages, for a host with that Python and no network
"""

import importlib.util
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

ROOT = Path(__file__).parents[2]
TESTING = ["hypothesis", "openai", "pytest", "pytest-asyncio", "pytest-timeout", "pytest-xdist"]
OTHER = "name another Python with PYTHON="


def check(folder):
    try:
        import torch
        import triton
    except ImportError as error:
        sys.exit(f"{sys.executable} has no {error.name}; install torch for CUDA, or {OTHER}")
    if not torch.cuda.is_available():
        sys.exit(f"torch {torch.__version__} sees no GPU; `make test` runs these tests on a CPU")
    names = [torch.cuda.get_device_name(n) for n in range(torch.cuda.device_count())]
    print(f"torch {torch.__version__}, triton {triton.__version__}: {', '.join(names)}")
    layer(folder)


def layer(folder):
    """--system-site-packages would miss those of a Python that is itself in an environment."""
    paths = "\n".join(path for path in sys.path if path.endswith("-packages"))
    host = Path(sysconfig.get_path("purelib", "venv", {"base": folder})) / "host.pth"
    if not host.exists() or host.read_text() != paths:
        # Debian's Python may be unable to install pip, so the host's own is used if it has one.
        venv.create(folder, clear=True, symlinks=True, with_pip=not importlib.util.find_spec("pip"))
        host.write_text(paths)


def requirements():
    """All but torch. pip would try to replace any CUDA library that differs from torch's pins."""
    import tomllib  # new in Python 3.11

    file = tomllib.loads((ROOT / "pyproject.toml").read_text())
    project, building = file["project"], file["build-system"]["requires"]
    wanted = [*project["dependencies"], *project["optional-dependencies"]["torch"], *building]
    return [each for each in wanted if not re.match(r"torch\b", each)] + TESTING


def pip(python, *arguments, **variables):
    command = [python, "-m", "pip", "--quiet", "--disable-pip-version-check", *arguments]
    if status := subprocess.run(command, cwd=ROOT, env=os.environ | variables).returncode:
        sys.exit(status)


def install(folder):
    """A host's package that is too old is shadowed in the environment, and stays as it is."""
    python, tools = Path(folder, "bin/python").absolute(), ["cmake"] * (not shutil.which("cmake"))
    pip(python, "install", "--no-warn-conflicts", *requirements(), *tools)
    # An isolated build could not import a cmake that the host installed with pip.
    editable = "--no-deps", "--no-build-isolation", "--editable", "."
    pip(python, "install", *editable, CMAKE_BUILD_PARALLEL_LEVEL=str(os.cpu_count()))


def gather(folder, version):
    for old in Path(folder).glob("*.whl"):
        old.unlink()
    target = (
        "--only-binary=:all:",
        f"--python-version={version}",
        f"--dest={Path(folder).absolute()}",
    )
    pip(sys.executable, "download", *target, "--constraint=constraints.txt", *requirements())
    for wheel in Path(folder).glob("numpy-*.whl"):  # the largest, and a host with torch has it
        wheel.unlink()
    size = sum(wheel.stat().st_size for wheel in Path(folder).glob("*.whl"))
    print(f"{folder} has {size / 2**20:.0f} MiB of wheels for Python {version}")


if __name__ == "__main__":
    if sys.version_info < (3, 11):  # noqa: UP036
        sys.exit(f"Baton needs Python 3.11 or later; {OTHER}")
    {"check": check, "install": install, "gather": gather}[sys.argv[1]](*sys.argv[2:])

"""Checks that this Python has a GPU, and layers an environment over it in the folder given."""

import sys
import sysconfig
import venv
from pathlib import Path


def check():
    other = "name another Python with PYTHON="
    if sys.version_info < (3, 11):  # noqa: UP036
        sys.exit(f"Baton needs Python 3.11 or later; {other}")
    try:
        import torch
        import triton
    except ImportError as error:
        sys.exit(f"{sys.executable} has no {error.name}; install torch for CUDA, or {other}")
    if not torch.cuda.is_available():
        sys.exit(f"torch {torch.__version__} sees no GPU; `make test` runs these tests on a CPU")
    names = [torch.cuda.get_device_name(n) for n in range(torch.cuda.device_count())]
    print(f"torch {torch.__version__}, triton {triton.__version__}: {', '.join(names)}")


def layer(folder):
    """--system-site-packages would miss those of a Python that is itself in an environment."""
    paths = "\n".join(path for path in sys.path if path.endswith("-packages"))
    host = Path(sysconfig.get_path("purelib", "venv", {"base": folder})) / "host.pth"
    if not host.exists() or host.read_text() != paths:
        venv.create(folder, clear=True, symlinks=True, with_pip=True)
        host.write_text(paths)


if __name__ == "__main__":
    check()
    layer(sys.argv[1])

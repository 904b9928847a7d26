"""Checks that an optional extra is installed, and says how to install it if not."""

import importlib.util
import shlex

from baton.errors import SetupError

# For each extra: the modules to look for, and the package that provides each.
_EXTRAS = {
    "multimodal": {
        "av": "av",
        "num2words": "num2words",
        "PIL": "pillow",
        "pillow_heif": "pillow-heif",
        "torch": "torch",
        "torchvision": "torchvision",
        "transformers": "transformers",
    },
    "nats": {"nats": "nats-py[nkeys]"},
    "otel": {
        "opentelemetry.sdk": "opentelemetry-sdk",
        "opentelemetry.exporter.otlp.version": "opentelemetry-exporter-otlp",
    },
    "ray": {"ray": "ray>=2.52"},
    "torch": {"torch": "torch", "transformers": "transformers"},
}


def missing_packages(extra: str) -> list[str]:
    return [name for module, name in _EXTRAS[extra].items() if not _is_installed(module)]


def _is_installed(module: str) -> bool:
    try:
        return bool(importlib.util.find_spec(module))
    except ModuleNotFoundError:  # a parent package is missing
        return False


def require_extra(extra: str, user: str) -> None:
    """Raises if the extra is missing. `user` names the flag or model that needs it."""
    if missing := missing_packages(extra):
        raise SetupError(f"{user} needs the {extra} extra: run `pip install {shlex.join(missing)}`")
    if extra == "ray":
        _check_ray_version(user)


def find_nixl(cuda: str | None = None) -> str:
    """The module of a NIXL build. Host memory suits any; a GPU's needs torch's version of CUDA."""
    majors = [cuda.partition(".")[0]] if cuda else ["13", "12"]
    for major in majors:
        if _is_installed(module := f"nixl_cu{major}"):
            return module
    which = f", in its build for torch's CUDA {cuda}" if cuda else ""
    raise SetupError(
        f"--transfer nixl needs the nixl extra{which}: run `pip install nixl-cu{majors[0]}`"
    )


def _check_ray_version(user: str) -> None:
    """An older Ray ignores its token settings, and lets anyone who can reach it run code."""
    from importlib.metadata import version  # slow to import

    installed = version("ray")
    if tuple(map(int, installed.split(".")[:2])) < (2, 52):
        raise SetupError(
            f"{user} needs Ray 2.52, the first with token authentication, and this is "
            f"{installed}: run `pip install 'ray>=2.52'` on every node"
        )

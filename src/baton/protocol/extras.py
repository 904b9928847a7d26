"""The optional parts of an install."""

import importlib.util
import shlex

from baton.protocol.errors import SetupError

# What each extra installs, by the name that it is imported by.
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
    "nixl": {"nixl_cu12": "nixl-cu12"},
    "otel": {
        "opentelemetry.sdk": "opentelemetry-sdk",
        "opentelemetry.exporter.otlp.version": "opentelemetry-exporter-otlp",
    },
    "ray": {"ray": "ray"},
    "torch": {"torch": "torch", "transformers": "transformers"},
}


def missing_packages(extra: str) -> list[str]:
    return [name for module, name in _EXTRAS[extra].items() if not _is_there(module)]


def _is_there(module: str) -> bool:
    try:
        return bool(importlib.util.find_spec(module))
    except ModuleNotFoundError:  # of a package above it
        return False


def require_extra(extra: str, user: str) -> None:
    """`user` is what needs it."""
    if missing := missing_packages(extra):
        raise SetupError(f"{user} needs the {extra} extra: run `pip install {shlex.join(missing)}`")

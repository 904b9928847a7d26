"""What the commands have in common."""

import contextlib
import resource
from typing import Any

import typer


def flag(
    topic: str, text: str, low: int | None = None, high: int | None = None, shape: str | None = None
) -> Any:
    return typer.Option(help=text, rich_help_panel=topic, min=low, max=high, metavar=shape)


def allow_many_connections() -> None:
    """Each takes a descriptor, and the usual soft limit is only 1,024."""
    with contextlib.suppress(ValueError, OSError):
        hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))

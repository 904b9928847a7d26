"""What the commands have in common."""

import contextlib
import resource
from typing import Annotated, Any

import typer

from baton.cli.flags.sources import server_key

DEFAULT_URL = "http://127.0.0.1:8000"


def flag(
    topic: str | None, text: str | None, low: Any = None, high: Any = None, shape: str | None = None
) -> Any:
    """An option that `--help` lists under `topic`, with `shape` as its value's placeholder."""
    return typer.Option(
        help=text, rich_help_panel=topic, min=low, max=high, metavar=shape, case_sensitive=False
    )


# Flags of the commands that talk to a running server.
ServerUrl = Annotated[str, flag("Server", "The server's address.", shape="URL")]
_KEY_HELP = "The API key to send. Default: $BATON_API_KEY."
_KEY = typer.Option(help=_KEY_HELP, rich_help_panel="Server", metavar="KEY", callback=server_key)
ServerKey = Annotated[str | None, _KEY]
_CA_HELP = "Who may sign an https:// server's certificate. Default: the system's authorities."
ServerCa = Annotated[str | None, flag("Server", _CA_HELP, shape="FILE")]


def allow_many_connections() -> None:
    """Raises the limit on open files. Each connection takes one, and the usual limit is 1,024."""
    with contextlib.suppress(ValueError, OSError):
        hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))

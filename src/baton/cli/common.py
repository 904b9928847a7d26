"""What the commands have in common."""

import contextlib
import logging
import resource
from collections.abc import Iterator
from typing import Annotated, Any

import typer

from baton.errors import SetupError
from baton.protocol.workers import LogFormat

DEFAULT_URL = "http://127.0.0.1:8000"


def flag(
    topic: str, text: str, low: int | None = None, high: int | None = None, shape: str | None = None
) -> Any:
    return typer.Option(
        help=text, rich_help_panel=topic, min=low, max=high, metavar=shape, case_sensitive=False
    )


# Of the commands that talk to a running server.
ServerUrl = Annotated[str, flag("Server", "Its address.", shape="URL")]
ServerKey = Annotated[str | None, flag("Server", "Its key. Default: $BATON_API_KEY.", shape="KEY")]


@contextlib.contextmanager
def reporting_errors(log_format: LogFormat) -> Iterator[None]:
    """Keeps a log of JSON lines whole."""
    try:
        yield
    except SetupError as error:
        if log_format == "text":
            raise
        logging.getLogger("baton").error("%s", error)
        raise typer.Exit(1) from None


def allow_many_connections() -> None:
    """Each takes a descriptor, and the usual soft limit is only 1,024."""
    with contextlib.suppress(ValueError, OSError):
        hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))

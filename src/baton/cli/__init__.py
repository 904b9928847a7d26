"""The `baton` command. Each command imports what it needs when it runs, to start quickly."""

import sys
from typing import Annotated

import typer

from baton.cli.bench import bench
from baton.cli.chat import chat
from baton.cli.flags.sources import Command
from baton.cli.flags.spelling import ServeCommand, VllmCommand
from baton.cli.scale import scale
from baton.cli.serve import run_batch, serve, worker
from baton.cli.status import status
from baton.cli.verify import verify
from baton.errors import SetupError
from baton.server.upgrade.link import end_with_keeper


def _show_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(f"baton {version('baton-serve')}")
        raise typer.Exit


def _options(
    version: Annotated[
        bool, typer.Option("--version", help="Show the version and exit.", callback=_show_version)
    ] = False,
) -> None:
    """Declares the flags that may come before a command."""


def main() -> None:
    end_with_keeper()
    app = typer.Typer(
        help="An LLM server with prefill and decode on separate workers.",
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings={"max_content_width": 100},
    )
    app.callback()(_options)
    app.command(cls=ServeCommand)(serve)
    app.command(cls=VllmCommand)(worker)
    app.command("run-batch", cls=VllmCommand)(run_batch)
    for command in (chat, bench, status, scale, verify):
        app.command(cls=Command)(command)
    try:
        app(prog_name="baton")
    except SetupError as error:
        sys.exit(f"baton: {error}")

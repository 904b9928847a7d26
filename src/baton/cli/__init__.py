"""The `baton` command. Each command imports what it needs when it runs, to start quickly."""

import sys

from baton.cli.commands import app
from baton.protocol.errors import SetupError


def main() -> None:
    try:
        app(prog_name="baton")
    except SetupError as error:
        sys.exit(f"baton: {error}")

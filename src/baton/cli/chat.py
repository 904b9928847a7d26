"""`baton chat`: its flags."""

import math
from typing import Annotated

import typer

from baton.cli.common import DEFAULT_URL, ServerCa, ServerKey, ServerUrl, flag


def chat(
    message: Annotated[
        str | None,
        typer.Argument(help="Ask this, after any piped input, and exit. Default: converse."),
    ] = None,
    url: ServerUrl = DEFAULT_URL,
    system: Annotated[str | None, flag("Answers", "A system prompt.")] = None,
    temperature: Annotated[
        float | None, flag("Answers", "0 is greedy. Default: the model's.")
    ] = None,
    max_tokens: Annotated[int | None, flag("Answers", "The longest answer.")] = None,
    api_key: ServerKey = None,
    ca_file: ServerCa = None,
) -> None:
    """Talk to a running server."""
    if temperature is not None and not math.isfinite(temperature):
        raise typer.BadParameter("it must be a number", param_hint="--temperature")
    from baton.cli.conversation import converse

    options = {"temperature": temperature, "max_tokens": max_tokens}
    converse(url, api_key, message, system, options, ca_file)

"""`baton chat`: its flags."""

import math
from typing import Annotated

import typer


def chat(
    message: Annotated[str | None, typer.Argument(help="Ask this and exit.")] = None,
    url: Annotated[str, typer.Option(help="The server.")] = "http://127.0.0.1:8000",
    system: Annotated[str | None, typer.Option(help="A system prompt.")] = None,
    temperature: Annotated[float | None, typer.Option(help="Default: the model's.")] = None,
    max_tokens: Annotated[int | None, typer.Option(help="The longest answer.")] = None,
    api_key: Annotated[
        str | None, typer.Option(help="The server's key.", envvar="BATON_API_KEY")
    ] = None,
) -> None:
    """Talk to a running server."""
    if temperature is not None and not math.isfinite(temperature):
        raise typer.BadParameter("it must be a number", param_hint="--temperature")
    from baton.cli.conversation import converse

    options = {"temperature": temperature, "max_tokens": max_tokens}
    converse(url, api_key, message, system, options)

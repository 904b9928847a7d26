"""The loop of `baton chat`: reads messages, and streams the server's answers to the terminal."""

import contextlib
import re
import sys
from functools import partial
from typing import Any

from baton.bench.client import Client, Disconnected
from baton.cli.client import ask_server
from baton.cli.piped import read_piped
from baton.client.resumption import Resumption
from baton.errors import SetupError

# A model's output must not be able to drive the terminal.
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def converse(
    url: str,
    api_key: str | None,
    message: str | None,
    system: str | None,
    options: dict[str, Any],
    ca_file: str | None,
) -> None:
    ask = partial(ask_server, url, api_key=api_key, ca_file=ca_file)
    history = [{"role": "system", "content": system}] if system else []
    body = options | {"model": ask(Client.model)}
    if message is not None:
        if (piped := read_piped()).strip():
            message = f"{piped.rstrip()}\n\n{message}".rstrip()
        return ask(partial(_turn, body, history, message))

    interactive = sys.stdin.isatty()
    if interactive:
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401 (importing it gives `input` line editing)
        print(f"Talking to {body['model']}. Ctrl-C stops an answer, and Ctrl-D leaves.")
    while True:
        try:
            message = input("> " if interactive else "")
        except (EOFError, KeyboardInterrupt):
            return
        try:
            if message.strip():
                ask(partial(_turn, body, history, message))
        except KeyboardInterrupt:
            pass
        except SetupError as error:
            if not interactive:
                raise
            print(f"baton: {error}", file=sys.stderr)


async def _turn(body: dict[str, Any], history: list[Any], message: str, client: Client) -> None:
    """Prints the answer. A turn that got no text leaves the history as it was."""
    question, answer = {"role": "user", "content": message}, ""
    is_cut = False

    def say_cut(_: Disconnected) -> None:
        nonlocal is_cut
        if not is_cut:
            print("\nbaton: the connection was lost; resuming", file=sys.stderr)
        is_cut = True

    try:
        request = body | {"messages": [*history, question]}
        async for event in client.stream("/v1/chat/completions", request, Resumption(), say_cut):
            is_cut = False
            for choice in event["choices"]:
                text = choice["delta"].get("content") or ""
                answer += text
                print(_CONTROL.sub("", text), end="", flush=True)
    finally:
        if answer:
            print()
            history += [question, {"role": "assistant", "content": answer}]

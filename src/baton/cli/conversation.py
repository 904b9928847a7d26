"""The loop of `baton chat`: reads messages, and streams the server's answers to the terminal."""

import asyncio
import contextlib
import re
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

from baton.bench.client import Client, ClientError
from baton.cli.piped import read_piped

# A model's output must not be able to drive the terminal.
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def converse(
    url: str, api_key: str | None, message: str | None, system: str | None, options: dict[str, Any]
) -> None:
    connect = partial(Client, url, api_key=api_key)
    history = [{"role": "system", "content": system}] if system else []
    try:
        body = options | {"model": asyncio.run(_model(connect))}
        if message is not None:
            if (piped := read_piped()).strip():
                message = f"{piped.rstrip()}\n\n{message}".rstrip()
            asyncio.run(_turn(connect, body, history, message))
            return
    except ClientError as error:
        sys.exit(f"baton: {error}")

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
                asyncio.run(_turn(connect, body, history, message))
        except KeyboardInterrupt:
            pass
        except ClientError as error:
            print(f"baton: {error}", file=sys.stderr)
            if not interactive:
                sys.exit(1)


async def _model(connect: Callable[[], Client]) -> str:
    async with connect() as client:
        return await client.model()


async def _turn(
    connect: Callable[[], Client], body: dict[str, Any], history: list[dict[str, str]], message: str
) -> None:
    """Prints the answer. A turn that got no text leaves the history as it was."""
    question, answer = {"role": "user", "content": message}, ""
    try:
        async with connect() as client:
            request = body | {"messages": [*history, question]}
            async for event in client.stream("/v1/chat/completions", request):
                for choice in event["choices"]:
                    text = choice["delta"].get("content") or ""
                    answer += text
                    print(_CONTROL.sub("", text), end="", flush=True)
    finally:
        if answer:
            print()
            history += [question, {"role": "assistant", "content": answer}]

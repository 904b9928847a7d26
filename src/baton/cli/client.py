"""Lets a command talk to a running server. Import it late: the HTTP client is slow to load."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

from baton.bench.client import Client, ClientError
from baton.errors import SetupError

T = TypeVar("T")


def ask_server(url: str, work: Callable[[Client], Awaitable[T]], **options: Any) -> T:
    """Runs `work` with a `Client(url, **options)`. A failure is raised as a `SetupError`."""

    async def ask() -> T:
        async with Client(url, **options) as client:
            return await work(client)

    try:
        return asyncio.run(ask())
    except ClientError as error:
        raise SetupError(str(error)) from error

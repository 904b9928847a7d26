"""`baton scale`: changes the sizes of a running server's pools."""

import asyncio
from typing import Annotated

import typer

from baton.cli.status import SILENCE_SECONDS, explain, table
from baton.protocol.errors import SetupError
from baton.protocol.workers import Role, WorkerStatus


def scale(
    encode: Annotated[int | None, typer.Option(help="Workers that encode media.", min=0)] = None,
    prefill: Annotated[int | None, typer.Option(help="Workers that read prompts.", min=0)] = None,
    decode: Annotated[int | None, typer.Option(help="Workers that write answers.", min=0)] = None,
    workers: Annotated[int | None, typer.Option(help="Workers that do both.", min=0)] = None,
    wait: Annotated[bool, typer.Option(help="Wait until the pools are as asked.")] = True,
    timeout: Annotated[int, typer.Option(help="The longest wait, in seconds.", min=1)] = 600,
    url: Annotated[str, typer.Option(help="The server.")] = "http://127.0.0.1:8000",
    api_key: Annotated[
        str | None, typer.Option(help="The server's key.", envvar="BATON_API_KEY")
    ] = None,
) -> None:
    """Grow or shrink a running server's pools. One that is not named keeps its size."""
    from baton.bench.client import Client, ClientError
    from baton.verify import pools

    given: dict[Role, int | None] = {
        "encode": encode,
        "prefill": prefill,
        "decode": decode,
        "both": workers,
    }
    sizes = {role: size for role, size in given.items() if size is not None}
    if not sizes:
        raise SetupError(
            "give --encode, --prefill, --decode or --workers, such as: baton scale --decode 2"
        )

    async def ask() -> list[WorkerStatus]:
        async with Client(url, api_key=api_key, silence=SILENCE_SECONDS) as client:
            await pools.workers(client)  # so that nothing is posted to some other kind of server
            await client.post("/cluster/scale", sizes)
            return await (pools.settle(client, sizes, timeout) if wait else pools.workers(client))

    try:
        print(table(asyncio.run(ask())))
    except ClientError as error:
        raise SetupError(explain(error)) from error

"""`baton scale`: changes the sizes of a running server's pools."""

import asyncio
from typing import Annotated

from baton.cli.common import DEFAULT_URL, ServerKey, ServerUrl, flag
from baton.cli.flags.sources import server_key
from baton.cli.status import SILENCE_SECONDS, table
from baton.errors import SetupError
from baton.protocol.workers import Role, WorkerStatus


def scale(
    encode: Annotated[int | None, flag("Pools", "Workers that encode media.", 0)] = None,
    prefill: Annotated[int | None, flag("Pools", "Workers that read prompts.", 0)] = None,
    decode: Annotated[int | None, flag("Pools", "Workers that write answers.", 0)] = None,
    workers: Annotated[int | None, flag("Pools", "Workers that do both.", 0)] = None,
    wait: Annotated[bool, flag("Waiting", "Wait until the pools are as asked.")] = True,
    timeout: Annotated[int, flag("Waiting", "The longest wait.", 1, shape="SECONDS")] = 600,
    url: ServerUrl = DEFAULT_URL,
    api_key: ServerKey = None,
) -> None:
    """Resize a running server's pools. A pool that is not named keeps its size."""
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
        async with Client(url, api_key=server_key(api_key), silence=SILENCE_SECONDS) as client:
            await pools.workers(client)  # so that nothing is posted to some other kind of server
            await client.post("/cluster/scale", sizes)
            return await (pools.settle(client, sizes, timeout) if wait else pools.workers(client))

    try:
        print(table(asyncio.run(ask())))
    except ClientError as error:
        raise SetupError(str(error)) from error

"""`baton scale`: changes the sizes of a running server's pools."""

from typing import Annotated

from baton.cli.common import DEFAULT_URL, ServerCa, ServerKey, ServerUrl, flag
from baton.cli.status import SILENCE, table
from baton.config.settings import POOL_SIZES
from baton.errors import SetupError
from baton.protocol.workers import WorkerStatus


def scale(
    encode: Annotated[int | None, flag("Pools", "Workers that encode media.", 0)] = None,
    prefill: Annotated[int | None, flag("Pools", "Workers that read prompts.", 0)] = None,
    decode: Annotated[int | None, flag("Pools", "Workers that write answers.", 0)] = None,
    workers: Annotated[int | None, flag("Pools", "Workers that do both.", 0)] = None,
    model: Annotated[str | None, flag("Pools", "Whose pools. Default: the first model's.")] = None,
    wait: Annotated[bool, flag("Waiting", "Wait until the pools are as asked.")] = True,
    timeout: Annotated[int, flag("Waiting", "The longest wait.", 1, shape="SECONDS")] = 600,
    url: ServerUrl = DEFAULT_URL,
    api_key: ServerKey = None,
    ca_file: ServerCa = None,
) -> None:
    """Resize a running server's pools. A pool that is not named keeps its size."""
    from baton.bench.client import Client
    from baton.cli.client import ask_server
    from baton.verify import pools

    given = {"encode": encode, "prefill": prefill, "decode": decode, "workers": workers}
    sizes = {role: size for role, name in POOL_SIZES.items() if (size := given[name]) is not None}
    if not sizes:
        raise SetupError(
            "give --encode, --prefill, --decode or --workers, such as: baton scale --decode 2"
        )

    async def resize(client: Client) -> list[WorkerStatus]:
        await pools.workers(client)  # so that nothing is posted to some other kind of server
        body = dict(sizes.items(), model=model) if model else sizes
        reply = await client.post("/cluster/scale", body)
        if wait:
            await pools.settle(client, sizes, timeout, model=reply.get("model"))
        return await pools.workers(client)

    print(table(ask_server(url, resize, api_key=api_key, ca_file=ca_file, silence=SILENCE)))

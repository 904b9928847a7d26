"""Reads a server's workers and frontends, and waits for its pools to reach their sizes."""

import asyncio
import time
from collections import Counter
from collections.abc import Mapping

import msgspec

from baton.bench.client import Client, ClientError
from baton.protocol.workers import Role, WorkerStatus

_POLL_SECONDS = 0.2
# Longer than a server waits between its tries at starting a worker.
_STILL_SECONDS = 15.0


async def workers(client: Client, model: str | None = None) -> list[WorkerStatus]:
    """The workers of `model`, or of every model."""
    reply = await client.get("/cluster")
    try:
        listed = msgspec.convert(reply["workers"], list[WorkerStatus])
    except (msgspec.ValidationError, LookupError, TypeError) as error:
        message = f"what answers at {client.url} lists no workers; is it a Baton server?"
        raise ClientError(message) from error
    return [worker for worker in listed if model in (None, worker.model)]


async def settle(
    client: Client,
    sizes: Mapping[Role, int],
    seconds: float,
    gone: str | None = None,
    model: str | None = None,
) -> list[WorkerStatus]:
    """Waits until the pools have these sizes, every worker is ready, and worker `gone` has left."""
    began = changed = time.monotonic()
    while True:
        listed, now = await workers(client, model), time.monotonic()
        counts = Counter(worker.role for worker in listed)
        unsettled = [w for w in listed if w.state != "ready" or w.id == gone]
        wrong = [
            f"the {role} pool has {counts[role]}, not {size}"
            for role, size in sizes.items()
            if counts[role] != size
        ]
        if not unsettled and not wrong:
            return listed
        if unsettled:
            changed = now
        if now - changed > _STILL_SECONDS:
            raise ClientError(f"{wrong[0]}, and no worker is starting; see the server's log")
        if now - began > seconds:
            late = [f"{worker.id} is still {worker.state}" for worker in unsettled]
            raise ClientError(f"after {seconds:g} s, {', '.join(late or wrong)}")
        await asyncio.sleep(_POLL_SECONDS)


async def frontends(client: Client) -> list[int]:
    """The pids of the frontends that serve."""
    listed = (await client.get("/cluster"))["frontends"]
    return [frontend["pid"] for frontend in listed if frontend["state"] == "ready"]


async def settle_frontends(
    client: Client, count: int, seconds: float, gone: int | None = None
) -> list[int]:
    """Waits until `count` frontends serve, and process `gone` is not among them."""
    deadline = time.monotonic() + seconds
    while len(pids := await frontends(client)) != count or gone in pids:
        if time.monotonic() > deadline:
            raise ClientError(f"after {seconds:g} s, a frontend has not been replaced")
        await asyncio.sleep(_POLL_SECONDS)
    return pids

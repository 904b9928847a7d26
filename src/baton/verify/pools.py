"""Reads a server's workers, and waits for its pools to reach their sizes."""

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

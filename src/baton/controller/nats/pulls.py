"""A keeper pulls from the prefill queue for its idle workers, so they need no broker themselves."""

import asyncio
import contextlib
from collections.abc import Mapping

from baton.cluster.nats.connection import cancel
from baton.cluster.nats.queue import PrefillQueue
from baton.protocol.messages import Status
from baton.router.worker_state import WorkerState

# A job that was granted may be cancelled before its worker hears of it.
_ARRIVAL_SECONDS = 1.0


class Puller:
    """For one worker."""

    def __init__(self, worker: WorkerState) -> None:
        self._member = worker
        self._prefills = 0
        self._news = asyncio.Event()

    def hear(self, status: Status) -> None:
        self._prefills = status.prefills
        self._news.set()

    async def run(self, queue: PrefillQueue) -> None:
        source = await queue.subscribe()
        try:
            while True:
                while not self._is_idle():
                    await self._next_status()
                before = self._prefills
                if await queue.pull(source, self._member.info.id, self._is_idle):
                    # Until the job shows in its status, it only seems to be idle.
                    with contextlib.suppress(TimeoutError):
                        async with asyncio.timeout(_ARRIVAL_SECONDS):
                            while self._prefills == before:
                                await self._next_status()
        finally:
            await queue.unsubscribe(source)

    def _is_idle(self) -> bool:
        worker = self._member
        is_busy = worker.load.running or worker.load.waiting
        return worker.role == "prefill" and not (is_busy or worker.draining)

    async def _next_status(self) -> None:
        self._news.clear()
        await self._news.wait()


async def pull_for(
    pullers: Mapping[str, Puller], changed: asyncio.Event, queue: PrefillQueue
) -> None:
    """Runs those that are in `pullers` at any time, and raises if one does."""
    tasks: dict[Puller, asyncio.Task[None]] = {}
    try:
        while True:
            changed.clear()
            for puller in set(pullers.values()) - tasks.keys():
                tasks[puller] = asyncio.create_task(puller.run(queue))
                tasks[puller].add_done_callback(lambda _: changed.set())
            await cancel([tasks.pop(gone) for gone in tasks.keys() - set(pullers.values())])
            for task in tasks.values():
                if task.done():
                    task.result()
            await changed.wait()
    finally:
        await cancel(tasks.values())

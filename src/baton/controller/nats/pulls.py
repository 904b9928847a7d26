"""Pulls prefill jobs for this process's idle workers, so that workers need no broker connection."""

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
    """Pulls jobs for one worker whenever it is idle."""

    def __init__(self, worker: WorkerState) -> None:
        self._worker = worker
        self._prefills = 0
        self._updated = asyncio.Event()

    def update(self, status: Status) -> None:
        self._prefills = status.prefills
        self._updated.set()

    async def run(self, queue: PrefillQueue) -> None:
        source = await queue.subscribe()
        try:
            while True:
                while not self._is_idle():
                    await self._next_status()
                before = self._prefills
                if await queue.pull(source, self._worker.info.id, self._is_idle):
                    # The worker looks idle until the job shows in its status, so wait for that.
                    with contextlib.suppress(TimeoutError):
                        async with asyncio.timeout(_ARRIVAL_SECONDS):
                            while self._prefills == before:
                                await self._next_status()
        finally:
            await queue.unsubscribe(source)

    def _is_idle(self) -> bool:
        worker = self._worker
        is_busy = worker.load.running or worker.load.waiting
        return worker.role == "prefill" and not (is_busy or worker.draining)

    async def _next_status(self) -> None:
        self._updated.clear()
        await self._updated.wait()


async def pull_for(
    pullers: Mapping[str, Puller], changed: asyncio.Event, queue: PrefillQueue
) -> None:
    """Keeps a task running for each puller in `pullers`, as they change. Raises if one fails."""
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

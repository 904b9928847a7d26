"""Starts workers through a launcher, and replaces one that ends."""

import asyncio
import itertools
import logging
from typing import NamedTuple

from msgspec.structs import replace

from baton.cluster.launcher import Handle, Launcher
from baton.cluster.members import Members
from baton.protocol.errors import SetupError
from baton.protocol.workers import WorkerSpec

log = logging.getLogger(__name__)

_EXIT_SECONDS = 3.0
# The waits before each try at replacing a worker.
_RETRY_SECONDS = (0.0, 1.0, 4.0)


class Child(NamedTuple):
    spec: WorkerSpec
    handle: Handle


class Supervisor:
    def __init__(self, launcher: Launcher, members: Members) -> None:
        self.children: dict[str, Child] = {}
        self.failures: list[SetupError] = []  # of the workers that it has given up on
        self._launcher = launcher
        self._members = members
        self._numbers = itertools.count()
        self._tasks: list[asyncio.Task[None]] = []

    async def start(self, spec: WorkerSpec) -> None:
        """Returns once the worker exists. Each gets a new id in place of the spec's."""
        self._tasks.append(asyncio.create_task(self._keep(await self._launch(spec))))

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        await asyncio.gather(*(_end(child.handle) for child in self.children.values()))
        self.children.clear()

    async def _launch(self, spec: WorkerSpec) -> Child:
        spec = replace(spec, id=f"worker-{next(self._numbers)}")
        child = self.children[spec.id] = Child(spec, await self._launcher.start(spec))
        return child

    async def _keep(self, child: Child) -> None:
        retries: list[float] = []  # none, until one worker has shown that this spec can start
        while True:
            spec, how = child.spec, await child.handle.wait()
            child.handle.end()
            if spec.id in self._members.ready:
                retries = list(_RETRY_SECONDS)
            del self.children[spec.id]
            self._members.remove(spec.id)
            if not retries:
                break
            log.warning("%s (%s) has ended: %s. Starting another.", spec.id, spec.role, how)
            await asyncio.sleep(retries.pop(0))
            child = await self._launch(spec)
        self.failures.append(SetupError(f"{spec.id} could not start: {how}"))
        if self._members.ready:
            log.error("%s", self.failures[-1])
        self._members.changed.set()


async def _end(handle: Handle) -> None:
    handle.end()
    try:
        await asyncio.wait_for(handle.wait(), _EXIT_SECONDS)
    except TimeoutError:
        handle.kill()
        await handle.wait()

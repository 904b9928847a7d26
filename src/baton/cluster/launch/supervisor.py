"""Starts workers through a launcher, and replaces one that ends or freezes unless it is retired."""

import asyncio
import contextlib
import itertools
import logging
from dataclasses import dataclass
from typing import Any

from msgspec.structs import replace

from baton.cluster.launch.launcher import Handle, Launcher
from baton.cluster.membership import Membership
from baton.errors import SetupError
from baton.protocol.workers import WorkerSpec

log = logging.getLogger(__name__)

_EXIT_SECONDS = 3.0
# Enough to pack the weights of a very large model.
START_SECONDS = 3600.0
# The waits before each try at a replacement. A worker that reaches ready starts the list afresh.
_RETRY_SECONDS = (0.0, 1.0, 4.0)


@dataclass(eq=False)
class SupervisedWorker:
    """A place in a pool, which one worker after another fills."""

    spec: WorkerSpec  # of the latest
    handle: Handle
    vacant: bool = False  # that one has ended, and the next has not been started
    retired: bool = False  # there will be no next


class Supervisor:
    def __init__(self, launcher: Launcher, membership: Membership, prefix: str = "worker") -> None:
        self.children: list[SupervisedWorker] = []
        self.failures: list[SetupError] = []  # of the seats that it has given up on
        self.reserve = launcher.reserve
        self._launcher = launcher
        self._membership = membership
        self._prefix = prefix  # of its workers' ids
        self._numbers = itertools.count()
        self._tasks: dict[SupervisedWorker, asyncio.Task[None]] = {}
        self._has_served = False

    def find(self, worker: str) -> SupervisedWorker | None:
        return next((s for s in self.children if s.spec.id == worker and not s.vacant), None)

    async def start(self, spec: WorkerSpec) -> None:
        """Returns once the worker exists. Each gets a new id in place of the spec's."""
        spec = self._named(spec)
        self.children.append(child := SupervisedWorker(spec, await self._launcher.start(spec)))
        self._tasks[child] = asyncio.create_task(self._keep(child))

    async def outlast(self, child: SupervisedWorker) -> None:
        """Returns when the last worker of a retired seat has exited."""
        if keeping := self._tasks.get(child):
            await asyncio.wait([keeping])

    async def close(self) -> None:
        children, tasks = self.children.copy(), list(self._tasks.values())
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        await asyncio.gather(*(_end(child.handle) for child in children))
        self.children.clear()

    def _named(self, spec: WorkerSpec) -> WorkerSpec:
        return replace(spec, id=f"{self._prefix}-{next(self._numbers)}")

    async def _keep(self, child: SupervisedWorker) -> None:
        """Keeps the seat filled. However that ends, the seat is removed and a failure is told."""
        try:
            how = await self._refill(child)
        except Exception as error:
            log.exception("%s can no longer be supervised", child.spec.id)
            how = repr(error)
            child.handle.kill()
        if not child.retired:
            self.failures.append(SetupError(f"{child.spec.id} could not start: {how}"))
            if self._membership.ready:
                log.error("%s", self.failures[-1])
        self.children.remove(child)
        del self._tasks[child]
        self._membership.changed.set()

    def give_up(self, failure: SetupError) -> None:
        """Records that a worker which was due could not be started."""
        log.error("%s", failure)
        self.failures.append(failure)
        self._membership.changed.set()

    async def _refill(self, child: SupervisedWorker) -> str:
        """Replaces workers until the seat is retired or out of tries. Gives how the last ended."""
        # No retries until some worker has shown that this model can be served at all.
        retries = list(_RETRY_SECONDS[1:] if self._has_served or self._membership.ready else ())
        while True:
            was_ready, how = await self._outlive(child)
            child.vacant = True
            self._membership.changed.set()
            if was_ready:
                retries, self._has_served = list(_RETRY_SECONDS), True
            if child.retired or not retries:
                break
            name, role = child.spec.id, child.spec.role
            log.warning("%s (%s) has ended: %s. Starting another.", name, role, how)
            await asyncio.sleep(retries.pop(0))
            if child.retired:
                break
            child.spec = self._named(child.spec)
            try:
                child.handle, child.vacant = await self._launcher.start(child.spec), False
            except (OSError, SetupError) as error:
                # The last handle has ended, so this counts as a failed try.
                log.warning("%s could not be launched: %s", child.spec.id, error)
        return how

    async def _outlive(self, child: SupervisedWorker) -> tuple[bool, str]:
        """Returns when the worker is gone: whether it was ever ready, and how it ended."""
        name, handle = child.spec.id, child.handle
        lifecycle = self._membership.follow(name)
        ending = asyncio.ensure_future(handle.wait())
        try:
            stages: list[tuple[asyncio.Future[Any], float | None]]
            stages = [(lifecycle.ready, START_SECONDS), (lifecycle.removed, None)]
            for awaited, seconds in stages:
                await asyncio.wait(
                    [ending, awaited], timeout=seconds, return_when="FIRST_COMPLETED"
                )
                if not awaited.done():
                    break
            exited = ending.done()
        finally:
            ending.cancel()
        self._membership.remove(name, f"it was not ready within {START_SECONDS:.0f} s")
        child.vacant = not child.retired  # one that was drained is listed until it has exited
        if not exited and not child.retired:
            handle.kill()
        how = await _end(handle)
        return lifecycle.ready.done(), how if exited else lifecycle.removed.result()


async def _end(handle: Handle) -> str:
    handle.end()
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(_EXIT_SECONDS):  # wait_for can swallow a cancellation
            return await handle.wait()
    handle.kill()
    return await handle.wait()

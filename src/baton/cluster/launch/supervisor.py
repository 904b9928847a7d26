"""Replaces a process that exits or freezes. Workers and frontend replicas share this logic."""

import asyncio
import contextlib
import itertools
import logging
from abc import ABC, abstractmethod
from collections.abc import Iterator

from msgspec.structs import replace

from baton.cluster.launch.launcher import Handle, Launcher
from baton.cluster.membership import Membership
from baton.errors import SetupError
from baton.protocol.workers import WorkerSpec

log = logging.getLogger(__name__)

# Enough to pack the weights of a very large model.
START_SECONDS = 3600.0
# The wait before each try at replacing a worker. A worker that becomes ready resets the list.
_RETRY_SECONDS = (0.0, 1.0, 4.0)


class Supervised(ABC):
    """A job that one process after another does. A subclass says how to start and monitor one."""

    name: str  # for the log
    handle: Handle  # of the latest process
    retired = False  # the latest process will not be replaced
    exit_seconds = 3.0  # how long a process gets to exit before it is killed

    @abstractmethod
    async def launch(self) -> None:
        """Starts a process, and sets `handle`."""

    @abstractmethod
    async def monitor(self) -> str:
        """Returns if the process stops responding, and says how that showed."""

    @abstractmethod
    def on_lost(self) -> None:
        """Called when the process has exited or stopped responding."""

    @abstractmethod
    def next_delay(self) -> float | None:
        """How long to wait before the next launch. None gives up."""

    async def supervise(self) -> str:
        """Follows the first `launch`. Returns how the last process ended, once none will follow."""
        how = await self._watch()
        while not self.retired and (delay := self.next_delay()) is not None:
            log.warning("%s has ended: %s. Starting another in %g s.", self.name, how, delay)
            await asyncio.sleep(delay)
            if self.retired:
                break
            try:
                await self.launch()
            except (OSError, SetupError) as error:
                how = f"it could not be launched: {error}"
            else:
                how = await self._watch()
        return how

    async def stop(self) -> str:
        """Asks the process to exit, and kills it if it does not. Returns how it ended."""
        self.handle.end()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(self.exit_seconds):  # wait_for can swallow a cancellation
                return await self.handle.wait()
        self.handle.kill()
        return await self.handle.wait()

    async def _watch(self) -> str:
        exiting, failing = map(asyncio.create_task, (self.handle.wait(), self.monitor()))
        try:
            done, _ = await asyncio.wait([exiting, failing], return_when="FIRST_COMPLETED")
        finally:
            exiting.cancel()
            failing.cancel()
        self.on_lost()
        if exiting not in done and not self.retired:
            self.handle.kill()
        await self.stop()
        return (exiting if exiting in done else failing).result()


class SupervisedWorker(Supervised):
    """One place in a pool of workers."""

    def __init__(self, supervisor: "Supervisor", spec: WorkerSpec) -> None:
        self.spec = spec  # of the latest worker
        self.vacant = False  # that worker has ended, and the next has not been started
        self._supervisor, self._membership = supervisor, supervisor.membership
        # No retries until some worker has shown that this model can be served at all.
        can_serve = supervisor.has_served or self._membership.ready
        self._delays = iter(_RETRY_SECONDS[1:] if can_serve else ())

    async def launch(self) -> None:
        self.spec = replace(self.spec, id=next(self._supervisor.ids))
        self.handle = await self._supervisor.launcher.start(self.spec)
        self._lifecycle, self.vacant = self._membership.follow(self.spec.id), False

    async def monitor(self) -> str:
        await asyncio.wait([self._lifecycle.ready], timeout=START_SECONDS)
        if not self._lifecycle.ready.done():
            return f"it was not ready within {START_SECONDS:.0f} s"
        return await asyncio.shield(self._lifecycle.removed)

    def on_lost(self) -> None:
        self._membership.remove(self.spec.id, "it has exited, or was not ready in time")
        self.vacant = not self.retired  # a drained worker is listed until it has exited
        self.name = f"{self.spec.id} ({self.spec.role})"
        self._membership.changed.set()
        if self._lifecycle.ready.done():
            self._delays, self._supervisor.has_served = iter(_RETRY_SECONDS), True

    def next_delay(self) -> float | None:
        return next(self._delays, None)


class Supervisor:
    """The workers that this process starts. Each takes the next of `ids`."""

    def __init__(
        self, launcher: Launcher, membership: Membership, ids: Iterator[str] | None = None
    ) -> None:
        self.children: list[SupervisedWorker] = []
        self.failures: list[SetupError] = []  # of the workers that it has given up on
        self.launcher, self.membership = launcher, membership
        self.reserve = launcher.reserve
        self.ids = ids or (f"worker-{number}" for number in itertools.count())
        self.has_served = False
        self._tasks: dict[SupervisedWorker, asyncio.Task[None]] = {}

    def find(self, worker: str) -> SupervisedWorker | None:
        return next((c for c in self.children if c.spec.id == worker and not c.vacant), None)

    async def start(self, spec: WorkerSpec) -> None:
        """Returns once the worker exists. It gets a new id in place of the spec's."""
        await (child := SupervisedWorker(self, spec)).launch()
        self.children.append(child)
        self._tasks[child] = asyncio.create_task(self._supervise(child))

    async def wait_for_exit(self, child: SupervisedWorker) -> None:
        """Returns when a retired worker has exited."""
        if task := self._tasks.get(child):
            await asyncio.wait([task])

    def give_up(self, failure: SetupError) -> None:
        """Records that a worker which was due could not be started."""
        log.error("%s", failure)
        self.failures.append(failure)
        self.membership.changed.set()

    async def close(self) -> None:
        children, tasks = self.children.copy(), list(self._tasks.values())
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        await asyncio.gather(*(child.stop() for child in children))
        self.children.clear()

    async def _supervise(self, child: SupervisedWorker) -> None:
        """However supervision ends, the child leaves the list, and any failure is recorded."""
        try:
            how = await child.supervise()
        except Exception as error:
            log.exception("%s can no longer be supervised", child.spec.id)
            how = repr(error)
            child.handle.kill()
        if not child.retired:
            self.failures.append(SetupError(f"{child.spec.id} could not start: {how}"))
            if self.membership.ready:
                log.error("%s", self.failures[-1])
        self.children.remove(child)
        del self._tasks[child]
        self.membership.changed.set()

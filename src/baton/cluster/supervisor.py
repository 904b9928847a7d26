"""Starts workers as child processes, and replaces one that exits.

A child reads its spec from its standard input, and exits when that closes. So it ends with the
frontend, however the frontend ends. If it cannot start, it writes why to its standard output.
"""

import asyncio
import contextlib
import itertools
import logging
import os
import signal
from collections.abc import Sequence
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from baton.cluster.members import Members
from baton.protocol.errors import SetupError
from baton.protocol.workers import WorkerSpec

log = logging.getLogger(__name__)

_EXIT_SECONDS = 3.0
# The waits before each try at replacing a worker.
_RETRY_SECONDS = (0.0, 1.0, 4.0)
# Libraries that would otherwise start a thread for each core of the host, and never use it.
_QUIET_LIBRARIES = {"OPENBLAS_NUM_THREADS": "1", "OMP_NUM_THREADS": "1"}


class Child(NamedTuple):
    spec: WorkerSpec
    pid: int


class Supervisor:
    def __init__(self, command: Sequence[str], members: Members) -> None:
        self.children: dict[str, Child] = {}
        self.failures: list[SetupError] = []  # of the workers that it has given up on
        self._command = command
        self._members = members
        self._numbers = itertools.count()
        self._tasks: list[asyncio.Task[None]] = []

    async def start(self, spec: WorkerSpec) -> None:
        """Returns once the process exists. Each process gets a new id in place of the spec's."""
        self._tasks.append(asyncio.create_task(self._keep(*await self._spawn(spec))))

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    async def _spawn(self, spec: WorkerSpec) -> tuple[WorkerSpec, asyncio.subprocess.Process]:
        spec = replace(spec, id=f"worker-{next(self._numbers)}")
        # In its own session, Ctrl-C reaches only the frontend, which then ends it in good order.
        process = await asyncio.create_subprocess_exec(
            *self._command,
            stdin=asyncio.subprocess.PIPE,
            stdout=asyncio.subprocess.PIPE,
            env=os.environ | _QUIET_LIBRARIES,
            start_new_session=True,
        )
        assert process.stdin
        process.stdin.write(msgspec.json.encode(spec) + b"\n")
        self.children[spec.id] = Child(spec, process.pid)
        return spec, process

    async def _keep(self, spec: WorkerSpec, process: asyncio.subprocess.Process) -> None:
        retries: list[float] = []  # none, until one worker has shown that this spec can start
        try:
            while True:
                assert process.stdout
                said = (await process.stdout.read()).decode(errors="replace").strip()
                if spec.id in self._members.ready:
                    retries = list(_RETRY_SECONDS)
                del self.children[spec.id]
                self._members.remove(spec.id)
                await _end(process)
                how = said or _describe_exit(await process.wait())
                if not retries:
                    break
                log.warning("%s (%s) has ended: %s. Starting another.", spec.id, spec.role, how)
                await asyncio.sleep(retries.pop(0))
                spec, process = await self._spawn(spec)
        finally:
            await _end(process)
        self.failures.append(SetupError(f"{spec.id} could not start: {how}"))
        if self._members.ready:
            log.error("%s", self.failures[-1])
        self._members.changed.set()


async def _end(process: asyncio.subprocess.Process) -> None:
    assert process.stdin
    process.stdin.close()
    try:
        await asyncio.wait_for(process.wait(), _EXIT_SECONDS)
    except TimeoutError:
        with contextlib.suppress(ProcessLookupError):
            process.kill()
        await process.wait()


def _describe_exit(code: int) -> str:
    return f"exit code {code}" if code >= 0 else f"signal {-code} ({signal.strsignal(-code)})"

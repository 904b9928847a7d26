"""Samples the server's memory during a run, and looks for leaks once the server is idle."""

import asyncio
import contextlib
import time

import psutil

from baton.bench.client import Client, Disconnected
from baton.verify import pools
from baton.verify.findings import Findings, Sample
from baton.verify.server import PrivateServer

_SAMPLES = 20
_LEAST_SECONDS = 10.0  # between samples
_IDLE_SECONDS = 15.0  # for cancels to arrive and connections to close


class LeakDetector:
    def __init__(
        self, server: PrivateServer, frontend: psutil.Process, client: Client, findings: Findings
    ) -> None:
        self._server = server
        self._frontend = frontend
        self._client = client
        self._findings = findings
        self._began = time.monotonic()
        self._descriptors = self._count_descriptors()

    async def watch(self, seconds: float) -> None:
        """Takes samples until it is cancelled, less often if the run goes beyond `seconds`."""
        while True:
            with contextlib.suppress(Disconnected):  # it asked a frontend that was being killed
                await self.sample()
            longest = max(seconds, time.monotonic() - self._began)
            await asyncio.sleep(max(_LEAST_SECONDS, longest / _SAMPLES))

    async def sample(self) -> None:
        listed, sizes = await pools.workers(self._client), [(0, 0.0)]
        for worker in self._server.members([worker.pid for worker in listed]):
            with contextlib.suppress(psutil.NoSuchProcess):
                sizes.append((_own_bytes(worker), time.time() - worker.create_time()))
        frontend, seconds = self._frontend, time.monotonic() - self._began
        sample = seconds, self._findings.answers, _own_bytes(frontend), *max(sizes)
        self._findings.samples.append(Sample(*sample, self._count_descriptors()))

    async def leaks(self) -> dict[str, int]:
        deadline = time.monotonic() + _IDLE_SECONDS
        while True:
            descriptors = self._count_descriptors()
            listed = await pools.workers(self._client)
            pids = [worker.pid for worker in listed] + await pools.frontends(self._client)
            held = {
                "sequences": sum(worker.running + worker.waiting for worker in listed),
                "pages": sum(worker.pages.pinned for worker in listed),
                "leases": sum(worker.leases for worker in listed),
                "descriptors": max(0, descriptors - self._descriptors),
                "processes": self._server.strays(pids),
            }
            if not any(held.values()) or time.monotonic() > deadline:
                return held
            await asyncio.sleep(0.2)

    def _count_descriptors(self) -> int:
        return self._server.process.num_fds() + self._frontend.num_fds()


def _own_bytes(process: psutil.Process) -> int:
    """The process's private memory, without mapped files such as the weights, or shared memory."""
    memory = process.memory_info()
    return int(memory.rss - getattr(memory, "shared", 0))

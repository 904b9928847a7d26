"""The Ray actor that runs one worker, or those ranks of a slice that are on one node.

The worker is a child process of the actor, so it has its own signals, environment and log, as under
any other launcher. It inherits the devices that Ray assigned, and ends with the actor.
"""

import asyncio
import contextlib
import os
import sys

import msgspec

from baton.cluster.host import ports
from baton.cluster.launch.launcher import Handle
from baton.cluster.launch.processes import start_worker
from baton.protocol.workers import WorkerSpec

# These variables describe a host, so a node's own values outweigh the frontend's.
_HOST_VARS = ("HF_HOME", "HF_HUB_CACHE", "UCX_NET_DEVICES", "NCCL_SOCKET_IFNAME", "NCCL_IB_HCA")
# Beyond this much unread log, the worker waits, as it would for a slow terminal.
_LOG_BYTES = 1 << 20


class WorkerActor:
    _worker: Handle
    _log: asyncio.StreamReader

    async def reserve_port(self) -> int:
        """Holds a free port for as long as the actor lives."""
        self._held = contextlib.ExitStack()
        return ports.reserve(1, self._held)

    async def start(
        self, spec: bytes, arguments: list[str], environment: dict[str, str], has_devices: bool
    ) -> int:
        """Returns the pid. Secrets are passed here, since Ray stores a constructor's arguments."""
        os.environ |= environment | {n: os.environ[n] for n in _HOST_VARS if n in os.environ}
        if not has_devices:  # Ray would let the worker see all of the node's GPUs
            os.environ["CUDA_VISIBLE_DEVICES"] = ""
        reading, writing = os.pipe()
        self._log = asyncio.StreamReader(_LOG_BYTES)
        await asyncio.get_running_loop().connect_read_pipe(
            lambda: asyncio.StreamReaderProtocol(self._log), os.fdopen(reading, "rb")
        )
        command = [sys.executable, *arguments]
        self._worker = start_worker(command, msgspec.json.decode(spec, type=WorkerSpec), writing)
        os.close(writing)
        return self._worker.pid

    async def read_log(self) -> bytes:
        """The next part of the worker's log. Empty once the worker has exited."""
        return await self._log.read(_LOG_BYTES)

    async def wait(self) -> str:
        return await self._worker.wait()

    async def end(self) -> None:
        self._worker.end()

    async def kill(self) -> None:
        self._worker.kill()
        await self._worker.wait()

"""The Ray actor that holds one worker, or the ranks of its slice that are on one node.

The worker is its child, so that it has signals, an environment and a log of its own, as under any
other launcher. It inherits the devices that Ray assigned, and ends with the actor.
"""

import asyncio
import contextlib
import os
import sys

import msgspec

from baton.cluster.host import ports
from baton.cluster.launch.launcher import Handle
from baton.cluster.launch.processes import ProcessLauncher
from baton.protocol.workers import WorkerSpec

# These describe a host, so a node that sets them knows better than the frontend.
_NODES_OWN = ("HF_HOME", "HF_HUB_CACHE", "UCX_NET_DEVICES", "NCCL_SOCKET_IFNAME", "NCCL_IB_HCA")
# Beyond this much unread log, the worker waits, as it would for a slow terminal.
_LOG_BYTES = 1 << 20


class WorkerActor:
    _worker: Handle
    _log: asyncio.StreamReader

    async def reserve_port(self) -> int:
        """For as long as the actor lives."""
        self._held = contextlib.ExitStack()
        return ports.reserve(1, self._held)

    async def start(
        self, spec: bytes, arguments: list[str], environment: dict[str, str], has_devices: bool
    ) -> int:
        """Secrets come here and not to a constructor, whose arguments Ray would store."""
        os.environ |= environment | {n: os.environ[n] for n in _NODES_OWN if n in os.environ}
        if not has_devices:  # Ray would leave it all of the node's
            os.environ["CUDA_VISIBLE_DEVICES"] = ""
        reading, writing = os.pipe()
        self._log = asyncio.StreamReader(_LOG_BYTES)
        await asyncio.get_running_loop().connect_read_pipe(
            lambda: asyncio.StreamReaderProtocol(self._log), os.fdopen(reading, "rb")
        )
        launcher = ProcessLauncher([sys.executable, *arguments], log=writing)
        self._worker = await launcher.start(msgspec.json.decode(spec, type=WorkerSpec))
        os.close(writing)
        return self._worker.pid

    async def read_log(self) -> bytes:
        """Empty at the end."""
        return await self._log.read(_LOG_BYTES)

    async def wait(self) -> str:
        return await self._worker.wait()

    async def end(self) -> None:
        self._worker.end()

    async def kill(self) -> None:
        self._worker.kill()
        await self._worker.wait()

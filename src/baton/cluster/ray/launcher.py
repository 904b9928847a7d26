"""Launches workers as Ray actors, each in its own placement group.

Ray is never imported here. A child process (driver.py) is the Ray driver, since Ray's calls block,
cannot be interrupted, take over signals, and end their process when they lose the cluster.
"""

import asyncio
import contextlib
import logging
import os
import secrets
import signal
import sys
import tempfile
from collections.abc import Awaitable, Callable
from typing import TypeVar

from baton.cluster.launch.launcher import Handle, Launcher
from baton.cluster.ray.messages import DriverCalls, Job, LauncherCalls
from baton.errors import SHUTTING_DOWN, SetupError
from baton.ipc import Child, DisconnectedError, Rpc, RpcMessage, python_module
from baton.protocol.workers import WorkerSpec

log = logging.getLogger(__name__)

T = TypeVar("T")
_OPEN_SECONDS = 90.0
_RESERVE_SECONDS = 40.0
_KILL_SECONDS = 3.0
_CLOSE_SECONDS = 15.0


class RayLauncher(Launcher, LauncherCalls):
    """`run` connects to Ray. Workers that are started before that has finished wait for it."""

    is_local = False

    def __init__(self, job: Job, first: list[int], listen: Callable[[str], str]) -> None:
        """The `first` slices must fit at once. `listen` opens a control port on a given address."""
        self._job, self._first, self._listen = job, first, listen
        self._workers: dict[str, _RayWorker] = {}
        self._output = tempfile.TemporaryFile()  # noqa: SIM115 (until `close`)
        command = python_module("baton.cluster.ray.driver")
        env = None if job.address else _local_environment()
        self._driver: Child[RpcMessage] = Child(command, RpcMessage, env, self._output.fileno())
        self._rpc = Rpc(self._driver, self)

    async def run(self) -> None:
        """Raises if Ray cannot be reached, is too small for the first workers, or is lost."""
        address = self._job.address
        log.info("%s", f"joining Ray at {address}" if address else "starting a local Ray cluster")
        advice = "; this host must be one of its nodes (`ray start --address`)" * bool(address)
        try:
            connecting = self._rpc.call(DriverCalls.connect, self._job, self._first)
            await self._answer(connecting, _OPEN_SECONDS, advice)
            await self._rpc.closed.wait()
            raise self._disconnection()
        finally:
            self._rpc.close()  # the driver then ends the workers

    async def reserve(self, slices: list[int]) -> None:
        await self._answer(self._rpc.call(DriverCalls.reserve, slices), _RESERVE_SECONDS)

    async def start(self, spec: WorkerSpec) -> Handle:
        self._workers[spec.id] = worker = _RayWorker(self._rpc, spec.id, self._run_worker(spec))
        return worker

    async def close(self) -> None:
        self._rpc.close()
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._driver.wait(), _CLOSE_SECONDS)
        # If the driver crashed, its process group still holds parts of the cluster that it started.
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self._driver.pid, signal.SIGKILL)
        await self._driver.wait()
        self._output.close()

    async def open_control_port(self, node_address: str) -> str:
        return self._listen(node_address)

    async def worker_started(self, worker: str, pid: int) -> None:
        if worker in self._workers:
            self._workers[worker].pid = pid

    async def log_message(self, level: int, text: str) -> None:
        log.log(level, "%s", text)

    async def print_worker_log(self, lines: str) -> None:
        with contextlib.suppress(OSError, ValueError):
            print(lines, end="", file=sys.stderr, flush=True)

    async def _run_worker(self, spec: WorkerSpec) -> str:
        try:
            return await self._answer(self._rpc.call(DriverCalls.run_worker, spec))
        except SetupError as error:
            return str(error)
        finally:
            del self._workers[spec.id]

    async def _answer(
        self, call: Awaitable[T], seconds: float | None = None, advice: str = ""
    ) -> T:
        """Turns a driver that is silent or gone into a SetupError."""
        try:
            async with asyncio.timeout(seconds):
                return await call
        except TimeoutError:
            raise SetupError(f"Ray did not answer in {seconds:.0f} s{advice}") from None
        except DisconnectedError:
            raise self._disconnection() from None

    def _disconnection(self) -> SetupError:
        if not self._driver.ended.done() or self._output.closed:
            return SetupError(SHUTTING_DOWN)
        self._output.seek(max(0, self._output.seek(0, os.SEEK_END) - 4096))
        last_line = self._output.read().decode(errors="replace").strip().rpartition("\n")[2]
        return SetupError(f"the link to Ray was lost: {last_line}")


class _RayWorker:
    def __init__(self, driver: Rpc, worker: str, running: Awaitable[str]) -> None:
        self.pid = 0  # until it has a node
        self._driver, self._worker = driver, worker
        self._running = asyncio.ensure_future(running)

    async def wait(self) -> str:
        await asyncio.wait([self._running])
        return "Ray did not answer" if self._running.cancelled() else self._running.result()

    def end(self) -> None:
        self._stop(at_once=False)

    def kill(self) -> None:
        self._stop(at_once=True)
        self._running.get_loop().call_later(_KILL_SECONDS, self._running.cancel)

    def _stop(self, at_once: bool) -> None:
        # Deferred, so that it cannot overtake the call that starts the worker.
        notify, loop = self._driver.notify, self._running.get_loop()
        loop.call_soon(notify, DriverCalls.stop_worker, self._worker, at_once)


def _local_environment() -> dict[str, str]:
    """A cluster that Baton starts sends no statistics, stays on loopback, and needs a token."""
    private = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
    token = os.environ.get("RAY_AUTH_TOKEN") or secrets.token_hex(32)
    guarded = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": token}
    # Ray would start an idle Python for every core.
    lean = {"RAY_enable_worker_prestart": "0", "RAY_prestart_worker_first_driver": "0"}
    return lean | os.environ | private | guarded

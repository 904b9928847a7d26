"""Launches workers as child processes.

A child reads its spec from its standard input, and exits when more comes or that closes. So it ends
with the frontend, however the frontend ends. If it cannot start, it writes why to its standard
output. asyncio's subprocesses are not used, since they may take over SIGCHLD in a caller's process.
"""

import asyncio
import contextlib
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Sequence
from concurrent.futures import Future

import msgspec

from baton.cluster.launch.launcher import Handle
from baton.protocol.workers import WorkerSpec

# -P keeps the working directory, where any file might shadow a module, off the child's path.
WORKER_COMMAND = [sys.executable, "-P", "-m", "baton.worker.main"]
CLEAN_EXIT = "exit code 0"
# Libraries that would otherwise start a thread for each core of the host, and never use it.
_QUIET_LIBRARIES = {"OPENBLAS_NUM_THREADS": "1", "OMP_NUM_THREADS": "1"}


class ProcessLauncher:
    is_local = True

    def __init__(self, command: Sequence[str], log: int | None = None) -> None:
        """`log` is a descriptor to use in place of this process's standard error."""
        self._command = command
        self._log = log

    async def reserve(self, slices: list[int]) -> None:
        pass

    async def start(self, spec: WorkerSpec) -> Handle:
        return Process(self._command, spec, self._log)

    async def close(self) -> None:
        pass


class Process:
    def __init__(self, command: Sequence[str], spec: WorkerSpec, log: int | None) -> None:
        # In its own session, Ctrl-C reaches only the frontend, which then ends it in good order.
        self._process = subprocess.Popen(
            command,
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=log,
            env=os.environ | _QUIET_LIBRARIES,
            start_new_session=True,
        )
        self.pid = self._process.pid
        self.ended: Future[str] = Future()
        self.ended.set_running_or_notify_cancel()  # so that a cancelled `wait` leaves it be
        self._tell(msgspec.json.encode(spec) + b"\n")
        threading.Thread(target=self._watch, name=f"baton-{spec.id}", daemon=True).start()

    async def wait(self) -> str:
        return await asyncio.wrap_future(self.ended)

    def end(self) -> None:
        assert self._process.stdin
        if not self._process.stdin.closed:
            self._tell(b"\n")  # a fork of this process may be holding the pipe open
            self._process.stdin.close()

    def kill(self) -> None:
        self._process.kill()

    def _tell(self, line: bytes) -> None:
        assert self._process.stdin
        with contextlib.suppress(BrokenPipeError):
            self._process.stdin.write(line)

    def _watch(self) -> None:
        assert self._process.stdout
        with self._process.stdout as output:
            said = output.read().decode(errors="replace").strip()
        code = self._process.wait()
        self.ended.set_result(said or describe_exit(code))


def describe_exit(code: int) -> str:
    return f"exit code {code}" if code >= 0 else f"signal {-code} ({signal.strsignal(-code)})"

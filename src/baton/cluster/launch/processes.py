"""Launches workers as child processes. worker/main.py is the child's side."""

import os
import threading
from collections.abc import Sequence

from baton.cluster.launch.launcher import Handle, Launcher
from baton.ipc import Child, python_module
from baton.protocol.workers import WorkerSpec

WORKER_COMMAND = python_module("baton.worker.main")
# These libraries would otherwise start a thread for each core of the host, and never use it.
_ONE_THREAD = {"OPENBLAS_NUM_THREADS": "1", "OMP_NUM_THREADS": "1"}


class ProcessLauncher(Launcher):
    def __init__(self, command: Sequence[str]) -> None:
        self._command = command

    async def start(self, spec: WorkerSpec) -> Handle:
        return start_worker(self._command, spec)


def start_worker(command: Sequence[str], spec: WorkerSpec, output: int | None = None) -> Child[str]:
    child: Child[str] = Child(command, env=os.environ | _ONE_THREAD, output=output)
    child.send(spec)
    threading.Thread(target=child.listen, name=f"baton-{spec.id}", daemon=True).start()
    return child

"""The processes of a slice on one node. The node's first rank starts the others.

Each other rank is started as a worker is. If any rank exits, the first rank kills the rest, reports
the cause to its own parent, and exits too.
"""

import concurrent.futures
import contextlib
import ctypes
import os
import signal
import sys
import threading
from collections.abc import Iterator

from msgspec.structs import replace

from baton.cluster.host import ports
from baton.cluster.host import topology as host
from baton.cluster.host.devices import environment
from baton.cluster.launch.processes import WORKER_COMMAND, start_worker
from baton.errors import SetupError
from baton.ipc import Channel, Child, describe_exit
from baton.protocol.workers import Part, WorkerSpec

_PR_SET_PDEATHSIG = 1
# A collective may fail before the rank that broke it is seen to have ended.
_CAUSE_SECONDS = 0.5
_EXIT_SECONDS = 1.5


class Ranks:
    """Use this on the main thread: Linux kills a rank when the thread that started it ends."""

    def __init__(self, spec: WorkerSpec, owner: Channel[WorkerSpec]) -> None:
        self.spec, self._owner = spec, owner
        self._others: dict[int, Child[str]] = {}
        self._ending = threading.Lock()  # never released, so only one thread reports a cause

    def pin(self, cpus: tuple[int, ...]) -> None:
        for pid in (os.getpid(), *(other.pid for other in self._others.values())):
            host.pin_process(cpus, pid)

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Enter this before torch is imported. Within it, `spec` says where the ranks meet."""
        os.environ |= environment(self.spec.placement)
        if self.spec.ranks > 1:
            # Otherwise torch warns about each rank whose address has no host name.
            os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")
            os.dup2(2, 1)  # NCCL logs to standard output, which would be dropped
        with contextlib.ExitStack() as held:
            if self.spec.ranks > 1 and not self.spec.part:
                meeting = f"127.0.0.1:{ports.reserve(1, held)}"
                self.spec = replace(self.spec, part=Part(0, self.spec.ranks, meeting))
                os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
            try:
                self._start()
                yield
            except SetupError:
                endings = [other.ended for other in self._others.values()]
                concurrent.futures.wait(endings, _CAUSE_SECONDS, "FIRST_COMPLETED")
                for number, other in self._others.items():
                    if other.ended.done():
                        self._exit_with(number)
                raise
            finally:
                self._ending.acquire()
                self._kill()

    def _start(self) -> None:
        spec, part = self.spec, self.spec.part
        if part and spec.rank == part.first:
            for number in range(part.first + 1, part.first + part.count):
                self._others[number] = start_worker(WORKER_COMMAND, replace(spec, rank=number))
            for number in self._others:
                threading.Thread(target=self._exit_with, args=[number], daemon=True).start()

    def _exit_with(self, number: int) -> None:
        """Waits for that rank to exit, and then ends this process."""
        how = self._others[number].ended.result()
        self._ending.acquire()
        # On a node without rank 0, a clean exit only means that rank 0 has ended.
        if is_fault := how != describe_exit(0) or self.spec.rank == 0:
            self._owner.send(f"its rank {number} has ended: {how}")
        self._kill()
        os._exit(is_fault)

    def _kill(self) -> None:
        for other in self._others.values():
            other.kill()
        concurrent.futures.wait([other.ended for other in self._others.values()], _EXIT_SECONDS)


def follow(spec: WorkerSpec) -> None:
    """Runs a rank other than 0, until rank 0 ends."""
    assert spec.part
    if sys.platform == "linux" and spec.rank != spec.part.first:
        # A frozen rank would not notice that its parent has gone.
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL))
    # SIGTERM may be sent to a whole service, and rank 0 needs the other ranks while it drains.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)

    from baton.backends.torch import backend
    from baton.worker.load import config_of, network_builder, torch_head, weights_folder

    config = config_of(spec, folder := weights_folder(spec))
    build = network_builder(folder, config, spec.quantization)
    backend.follow(config, build, spec, torch_head(spec, folder, config))

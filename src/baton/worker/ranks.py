"""The processes of a slice on one node. The first starts the others, and all end together.

Each other rank is a child like a worker: it reads its spec from its standard input, and writes why
it cannot go on to its standard output. Whichever ends first ends the first, which gives that cause.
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
from baton.cluster.launch.processes import CLEAN_EXIT, WORKER_COMMAND, Process
from baton.errors import SetupError
from baton.protocol.workers import Part, WorkerSpec

_PR_SET_PDEATHSIG = 1
# A collective may fail before the rank that broke it is seen to have ended.
_CAUSE_SECONDS = 0.5
_EXIT_SECONDS = 1.5


class Ranks:
    """Made on the main thread, whose end is what the kernel ends the others on."""

    def __init__(self, spec: WorkerSpec) -> None:
        self.spec = spec
        self._others: dict[int, Process] = {}
        self._ending = threading.Lock()  # taken for good, by whoever says why the slice ends

    def pin(self, cpus: tuple[int, ...]) -> None:
        for pid in (os.getpid(), *(other.pid for other in self._others.values())):
            host.pin_process(cpus, pid)

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """To be entered before torch is imported. Within it, `spec` says where the ranks meet."""
        os.environ |= environment(self.spec.placement)
        if self.spec.ranks > 1:
            # Or it warns of each rank whose address has no name.
            os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")
            divert_library_output()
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
                        self._lose(number)
                raise
            finally:
                self._ending.acquire()
                self._kill()

    def _start(self) -> None:
        spec, part = self.spec, self.spec.part
        if part and spec.rank == part.first:
            for number in range(part.first + 1, part.first + part.count):
                self._others[number] = Process(WORKER_COMMAND, replace(spec, rank=number), None)
            for number in self._others:
                threading.Thread(target=self._lose, args=[number], daemon=True).start()

    def _lose(self, number: int) -> None:
        """Once that rank has ended, this does not return."""
        how = self._others[number].ended.result()
        self._ending.acquire()
        is_fault = how != CLEAN_EXIT or self.spec.rank == 0  # or rank 0 has ended elsewhere
        with contextlib.suppress(OSError):
            print(f"its rank {number} has ended: {how}" * is_fault, flush=True)
        self._kill()
        os._exit(is_fault)

    def _kill(self) -> None:
        for other in self._others.values():
            other.kill()
        concurrent.futures.wait([other.ended for other in self._others.values()], _EXIT_SECONDS)


def divert_library_output() -> None:
    """NCCL logs to standard output, where it would be held back and taken for a cause of death."""
    sys.stdout = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)


def follow(spec: WorkerSpec) -> None:
    """Any rank but 0, until that ends."""
    assert spec.part
    if sys.platform == "linux" and spec.rank != spec.part.first:
        # A frozen rank would not see its standard input close.
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL))
    # A whole service is told to stop at once, and rank 0 needs the others while it drains.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)

    from baton.backends.torch import backend
    from baton.models.config import read_config
    from baton.models.loading import weights_folder
    from baton.models.networks import builder

    config = read_config(folder := weights_folder(spec))
    backend.follow(config, builder(folder, config), spec)

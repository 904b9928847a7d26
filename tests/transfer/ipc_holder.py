"""A holder whose staging slots are on a mock GPU. As a program, it prints its endpoint."""

import ctypes
import sys

import msgspec

from baton.protocol.lease import Extent
from baton.transfer import cuda
from baton.transfer.arena import Arena
from baton.transfer.holder import Holder
from baton.transfer.selection import Transports
from baton.transfer.staging import Staging
from tests.support.lender import BLOCK, Rig
from tests.transfer.test_staging import FILLED, Copier


class GpuCopier(Copier):
    gpu, is_pinned = 0, False

    def pin(self, memory):
        self.is_pinned = True

    def view(self, mapping):
        return memoryview((ctypes.c_char * mapping.size).from_address(mapping.start)).cast("B")


class GpuRig(Rig):
    """The holder has five blocks, and each side's slots hold two."""

    def __init__(self, incarnation="i"):
        super().__init__("tcp")
        self.holder.close()
        self.blocks, self.arena = [5, 2, 7, 0, 3], self.target
        self.copiers = GpuCopier(self.source), GpuCopier(self.arena)
        self.store, self.target = (Staging(c, 2, BLOCK, None, shared=True) for c in self.copiers)
        embeddings = Arena(8, BLOCK, shared=True)
        embeddings.memory[:] = self.source.memory
        stores = {b"f": self.store, b"embeddings": embeddings}
        self.lending = Transports(None, stores, "t", incarnation, "127.0.0.1")
        self.taking = Transports(None, {b"f": self.target}, "t", "j", "127.0.0.1")
        self.holder = Holder(self.lending, self, "127.0.0.1")

    def wait_for_blocks(self, lease, selection, first, timeout):
        return Extent(self.blocks[first:], FILLED, True)

    def __exit__(self, *_):
        super().__exit__()
        for store in (*self.lending.stores.values(), self.target):
            store.close()


if __name__ == "__main__":
    cuda.LIBRARY = sys.argv[1]
    print(msgspec.json.encode(GpuRig("other").holder.endpoint).decode(), flush=True)
    sys.stdin.read()

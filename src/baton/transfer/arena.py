"""The memory that transfers read from and write to."""

import contextlib
import mmap
import os
import socket
import sys

import numpy as np
from numpy.typing import NDArray

from baton.errors import SetupError
from baton.protocol.workers import TransportName
from baton.transfer.store import Place


class Arena:
    """An array of equal blocks, which cost memory only once they are written.

    A shared arena is an anonymous file. It has no name to leave behind, and does not count against
    the size of /dev/shm, which is 64 MB under Docker.

    An arena is also a `Store`, whose blocks the transports read and write directly.
    """

    gpu: int | None = None
    batch = sys.maxsize

    def __init__(self, blocks: int, block_bytes: int, *, shared: bool) -> None:
        self.block_bytes = block_bytes
        self.fd = os.memfd_create("baton-pages") if shared else -1
        self.size = size = max(1, blocks * block_bytes)
        try:
            if shared:
                os.ftruncate(self.fd, size)
            mapping = mmap.mmap(self.fd, size, mmap.MAP_SHARED if shared else mmap.MAP_PRIVATE)
        except (OSError, OverflowError) as error:
            raise SetupError(f"cannot map {size / 1e9:.1f} GB of memory: {error}") from error
        if sys.platform == "linux":
            with contextlib.suppress(OSError):
                mapping.madvise(mmap.MADV_HUGEPAGE)
        self.memory = memoryview(mapping)

    @property
    def start(self) -> int:
        """The address of block 0."""
        return int(np.frombuffer(self.memory, np.uint8).ctypes.data)

    @property
    def exposed(self) -> "Arena":
        return self

    def expect(self, targets: list[int]) -> None:
        """Touches the blocks now, since a first write's page faults cost more than the copy."""
        self.clear(targets)

    def clear(self, blocks: list[int]) -> None:
        for index in blocks:
            np.frombuffer(self.block(index), np.uint8).fill(0)  # without the GIL

    def read_pages(self, pages: list[int], target: memoryview) -> None:
        for index, row in zip(pages, self._rows(target), strict=True):
            row[:] = np.frombuffer(self.block(index), np.uint8)

    def write_pages(self, pages: list[int], source: memoryview) -> None:
        for index, row in zip(pages, self._rows(source), strict=True):
            np.frombuffer(self.block(index), np.uint8)[:] = row

    def pin(self, memory: memoryview) -> None:
        pass

    def _rows(self, memory: memoryview) -> NDArray[np.uint8]:
        return np.frombuffer(memory, np.uint8).reshape(-1, self.block_bytes)

    def lending(
        self, blocks: list[int], transfer: TransportName, connection: socket.socket
    ) -> contextlib.nullcontext[Place]:
        return contextlib.nullcontext((self, blocks))

    def landing(
        self, targets: list[int], transfer: TransportName, connection: socket.socket
    ) -> contextlib.nullcontext[Place]:
        return contextlib.nullcontext((self, targets))

    def close(self) -> None:
        if self.fd >= 0:
            os.close(self.fd)

    def block(self, index: int) -> memoryview:
        return self.memory[index * self.block_bytes : (index + 1) * self.block_bytes]

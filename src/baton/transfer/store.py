"""The interface between a transfer and whatever keeps the blocks: an `Arena` or a `Staging`."""

import socket
from contextlib import AbstractContextManager
from typing import Protocol

from baton.protocol.workers import TransportName


class Memory(Protocol):
    """An array of equal blocks that a transport can read or write."""

    block_bytes: int
    size: int
    gpu: int | None  # the device number; None for host memory

    @property
    def start(self) -> int:
        """The address of block 0."""


Place = tuple[Memory, list[int]]


class Store(Protocol):
    batch: int  # the most blocks that one copy may have

    @property
    def exposed(self) -> Memory:
        """The memory that NIXL or CUDA IPC may read."""

    def expect(self, targets: list[int]) -> None:
        """A hint that these blocks will soon be written."""

    def lending(
        self, blocks: list[int], transfer: TransportName, connection: socket.socket
    ) -> AbstractContextManager[Place]:
        """Gives a place to read the first of `blocks` from: all of them, some or none."""

    def landing(
        self, targets: list[int], transfer: TransportName, connection: socket.socket
    ) -> AbstractContextManager[Place]:
        """Gives a place to write to. The data is in `targets` once the `with` ends normally."""

    def read_pages(self, pages: list[int], target: memoryview) -> None:
        """Copies blocks to host memory, one after another."""

    def write_pages(self, pages: list[int], source: memoryview) -> None: ...

    def pin(self, memory: memoryview) -> None:
        """Makes those copies faster for this memory, or raises SetupError."""

    def close(self) -> None: ...

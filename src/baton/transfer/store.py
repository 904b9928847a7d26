"""What holders and takers ask of whatever keeps the blocks."""

import socket
from contextlib import AbstractContextManager
from typing import Protocol

from baton.protocol.workers import Transfer


class Memory(Protocol):
    """Equal blocks that a carrier can reach."""

    block_bytes: int
    size: int
    gpu: int | None  # the number of the one that it is on

    @property
    def start(self) -> int:
        """The address of block 0."""


Place = tuple[Memory, list[int]]


class Store(Protocol):
    batch: int  # the most blocks of one copy

    @property
    def exposed(self) -> Memory:
        """What NIXL may read."""

    def expect(self, targets: list[int]) -> None:
        """These will soon be written."""

    def lending(
        self, blocks: list[int], filled: int, transfer: Transfer, connection: socket.socket
    ) -> AbstractContextManager[Place]:
        """Where the first of `blocks` can be read: all, some or none. They hold `filled` rows."""

    def landing(
        self, targets: list[int], transfer: Transfer, connection: socket.socket
    ) -> AbstractContextManager[Place]:
        """Where to write. It is all in `targets` once this has been left without an error."""

    def close(self) -> None: ...

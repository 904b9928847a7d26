"""The interface of a transport, which copies blocks, and the shm and tcp transports.

Everything else about a pull is the same for every transport, and is in holder.py and taker.py.
"""

import errno
import os
import secrets
import socket
from concurrent.futures import ThreadPoolExecutor
from typing import Protocol, TypeVar

import xxhash

from baton.addresses import open_listener
from baton.errors import SetupError
from baton.transfer.arena import Arena
from baton.transfer.store import Memory
from baton.transfer.wire import TransferError, receive_bytes, receive_into

CHECKSUM_BYTES = 8
# The kernel copies 4 KiB at a time, well below memory's speed, so two threads split a large copy.
_TWO_THREAD_BYTES = 16 << 20

M_contra = TypeVar("M_contra", bound=Memory, contravariant=True)


def checksum(block: memoryview) -> bytes:
    return xxhash.xxh3_64_digest(block)


class Transport(Protocol[M_contra]):
    pushes: bool  # the copy out of the holder's memory has ended when `send` returns

    def send(self, connection: socket.socket, arena: M_contra, blocks: list[int]) -> None: ...

    def receive(
        self, connection: socket.socket, arena: M_contra, blocks: list[int], targets: list[int]
    ) -> None:
        """Copies the holder's `blocks` into `targets`. Writes nothing once the call is over."""


class Shm:
    """The holder passes its arena's descriptor, and the taker reads straight from its pages."""

    pushes = False

    @staticmethod
    def listen() -> tuple[socket.socket, str]:
        name, listener = f"baton-{secrets.token_hex(8)}", socket.socket(socket.AF_UNIX)
        listener.bind("\0" + name)  # an abstract address leaves no file behind
        listener.listen(socket.SOMAXCONN)
        return listener, name

    def send(self, connection: socket.socket, arena: Arena, blocks: list[int]) -> None:
        socket.send_fds(connection, [b"\0"], [arena.fd])

    def receive(
        self, connection: socket.socket, arena: Arena, blocks: list[int], targets: list[int]
    ) -> None:
        _, fds, _, _ = socket.recv_fds(connection, 1, 1)
        if not fds:
            raise TransferError("the connection was cut short")
        # Read rather than mapped, so that nothing keeps a dead holder's memory alive.
        pairs = list(zip(blocks, targets, strict=True))
        try:
            if (
                len(pairs) * arena.block_bytes < _TWO_THREAD_BYTES
                or len(os.sched_getaffinity(0)) < 2
            ):
                return self._read(fds[0], arena, pairs)
            with ThreadPoolExecutor(1, "baton-pull") as pool:
                half = pool.submit(self._read, fds[0], arena, pairs[1::2])
                self._read(fds[0], arena, pairs[::2])
                half.result()
        finally:
            os.close(fds[0])

    def _read(self, fd: int, arena: Arena, pairs: list[tuple[int, int]]) -> None:
        for block, target in pairs:
            if os.preadv(fd, [arena.block(target)], block * arena.block_bytes) != arena.block_bytes:
                raise TransferError("a block lies outside the holder's memory")


class Tcp:
    """The holder sends each block on the pull's connection, followed by its checksum."""

    pushes = True

    @staticmethod
    def listen(host: str, ports: tuple[int, int] | None) -> socket.socket:
        """Listens on the lowest free port in the range `ports`, or with None on any free port."""
        first, last = ports or (0, 0)
        for port in range(first, last + 1):
            try:
                return open_listener(host, port, backlog=socket.SOMAXCONN)
            except OSError as error:
                if not ports or error.errno != errno.EADDRINUSE:
                    message = f"cannot open a data port on {host}: {error.strerror}"
                    raise SetupError(message) from error
        raise SetupError(
            f"every port of --data-ports {first}-{last} is in use on {host}; give a wider range"
        )

    def send(self, connection: socket.socket, arena: Arena, blocks: list[int]) -> None:
        for block in map(arena.block, blocks):
            digest = checksum(block)
            connection.sendall(block)
            connection.sendall(digest)

    def receive(
        self, connection: socket.socket, arena: Arena, blocks: list[int], targets: list[int]
    ) -> None:
        for target in map(arena.block, targets):
            receive_into(connection, target)
            if checksum(target) != receive_bytes(connection, CHECKSUM_BYTES):
                raise TransferError("a block failed its checksum")

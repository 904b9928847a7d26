"""The ways that blocks travel. Everything else about a pull is the same for all of them."""

import os
import secrets
import socket
from typing import Protocol

import xxhash

from baton.protocol.errors import SetupError
from baton.transfer.arena import Arena
from baton.transfer.wire import TransferError, receive_bytes, receive_into

CHECKSUM_BYTES = 8


def checksum(block: memoryview) -> bytes:
    return xxhash.xxh3_64_digest(block)


class Carrier(Protocol):
    pushes: bool  # the copy out of the holder's memory has ended when `send` returns

    def send(self, connection: socket.socket, arena: Arena, blocks: list[int]) -> None: ...

    def receive(
        self, connection: socket.socket, arena: Arena, blocks: list[int], targets: list[int]
    ) -> None:
        """Copies the holder's `blocks` into `targets`. Nothing is written after it has ended."""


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
        # Read, not mapped: nothing then keeps a dead holder's memory alive.
        try:
            for block, target in zip(blocks, targets, strict=True):
                count = os.preadv(fds[0], [arena.block(target)], block * arena.block_bytes)
                if count != arena.block_bytes:
                    raise TransferError("a block lies outside the holder's memory")
        finally:
            os.close(fds[0])


class Tcp:
    """Each block is followed by its checksum."""

    pushes = True

    @staticmethod
    def listen(host: str) -> socket.socket:
        try:
            return socket.create_server((host, 0), backlog=socket.SOMAXCONN)
        except OSError as error:
            raise SetupError(f"cannot open a data port on {host}: {error.strerror}") from error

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

"""The ways that blocks travel. Everything else about a pull is the same for all of them."""

import os
import secrets
import socket
from typing import Protocol

import xxhash

from baton.protocol.workers import Transfer
from baton.transfer.arena import Arena
from baton.transfer.wire import TransferError, receive_bytes, receive_into


class Carrier(Protocol):
    def listen(self) -> tuple[socket.socket, str]:
        """A listening socket, and its address."""

    def dial(self, address: str) -> tuple[socket.socket, str | tuple[str, int]]:
        """A socket that is not connected yet, and where to connect it."""

    def send(self, connection: socket.socket, arena: Arena, blocks: list[int]) -> None: ...

    def receive(
        self, connection: socket.socket, arena: Arena, blocks: list[int], targets: list[int]
    ) -> None:
        """Copies the holder's `blocks` into `targets`."""


class Shm:
    """The holder passes its arena's descriptor, and the taker reads straight from its pages."""

    def listen(self) -> tuple[socket.socket, str]:
        name = f"baton-{secrets.token_hex(8)}"
        listener, address = self.dial(name)
        listener.bind(address)
        listener.listen(socket.SOMAXCONN)
        return listener, name

    def dial(self, address: str) -> tuple[socket.socket, str]:
        # An abstract address leaves no file behind.
        return socket.socket(socket.AF_UNIX), "\0" + address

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

    def listen(self) -> tuple[socket.socket, str]:
        listener = socket.create_server(("127.0.0.1", 0), backlog=socket.SOMAXCONN)
        return listener, "{}:{}".format(*listener.getsockname())

    def dial(self, address: str) -> tuple[socket.socket, tuple[str, int]]:
        host, _, port = address.rpartition(":")
        return socket.socket(), (host, int(port))

    def send(self, connection: socket.socket, arena: Arena, blocks: list[int]) -> None:
        for block in map(arena.block, blocks):
            checksum = xxhash.xxh3_64_digest(block)
            connection.sendall(block)
            connection.sendall(checksum)

    def receive(
        self, connection: socket.socket, arena: Arena, blocks: list[int], targets: list[int]
    ) -> None:
        for target in map(arena.block, targets):
            receive_into(connection, target)
            if xxhash.xxh3_64_digest(target) != receive_bytes(connection, 8):
                raise TransferError("a block failed its checksum")


CARRIERS: dict[Transfer, Carrier] = {"shm": Shm(), "tcp": Tcp()}

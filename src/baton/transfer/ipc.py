"""The CUDA IPC transport: between two GPU workers of one host, from device to device.

The holder passes the descriptor of its staging slots. The taker maps them once, and copies from
them into a slot of its own. Mapped memory outlives its holder, so the holder also passes a pipe
that it never writes to. When that pipe ends, the taker unmaps the slots, which frees them.
"""

import logging
import os
import socket
import threading

from baton.transfer import wire
from baton.transfer.cuda import CudaError, Mapping
from baton.transfer.staging import SharedDeviceArena

log = logging.getLogger(__name__)


class Ipc:
    pushes = False

    def __init__(self, incarnation: str) -> None:
        self._incarnation = incarnation
        reading, writing = os.pipe()
        self._lifeline, self._alive = os.fdopen(reading, "rb"), os.fdopen(writing, "wb")
        self._lock = threading.Lock()
        # The slots of each living holder, by incarnation. None if they cannot be read from here.
        self._peers: dict[str, Mapping | None] = {}

    def close(self) -> None:
        self._alive.close()
        self._lifeline.close()

    def reaches(self, incarnation: str) -> bool:
        """Whether to try IPC with this peer."""
        return self._peers.get(incarnation, True) is not None

    def send(self, connection: socket.socket, arena: SharedDeviceArena, blocks: list[int]) -> None:
        if self._lifeline.closed:
            raise wire.TransferError("the worker is stopping")
        wire.send(connection, wire.Exported(self._incarnation, arena.mapping.size))
        socket.send_fds(connection, [b"\0"], [arena.fd, self._lifeline.fileno()])

    def receive(
        self,
        connection: socket.socket,
        arena: SharedDeviceArena,
        blocks: list[int],
        targets: list[int],
    ) -> None:
        """`blocks` and `targets` are each one slot, so they are consecutive."""
        exported, size = wire.receive(connection, wire.Exported), arena.block_bytes
        _, fds, _, _ = socket.recv_fds(connection, 1, 2)
        try:
            if len(fds) < 2:
                raise wire.TransferError("the connection was cut short")
            source = self._mapping(exported, arena, *fds)
            if not 0 <= blocks[0] <= source.size // size - len(blocks):
                raise wire.TransferError("a block lies outside the holder's memory")
            start = source.start + blocks[0] * size
            arena.driver.copy(arena.start + targets[0] * size, start, len(blocks) * size)
        except CudaError as error:
            self._give_up(exported.incarnation, error)
            raise wire.Unusable(f"CUDA IPC failed: {error}") from error
        finally:
            for fd in fds:
                os.close(fd)

    def _mapping(
        self, exported: wire.Exported, arena: SharedDeviceArena, memory: int, lifeline: int
    ) -> Mapping:
        name = exported.incarnation
        with self._lock:
            if name not in self._peers:
                watch = os.dup(lifeline), name
                threading.Thread(None, self._forget, "baton-ipc", watch, daemon=True).start()
                try:
                    self._peers[name] = arena.driver.open(memory, exported.size)
                except CudaError as error:
                    self._peers[name] = None
                    _explain(error)
            if not (mapping := self._peers[name]):
                raise wire.Unusable("the holder's GPU memory cannot be opened")
            return mapping

    def _give_up(self, name: str, error: CudaError) -> None:
        with self._lock:
            if self._peers.get(name):
                self._peers[name] = None
                _explain(error)

    def _forget(self, lifeline: int, name: str) -> None:
        """Waits for the holder to end. A copy that is under way keeps the mapping until it ends."""
        with os.fdopen(lifeline, "rb", buffering=0) as pipe:
            pipe.read()
        with self._lock:
            self._peers.pop(name, None)


def _explain(error: CudaError) -> None:
    log.warning(
        "a peer's pages will come through host memory, since its GPU cannot be read from this "
        "one, as happens without peer access: %s",
        error,
    )

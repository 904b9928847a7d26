"""Pulls a lease's blocks as they become ready."""

import contextlib
import socket
import time
from collections.abc import Iterator

from baton.protocol.lease import Extent
from baton.protocol.messages import Source
from baton.transfer import wire
from baton.transfer.arena import Arena
from baton.transfer.carriers import CARRIERS

_LAST_BLOCKS = 8  # what a step of the default size fills


class Taker:
    """One pull. `abandon` may be called from any thread."""

    def __init__(self, source: Source, arena: Arena, *, token: str, fingerprint: bytes) -> None:
        self.seconds = 0.0  # that the latest copy took
        self._carrier = CARRIERS[source.endpoint.transfer]
        self._address = source.endpoint.address
        self._arena = arena
        self._opening = wire.Open(token, source.endpoint.incarnation, fingerprint, source.lease)
        self._connection: socket.socket | None = None
        self._abandoned = False

    def pull(self, first: int, targets: list[int]) -> Iterator[int]:
        """Fills `targets` from block `first` on, or raises TransferError.

        Yields how far the lease was filled, each time that the holder confirms a copy.
        """
        try:
            connection, address = self._carrier.dial(self._address)
            with connection:
                connection.settimeout(wire.SILENCE_SECONDS)
                connection.connect(address)
                wire.limit_silence(connection)
                self._connection = connection
                wire.send(connection, self._opening)
                yield from self._copy(connection, first, targets)
        except BlockingIOError as error:
            raise wire.TransferError("the holder went silent") from error
        except OSError as error:
            raise wire.TransferError(str(error)) from error

    def abandon(self) -> None:
        self._abandoned = True
        if self._connection:
            with contextlib.suppress(OSError):
                self._connection.shutdown(socket.SHUT_RDWR)

    def _copy(self, connection: socket.socket, first: int, targets: list[int]) -> Iterator[int]:
        # The last blocks are copied while a client waits. Writing to memory for the first time
        # costs more than the copy, so that is done now, while the holder still computes.
        self._arena.clear(targets[-_LAST_BLOCKS:])
        while targets and not self._abandoned:
            wire.send(connection, wire.Want(first, len(targets)))
            extent = wire.receive(connection, Extent)
            count = len(extent.blocks)
            if count > len(targets):
                raise wire.TransferError("the holder sent more blocks than were asked for")
            if count:
                start = time.perf_counter()
                self._carrier.receive(connection, self._arena, extent.blocks, targets[:count])
                wire.send(connection, wire.Confirm())
                wire.receive(connection, wire.Intact)
                self.seconds = time.perf_counter() - start
                yield extent.filled
            if extent.final:
                return
            first, targets = first + count, targets[count:]

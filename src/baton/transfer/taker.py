"""The taker's side of a transfer: pulls a lease's blocks as they become ready."""

import contextlib
import socket
import time
from collections.abc import Iterator

from baton.addresses import family_of, split_address
from baton.protocol.lease import Extent, Selection
from baton.protocol.messages import Source
from baton.protocol.workers import TransportName
from baton.transfer import wire
from baton.transfer.selection import LOCAL, Transports
from baton.transfer.store import Store

_LAST_BLOCKS = 8  # the pages that one step of the default size fills


class Taker:
    """One pull. `abandon` may be called from any thread."""

    def __init__(
        self,
        transports: Transports,
        source: Source,
        store: Store,
        fingerprint: bytes,
        selection: Selection | None = None,
    ) -> None:
        self.seconds = 0.0  # how long the latest copy took
        self._transports = transports
        self._peer = source.endpoint
        self._subject = source.endpoint.incarnation, fingerprint, source.lease
        self._store = store
        self._selection = selection
        self._connection: socket.socket | None = None
        self._abandoned = False

    def pull(self, first: int, targets: list[int]) -> Iterator[int]:
        """Fills `targets` from block `first` on, or raises TransferError.

        Each time the holder confirms a copy, yields how far the lease was filled.
        """
        filled = None
        try:
            for transfer in self._transports.towards(self._peer, self._store):
                with socket.socket(self._family(transfer)) as connection:
                    if not self._connect(connection):
                        continue
                    try:
                        for filled in self._copy(connection, transfer, first, targets):
                            yield filled
                        return
                    except wire.Unusable:
                        if filled is not None:  # the blocks that count may be in use by now
                            raise
        except BlockingIOError as error:
            raise wire.TransferError("the holder went silent") from error
        except (OSError, UnicodeError) as error:
            raise wire.TransferError(f"{self._peer.address or 'shm'}: {error}") from error
        raise wire.TransferError("the holder has --transfer shm, and is gone or on another host")

    def abandon(self) -> None:
        self._abandoned = True
        if self._connection:
            with contextlib.suppress(OSError):
                self._connection.shutdown(socket.SHUT_RDWR)

    def _family(self, transfer: TransportName) -> socket.AddressFamily:
        if transfer in LOCAL:
            return socket.AF_UNIX
        return family_of(split_address(self._peer.address)[0])

    def _connect(self, connection: socket.socket) -> bool:
        self._connection = connection
        if self._abandoned:
            raise wire.TransferError("the pull was abandoned")
        connection.settimeout(wire.SILENCE_SECONDS)
        if connection.family != socket.AF_UNIX:
            connection.connect(split_address(self._peer.address))
        # The socket's name exists only in the holder's network namespace, where shm and ipc work.
        elif connection.connect_ex("\0" + self._peer.socket):
            return False
        wire.limit_silence(connection)
        return True

    def _copy(
        self, connection: socket.socket, transfer: TransportName, first: int, targets: list[int]
    ) -> Iterator[int]:
        transport, store = self._transports.by_name[transfer], self._store
        proof = wire.proof(self._transports.token, *self._subject)
        opening = wire.Open(proof, *self._subject, transfer, self._selection)
        wire.send(connection, opening, wire.Want(first, min(len(targets), store.batch)))
        # A client waits during the last blocks' copy, so prepare them while the holder computes.
        store.expect(targets[-_LAST_BLOCKS:])
        while targets and not self._abandoned:
            extent = wire.receive(connection, Extent)
            count, start = len(extent.blocks), time.perf_counter()
            if count > min(len(targets), store.batch):
                raise wire.TransferError("the holder sent more blocks than were asked for")
            now, first = targets[:count], first + count
            targets = [] if extent.final else targets[count:]
            more = [wire.Want(first, min(len(targets), store.batch))] if targets else []
            if transport.pushes or not count:
                wire.send(connection, *more)
            if count:
                with store.landing(now, transfer, connection) as (memory, places):
                    transport.receive(connection, memory, extent.blocks, places)
                    if not transport.pushes:
                        wire.send(connection, wire.Confirm(), *more)
                    wire.receive(connection, wire.Intact)
                self.seconds = time.perf_counter() - start
                self._transports.note(self._peer, transfer)
                yield extent.filled

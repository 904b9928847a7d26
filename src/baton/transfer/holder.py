"""Serves leased blocks to takers, with a thread for each pull."""

import contextlib
import hmac
import socket
import threading
import time
from collections.abc import Mapping
from typing import Protocol

from msgspec.structs import replace

from baton.protocol.lease import Extent
from baton.protocol.sequence import LegId
from baton.protocol.workers import Endpoint, Transfer
from baton.transfer import wire
from baton.transfer.arena import Arena
from baton.transfer.carriers import CARRIERS

# Far above the sequences that one worker runs. A taker that is turned away recomputes.
_MAX_PULLS = 1024


class Lender(Protocol):
    def wait_for_blocks(self, lease: LegId, first: int, timeout: float) -> Extent | None:
        """What is ready from block `first` on, or None if the lease has ended."""

    def has_lease(self, lease: LegId) -> bool: ...


class Holder:
    def __init__(
        self,
        transfer: Transfer,
        arenas: Mapping[bytes, Arena],
        lender: Lender,
        *,
        token: str,
        incarnation: str,
    ) -> None:
        """A taker names one of `arenas` by the fingerprint of what it holds."""
        self._carrier = CARRIERS[transfer]
        self._arenas = arenas
        self._lender = lender
        self._token = token
        self._seats = threading.Semaphore(_MAX_PULLS)
        self._listener, address = self._carrier.listen()
        self.endpoint = Endpoint(transfer, address, incarnation)
        threading.Thread(target=self._accept, name="baton-accept", daemon=True).start()

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self) -> None:
        while self._listener.fileno() >= 0:
            try:
                connection, _ = self._listener.accept()
            except OSError:  # closed, or out of descriptors for now
                time.sleep(0.01)
                continue
            if self._seats.acquire(blocking=False):
                threading.Thread(target=self._serve, args=[connection], daemon=True).start()
            else:
                connection.close()

    def _serve(self, connection: socket.socket) -> None:
        # A taker ends a pull by hanging up, and it is the taker that reports a failed one.
        with connection, contextlib.suppress(OSError, wire.TransferError):
            wire.limit_silence(connection)
            opening = wire.receive(connection, wire.Open)
            reason = self._objection(opening) or self._lend(connection, opening)
            wire.send(connection, wire.Denied(reason))
            connection.recv(1024)  # closing with a message unread could lose the reason
        self._seats.release()

    def _objection(self, opening: wire.Open) -> str | None:
        if not hmac.compare_digest(opening.token.encode(), self._token.encode()):
            return "the cluster token is wrong"
        if opening.incarnation != self.endpoint.incarnation:
            return "the holder has restarted"
        if opening.fingerprint not in self._arenas:
            return "the holder has another fingerprint"
        return None

    def _lend(self, connection: socket.socket, opening: wire.Open) -> str:
        arena, lease = self._arenas[opening.fingerprint], opening.lease
        while True:
            want = wire.receive(connection, wire.Want)
            extent = self._lender.wait_for_blocks(lease, want.first, wire.KEEPALIVE_SECONDS)
            if extent is None:
                return "the lease has ended"
            blocks = extent.blocks[: want.count]
            wire.send(connection, replace(extent, blocks=blocks))
            if blocks:
                self._carrier.send(connection, arena, blocks)
                wire.receive(connection, wire.Confirm)
                if not self._lender.has_lease(lease):
                    return "the lease ended during the copy"
                wire.send(connection, wire.Intact())

"""Serves leased blocks to takers, with a thread for each pull.

A connection is a stranger until it has shown the token. Strangers take no seat, and the oldest
makes way for a new one, so those that say nothing cannot keep a taker out.
"""

import contextlib
import hmac
import socket
import threading
import time
from collections.abc import Callable, Collection
from typing import Protocol

from baton.addresses import join_address
from baton.protocol.credentials import derive
from baton.protocol.lease import Extent
from baton.protocol.model import PAGE_TOKENS
from baton.protocol.sequence import LegId
from baton.protocol.workers import Endpoint, Transfer
from baton.transfer import wire
from baton.transfer.selection import Transports
from baton.transfer.transports import Shm, Tcp

# Far above the sequences that one worker runs. A taker that is turned away recomputes.
_MAX_PULLS = 1024
_MAX_STRANGERS = 256  # a taker is one only until its first message has been read
_PROOF_SECONDS = 2.0


class Lender(Protocol):
    def wait_for_blocks(self, lease: LegId, first: int, timeout: float) -> Extent | None:
        """What is ready from block `first` on, or None if the lease has ended."""

    def has_lease(self, lease: LegId) -> bool: ...


class Holder:
    def __init__(
        self,
        routes: Transports,
        lender: Lender,
        advertise_host: str,
        guard: Callable[[], contextlib.AbstractContextManager[object]] = contextlib.nullcontext,
    ) -> None:
        """Each pull is served within `guard`, which gets the failures that are not the pull's."""
        self._guard = guard
        self._routes = routes
        self._lender = lender
        self._seats = threading.Semaphore(_MAX_PULLS)
        self._lock = threading.Lock()
        self._strangers: dict[socket.socket, float] = {}  # with deadlines, the earliest first
        self._listeners: dict[socket.socket, Collection[Transfer]] = {}
        address = name = ""
        if "tcp" in routes.offers:
            listener = Tcp.listen(routes.bind_host, routes.data_ports)
            address = join_address(advertise_host, listener.getsockname()[1])
            self._listeners[listener] = set(routes.offers) - {"shm"}
        if "shm" in routes.offers:
            listener, name = Shm.listen()
            self._listeners[listener] = {"shm"}
        self.endpoint = Endpoint(routes.offers[0], address, routes.incarnation, name)
        for each in self._listeners.items():
            threading.Thread(
                target=self._accept, args=each, name="baton-accept", daemon=True
            ).start()

    def close(self) -> None:
        for listener in self._listeners:
            with contextlib.suppress(OSError):
                listener.shutdown(socket.SHUT_RDWR)
            listener.close()

    def _accept(self, listener: socket.socket, transfers: Collection[Transfer]) -> None:
        derive(self._routes.token, b"")  # only the first is slow, and no client waits for this one
        while listener.fileno() >= 0:
            try:
                listener.settimeout(_PROOF_SECONDS / 2 if self._expel_strangers() else None)
                connection, _ = listener.accept()
            except TimeoutError:
                continue
            except OSError:  # closed, or out of descriptors for now
                time.sleep(0.01)
                continue
            with self._lock:
                self._strangers[connection] = time.monotonic() + _PROOF_SECONDS
            threading.Thread(target=self._serve, args=[connection, transfers], daemon=True).start()

    def _expel_strangers(self) -> bool:
        """Those that are late or too many. Returns whether any remain."""
        with self._lock:
            for connection, deadline in list(self._strangers.items()):
                if len(self._strangers) <= _MAX_STRANGERS and time.monotonic() < deadline:
                    return True
                del self._strangers[connection]
                with contextlib.suppress(OSError):
                    connection.shutdown(socket.SHUT_RDWR)
        return False

    def _forget_stranger(self, connection: socket.socket) -> None:
        with self._lock:
            self._strangers.pop(connection, None)

    def _serve(self, connection: socket.socket, transfers: Collection[Transfer]) -> None:
        # A taker ends a pull by hanging up, and it is the taker that reports a failed one.
        with self._guard(), connection:
            with contextlib.suppress(OSError, wire.TransferError):
                wire.limit_silence(connection)
                opening = wire.receive(connection, wire.Open)
                reason = self._objection(opening, transfers) or self._seat(connection, opening)
                wire.send(connection, wire.Denied(reason))
                connection.recv(1024)  # closing with a message unread could lose the reason
            self._forget_stranger(connection)

    def _objection(self, opening: wire.Open, transfers: Collection[Transfer]) -> str | None:
        routes = self._routes
        proof = wire.proof(routes.token, opening.incarnation, opening.fingerprint, opening.lease)
        if not hmac.compare_digest(opening.proof, proof):
            return "the cluster token is wrong"
        if opening.incarnation != routes.incarnation:
            return "the holder has restarted"
        if opening.fingerprint not in routes.stores:
            return "the holder has another fingerprint"
        if opening.transfer not in transfers:
            return f"the holder does not offer {opening.transfer} here"
        return None

    def _seat(self, connection: socket.socket, opening: wire.Open) -> str:
        if not self._seats.acquire(blocking=False):
            return "the holder is serving too many pulls"
        try:
            self._forget_stranger(connection)
            return self._lend(connection, opening)
        finally:
            self._seats.release()

    def _lend(self, connection: socket.socket, opening: wire.Open) -> str:
        store, lease = self._routes.stores[opening.fingerprint], opening.lease
        transport = self._routes.carriers[opening.transfer]
        while True:
            want = wire.receive(connection, wire.Want)
            extent = self._lender.wait_for_blocks(lease, want.first, wire.KEEPALIVE_SECONDS)
            if extent is None:
                return "the lease has ended"
            wanted, rows = extent.blocks[: want.count], extent.filled - want.first * PAGE_TOKENS
            with store.lending(wanted, rows, opening.transfer, connection) as (memory, blocks):
                wire.send(connection, _as_lent(extent, want.first, blocks))
                if blocks:
                    transport.send(connection, memory, blocks)
                    if not transport.pushes:
                        wire.receive(connection, wire.Confirm)
                    if not self._lender.has_lease(lease):
                        return "the lease ended during the copy"
                    wire.send(connection, wire.Intact())


def _as_lent(extent: Extent, first: int, blocks: list[int]) -> Extent:
    """`blocks` stand for the first of its own, which may be fewer than all."""
    if len(blocks) == len(extent.blocks):
        return Extent(blocks, extent.filled, extent.final)
    return Extent(blocks, min(extent.filled, (first + len(blocks)) * PAGE_TOKENS), final=False)

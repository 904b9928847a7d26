"""The holder's side of a transfer: serves leased blocks to takers, with a thread for each pull.

A connection is unproven until it proves that it has the cluster token. Such connections do
not count as pulls, and the oldest is closed to make room, so silent ones cannot keep a taker out.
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
from baton.protocol.lease import Extent, Selection
from baton.protocol.model import PAGE_TOKENS
from baton.protocol.sequence import LegId
from baton.protocol.workers import Endpoint, TransportName
from baton.transfer import wire
from baton.transfer.selection import LOCAL, Transports, can_use_ipc
from baton.transfer.threads import ThreadGroup
from baton.transfer.transports import Shm, Tcp

# Far above the sequences that one worker runs. A taker that is turned away recomputes.
_MAX_PULLS = 1024
_MAX_UNPROVEN = 256  # a real taker is authenticated by its first message
_PROOF_SECONDS = 2.0
_JOIN_SECONDS = 1.0  # a pull's thread ends when its taker hangs up, which a frozen one never does


class Lender(Protocol):
    def wait_for_blocks(
        self, lease: LegId, selection: Selection | None, first: int, timeout: float
    ) -> Extent | None:
        """Returns the blocks that are ready from `first` on, or None if the lease has ended."""

    def has_lease(self, lease: LegId) -> bool: ...


class Holder:
    def __init__(
        self,
        transports: Transports,
        lender: Lender,
        advertise_host: str,
        guard: Callable[[], contextlib.AbstractContextManager[object]] = contextlib.nullcontext,
    ) -> None:
        """Each pull is served inside `guard`, which receives any unexpected exception."""
        self._guard = guard
        self._transports = transports
        self._lender = lender
        self._pull_slots = threading.Semaphore(_MAX_PULLS)
        self._lock = threading.Lock()
        self._unproven: dict[socket.socket, float] = {}  # with deadlines, the earliest first
        self._listeners: dict[socket.socket, Collection[TransportName]] = {}
        self._threads = ThreadGroup()
        address = name = ""
        if "tcp" in transports.offers:
            listener = Tcp.listen(transports.bind_host, transports.data_ports)
            address = join_address(advertise_host, listener.getsockname()[1])
            self._listeners[listener] = set(transports.offers) - LOCAL
        if "shm" in transports.offers:
            listener, name = Shm.listen()
            self._listeners[listener] = set(transports.offers) & LOCAL
        self.endpoint = Endpoint(transports.offers[0], address, transports.incarnation, name)
        for each in self._listeners.items():
            self._threads.start("baton-accept", self._accept, *each)

    def close(self) -> None:
        for listener in self._listeners:
            with contextlib.suppress(OSError):
                listener.shutdown(socket.SHUT_RDWR)
            listener.close()

    def join(self) -> None:
        """After `close`, waits for the threads, each of which keeps the lender alive."""
        self._threads.join(_JOIN_SECONDS)

    def _accept(self, listener: socket.socket, transfers: Collection[TransportName]) -> None:
        derive(self._transports.token, b"")  # the first call is slow, so no taker should make it
        while listener.fileno() >= 0:
            try:
                listener.settimeout(_PROOF_SECONDS / 2 if self._close_unproven() else None)
                connection, _ = listener.accept()
            except TimeoutError:
                continue
            except OSError:  # closed, or out of descriptors for now
                time.sleep(0.01)
                continue
            with self._lock:
                self._unproven[connection] = time.monotonic() + _PROOF_SECONDS
            self._threads.start("baton-lend", self._serve, connection, transfers)

    def _close_unproven(self) -> bool:
        """Closes unproven connections that are late or too many. True if any remain."""
        with self._lock:
            for connection, deadline in list(self._unproven.items()):
                if len(self._unproven) <= _MAX_UNPROVEN and time.monotonic() < deadline:
                    return True
                del self._unproven[connection]
                with contextlib.suppress(OSError):
                    connection.shutdown(socket.SHUT_RDWR)
        return False

    def _forget_unproven(self, connection: socket.socket) -> None:
        with self._lock:
            self._unproven.pop(connection, None)

    def _serve(self, connection: socket.socket, transfers: Collection[TransportName]) -> None:
        # A taker ends a pull by hanging up, and reports a failed pull itself.
        with self._guard(), connection:
            with contextlib.suppress(OSError, wire.TransferError):
                wire.limit_silence(connection)
                opening = wire.receive(connection, wire.Open)
                reason = self._denial(opening, transfers) or self._admit(connection, opening)
                wire.send(connection, wire.Denied(reason))
                connection.recv(1024)  # closing with a message unread could lose the reason
            self._forget_unproven(connection)

    def _denial(self, opening: wire.Open, transfers: Collection[TransportName]) -> str | None:
        transports, token = self._transports, self._transports.token
        proof = wire.proof(token, opening.incarnation, opening.fingerprint, opening.lease)
        if not hmac.compare_digest(opening.proof, proof):
            return "the cluster token is wrong"
        if opening.incarnation != transports.incarnation:
            return "the holder has restarted"
        if opening.fingerprint not in transports.stores:
            return "the holder has another fingerprint"
        lacks_ipc = not can_use_ipc(transports.stores[opening.fingerprint])
        if opening.transfer not in transfers or (opening.transfer == "ipc" and lacks_ipc):
            return f"the holder does not offer {opening.transfer} here"
        return None

    def _admit(self, connection: socket.socket, opening: wire.Open) -> str:
        if not self._pull_slots.acquire(blocking=False):
            return "the holder is serving too many pulls"
        try:
            self._forget_unproven(connection)
            return self._lend(connection, opening)
        finally:
            self._pull_slots.release()

    def _lend(self, connection: socket.socket, opening: wire.Open) -> str:
        """Answers the taker's requests until it hangs up. Returns only with a reason to deny it."""
        store, lease = self._transports.stores[opening.fingerprint], opening.lease
        transport = self._transports.by_name[opening.transfer]
        while True:
            want = wire.receive(connection, wire.Want)
            extent = self._lender.wait_for_blocks(
                lease, opening.selection, want.first, wire.KEEPALIVE_SECONDS
            )
            if extent is None:
                return "the lease has ended"
            wanted = extent.blocks[: want.count]
            with store.lending(wanted, opening.transfer, connection) as (memory, blocks):
                wire.send(connection, _as_lent(extent, want.first, blocks))
                if blocks:
                    transport.send(connection, memory, blocks)
                    if not transport.pushes:
                        wire.receive(connection, wire.Confirm)
                    if not self._lender.has_lease(lease):
                        return "the lease ended during the copy"
                    wire.send(connection, wire.Intact())


def _as_lent(extent: Extent, first: int, blocks: list[int]) -> Extent:
    """The extent to send: `blocks` hold the first blocks of `extent`, which may be all of them."""
    if len(blocks) == len(extent.blocks):
        return Extent(blocks, extent.filled, extent.final)
    return Extent(blocks, min(extent.filled, (first + len(blocks)) * PAGE_TOKENS), final=False)

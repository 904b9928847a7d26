"""The transports that one worker has, and which of them it uses with each peer."""

import logging
import sys
import threading
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from baton.protocol.workers import Endpoint, Transfer, TransportName
from baton.transfer.ipc import Ipc
from baton.transfer.staging import SharedDeviceArena
from baton.transfer.store import Store
from baton.transfer.transports import Shm, Tcp, Transport

if TYPE_CHECKING:
    from baton.transfer.agent import Agent

log = logging.getLogger(__name__)

_MAX_NOTED = 4096  # peers come and go for as long as a worker lives
LOCAL: frozenset[TransportName] = frozenset({"shm", "ipc"})  # these use the local socket
_OFFERS: dict[Transfer | None, tuple[TransportName, ...]] = {
    None: ("shm", "tcp") if sys.platform == "linux" else ("tcp",),
    "shm": ("shm",),
    "tcp": ("tcp",),
    "nixl": ("nixl", "tcp"),
}


def can_use_ipc(store: Store) -> bool:
    return isinstance(store.exposed, SharedDeviceArena)


@dataclass(eq=False, repr=False)  # a repr would show the token
class Transports:
    transfer: Transfer | None
    stores: Mapping[bytes, Store]  # by the fingerprint of their contents, which a taker names
    token: str
    incarnation: str
    bind_host: str
    data_ports: tuple[int, int] | None = None

    def __post_init__(self) -> None:
        self.offers = _OFFERS[self.transfer]  # the best first
        self.by_name: dict[TransportName, Transport[Any]] = {"shm": Shm(), "tcp": Tcp()}
        self._agent: Agent | None = None
        if self.transfer == "nixl":
            from baton.transfer.nixl import Nixl

            nixl = Nixl(self.incarnation, [s.exposed for s in self.stores.values()], self.bind_host)
            self.by_name["nixl"], self._agent = nixl, nixl.agent
        self._ipc: Ipc | None = None
        if any(map(can_use_ipc, self.stores.values())):
            self.by_name["ipc"] = self._ipc = Ipc(self.incarnation)
            self.offers = ("ipc", *self.offers)
        self._lock = threading.Lock()
        self._noted: dict[str, TransportName] = {}

    def close(self) -> None:
        if self._agent:
            self._agent.close()
        if self._ipc:
            self._ipc.close()

    def towards(self, peer: Endpoint, target: Store) -> list[TransportName]:
        """The transports to try, in order: this worker's own choices, then the peer's others."""
        usable: dict[TransportName, object] = {
            "ipc": peer.transfer == "ipc"
            and can_use_ipc(target)
            and self._ipc
            and self._ipc.reaches(peer.incarnation),
            "nixl": peer.transfer == "nixl"
            and self._agent
            and self._agent.reaches(peer.incarnation),
            "tcp": peer.address,
            "shm": peer.socket,
        }
        return [each for each in dict.fromkeys([*self.offers, *usable]) if usable[each]]

    def note(self, peer: Endpoint, transfer: TransportName) -> None:
        """Logs the transport that a pull used, unless the last pull from that peer used it too."""
        with self._lock:
            known = self._noted.pop(peer.incarnation, None)
            self._noted[peer.incarnation] = transfer
            if len(self._noted) > _MAX_NOTED:
                del self._noted[next(iter(self._noted))]
        if known != transfer:
            log.info("pulling from %s over %s", peer.address or peer.socket, transfer)

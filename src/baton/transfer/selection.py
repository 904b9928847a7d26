"""The transports that one worker has, and which of them it uses with each peer."""

import logging
import sys
import threading
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from baton.protocol.workers import Endpoint, Transfer
from baton.transfer.store import Store
from baton.transfer.transports import Shm, Tcp, Transport

if TYPE_CHECKING:
    from baton.transfer.agent import Agent

log = logging.getLogger(__name__)

_MAX_NOTED = 4096  # peers come and go for as long as a worker lives
_OFFERS: dict[Transfer | None, tuple[Transfer, ...]] = {
    None: ("shm", "tcp") if sys.platform == "linux" else ("tcp",),
    "shm": ("shm",),
    "tcp": ("tcp",),
    "nixl": ("nixl", "tcp"),
}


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
        self.by_name: dict[Transfer, Transport[Any]] = {"shm": Shm(), "tcp": Tcp()}
        self._agent: Agent | None = None
        if self.transfer == "nixl":
            from baton.transfer.nixl import Nixl

            nixl = Nixl(self.incarnation, [s.exposed for s in self.stores.values()], self.bind_host)
            self.by_name["nixl"], self._agent = nixl, nixl.agent
        self._lock = threading.Lock()
        self._noted: dict[str, Transfer] = {}

    def close(self) -> None:
        if self._agent:
            self._agent.close()

    def towards(self, peer: Endpoint) -> list[Transfer]:
        """The transports to try, in order: this worker's own choices, then the peer's others."""
        usable: dict[Transfer, object] = {
            "nixl": peer.transfer == "nixl"
            and self._agent
            and self._agent.reaches(peer.incarnation),
            "tcp": peer.address,
            "shm": peer.socket,
        }
        return [each for each in dict.fromkeys([*self.offers, *usable]) if usable[each]]

    def note(self, peer: Endpoint, transfer: Transfer) -> None:
        """Logs the transport that a pull used, unless the last pull from that peer used it too."""
        with self._lock:
            known = self._noted.pop(peer.incarnation, None)
            self._noted[peer.incarnation] = transfer
            if len(self._noted) > _MAX_NOTED:
                del self._noted[next(iter(self._noted))]
        if known != transfer:
            log.info("pulling from %s over %s", peer.address or peer.socket, transfer)

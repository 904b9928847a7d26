"""The transfers that one worker has, and which of them it uses with each peer."""

import logging
import sys
import threading
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from baton.protocol.workers import Endpoint, Transfer
from baton.transfer.store import Store
from baton.transfer.transports import Shm, Tcp, Transport

if TYPE_CHECKING:
    from baton.transfer.nixl import Nixl

log = logging.getLogger(__name__)

_MAX_NOTED = 4096  # peers come and go for as long as a worker lives
_OFFERS: dict[Transfer | None, tuple[Transfer, ...]] = {
    None: ("shm", "tcp") if sys.platform == "linux" else ("tcp",),
    "shm": ("shm",),
    "tcp": ("tcp",),
    "nixl": ("nixl", "tcp"),
}


class Transports:
    def __init__(
        self,
        transfer: Transfer | None,
        stores: Mapping[bytes, Store],
        *,
        token: str,
        incarnation: str,
        bind_host: str,
        data_ports: tuple[int, int] | None = None,
    ) -> None:
        """A taker names one of `stores` by the fingerprint of what it holds."""
        self.offers = _OFFERS[transfer]  # the best first
        self.stores = stores
        self.token = token
        self.incarnation = incarnation
        self.bind_host = bind_host
        self.data_ports = data_ports
        self.carriers: dict[Transfer, Transport[Any]] = {"shm": Shm(), "tcp": Tcp()}
        self._nixl: Nixl | None = None
        if transfer == "nixl":
            from baton.transfer import nixl

            self._nixl = self.carriers["nixl"] = nixl.Nixl(
                incarnation, [store.exposed for store in stores.values()], bind_host
            )
        self._lock = threading.Lock()
        self._noted: dict[str, Transfer] = {}

    def close(self) -> None:
        if self._nixl:
            self._nixl.close()

    def towards(self, peer: Endpoint) -> list[Transfer]:
        """What to try, in order: this worker's own choices, and then whatever else is offered."""
        usable: dict[Transfer, object] = {
            "nixl": peer.transfer == "nixl" and self._nixl and self._nixl.reaches(peer.incarnation),
            "tcp": peer.address,
            "shm": peer.socket,
        }
        return [each for each in dict.fromkeys([*self.offers, *usable]) if usable[each]]

    def note(self, peer: Endpoint, transfer: Transfer) -> None:
        """Logs the transfer that a pull has used, unless that peer's last one used it too."""
        with self._lock:
            known = self._noted.pop(peer.incarnation, None)
            self._noted[peer.incarnation] = transfer
            if len(self._noted) > _MAX_NOTED:
                del self._noted[next(iter(self._noted))]
        if known != transfer:
            log.info("pulling from %s over %s", peer.address or peer.socket, transfer)

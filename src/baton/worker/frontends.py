"""A worker's links to the frontends that it serves.

Its keeper is the process that started it, and it ends when that dismisses it. Guests are frontends
that the keeper has introduced. A guest that dismisses it or falls silent loses its legs, and is
dialled afresh for as long as the keeper lists it. One that is heard from need not be listed, so a
broker's outage cuts nobody off.
"""

import asyncio
import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import zmq

from baton.cluster.channel import ControlClient
from baton.protocol.joining import FrontendAddress
from baton.protocol.messages import HEARTBEAT_SECONDS, Hello, ToFrontend, ToWorker

log = logging.getLogger(__name__)

# A frontend that has been silent for this long loses its legs and leases.
SILENCE_SECONDS = 10 * HEARTBEAT_SECONDS


@dataclass(eq=False)
class Peer:
    link: ControlClient
    heard: float
    guest: FrontendAddress | None  # None for a keeper
    name: str | None = None  # its incarnation, once it has welcomed the worker


class Frontends:
    """The control loop alone polls. All else is done under the worker's lock."""

    def __init__(self, hello: Callable[[], Hello]) -> None:
        self.welcomed: dict[str, Peer] = {}
        self._hello = hello
        self._poller = zmq.Poller()
        self._peers: dict[zmq.Socket[bytes], Peer] = {}
        self._listed: Sequence[FrontendAddress] = ()
        self._shunned: set[FrontendAddress] = set()
        self._attendant: tuple[asyncio.AbstractEventLoop, Callable[[], None]] | None = None

    @property
    def keepers(self) -> list[Peer]:
        return [peer for peer in self._peers.values() if peer.guest is None]

    @property
    def guests(self) -> int:
        return sum(peer.guest is not None for peer in self.welcomed.values())

    def dial(self, address: str, now: float, guest: FrontendAddress | None = None) -> None:
        link = ControlClient(address, self._hello())
        self._peers[link.inbox] = Peer(link, now, guest)
        self._poller.register(link.inbox, zmq.POLLIN)
        if self._attendant:
            self.attend(*self._attendant)

    def attend(self, loop: asyncio.AbstractEventLoop, read: Callable[[], None]) -> None:
        """Has the loop call `read`, which must poll until there is nothing."""
        self._attendant = loop, read
        for inbox in self._peers:
            loop.add_reader(inbox.fileno(), read)
        loop.call_soon(read)  # a descriptor signals only edges

    def poll(self, milliseconds: int) -> list[Peer]:
        return [self._peers[inbox] for inbox, _ in self._poller.poll(milliseconds)]

    def receive(self, peer: Peer, now: float) -> Iterator[ToWorker]:
        peer.heard = now
        for message in peer.link.receive():
            if peer.link.inbox in self._peers:
                yield message

    def welcome(self, peer: Peer, name: str) -> None:
        peer.name, self.welcomed[name] = name, peer
        if peer.guest:
            log.info("serving the frontend at %s", peer.guest.address)

    def send(self, frontend: str, messages: Sequence[ToFrontend]) -> None:
        if peer := self.welcomed.get(frontend):
            peer.link.send(messages)

    def broadcast(self, message: ToFrontend) -> None:
        for peer in self.welcomed.values():
            peer.link.send([message])

    def introduce(self, frontends: Sequence[FrontendAddress]) -> None:
        self._listed = frontends
        self._shunned.intersection_update(frontends)

    def dial_listed(self, now: float) -> None:
        linked = {peer.guest.name for peer in self._peers.values() if peer.guest}
        linked |= self.welcomed.keys()  # a link may have found a new frontend at the old address
        for guest in self._listed:
            if guest.name not in linked and guest not in self._shunned:
                linked.add(guest.name)
                try:
                    self.dial(guest.address, now, guest)
                except zmq.ZMQError as error:
                    log.warning("cannot reach a frontend at %r: %s", guest.address, error)
                    self._shunned.add(guest)

    def silent(self, now: float) -> list[Peer]:
        return [peer for peer in self._peers.values() if now - peer.heard > SILENCE_SECONDS]

    def hang_up(self, peer: Peer, *, for_good: bool = False) -> None:
        self._poller.unregister(peer.link.inbox)
        del self._peers[peer.link.inbox]
        if self._attendant:
            self._attendant[0].remove_reader(peer.link.inbox.fileno())
        peer.link.close()
        if peer.name and self.welcomed.get(peer.name) is peer:
            del self.welcomed[peer.name]
        if for_good and peer.guest:
            self._shunned.add(peer.guest)

    def close(self) -> None:
        for peer in list(self._peers.values()):
            self.hang_up(peer)

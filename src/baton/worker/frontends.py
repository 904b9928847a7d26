"""A worker's connections to the frontends that it serves.

The worker's owner is the process that started it, and the worker ends when its owner dismisses it.
The owner also sends a list of other frontends, which the worker dials: the attached frontends.

An attached frontend that dismisses the worker or falls silent loses its legs, and is dialled again
for as long as it is listed. One that keeps talking stays attached even if it drops off the list, so
an outage of the broker disconnects nobody.
"""

import asyncio
import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import zmq
from msgspec.structs import replace

from baton.cluster.channel import ControlClient
from baton.protocol.joining import FrontendAddress
from baton.protocol.messages import HEARTBEAT_SECONDS, Hello, ToFrontend, ToWorker

log = logging.getLogger(__name__)

# A frontend that has been silent for this long loses its legs and leases.
SILENCE_SECONDS = 10 * HEARTBEAT_SECONDS


@dataclass(eq=False)
class Peer:
    client: ControlClient
    heard: float
    attached: FrontendAddress | None  # an attached frontend's address; None for an owner
    name: str | None = None  # the frontend's incarnation, once it has welcomed the worker


class Frontends:
    """Only the control loop calls `poll`. Everything else is called under the worker's lock."""

    def __init__(self, hello: Callable[[], Hello]) -> None:
        self.welcomed: dict[str, Peer] = {}
        self._hello = hello
        self._poller = zmq.Poller()
        self._peers: dict[zmq.Socket[bytes], Peer] = {}
        self._listed: Sequence[FrontendAddress] = ()
        self._refused: set[FrontendAddress] = set()
        self._reader: tuple[asyncio.AbstractEventLoop, Callable[[], None]] | None = None

    @property
    def owners(self) -> list[Peer]:
        return [peer for peer in self._peers.values() if peer.attached is None]

    @property
    def num_attached(self) -> int:
        return sum(peer.attached is not None for peer in self.welcomed.values())

    def dial(self, address: str, now: float, attached: FrontendAddress | None = None) -> None:
        hello = replace(self._hello(), frontend=attached.name if attached else "")
        client = ControlClient(address, hello)
        self._peers[client.inbox] = Peer(client, now, attached)
        self._poller.register(client.inbox, zmq.POLLIN)
        if self._reader:
            self.add_reader(*self._reader)

    def add_reader(self, loop: asyncio.AbstractEventLoop, read: Callable[[], None]) -> None:
        """Has the loop call `read` when messages arrive. `read` must poll until none is left."""
        self._reader = loop, read
        for inbox in self._peers:
            loop.add_reader(inbox.fileno(), read)
        loop.call_soon(read)  # the descriptors are edge-triggered, and may have messages already

    def poll(self, milliseconds: int) -> list[Peer]:
        """Returns the peers that have a message to `receive`."""
        return [self._peers[inbox] for inbox, _ in self._poller.poll(milliseconds)]

    def receive(self, peer: Peer, now: float) -> Iterator[ToWorker]:
        peer.heard = now
        for message in peer.client.receive():
            if peer.client.inbox in self._peers:
                yield message

    def welcome(self, peer: Peer, name: str) -> None:
        peer.name, self.welcomed[name] = name, peer
        if peer.attached:
            log.info("serving the frontend at %s", peer.attached.address)

    def send(self, frontend: str, messages: Sequence[ToFrontend]) -> None:
        if peer := self.welcomed.get(frontend):
            peer.client.send(messages)

    def broadcast(self, message: ToFrontend) -> None:
        for peer in self.welcomed.values():
            peer.client.send([message])

    def set_listed(self, frontends: Sequence[FrontendAddress]) -> None:
        self._listed = frontends
        self._refused.intersection_update(frontends)

    def dial_listed(self, now: float) -> None:
        linked = {peer.attached.name for peer in self._peers.values() if peer.attached}
        linked |= self.welcomed.keys()  # a link may have found a new frontend at the old address
        for attached in self._listed:
            if attached.name not in linked and attached not in self._refused:
                linked.add(attached.name)
                try:
                    self.dial(attached.address, now, attached)
                except zmq.ZMQError as error:
                    log.warning("cannot reach a frontend at %r: %s", attached.address, error)
                    self._refused.add(attached)

    def silent(self, now: float) -> list[Peer]:
        return [peer for peer in self._peers.values() if now - peer.heard > SILENCE_SECONDS]

    def disconnect(self, peer: Peer, *, for_good: bool = False) -> None:
        self._poller.unregister(peer.client.inbox)
        del self._peers[peer.client.inbox]
        if self._reader:
            self._reader[0].remove_reader(peer.client.inbox.fileno())
        peer.client.close()
        if peer.name and self.welcomed.get(peer.name) is peer:
            del self.welcomed[peer.name]
        if for_good and peer.attached:
            self._refused.add(peer.attached)

    def close(self) -> None:
        for peer in list(self._peers.values()):
            self.disconnect(peer)

"""One control port for all of a process's models. It gives each worker to one of them."""

import itertools
import secrets
from typing import Protocol

from baton.cluster.channel import ControlServer
from baton.protocol import messages as m


class Receiver(Protocol):
    def affinity(self, hello: m.Hello) -> tuple[int, ...]:
        """The receiver with the greatest gets the worker, to welcome or to refuse."""

    def has_link(self, link: str) -> bool: ...
    def receive(self, link: str, messages: list[m.ToFrontend]) -> None: ...


class ControlPort:
    """Closes when its last receiver leaves."""

    def __init__(self, token: str) -> None:
        self.server = ControlServer(self._receive, token)
        self.receivers: list[Receiver] = []  # the newest first, since it wins a tie
        name = secrets.token_hex(8)
        self._names = itertools.chain([name], (f"{name}-{n}" for n in itertools.count(1)))

    def add(self, receiver: Receiver) -> str:
        """Returns a name for the receiver, which no other has had on any port."""
        self.receivers.insert(0, receiver)
        return next(self._names)

    def remove(self, receiver: Receiver) -> None:
        if receiver in self.receivers:
            self.receivers.remove(receiver)
            if not self.receivers:
                self.server.close()

    def _receive(self, link: str, messages: list[m.ToFrontend]) -> None:
        for receiver in self.receivers:
            if receiver.has_link(link):
                return receiver.receive(link, messages)
        if messages and isinstance(hello := messages[0], m.Hello):
            max(self.receivers, key=lambda each: each.affinity(hello)).receive(link, messages)


def port_name(receiver_name: str) -> str:
    """The name that all the receivers of a port have in common."""
    return receiver_name.partition("-")[0]

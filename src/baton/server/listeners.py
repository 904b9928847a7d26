"""The sockets that listen on the HTTP port.

There is one for each frontend, and the kernel spreads new connections among them. The first process
keeps them all open until the server ends. So while a frontend is replaced, or the server upgraded,
connections wait in a socket's queue and none is refused.
"""

import socket
from collections.abc import Sequence

from baton.config.network import listen
from baton.config.settings import Settings

BACKLOG = 2048  # connections that may wait in each socket's queue


def open_listeners(settings: Settings) -> list[socket.socket]:
    listeners = [listen(settings.host, settings.port)]
    if (count := settings.api_server_count) > 1:
        with listeners[0] as alone:  # binding without SO_REUSEPORT proved that the port is free
            port = alone.getsockname()[1]
        listeners = [listen(settings.host, port, shared=True) for _ in range(count)]
    for listener in listeners:
        listener.listen(BACKLOG)
        listener.setblocking(False)
    return listeners


def inherit(descriptors: Sequence[int]) -> list[socket.socket]:
    """The listeners that the parent process left open for this one."""
    listeners = [socket.socket(fileno=each) for each in descriptors]
    for listener in listeners:
        listener.set_inheritable(False)
        listener.setblocking(False)
    return listeners


def share_of(listeners: Sequence[socket.socket], index: int, count: int) -> list[socket.socket]:
    """The listeners of one of `count` frontends. After an upgrade the two numbers may differ."""
    return list(listeners[index % len(listeners) :: count])

"""The messages between the keeper and a generation: lines of JSON on a socket pair.

This is a format between releases, since the keeper runs the code that the server first started
with. A release may add fields with defaults. Any other change needs a new `VERSION`.

A generation must end at once when its link closes.
"""

import contextlib
import os
import select
import signal
import socket
import threading
import time

import msgspec
from msgspec import Raw, Struct

VERSION = 1
VARIABLE = "_BATON_KEEPER"  # in a successor's environment: the descriptor of its link
_EXIT_SECONDS = 15.0


class Start(Struct, tag="start"):
    """The first message to a successor."""

    version: int
    listeners: list[int]  # descriptors, which it has inherited
    state: Raw  # from its predecessor's `Prepared`; the keeper does not read it


class Prepare(Struct, tag="prepare"):
    """Accept no more changes of weights or adapters, and answer `Prepared` or `Refused`."""


class Resume(Struct, tag="resume"):
    """The upgrade is off, so accept changes again."""


class Listen(Struct, tag="listen"):
    """Begin to accept connections."""


class Retire(Struct, tag="retire"):
    """Accept no more connections, and exit when the open ones have ended."""


class Finish(Struct, tag="finish"):
    """Act as on SIGTERM."""


class Prepared(Struct, tag="prepared"):
    state: Raw


class Refused(Struct, tag="refused"):
    reason: str


class Ready(Struct, tag="ready"):
    """A successor can serve, and waits for `Listen`."""


class Offer(Struct, tag="offer"):
    """From a starting successor, and passed on to the current generation. See joiners.py."""

    frontends: dict[str, str]  # control addresses, by name


Message = Start | Prepare | Resume | Listen | Retire | Finish | Prepared | Refused | Ready | Offer


class Link:
    """One end. Every method but `hang_up` may block."""

    def __init__(self, connection: socket.socket) -> None:
        self._socket, self._lines = connection, connection.makefile("rb")

    def send(self, message: Message) -> None:
        with contextlib.suppress(OSError):  # `receive` says that the other end has gone
            self._socket.sendall(msgspec.json.encode(message) + b"\n")

    def receive(self) -> Message | None:
        """Returns None once either end has hung up. Skips messages that this release lacks."""
        with contextlib.suppress(OSError):
            for line in self._lines:
                with contextlib.suppress(msgspec.DecodeError):
                    message: Message = msgspec.json.decode(line, type=Message)
                    return message
        return None

    def hang_up(self) -> None:
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self.hang_up()
        self._lines.close()
        self._socket.close()


def end_with_keeper() -> None:
    """If this process is a successor, ends it once the keeper has hung up or died.

    Call this before anything that may hang, such as reading the config.
    """
    if descriptor := os.environ.get(VARIABLE):
        signal.signal(signal.SIGINT, signal.SIG_DFL)  # so far, there is nothing to clean up
        signal.signal(signal.SIGHUP, lambda *_: None)  # upgrades are the keeper's
        link = os.dup(int(descriptor))
        threading.Thread(target=_end_with, args=[link], name="baton-keeper", daemon=True).start()


def _end_with(link: int) -> None:
    poller = select.poll()
    poller.register(link, select.POLLHUP)
    poller.poll()
    os.kill(os.getpid(), signal.SIGINT)
    time.sleep(_EXIT_SECONDS)
    os._exit(1)

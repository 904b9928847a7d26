"""What the frontend and its processor's process say to each other, over a socket pair.

A frame is a message and a run of bytes. The bytes are never copied by Python, and the calls that
move them release the GIL.
"""

import socket
import struct
import threading
from typing import Any, Generic, Literal, TypeVar

import msgspec
from msgspec import Struct

from baton.media.limits import Limits
from baton.protocol.media import Item, Modality

Kind = Literal["image", "video", "audio", "image_embeds"]
THREADS = 4  # items that are prepared at once

_SIZES = struct.Struct("<IQ")
T = TypeVar("T")


class Setup(Struct, frozen=True, tag=True):
    folder: str
    limits: Limits
    defaults: str  # JSON, as are an order's options


class ProcessRequest(Struct, frozen=True, tag=True):
    """The file follows it."""

    kind: Kind
    key: bytes
    detail: str | None
    options: str
    number: int = 0


class Ready(Struct, frozen=True, tag=True):
    placeholders: dict[Modality, str]
    reserved: tuple[str, ...]


class Unable(Struct, frozen=True, tag=True):
    message: str


class Prepared(Struct, frozen=True, tag=True):
    """The item's payload follows it."""

    number: int
    item: Item


class Refused(Struct, frozen=True, tag=True):
    number: int
    message: str
    status: int = 400
    param: str | None = None
    code: str | None = None


class Link(Generic[T]):
    def __init__(self, connection: socket.socket, heard: Any) -> None:
        self._socket = connection
        self._decoder: msgspec.msgpack.Decoder[T] = msgspec.msgpack.Decoder(heard)
        self._sending = threading.Lock()

    def send(self, message: Struct, data: bytes = b"") -> None:
        """If the other side has gone, it is `receive` that says so."""
        head = msgspec.msgpack.encode(message)
        with self._sending:
            try:
                self._socket.sendall(_SIZES.pack(len(head), len(data)) + head)
                self._socket.sendall(data)
            except OSError:
                return

    def receive(self) -> tuple[T, bytes] | None:
        """None when the other side has gone."""
        try:
            head, data = _SIZES.unpack(self._read(_SIZES.size))
            return self._decoder.decode(self._read(head)), self._read(data)
        except OSError:
            return None

    def close(self) -> None:
        with self._sending:
            self._socket.close()

    def _read(self, count: int) -> bytes:
        pieces = []
        while count:  # once, unless a signal comes
            if not (piece := self._socket.recv(count, socket.MSG_WAITALL)):
                raise ConnectionResetError
            pieces.append(piece)
            count -= len(piece)
        return b"".join(pieces)

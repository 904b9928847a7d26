"""The messages of a data connection. Each pull has a connection of its own.

    taker -> holder   Open
    taker -> holder   Want       holder -> taker   Extent, and then its blocks are copied
    taker -> holder   Confirm    holder -> taker   Intact, and only now do those blocks count
    ... and again from Want

Few of these cost a round trip. The taker sends the next Want without waiting for Intact. If the
holder makes the copy itself, as over tcp, it knows when the copy has ended and needs no Confirm.

The holder may send Denied in place of any answer, and then hangs up.
"""

import socket
import struct
import zlib
from typing import TypeVar

import msgspec
from msgspec import Struct

from baton.protocol.credentials import derive
from baton.protocol.lease import Extent, Selection
from baton.protocol.sequence import LegId
from baton.protocol.workers import TransportName

# A holder with nothing new answers with an empty extent, so that silence always means trouble.
KEEPALIVE_SECONDS = 1.0
SILENCE_SECONDS = 10.0
_MAX_MESSAGE_BYTES = 1 << 20
_MAX_OPEN_BYTES = 1024  # small, since the sender is not yet authenticated
_HEADER = struct.Struct("<II")  # length and checksum


class TransferError(Exception):
    pass


class Denial(TransferError):
    """The holder sent Denied."""


class Unusable(TransferError):
    """This transport does not work with this holder, though another may."""


class Open(Struct, frozen=True, tag=True):
    proof: bytes
    incarnation: str  # the holder's
    fingerprint: bytes
    lease: LegId
    transfer: TransportName
    selection: Selection | None = None  # for KV, the pages that `Want` counts through


class Want(Struct, frozen=True, tag=True):
    first: int
    count: int


class Region(Struct, frozen=True, tag=True):
    """Where NIXL finds the blocks of the preceding Extent."""

    incarnation: str
    metadata: bytes
    start: int  # the address of block 0
    gpu: int | None = None  # the device number; None for host memory
    checksums: bool = True  # the blocks' checksums follow this message


class Exported(Struct, frozen=True, tag=True):
    """The GPU memory that has the blocks of the preceding Extent. Its descriptor follows."""

    incarnation: str
    size: int


class Reading(Struct, frozen=True, tag=True):
    """The taker's keepalive during a long copy."""


class Confirm(Struct, frozen=True, tag=True):
    pass


class Intact(Struct, frozen=True, tag=True):
    pass


class Denied(Struct, frozen=True, tag=True):
    reason: str


Message = Open | Want | Reading | Confirm | Extent | Region | Exported | Intact | Denied
M = TypeVar("M", bound=Message)
_decoder = msgspec.msgpack.Decoder(Message)


def proof(token: str, incarnation: str, fingerprint: bytes, lease: LegId) -> bytes:
    """Proves that the sender has the token. An eavesdropper can use it only for this lease."""
    return derive(token, msgspec.msgpack.encode(("pull", incarnation, fingerprint, lease)))


def send(connection: socket.socket, *messages: Message) -> None:
    if bodies := [msgspec.msgpack.encode(message) for message in messages]:
        connection.sendall(b"".join(_HEADER.pack(len(b), zlib.crc32(b)) + b for b in bodies))


def receive(connection: socket.socket, kind: type[M]) -> M:
    message = _receive(connection, _MAX_OPEN_BYTES if kind is Open else _MAX_MESSAGE_BYTES)
    while kind is Confirm and isinstance(message, Reading):
        message = _receive(connection, _MAX_MESSAGE_BYTES)
    if isinstance(message, Denied):
        raise Denial(message.reason)
    if not isinstance(message, kind):
        raise TransferError(f"{type(message).__name__} came in place of {kind.__name__}")
    return message


def _receive(connection: socket.socket, most: int) -> Message:
    length, checksum = _HEADER.unpack(receive_bytes(connection, _HEADER.size))
    if length > most:
        raise TransferError(f"a message claims to have {length} bytes")
    body = receive_bytes(connection, length)
    if zlib.crc32(body) != checksum:
        raise TransferError("a message failed its checksum")
    try:
        message: Message = _decoder.decode(body)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise TransferError(f"a message is malformed: {error}") from error
    return message


def receive_bytes(connection: socket.socket, count: int) -> bytearray:
    data = bytearray(count)
    receive_into(connection, memoryview(data))
    return data


def receive_into(connection: socket.socket, target: memoryview) -> None:
    while target:
        count = connection.recv_into(target, 0, socket.MSG_WAITALL)
        if count == 0:
            raise TransferError("the connection was cut short")
        target = target[count:]


def limit_silence(connection: socket.socket) -> None:
    """Sets the deadline in the kernel, so that a whole block moves in one call without the GIL."""
    connection.settimeout(None)
    seconds, fraction = divmod(SILENCE_SECONDS, 1)
    limit = struct.pack("ll", int(seconds), int(fraction * 1e6))
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, limit)
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_SNDTIMEO, limit)
    if connection.family != socket.AF_UNIX:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

"""The messages of a data connection. Each pull has a connection of its own.

    taker -> holder   Open
    taker -> holder   Want       holder -> taker   Extent, and then its blocks are copied
    taker -> holder   Confirm    holder -> taker   Intact, and only now do those blocks count
    ... and again from Want

Few of these cost a round trip. Want does not wait for the answer to what went before it, and where
the holder itself makes the copy, it knows when that has ended and needs no Confirm.

The holder may answer Denied in place of anything, and then it hangs up.
"""

import socket
import struct
import zlib
from typing import TypeVar

import msgspec
from msgspec import Struct

from baton.protocol.credentials import derive
from baton.protocol.lease import Extent
from baton.protocol.sequence import LegId
from baton.protocol.workers import Transfer

# A holder with nothing new answers with an empty extent, so that silence always means trouble.
KEEPALIVE_SECONDS = 1.0
SILENCE_SECONDS = 10.0
_MAX_MESSAGE_BYTES = 1 << 20
_MAX_OPEN_BYTES = 1024  # anybody may send one
_HEADER = struct.Struct("<II")  # length and checksum


class TransferError(Exception):
    pass


class Denial(TransferError):
    """The holder said no."""


class Open(Struct, frozen=True, tag=True):
    proof: bytes
    incarnation: str  # the holder's
    fingerprint: bytes
    lease: LegId
    transfer: Transfer


class Want(Struct, frozen=True, tag=True):
    first: int
    count: int


class Region(Struct, frozen=True, tag=True):
    """Where NIXL finds the blocks of the extent before it."""

    incarnation: str
    metadata: bytes
    start: int  # the address of block 0
    gpu: int | None = None  # the number of the one that they are on
    checksums: bool = True  # they follow


class Reading(Struct, frozen=True, tag=True):
    """Breaks the silence of a long copy."""


class Confirm(Struct, frozen=True, tag=True):
    pass


class Intact(Struct, frozen=True, tag=True):
    pass


class Denied(Struct, frozen=True, tag=True):
    reason: str


Message = Open | Want | Reading | Confirm | Extent | Region | Intact | Denied
M = TypeVar("M", bound=Message)
_decoder = msgspec.msgpack.Decoder(Message)


def proof(token: str, incarnation: str, fingerprint: bytes, lease: LegId) -> bytes:
    """Shows the token. Whoever overhears it can open only the lease that they overhear."""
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

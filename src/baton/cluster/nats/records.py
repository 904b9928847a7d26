"""The records that go through a broker: JSON, signed with a key derived from the cluster token.

The signature also covers the record's key and the namespace, so a record is valid nowhere else.
"""

import hmac
from typing import TypeVar

import msgspec
from msgspec import Raw, Struct

from baton.protocol.credentials import derive
from baton.protocol.model import PROTOCOL_VERSION
from baton.protocol.sequence import LegId
from baton.protocol.workers import Endpoint, Role

T = TypeVar("T")


class WorkerRecord(Struct, frozen=True):
    id: str
    role: Role
    host: str
    endpoint: Endpoint


class Claim(Struct, frozen=True):
    ticket: LegId
    worker: str


class _Envelope(Struct, frozen=True):
    """Every version keeps this shape."""

    version: int
    proof: str
    body: Raw


class RecordError(Exception):
    """A record is not from this cluster. The message says what its writer has that differs."""


class Seal:
    """Signs records (`close`), and verifies and decodes them (`open`)."""

    def __init__(self, token: str, namespace: str) -> None:
        self.namespace = namespace
        self._key = derive(token, b"broker " + namespace.encode())

    def close(self, place: str, value: object) -> bytes:
        body = msgspec.json.encode(value)
        return msgspec.json.encode(_Envelope(PROTOCOL_VERSION, self._prove(place, body), Raw(body)))

    def open(self, place: str, data: bytes, kind: type[T]) -> T:
        try:
            envelope = msgspec.json.decode(data, type=_Envelope)
            if envelope.version != PROTOCOL_VERSION:
                raise RecordError(
                    f"protocol_version {envelope.version}, where this process has "
                    f"{PROTOCOL_VERSION}; install the same release of Baton on every host"
                )
            proof = self._prove(place, bytes(envelope.body))
            if not hmac.compare_digest(envelope.proof.encode(), proof.encode()):
                raise RecordError(
                    "another cluster token; give every host the same --cluster-token, "
                    "or each cluster its own --namespace"
                )
            return msgspec.json.decode(envelope.body, type=kind)
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
            raise RecordError("a record that cannot be read") from None

    def _prove(self, place: str, body: bytes) -> str:
        return hmac.digest(self._key, place.encode() + b"\0" + body, "sha256").hex()

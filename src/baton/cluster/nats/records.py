"""What Baton's processes tell each other through a broker: JSON, with proof of the cluster token.

The proof covers the key too, so that nothing is valid in another place or namespace.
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


class ForeignError(Exception):
    """It is not this deployment's. The message says what its writer has."""


class Seal:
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
                raise ForeignError(
                    f"protocol_version {envelope.version}, where this process has "
                    f"{PROTOCOL_VERSION}; install the same release of Baton on every host"
                )
            proof = self._prove(place, bytes(envelope.body))
            if not hmac.compare_digest(envelope.proof.encode(), proof.encode()):
                raise ForeignError(
                    "another cluster token; give every host the same --cluster-token, "
                    "or each deployment its own --namespace"
                )
            return msgspec.json.decode(envelope.body, type=kind)
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
            raise ForeignError("a record that cannot be read") from None

    def _prove(self, place: str, body: bytes) -> str:
        return hmac.digest(self._key, place.encode() + b"\0" + body, "sha256").hex()

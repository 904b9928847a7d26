"""How a worker on any host finds a frontend's control port."""

from msgspec import Struct

from baton.protocol.credentials import derive
from baton.protocol.model import PROTOCOL_VERSION

JOIN_PATH = "/cluster/join"


class FrontendAddress(Struct, frozen=True):
    name: str  # its incarnation
    address: str  # of its control port; at 0.0.0.0 or [::], wherever the frontend was reached


class JoinRequest(Struct, frozen=True):
    proof: str  # of the cluster token
    protocol_version: int


class Invitation(Struct, frozen=True):
    frontends: list[FrontendAddress]


def join_request(token: str) -> JoinRequest:
    return JoinRequest(derive(token, b"join").hex(), PROTOCOL_VERSION)

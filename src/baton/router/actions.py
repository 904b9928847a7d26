"""What the router asks for, besides tokens to be delivered and commands to be sent."""

from typing import TYPE_CHECKING, NamedTuple

from baton.protocol.errors import RequestError
from baton.protocol.messages import Token
from baton.protocol.sequence import LegId
from baton.router.legs import Send
from baton.router.member import Leg

if TYPE_CHECKING:
    from baton.router.handoff import Relay


class Fail(NamedTuple):
    sequence: int
    error: RequestError


class Began(NamedTuple):
    """A leg has been told to run. This and `Ended` are for metrics and logs."""

    relay: "Relay"
    leg: Leg


class Ended(NamedTuple):
    relay: "Relay"


class Drained(NamedTuple):
    """Nothing needs this worker any more."""

    worker: str


class Publish(NamedTuple):
    """Put this on the prefill queue."""

    ticket: LegId


Action = Send | Token | Fail | Began | Ended | Drained | Publish

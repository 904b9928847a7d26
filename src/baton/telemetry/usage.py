"""What a sequence's legs say of its prompt, for `usage` and the metrics alike."""

from baton.protocol.sequence import Tally
from baton.router.handoff import Relay

_EMPTY = Tally()


def expansion(relay: Relay) -> int:
    """How many more tokens the model read than the frontend wrote. It may be negative."""
    told = (leg.tally.expansion for leg in relay.legs if leg.stage != "encode")
    return max(filter(None, told), default=0)


def cached_tokens(relay: Relay) -> int:
    """The hits of the leg that prefilled, which may have left the first token to another."""
    legs = (leg for leg in relay.legs if leg.stage != "encode")
    return next((leg.cached_tokens for leg in legs if leg.tokens or leg.tally != _EMPTY), 0)

"""What a sequence's legs say of its prompt, for `usage` and the metrics alike."""

from baton.protocol.sequence import TokenCounts
from baton.router.handoff import RoutedSequence

_EMPTY = TokenCounts()


def expansion(seq: RoutedSequence) -> int:
    """How many more tokens the model read than the frontend wrote. It may be negative."""
    translated = (leg.counts.expansion for leg in seq.legs if leg.stage != "encode")
    return max(filter(None, translated), default=0)


def cached_tokens(seq: RoutedSequence) -> int:
    """The hits of the leg that prefilled, which may have left the first token to another."""
    legs = (leg for leg in seq.legs if leg.stage != "encode")
    return next((leg.cached_tokens for leg in legs if leg.tokens or leg.counts != _EMPTY), 0)

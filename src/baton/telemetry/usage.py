"""Prompt token counts, read from a sequence's legs. Both `usage` and the metrics use them."""

from baton.protocol.sequence import TokenCounts
from baton.router.handoff import RoutedSequence

_EMPTY = TokenCounts()


def expansion(seq: RoutedSequence) -> int:
    """How many tokens the worker added to the prompt by expanding media. It may be negative."""
    translated = (leg.counts.expansion for leg in seq.legs if leg.stage != "encode")
    return max(filter(None, translated), default=0)


def cached_tokens(seq: RoutedSequence) -> int:
    """The cache hits of the leg that ran the prefill, even if another leg gave the first token."""
    legs = (leg for leg in seq.legs if leg.stage != "encode")
    hits = next((leg.cached_tokens for leg in legs if leg.tokens or leg.counts != _EMPTY), 0)
    return min(hits, seq.prompt_length + expansion(seq))  # a resumed answer's output may hit too

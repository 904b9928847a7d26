"""Chooses the workers for a sequence."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from baton.protocol.model import PAGE_TOKENS
from baton.protocol.sequence import LegId, Sequence
from baton.protocol.workers import Role, Split, WorkerInfo

# Under `auto`, a prompt this short is not worth a hand-off: it holds other streams up for about as
# long as a few decode steps do.
SHORT_PROMPT = 64


@dataclass(eq=False)
class Member:
    info: WorkerInfo
    legs: int = 0  # counted as they are routed, so that a burst spreads

    def fits(self, tokens: int) -> bool:
        return tokens <= self.info.limits.pages * PAGE_TOKENS


class Route(NamedTuple):
    holder: Member
    taker: Member | None
    reason: str
    twin: LegId | None = None


def choose(sequence: Sequence, members: Iterable[Member], split: Split) -> Route | None:
    """None if no worker has room for the whole sequence."""
    members = list(members)
    roomy = [member for member in members if member.fits(sequence.kv_tokens)]
    if not roomy:
        return None
    if sequence.sampling.reduction or (sequence.kv_tokens == sequence.length and split != "never"):
        only = _least_loaded(roomy, "prefill") or _least_loaded(roomy, "both", "decode")
        assert only
        return Route(only, None, "one token is wanted, so there is nothing to decode")

    decoder = _least_loaded(roomy, "decode", "both")
    if decoder is None:
        return Route(min(roomy, key=_load), None, "no decode worker that it fits is ready")
    if split == "never":
        return Route(decoder, None, "--split is never")
    if split == "auto" and sequence.length <= SHORT_PROMPT:
        return Route(decoder, None, f"the prompt has at most {SHORT_PROMPT} tokens")
    lenders = [m for m in members if m.fits(sequence.length) and "stream_pages" in m.info.abilities]
    prefiller = _least_loaded(lenders, "prefill")
    if prefiller is None or "reserve" not in decoder.info.abilities:
        return Route(decoder, None, "no prefill worker that it fits is ready")
    if split == "always":
        return Route(prefiller, decoder, "--split is always")
    return Route(prefiller, decoder, f"the prompt has more than {SHORT_PROMPT} tokens")


def _load(member: Member) -> int:
    return member.legs


def _least_loaded(members: list[Member], *roles: Role) -> Member | None:
    return min((m for m in members if m.info.role in roles), key=_load, default=None)

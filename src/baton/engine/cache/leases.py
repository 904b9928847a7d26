"""The holder's side of a pull.

While its leg runs, a lease lends the leg's full pages and holds nothing. When the leg is released,
the lease takes the pages over until it is cancelled, revoked or expires. A lease that has ended
never opens again, so one that is still here after a copy was unbroken throughout it.
"""

from dataclasses import dataclass

from baton.engine.cache.pages import PagePool
from baton.engine.state import SequenceState
from baton.protocol.lease import Extent
from baton.protocol.model import PAGE_TOKENS
from baton.protocol.pages import pages_for, whole_pages
from baton.protocol.sequence import LegId

LEASE_SECONDS = 30.0


@dataclass
class _Left:
    """The pages that a released leg left behind, or that are lent from the prefix cache."""

    pages: list[int]
    tokens: int
    deadline: float
    from_cache: bool
    was_read: bool = False


class Leases:
    def __init__(self, pool: PagePool) -> None:
        self._pool = pool
        self._live: dict[LegId, SequenceState] = {}
        self._left: dict[LegId, _Left] = {}

    def __contains__(self, leg: LegId) -> bool:
        return leg in self._live or leg in self._left

    def legs(self) -> list[LegId]:
        return [*self._live, *self._left]

    def held_pages(self) -> list[int]:
        return [page for left in self._left.values() for page in left.pages]

    def open(self, seq: SequenceState) -> None:
        self._live[seq.leg] = seq

    def inherit(self, seq: SequenceState, now: float) -> None:
        if self._live.pop(seq.leg, None):
            pages = seq.pages[: pages_for(seq.computed)]
            self._pool.hold(pages)
            self._left[seq.leg] = _Left(pages, seq.computed, now + LEASE_SECONDS, False)

    def lend_cached(self, leg: LegId, pages: list[int], now: float) -> None:
        if leg not in self:
            self._pool.hold(pages)
            self._left[leg] = _Left(pages, len(pages) * PAGE_TOKENS, now + LEASE_SECONDS, True)

    def read(self, leg: LegId, first: int, now: float) -> Extent | None:
        """What is ready from page `first` on, or None if the lease has ended. Renews it."""
        if left := self._left.get(leg):
            left.deadline, left.was_read = now + LEASE_SECONDS, True
            return Extent(left.pages[first:], left.tokens, final=True)
        if seq := self._live.get(leg):
            filled = whole_pages(seq.computed)
            return Extent(seq.pages[first : pages_for(filled)], filled, final=False)
        return None

    def end(self, leg: LegId) -> None:
        self._live.pop(leg, None)
        if left := self._left.pop(leg, None):
            # A cached prefix that a peer has read is now in use there, and takes up room twice.
            self._pool.release(left.pages, evict_first=left.from_cache and left.was_read)

    def revoke_one(self, *, only_from_cache: bool = False) -> bool:
        """Ends the oldest lease that holds pages, if there is one."""
        legs = (leg for leg, left in self._left.items() if left.from_cache or not only_from_cache)
        if leg := next(legs, None):
            self.end(leg)
        return leg is not None

    def expire(self, now: float) -> None:
        for leg in [leg for leg, left in self._left.items() if left.deadline <= now]:
            self.end(leg)

"""The holder's side of a hand-off: leases, which let another worker read some pages.

While its sequence runs, a lease exposes that sequence's full pages and pins nothing itself. When
the sequence is released, the lease pins the pages until it is cancelled, revoked or expires.
An ended lease never reopens, so one that is still open after a copy was valid throughout the copy.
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
class _Pinned:
    """The pages of a released sequence, or pages that are lent from the prefix cache."""

    pages: list[int]
    tokens: int
    deadline: float
    from_cache: bool
    was_read: bool = False


class Leases:
    def __init__(self, pool: PagePool) -> None:
        self._pool = pool
        self._live: dict[LegId, SequenceState] = {}
        self._pinned: dict[LegId, _Pinned] = {}

    def __contains__(self, leg: LegId) -> bool:
        return leg in self._live or leg in self._pinned

    def legs(self) -> list[LegId]:
        return [*self._live, *self._pinned]

    def held_pages(self) -> list[int]:
        return [page for pinned in self._pinned.values() for page in pinned.pages]

    def open(self, seq: SequenceState) -> None:
        self._live[seq.leg] = seq

    def inherit(self, seq: SequenceState, now: float) -> None:
        """Pins the pages of a sequence that is being released, if it has a lease."""
        if self._live.pop(seq.leg, None):
            pages = seq.pages[: pages_for(seq.computed)]
            self._pool.hold(pages)
            self._pinned[seq.leg] = _Pinned(pages, seq.computed, now + LEASE_SECONDS, False)

    def lend_cached(self, leg: LegId, pages: list[int], now: float) -> None:
        if leg not in self:
            self._pool.hold(pages)
            self._pinned[leg] = _Pinned(pages, len(pages) * PAGE_TOKENS, now + LEASE_SECONDS, True)

    def read(self, leg: LegId, first: int, now: float) -> Extent | None:
        """What is ready from page `first` on, or None if the lease has ended. Renews it."""
        if pinned := self._pinned.get(leg):
            pinned.deadline, pinned.was_read = now + LEASE_SECONDS, True
            return Extent(pinned.pages[first:], pinned.tokens, final=True)
        if seq := self._live.get(leg):
            filled = whole_pages(seq.computed)
            return Extent(seq.pages[first : pages_for(filled)], filled, final=False)
        return None

    def end(self, leg: LegId) -> None:
        self._live.pop(leg, None)
        if pinned := self._pinned.pop(leg, None):
            # A peer that has read a cached prefix now holds it too, so this copy is evicted first.
            self._pool.release(pinned.pages, evict_first=pinned.from_cache and pinned.was_read)

    def revoke_one(self, *, only_from_cache: bool = False) -> bool:
        """Ends the oldest lease that holds pages, if there is one."""
        legs = (
            leg for leg, pinned in self._pinned.items() if pinned.from_cache or not only_from_cache
        )
        if leg := next(legs, None):
            self.end(leg)
        return leg is not None

    def expire(self, now: float) -> None:
        for leg in [leg for leg, pinned in self._pinned.items() if pinned.deadline <= now]:
            self.end(leg)

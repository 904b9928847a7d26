"""The holder's side of a hand-off: leases, which let another worker read some pages.

While its sequence runs, a lease pins nothing itself. It exposes the full blocks that the sequence
will not give up: those of full attention, and those of the windows in which a prefill will end.
When the sequence is released, the lease pins all its blocks, its recurrent state too, until it is
cancelled, revoked or expires.

An ended lease never reopens, so one that is still open after a copy was valid throughout the copy.
"""

from dataclasses import dataclass
from itertools import islice

from baton.engine.cache.prefix import Hits
from baton.engine.memory.pool import Block, PagePool
from baton.engine.state import Mode, SequenceState
from baton.protocol.cache_shape import CacheShape
from baton.protocol.lease import Extent, Selection
from baton.protocol.model import PAGE_TOKENS
from baton.protocol.pages import pages_for
from baton.protocol.sequence import LegId

LEASE_SECONDS = 30.0


@dataclass
class _Pinned:
    """The blocks of a released sequence, or blocks that are lent from the prefix cache."""

    blocks: dict[tuple[int, int], Block]  # by part and page
    tokens: int
    deadline: float
    from_cache: bool
    was_read: bool = False


@dataclass
class _Reader:
    """How far a lease is ready for its taker, so that a read costs only what is new."""

    selection: Selection
    order: list[tuple[int, int]]
    pages: list[int]
    blocks: int = 0  # how many of `order` are in `pages`


class Leases:
    def __init__(self, pool: PagePool, shape: CacheShape) -> None:
        self._pool, self._shape = pool, shape
        self._live: dict[LegId, SequenceState] = {}
        self._pinned: dict[LegId, _Pinned] = {}
        self._readers: dict[LegId, _Reader] = {}

    def __contains__(self, leg: LegId) -> bool:
        return leg in self._live or leg in self._pinned

    def legs(self) -> list[LegId]:
        return [*self._live, *self._pinned]

    def held_blocks(self) -> list[Block]:
        return [block for pinned in self._pinned.values() for block in pinned.blocks.values()]

    def tokens(self, leg: LegId) -> int | None:
        """Where a lease ends, if it has stopped growing."""
        return pinned.tokens if (pinned := self._pinned.get(leg)) else None

    def open(self, seq: SequenceState) -> None:
        self._live[seq.leg] = seq

    def inherit(self, seq: SequenceState, now: float) -> None:
        """Pins the blocks of a sequence that is being released, if it has a lease."""
        if self._live.pop(seq.leg, None):
            runs = [table.blocks[: pages_for(seq.computed) - table.first] for table in seq.tables]
            state = seq.state.current if seq.state else None
            own = Hits([table.first for table in seq.tables], runs, state, is_whole=True)
            self._pin(seq.leg, own, seq.computed, now, from_cache=False)

    def lend_cached(self, leg: LegId, hits: Hits, tokens: int, now: float) -> None:
        if leg not in self:
            self._pin(leg, hits, tokens, now, from_cache=True)

    def read(self, leg: LegId, selection: Selection, first: int, now: float) -> Extent | None:
        """What is ready from the selection's page `first` on, or None if the lease has ended.

        It renews the lease.
        """
        if leg not in self:
            return None
        if pinned := self._pinned.get(leg):
            pinned.deadline, pinned.was_read = now + LEASE_SECONDS, True
        reader = self._readers.get(leg)
        if reader is None or reader.selection != selection:
            reader = self._readers[leg] = _Reader(selection, self._shape.pull_order(selection), [])
        for part, page in islice(reader.order, reader.blocks, None):
            if (block := self._ready_block(leg, part, page, selection.tokens)) is None:
                break
            reader.pages += block.pages
            reader.blocks += 1
        return Extent(reader.pages[first:], len(reader.pages) * PAGE_TOKENS, pinned is not None)

    def end(self, leg: LegId) -> None:
        self._live.pop(leg, None)
        self._readers.pop(leg, None)
        if pinned := self._pinned.pop(leg, None):
            # A peer that has read a cached prefix now holds it too, so this copy is evicted first.
            evict_first = pinned.from_cache and pinned.was_read
            self._pool.release(list(pinned.blocks.values()), evict_first=evict_first)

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

    def _pin(self, leg: LegId, hits: Hits, tokens: int, now: float, *, from_cache: bool) -> None:
        blocks = {
            (block.part, page): block
            for first, run in zip(hits.firsts, hits.runs, strict=True)
            for page, block in enumerate(run, first)
        }
        if hits.snapshot:
            blocks[self._shape.state_part, pages_for(tokens) - 1] = hits.snapshot
        self._pool.hold(blocks.values())
        self._pinned[leg] = _Pinned(blocks, tokens, now + LEASE_SECONDS, from_cache)

    def _ready_block(self, leg: LegId, part: int, page: int, wanted: int) -> Block | None:
        """The block, if it is ready for a taker that wants the first `wanted` tokens."""
        is_state = part == self._shape.state_part
        if pinned := self._pinned.get(leg):
            end = min(wanted, (page + 1) * PAGE_TOKENS)
            is_ready = pinned.tokens == wanted if is_state else pinned.tokens >= end
            return pinned.blocks.get((part, page)) if is_ready else None
        seq = self._live[leg]
        if is_state or page >= (table := seq.tables[part]).filled:
            return None
        if table.group.window and (
            seq.mode is not Mode.HAND_OFF or page < table.group.first_kept(len(seq.tokens))
        ):
            return None
        return table[page]

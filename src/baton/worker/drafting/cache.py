"""The draft network's own KV, which is paged and cached as the target's is.

Only real tokens are committed. A drafted token writes its KV past them and its recurrent state to a
spare block, and is computed again if it turns out right. So nothing ever has to be rewound.
"""

from baton.backends.batch import Chunk, SampleRequest
from baton.engine.cache.manager import KVCacheManager
from baton.engine.state import SequenceState
from baton.protocol.pages import pages_for


class Shadow(SequenceState):
    """The part of a sequence that the draft network reads, with positions that start at 0."""

    __slots__ = ()

    @property
    def may_discard_steps(self) -> bool:
        """So it has a spare block of state."""
        return True


class DraftCache(KVCacheManager):
    def has_room(self, shadow: Shadow) -> bool:
        return bool(shadow.tables) or self._can_spare(
            self.pool.available - self.spare_after(shadow)
        )

    def read(self, shadow: Shadow, budget: int, sample: SampleRequest) -> Chunk | None:
        """Up to `budget` more real tokens, which must then be computed and committed.

        The chunk samples if it has the last one. If pages are short, it gives all of them back.
        """
        if not shadow.tables:
            if not self.has_room(shadow):
                return None
            self.allocate(shadow)
        if not self.grow(shadow):
            self.release(shadow)
            return None
        start, length = shadow.computed, len(shadow.tokens)
        if (end := self.chunk_end(shadow, min(length, start + budget))) <= start:
            return None
        pages = self.begin_step(shadow, end)
        return Chunk(shadow.tokens[start:end], start, pages, sample if end == length else None)

    def look_ahead(self, shadow: Shadow, drafted: list[int], sample: SampleRequest) -> Chunk | None:
        """A chunk of the last drafted token, if there are pages for it. It is not committed."""
        position, tables = shadow.computed + len(drafted) - 1, shadow.tables
        stop = pages_for(position + 1)
        if needed := self._pages_to(shadow, [stop] * len(tables)):
            if not self._can_spare(needed):
                return None
            self._extend(shadow, [stop] * len(tables))
        pages = self._pages_read(shadow, position, stop)
        if state := shadow.state:
            if not (state.current and state.spare):
                return None
            spare = state.spare[-1]
            pages += (spare if len(drafted) > 1 else state.current).pages + spare.pages
        return Chunk(drafted[-1:], position, pages, sample)

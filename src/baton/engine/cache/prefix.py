"""The prefix cache: finds where a sequence can resume, and publishes its finished blocks.

To resume at the start of a page, a sequence needs every earlier block of full attention, the blocks
that each window still sees, and the snapshot of recurrent state at just that position.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from baton.engine.memory.pool import Block, PagePool
from baton.engine.state import SequenceState
from baton.protocol.cache_events import PartStored
from baton.protocol.cache_shape import CacheShape
from baton.protocol.model import PAGE_TOKENS
from baton.protocol.pages import part_key, short_key, whole_pages

PageKeys = Callable[[int], bytes]  # gives the key of a sequence's page

# A chat's next turn may leave out this many of the prompt's last tokens, such as "<think>".
_UNSTABLE_TOKENS = 8


class Hits(NamedTuple):
    """What the cache has of the blocks that a sequence needs at some position."""

    firsts: list[int]  # for each group, the page that its run begins with
    runs: list[list[Block]]
    snapshot: Block | None  # only if nothing else is missing
    is_whole: bool

    def blocks(self) -> list[Block]:
        return [block for run in self.runs for block in run] + [*filter(None, [self.snapshot])]


class PrefixCache:
    def __init__(self, pool: PagePool, shape: CacheShape) -> None:
        self._pool, self._shape = pool, shape

    def resume_position(self, key: PageKeys, limit: int, start: int = 0) -> int:
        """The furthest start of a page, up to `limit`, for a sequence that has reached `start`."""
        first, stop = start // PAGE_TOKENS, limit // PAGE_TOKENS
        if self._shape.has_full_attention:
            stop = first + len(self._run(key, 0, first, stop))

        def has(part: int, page: int) -> bool:
            return self._pool.get(part_key(key(page), part)) is not None

        return PAGE_TOKENS * self._shape.resume_page(has, max(first, stop), first)

    def hits(self, key: PageKeys, position: int, filled: Sequence[int] | None = None) -> Hits:
        """`filled` says for each group how many pages the sequence has completed itself."""
        shape, stop = self._shape, position // PAGE_TOKENS
        firsts = [group.first_kept(position) for group in shape.groups]
        firsts = list(map(max, firsts, filled or firsts))
        runs = [self._run(key, part, first, stop) for part, first in enumerate(firsts)]
        ends = (first + len(run) for first, run in zip(firsts, runs, strict=True))
        is_whole, snapshot = all(end * PAGE_TOKENS == position for end in ends), None
        if is_whole and shape.state_pages and position:
            snapshot = self._pool.get(part_key(key(stop - 1), shape.state_part))
            is_whole = snapshot is not None
        return Hits(firsts, runs, snapshot, is_whole)

    def checkpoints(self, seq: SequenceState) -> set[int]:
        """The positions where another sequence is likely to want to resume.

        They are the end of the prompt, the end of its media, and where it parts from the prompts
        that are cached, which is often the end of a system prompt.
        """
        ends = [seq.prompt_length - 1, seq.prompt_length - _UNSTABLE_TOKENS]
        ends += [span.end for span in seq.media[-1:]]
        if self._shape.has_full_attention:
            ends.append(PAGE_TOKENS * len(self._run(seq.key, 0, 0, seq.reusable // PAGE_TOKENS)))
        return {whole_pages(end) for end in ends if end >= PAGE_TOKENS}

    def publish(self, seq: SequenceState, block: Block, page: int) -> None:
        """Caches the sequence's full block for this page, or its state at the page's end."""
        key, block.is_mixed = part_key(seq.key(page), block.part), seq.is_mixed
        if self._pool.publish(block, key):
            self._pool.events.append(PartStored(short_key(key)) if block.part else seq.stored(page))
        self.publish_tail(seq, block, page, (page + 1) * PAGE_TOKENS)

    def publish_tail(self, seq: SequenceState, block: Block, page: int, computed: int) -> None:
        # There is no snapshot inside a page, so a recurrent model could not resume there.
        if seq.media and not self._shape.state_pages and (tail := seq.tail(page, computed)):
            block.is_mixed = seq.is_mixed
            self._pool.publish_tail(block, part_key(tail[1], block.part))

    def find_tail(self, key: bytes) -> list[Block] | None:
        """A block for each group, if they all have one."""
        parts = range(len(self._shape.groups))
        found = [block for part in parts if (block := self._pool.find_tail(part_key(key, part)))]
        return found if len(found) == len(parts) else None

    def _run(self, key: PageKeys, part: int, first: int, stop: int) -> list[Block]:
        keys = map(key, range(first, stop))
        return self._pool.find((part_key(each, part) for each in keys) if part else keys)

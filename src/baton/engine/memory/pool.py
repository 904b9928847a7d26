"""The page pool, which hands pages out in blocks and keeps released blocks under their keys.

A block is pinned while anything holds it. After that it is cached if it has a key, and its pages
are free if not. Blocks that no likely hit needs are evicted first, then the least recently used.
A block that a tier has yet to copy is passed over once.

A block in which a media item ends also has a "tail" key, for its tokens up to that point. With it,
another question about the same item needs none of the item's embeddings.
"""

from collections import Counter, OrderedDict
from collections.abc import Iterable
from dataclasses import dataclass

from baton.protocol.cache_events import CacheEvent, Cleared, PartRemoved, Removed
from baton.protocol.pages import short_key
from baton.protocol.workers import PageCounts


@dataclass(eq=False, slots=True)
class Block:
    """Pages that are held, cached and evicted together. See protocol/cache_shape.py."""

    part: int
    pages: list[int]
    holds: int = 1
    key: bytes | None = None  # once it has one, it must not be written again
    tail: bytes | None = None
    was_hit: bool = False
    is_mixed: bool = False  # see `SequenceState.is_mixed`
    is_unsaved: bool = False  # it waits to be written to a tier


class PagePool:
    def __init__(self, total: int) -> None:
        self.total = total
        self.available = total  # the pages that are not pinned
        self.events: list[CacheEvent] = []  # `PrefixCache` adds what is stored; the engine sends
        self._free: list[int] = []
        self._untouched = 0  # pages from here up have never been used, and cost no memory yet
        self._cached: OrderedDict[Block, None] = OrderedDict()
        self._unlikely: OrderedDict[Block, None] = OrderedDict()  # cached too, and evicted first
        self._by_key: dict[bytes, Block] = {}
        self._by_tail: dict[bytes, Block] = {}

    def counts(self) -> PageCounts:
        pinned = self.total - self.available
        return PageCounts(self.total, pinned, self._untouched - len(self._free) - pinned)

    def get(self, key: bytes) -> Block | None:
        return self._by_key.get(key)

    def find(self, keys: Iterable[bytes]) -> list[Block]:
        """The blocks of the longest prefix of `keys` that is here."""
        blocks = []
        for key in keys:
            if (block := self._by_key.get(key)) is None:
                break
            blocks.append(block)
        return blocks

    def find_tail(self, key: bytes) -> Block | None:
        return self._by_tail.get(key)

    def hold(self, blocks: Iterable[Block]) -> None:
        for block in blocks:
            if not block.holds:
                self._unlist(block)
                self.available -= len(block.pages)
            block.holds += 1

    def allocate(self, part: int, width: int) -> Block:
        if width > self.available:
            raise ValueError(f"{width} pages were asked for, and {self.available} are available")
        self.available -= width
        return Block(part, [self._take() for _ in range(width)])

    def release(
        self, blocks: list[Block], *, evict_first: bool = False, unlikely: bool = False
    ) -> None:
        """`unlikely` says that no hit is expected on these blocks, unless they have had one."""
        # In reverse, so that a prefix is evicted later than the pages that follow it.
        for block in blocks if evict_first else reversed(blocks):
            block.holds -= 1
            if block.holds:
                continue
            self.available += len(block.pages)
            if block.key or block.tail:
                queue = self._unlikely if unlikely and not block.was_hit else self._cached
                queue[block] = None
                queue.move_to_end(block, last=not evict_first)
            else:
                self._free += block.pages

    def publish(self, block: Block, key: bytes) -> bool:
        """Caches a finished block. True if the key is new.

        It takes the place of a copy that nothing holds, which would be evicted before the blocks
        that follow this one.
        """
        if former := self._by_key.get(key):
            if former.holds:
                return False
            former.key, block.was_hit = None, former.was_hit
            self.evict(former)
        self._by_key[key], block.key = block, key
        return former is None

    def publish_tail(self, block: Block, key: bytes) -> None:
        if key not in self._by_tail and not block.tail:
            self._by_tail[key], block.tail = block, key

    def evict(self, block: Block) -> None:
        """Frees a cached block."""
        self._unlist(block)
        if block.tail:
            del self._by_tail[block.tail]
        if block.key:
            del self._by_key[block.key]
            self.events.append((PartRemoved if block.part else Removed)(short_key(block.key)))
        block.key = block.tail = None
        self._free += block.pages

    def short_keys(self) -> list[int]:
        return list(map(short_key, self._by_key))

    def forget(self) -> None:
        for block in [*self._by_key.values(), *self._by_tail.values()]:
            block.key = block.tail = None
        self._free += [page for block in (*self._cached, *self._unlikely) for page in block.pages]
        for names in (self._cached, self._unlikely, self._by_key, self._by_tail):
            names.clear()
        self.events.append(Cleared())

    def audit(self, held: Iterable[Block]) -> None:
        """Checks the pool against every hold that its users know of."""
        holds, cached = Counter(held), [*self._cached, *self._unlikely]
        pinned = [page for block in holds for page in block.pages]
        is_counted = all(block.holds == count for block, count in holds.items())
        is_counted &= len(pinned) == self.total - self.available
        assert is_counted, "a block's holds do not match its holders"
        everywhere = [*pinned, *self._free, *(page for block in cached for page in block.pages)]
        assert sorted(everywhere) == list(range(self._untouched)), "a page is lost or listed twice"
        blocks = [*holds, *cached]
        assert {block.key: block for block in blocks if block.key} == self._by_key
        assert {block.tail: block for block in blocks if block.tail} == self._by_tail
        assert all((block.key or block.tail) and not block.holds for block in cached)

    def _unlist(self, block: Block) -> None:
        del (self._cached if block in self._cached else self._unlikely)[block]

    def _take(self) -> int:
        if not self._free:
            if self._untouched < self.total:
                self._untouched += 1
                return self._untouched - 1
            self.evict(self._next_victim())
        return self._free.pop()

    def _next_victim(self) -> Block:
        while (block := next(iter(self._unlikely or self._cached))).is_unsaved:
            block.is_unsaved = False
            self._unlist(block)
            self._cached[block] = None
        return block

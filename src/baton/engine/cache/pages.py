"""The page pool and its prefix cache.

A page is pinned while anything holds it. After that it is cached if it has a key, and free if not.
Cached pages are evicted least recently used first.

A page in which a media item ends also has a "tail" key, for its tokens up to that point. With it,
another question about the same item needs none of the item's embeddings.
"""

from collections import Counter, OrderedDict
from collections.abc import Iterable

from baton.protocol.cache_events import CacheEvent, Cleared, Removed
from baton.protocol.pages import short_key
from baton.protocol.workers import PageCounts


class PagePool:
    def __init__(self, total: int) -> None:
        self.total = total
        self.events: list[CacheEvent] = []  # the manager adds `Stored`; the engine sends them
        self._holds: dict[int, int] = {}
        self._free: list[int] = []
        self._untouched = 0  # pages from here up have never been used, and cost no memory yet
        self._cached: OrderedDict[int, None] = OrderedDict()
        self._by_key: dict[bytes, int] = {}
        self._keys: dict[int, bytes] = {}
        self._by_tail: dict[bytes, int] = {}
        self._tails: dict[int, bytes] = {}

    @property
    def available(self) -> int:
        return self.total - len(self._holds)

    def counts(self) -> PageCounts:
        return PageCounts(self.total, len(self._holds), len(self._cached))

    def find(self, keys: Iterable[bytes]) -> list[int]:
        """The pages of the longest prefix of `keys` that is here."""
        pages = []
        for key in keys:
            if (page := self._by_key.get(key)) is None:
                break
            pages.append(page)
        return pages

    def find_tail(self, key: bytes) -> int | None:
        return self._by_tail.get(key)

    def unpinned(self, pages: Iterable[int]) -> int:
        return sum(page not in self._holds for page in pages)

    def freed_by(self, holds: Counter[int]) -> set[int]:
        """The pages that nothing would pin if these holds were released."""
        return {page for page, count in holds.items() if self._holds[page] == count}

    def hold(self, pages: Iterable[int]) -> None:
        for page in pages:
            self._cached.pop(page, None)
            self._holds[page] = self._holds.get(page, 0) + 1

    def allocate(self, count: int) -> list[int]:
        if count > self.available:
            raise ValueError(f"{count} pages were asked for, and {self.available} are available")
        pages = [self._take() for _ in range(count)]
        self.hold(pages)
        return pages

    def release(self, pages: list[int], *, evict_first: bool = False) -> None:
        # In reverse, so that a prefix is evicted later than the pages that follow it.
        for page in pages if evict_first else reversed(pages):
            self._holds[page] -= 1
            if self._holds[page] == 0:
                del self._holds[page]
                if page in self._keys or page in self._tails:
                    self._cached[page] = None
                    self._cached.move_to_end(page, last=not evict_first)
                else:
                    self._free.append(page)

    def publish(self, page: int, key: bytes) -> bool:
        """Caches a full page, unless its key is cached already. It must not be written again."""
        if is_new := key not in self._by_key:
            self._by_key[key] = page
            self._keys[page] = key
        return is_new

    def publish_tail(self, page: int, key: bytes) -> None:
        if key not in self._by_tail and page not in self._tails:
            self._by_tail[key], self._tails[page] = page, key

    def short_keys(self) -> list[int]:
        return list(map(short_key, self._by_key))

    def forget(self) -> None:
        self._free += self._cached
        for names in (self._cached, self._by_key, self._keys, self._by_tail, self._tails):
            names.clear()
        self.events.append(Cleared())

    def audit(self, held: Iterable[int]) -> None:
        """Checks the pool against every hold that its users know of."""
        assert Counter(held) == self._holds, "a page's holds do not match its holders"
        everywhere = [*self._holds, *self._free, *self._cached]
        assert sorted(everywhere) == list(range(self._untouched)), "a page is lost or listed twice"
        assert {page: key for key, page in self._by_key.items()} == self._keys
        assert {page: key for key, page in self._by_tail.items()} == self._tails
        assert self._cached.keys() == (self._keys.keys() | self._tails.keys()) - self._holds.keys()

    def _take(self) -> int:
        if self._free:
            return self._free.pop()
        if self._untouched < self.total:
            self._untouched += 1
            return self._untouched - 1
        page, _ = self._cached.popitem(last=False)
        if tail := self._tails.pop(page, None):
            del self._by_tail[tail]
        if key := self._keys.pop(page, None):
            del self._by_key[key]
            self.events.append(Removed(short_key(key)))
        return page

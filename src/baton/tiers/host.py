"""The tier in host memory, which belongs to one worker."""

import threading
from collections import OrderedDict
from collections.abc import Sequence

from baton.tiers.tier import Changes
from baton.transfer.arena import Arena


class HostTier:
    """Implements `Tier`. It keeps whole pages, so blocks of any width leave no gaps."""

    def __init__(self, capacity_bytes: int, page_bytes: int) -> None:
        count = capacity_bytes // page_bytes
        self.capacity_bytes, self._page_bytes = count * page_bytes, page_bytes
        self.used_bytes = 0
        self._arena = Arena(count, page_bytes, shared=False)
        self._free = list(range(count))[::-1]
        self._pages: OrderedDict[bytes, list[int]] = OrderedDict()  # least recently used first
        self._changed: dict[bytes, bool] = {}  # whether each key is now stored
        self._lock = threading.Lock()  # keeps a block from being evicted while it is read

    def expect(self, keys: Sequence[bytes]) -> None:
        pass

    def read(self, key: bytes, target: memoryview) -> bool:
        with self._lock:
            if (pages := self._pages.get(key)) is None:
                return False
            self._arena.read_pages(pages, target)
            return True

    def write(self, blocks: Sequence[tuple[bytes, memoryview]]) -> None:
        for key, data in reversed(blocks):
            if key not in self._pages and len(data) <= self.capacity_bytes:
                while self.used_bytes + len(data) > self.capacity_bytes:
                    self.remove([next(iter(self._pages))])
                pages = [self._free.pop() for _ in range(len(data) // self._page_bytes)]
                self._arena.write_pages(pages, data)
                self._pages[key], self._changed[key] = pages, True
                self.used_bytes += len(data)
            self.touch([key])

    def touch(self, keys: Sequence[bytes]) -> None:
        for key in filter(self._pages.__contains__, keys):
            self._pages.move_to_end(key)

    def remove(self, keys: Sequence[bytes]) -> None:
        with self._lock:
            for key in keys:
                pages, self._changed[key] = self._pages.pop(key, []), False
                self._free += pages
                self.used_bytes -= len(pages) * self._page_bytes

    def clear(self) -> None:
        self.remove(list(self._pages))

    def changes(self) -> Changes:
        changed, self._changed = self._changed, {}
        return Changes.of(changed)

    def close(self) -> None:
        self._arena.close()

"""`Index`: heads in memory, arranged so that finding what to evict takes no scan."""

import heapq
from collections import Counter

from baton.store.base import Head, Limits, choose_victim


class Index:
    def __init__(self) -> None:
        self.heads: dict[str, Head] = {}
        self._usage = Counter[str]()  # bytes, by owner
        self._children = Counter[str]()
        self._leased: dict[str, float] = {}
        # For each owner, a heap of the responses that may go, by last use. Entries may be stale.
        self._heaps: dict[str, list[tuple[float, str]]] = {}

    def put(self, head: Head) -> None:
        old, self.heads[head.id] = self.heads.get(head.id), head
        self._usage[head.owner] += head.size - (old.size if old else 0)
        if head.previous and not old:
            self._children[head.previous] += 1
        if head.lease is None:
            self._leased.pop(head.id, None)
        else:
            self._leased[head.id] = head.lease
        self._offer(head)

    def remove(self, id: str) -> None:
        if not (head := self.heads.pop(id, None)):
            return
        self._usage[head.owner] -= head.size
        self._leased.pop(id, None)
        if head.previous:
            self._children[head.previous] -= 1
            if not self._children[head.previous]:
                del self._children[head.previous]
                if parent := self.heads.get(head.previous):
                    self._offer(parent)

    def lapsed(self, now: float) -> list[Head]:
        return [self.heads[id] for id, lease in self._leased.items() if lease <= now]

    def victim(self, head: Head, limits: Limits) -> Head | None:
        old = self.heads.get(head.id)
        growth = head.size - (old.size if old else 0)
        return choose_victim(head, growth, self._usage, self._oldest, limits)

    def unused_since(self, time: float) -> Head | None:
        oldest = map(self._oldest, self._heaps)
        return next((head for head in oldest if head and head.used < time), None)

    def _offer(self, head: Head) -> None:
        if self._may_go(entry := (head.used, head.id)):
            heapq.heappush(heap := self._heaps.setdefault(head.owner, []), entry)
            if len(heap) > 2 * len(self.heads):
                heap[:] = sorted(set(filter(self._may_go, heap)))

    def _oldest(self, owner: str) -> Head | None:
        heap = self._heaps.get(owner, [])
        while heap and not self._may_go(heap[0]):
            heapq.heappop(heap)
        return self.heads[heap[0][1]] if heap else None

    def _may_go(self, entry: tuple[float, str]) -> bool:
        used, id = entry
        head = self.heads.get(id)
        return bool(head and head.used == used and head.lease is None and id not in self._children)

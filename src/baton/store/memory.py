"""A `Store` in one process's memory."""

from collections.abc import Mapping, Sequence

from msgspec.structs import replace

from baton.store.base import EXPIRY_BATCH, Head, Limits
from baton.store.index import Index


class MemoryStore:
    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._index = Index()
        self._parts: dict[str, dict[str, bytes]] = {}

    def contents(self) -> list[tuple[Head, dict[str, bytes]]]:
        return [(head, self._parts[id]) for id, head in self._index.heads.items()]

    async def get(self, id: str) -> Head | None:
        return self._index.heads.get(id)

    async def chain(self, id: str) -> list[Head]:
        heads: list[Head] = []
        while head := self._index.heads.get(heads[-1].previous or "" if heads else id):
            heads.append(head)
        return heads

    async def read(self, parts: Sequence[tuple[str, str]]) -> list[bytes | None]:
        return [self._parts.get(id, {}).get(name) for id, name in parts]

    async def write(
        self, head: Head, parts: Mapping[str, bytes] = {}, *, durable: bool = True
    ) -> Head | None:
        old = self._index.heads.get(head.id)
        if head.revision != (old.revision if old else 0):
            return None
        while victim := self._index.victim(head, self._limits):
            self._remove(victim.id)
        self._index.put(head := replace(head, revision=head.revision + 1))
        self._parts.setdefault(head.id, {}).update(parts)
        return head

    async def delete(self, id: str) -> None:
        self._remove(id)

    async def lapsed(self, now: float) -> list[Head]:
        return self._index.lapsed(now)

    async def expire(self, now: float) -> None:
        for _ in range(EXPIRY_BATCH):
            if not (head := self._index.unused_since(now - self._limits.seconds)):
                break
            self._remove(head.id)

    async def close(self) -> None:
        pass

    def _remove(self, id: str) -> None:
        self._index.remove(id)
        self._parts.pop(id, None)

"""The encoder's side of media: a bounded cache of embeddings, and the leases on them.

An item is encoded once, however many legs ask for it, and its rows can be read as they are filled.
When its last lease ends, a finished item stays cached and an unfinished one is dropped. Its blocks
are reused only once nothing leases them and nothing writes to them.
"""

from collections import OrderedDict
from dataclasses import dataclass, field
from typing import Protocol

from baton.engine.cache.leases import LEASE_SECONDS
from baton.protocol.lease import Extent
from baton.protocol.media import too_many_rows
from baton.protocol.messages import Computing, Dropped, Encode, Encoded, Offered, Refused, Report
from baton.protocol.pages import pages_for, short_key, whole_pages
from baton.protocol.sequence import LegId
from baton.protocol.workers import PageCounts


@dataclass(eq=False)
class Encoding:
    """Asks the worker to fill `blocks`, and to stop once it is no longer `wanted`."""

    key: bytes
    rows: int
    payload: bytes
    isolated: bool
    blocks: list[int] = field(default_factory=list)
    filled: int = 0  # rows
    started: bool = False
    wanted: bool = True
    deadlines: dict[LegId, float] = field(default_factory=dict)  # of its leases


class Outbox(Protocol):
    def append(self, action: Report | Encoding, /) -> None: ...


class EncoderCache:
    def __init__(self, blocks: int, actions: Outbox) -> None:
        self.changed = False  # whether `short_keys` has changed since the engine last sent them
        self._total = blocks
        self._actions = actions
        self._free = list(reversed(range(blocks)))
        self._by_key: OrderedDict[bytes, Encoding] = OrderedDict()  # least recently used first
        self._waiting: dict[Encoding, None] = {}  # for room; bounded by what the frontends admit
        self._writing: set[Encoding] = set()
        self._leases: dict[LegId, Encoding] = {}

    def __contains__(self, leg: LegId) -> bool:
        return leg in self._leases

    @property
    def running(self) -> int:
        return len(self._writing)

    @property
    def waiting(self) -> int:
        return len(self._waiting)

    def legs(self) -> list[LegId]:
        return list(self._leases)

    def short_keys(self) -> list[int]:
        return [short_key(key) for key, item in self._by_key.items() if item.filled == item.rows]

    def counts(self) -> PageCounts:
        cached = sum(len(item.blocks) for item in self._evictable())
        return PageCounts(self._total, self._total - len(self._free) - cached, cached)

    def open(self, command: Encode, now: float) -> None:
        leg, item = command.leg, self._by_key.get(command.key)
        if leg in self._leases:
            return
        if not 0 < pages_for(command.rows) <= self._total:
            self._actions.append(Refused(leg, too_many_rows(command.rows, self._total)))
            return
        if item is None:
            if command.payload is None:
                self._actions.append(Dropped(leg))
                return
            item = Encoding(command.key, command.rows, command.payload, command.isolated)
            self._by_key[item.key], self._waiting[item] = item, None
        self._by_key.move_to_end(item.key)
        self._leases[leg], item.deadlines[leg] = item, now + LEASE_SECONDS
        self._actions.append(Offered(leg))
        if item.filled == item.rows:
            self._actions.append(Encoded(leg, cached=True))
        elif item.started:
            self._actions.append(Computing(leg, 0))
        self._admit()

    def read(self, leg: LegId, first: int, now: float) -> Extent | None:
        """What is ready from block `first` on, or None if the lease has ended. Renews it."""
        if (item := self._leases.get(leg)) is None:
            return None
        item.deadlines[leg] = now + LEASE_SECONDS
        final = item.filled == item.rows
        filled = item.rows if final else whole_pages(item.filled)
        return Extent(item.blocks[first : pages_for(filled)], filled, final)

    def start(self, item: Encoding) -> None:
        item.started = True
        for leg in item.deadlines:
            self._actions.append(Computing(leg, 0))

    def fill(self, item: Encoding, rows: int) -> None:
        item.filled = rows
        if rows == item.rows:
            self.changed = True
            for leg in item.deadlines:
                self._actions.append(Encoded(leg, cached=False))

    def stopped(self, item: Encoding, failure: str | None = None) -> None:
        """The encoder has stopped writing to the item's blocks."""
        if failure:
            for leg in list(item.deadlines):
                self._actions.append(Refused(leg, failure))
                self.end(leg)
        self._writing.remove(item)
        item.payload = b""
        self._free_if_unused(item)

    def end(self, leg: LegId) -> None:
        if item := self._leases.pop(leg, None):
            del item.deadlines[leg]
            self._free_if_unused(item)

    def expire(self, now: float) -> None:
        for leg in [leg for leg, item in self._leases.items() if item.deadlines[leg] <= now]:
            self.end(leg)
            self._actions.append(Dropped(leg))

    def forget(self) -> None:
        """Empties the cache. Leases that are open stay valid."""
        items, self._by_key, self.changed = self._by_key, OrderedDict(), True
        for item in items.values():
            self._free_if_unused(item)

    def audit(self) -> None:
        items = {*self._by_key.values(), *self._writing, *self._leases.values()}
        everywhere = [*self._free, *(block for item in items for block in item.blocks)]
        assert sorted(everywhere) == list(range(self._total)), "a block is lost or listed twice"
        assert all(item.deadlines for item in self._waiting), "an item waits for nobody"

    def _evictable(self) -> list[Encoding]:
        return [i for i in self._by_key.values() if not i.deadlines and i not in self._writing]

    def _free_if_unused(self, item: Encoding) -> None:
        if not item.deadlines:
            is_cached = self._by_key.get(item.key) is item
            if item.filled < item.rows:
                item.wanted = False
                self._waiting.pop(item, None)
                if is_cached:
                    del self._by_key[item.key]
            if item not in self._writing and not (is_cached and item.wanted):
                self._release(item)
        self._admit()

    def _release(self, item: Encoding) -> None:
        self._free += item.blocks
        item.blocks = []

    def _admit(self) -> None:
        while item := next(iter(self._waiting), None):
            if any(item.isolated or other.isolated for other in self._writing):
                return
            needed, evictable = pages_for(item.rows), self._evictable()
            if needed > len(self._free) + sum(len(other.blocks) for other in evictable):
                return
            for other in evictable:
                if len(self._free) >= needed:
                    break
                self._release(self._by_key.pop(other.key))
                self.changed = True
            del self._waiting[item]
            item.blocks = [self._free.pop() for _ in range(needed)]
            self._writing.add(item)
            self._actions.append(item)

"""The prefix index: which workers have which pages, in memory or in a tier.

It holds only hints, from cache events. If an event is missed, the router asks that worker for its
whole list again.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from baton.protocol.cache_events import Cleared, PartRemoved, PartStored, Removed, Stored
from baton.protocol.cache_shape import CacheShape
from baton.protocol.messages import CacheEvents
from baton.protocol.model import PAGE_TOKENS
from baton.protocol.pages import whole_pages
from baton.protocol.tiers import TierName
from baton.router.policy.tier_index import TierIndex
from baton.router.worker_state import Leg, WorkerState

# A prompt that is still being computed is indexed at every 4th page, in the last 8 such places.
_STRIDE, _NOTED = 4, 8

# Pairs of a length in tokens and the bit set of workers with just that many, longest first.
Prefixes = list[tuple[int, int]]


class _Pending(NamedTuple):
    """A prompt that a worker has been asked to compute."""

    leg: Leg
    tokens: tuple[int, ...]

    @property
    def is_pending(self) -> bool:
        return self.leg in self.leg.worker.prompts


@dataclass
class _WorkerCache:
    keys: set[int] = field(default_factory=set)
    awaited: int | None = None  # the number of the next batch; None until a whole list has come


class PrefixIndex:
    def __init__(self) -> None:
        self._holders: dict[int, int] = {}  # by page key, a bit set of the workers that have it
        self._tiers: dict[TierName, TierIndex] = defaultdict(TierIndex)
        self._known: dict[WorkerState, _WorkerCache] = {}
        self._workers: dict[int, WorkerState] = {}  # by bit
        self._pending: dict[int, _Pending] = {}

    def may_have(self, key: int) -> bool:
        """False only if the page is in no worker's memory, and in no tier."""
        return key in self._holders or any(
            key in tier.holders or not tier.tracks(key) for tier in self._tiers.values()
        )

    def add(self, worker: WorkerState) -> None:
        self._known[worker] = _WorkerCache()
        self._workers[worker.bit] = worker

    def remove(self, worker: WorkerState) -> None:
        self._drop(worker, self._known[worker].keys.copy())
        for tier in self._tiers.values():
            tier.remove(worker.bit)
        del self._known[worker], self._workers[worker.bit]
        self._pending = {key: c for key, c in self._pending.items() if c.leg.worker is not worker}

    def is_current(self, worker: WorkerState, next_number: int) -> bool:
        return self._known[worker].awaited == next_number

    def apply(self, worker: WorkerState, batch: CacheEvents) -> bool:
        """Applies a batch of events. False if one was missed, so that a whole list is needed."""
        known = self._known[worker]
        for event in batch.events:
            match event:
                case Stored() | PartStored():
                    self._store(worker, [event.key])
                case Removed() | PartRemoved():
                    self._drop(worker, [event.key])
                case Cleared():
                    self._drop(worker, known.keys.copy())
        if batch.everything is not None:
            self._drop(worker, known.keys.difference(batch.everything))
            self._store(worker, batch.everything)
        for change in batch.tiers:
            self._tiers[change.tier].apply(worker.bit, change)
        is_whole = batch.everything is not None or known.awaited == batch.number
        was_whole, known.awaited = known.awaited is not None, batch.number + 1 if is_whole else None
        return is_whole or not was_whole

    def find(self, keys: list[int], shape: CacheShape | None = None) -> Prefixes:
        """The prefixes that workers have in memory.

        With a `shape`, a prefix counts only as far as a sequence could resume from it.
        """
        chains = _chains(self._holders, keys)
        if shape is None or shape.is_plain:
            return chains
        return self._resumable(chains, keys, shape, lambda key: self._holders.get(key, 0))

    def find_in_tiers(self, keys: list[int], shape: CacheShape) -> dict[TierName, Prefixes]:
        """As `find`, for each kind of tier that has some of these pages."""
        found = {name: self._find_in(tier, keys, shape) for name, tier in self._tiers.items()}
        return {name: prefixes for name, prefixes in found.items() if prefixes}

    def _find_in(self, tier: TierIndex, keys: list[int], shape: CacheShape) -> Prefixes:
        pages = [page for page, key in enumerate(keys) if tier.tracks(key)]
        chains = [
            ((pages[tokens // PAGE_TOKENS - 1] + 1) * PAGE_TOKENS, bits)
            for tokens, bits in _chains(tier.holders, [keys[page] for page in pages])
        ]
        if shape.is_plain:
            return chains
        # Within a chain, a block outside the sample is taken to be there.
        unknown = -1 if shape.has_full_attention else 0
        return self._resumable(
            chains,
            keys,
            shape,
            lambda key: tier.holders.get(key, 0 if tier.tracks(key) else unknown),
        )

    def _resumable(
        self, chains: Prefixes, keys: list[int], shape: CacheShape, holders: Callable[[int], int]
    ) -> Prefixes:
        """Cuts each worker's chain back to where it has the windows and the snapshot too."""

        def has(bit: int, part: int, page: int) -> bool:
            return bool(holders(keys[page] ^ part) & bit)

        found = defaultdict[int, int](int)
        for tokens, bits in chains if shape.has_full_attention else [(len(keys) * PAGE_TOKENS, -1)]:
            for worker in self.workers(bits):
                if pages := shape.resume_page(partial(has, worker.bit), tokens // PAGE_TOKENS):
                    found[pages * PAGE_TOKENS] |= worker.bit
        return sorted(found.items(), reverse=True)

    def workers(self, bits: int) -> list[WorkerState]:
        if bits in self._workers:
            return [self._workers[bits]]
        return [worker for bit, worker in self._workers.items() if bit & bits]

    def expect(self, keys: list[int], tokens: tuple[int, ...], leg: Leg) -> None:
        """Notes that the leg will compute these tokens. `keys` are those of their first pages."""
        noted = keys[_STRIDE - 1 :: _STRIDE][-_NOTED:]
        self._pending.update(dict.fromkeys(noted, _Pending(leg, tokens)))

    def find_pending(
        self, keys: list[int], tokens: tuple[int, ...]
    ) -> tuple[int, WorkerState | None]:
        """Returns the length of a prefix that a worker is about to compute, and that worker."""
        for page in reversed(range(_STRIDE - 1, len(keys), _STRIDE)):
            if (pending := self._pending.get(keys[page])) and pending.is_pending:
                shared = (page + 1) * PAGE_TOKENS
                while shared + PAGE_TOKENS <= len(tokens) and (
                    tokens[shared : shared + PAGE_TOKENS]
                    == pending.tokens[shared : shared + PAGE_TOKENS]
                ):
                    shared += PAGE_TOKENS
                worker = pending.leg.worker
                if worker.shape.state_pages and shared < whole_pages(len(pending.tokens) - 1):
                    shared -= shared % worker.shape.snapshot_interval
                return shared, worker
        return 0, None

    def prune(self) -> None:
        self._pending = {
            key: pending for key, pending in self._pending.items() if pending.is_pending
        }

    def _store(self, worker: WorkerState, keys: Iterable[int]) -> None:
        for key in keys:
            self._known[worker].keys.add(key)
            self._holders[key] = self._holders.get(key, 0) | worker.bit

    def _drop(self, worker: WorkerState, keys: Iterable[int]) -> None:
        for key in keys:
            self._known[worker].keys.discard(key)
            if holders := self._holders.pop(key, 0) & ~worker.bit:
                self._holders[key] = holders


def _chains(holders: dict[int, int], keys: list[int]) -> Prefixes:
    """The unbroken runs of pages from the start."""
    found, left, pages = [], -1, 0
    for key in keys:
        if (bits := holders.get(key, 0) & left) != left and pages:
            found.append((pages * PAGE_TOKENS, left & ~bits))
        if not (left := bits):
            break
        pages += 1
    if left and pages:
        found.append((pages * PAGE_TOKENS, left))
    return found[::-1]

"""Which workers have which prefixes. It holds only hints, and a worker can give them all again."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from baton.protocol.cache_events import Cleared, Removed, Stored
from baton.protocol.messages import CacheEvents
from baton.protocol.model import PAGE_TOKENS
from baton.router.worker_state import Leg, WorkerState

# A prompt that is still being computed is noted at every so many pages, in so many places.
_STRIDE, _NOTED = 4, 8


class _Coming(NamedTuple):
    leg: Leg
    tokens: tuple[int, ...]

    @property
    def is_due(self) -> bool:
        return self.leg in self.leg.worker.prompts


@dataclass
class _Known:
    keys: set[int] = field(default_factory=set)
    awaited: int | None = None  # the number of its next batch; None until it has told all


class PrefixIndex:
    def __init__(self) -> None:
        self._holders: dict[int, int] = {}  # by key, the sum of their `bit`s
        self._known: dict[WorkerState, _Known] = {}
        self._workers: dict[int, WorkerState] = {}  # by bit
        self._coming: dict[int, _Coming] = {}

    def __contains__(self, key: int) -> bool:
        return key in self._holders

    def add(self, worker: WorkerState) -> None:
        self._known[worker] = _Known()
        self._workers[worker.bit] = worker

    def remove(self, worker: WorkerState) -> None:
        self._drop(worker, self._known[worker].keys.copy())
        del self._known[worker], self._workers[worker.bit]
        self._coming = {key: c for key, c in self._coming.items() if c.leg.worker is not worker}

    def is_current(self, worker: WorkerState, next_number: int) -> bool:
        return self._known[worker].awaited == next_number

    def apply(self, worker: WorkerState, batch: CacheEvents) -> bool:
        """False if a batch was missed. Until the worker tells all, its hints may be stale."""
        known = self._known[worker]
        for event in batch.events:
            match event:
                case Stored():
                    self._keep(worker, [event.key])
                case Removed():
                    self._drop(worker, [event.key])
                case Cleared():
                    self._drop(worker, known.keys.copy())
        if batch.everything is not None:
            self._drop(worker, known.keys.difference(batch.everything))
            self._keep(worker, batch.everything)
        is_whole = batch.everything is not None or known.awaited == batch.number
        was_whole, known.awaited = known.awaited is not None, batch.number + 1 if is_whole else None
        return is_whole or not was_whole

    def find(self, keys: list[int]) -> list[tuple[int, int]]:
        """Longest first: how many tokens of the prefix, and the bits of those with just so many."""
        found, left, pages = [], -1, 0
        for key in keys:
            if (holders := self._holders.get(key, 0) & left) != left and pages:
                found.append((pages * PAGE_TOKENS, left & ~holders))
            if not (left := holders):
                break
            pages += 1
        if left and pages:
            found.append((pages * PAGE_TOKENS, left))
        return found[::-1]

    def workers(self, bits: int) -> list[WorkerState]:
        if bits.bit_count() == 1:
            return [self._workers[bits]]
        return [worker for bit, worker in self._workers.items() if bit & bits]

    def expect(self, keys: list[int], tokens: tuple[int, ...], leg: Leg) -> None:
        """Notes that the leg will compute these tokens, whose pages begin with `keys`."""
        noted = keys[_STRIDE - 1 :: _STRIDE][-_NOTED:]
        self._coming.update(dict.fromkeys(noted, _Coming(leg, tokens)))

    def find_coming(
        self, keys: list[int], tokens: tuple[int, ...]
    ) -> tuple[int, WorkerState | None]:
        """How much of a prefix some worker has been asked to compute, and has not yet."""
        for page in reversed(range(_STRIDE - 1, len(keys), _STRIDE)):
            if (coming := self._coming.get(keys[page])) and coming.is_due:
                shared = (page + 1) * PAGE_TOKENS
                while shared + PAGE_TOKENS <= len(tokens) and (
                    tokens[shared : shared + PAGE_TOKENS]
                    == coming.tokens[shared : shared + PAGE_TOKENS]
                ):
                    shared += PAGE_TOKENS
                return shared, coming.leg.worker
        return 0, None

    def tidy(self) -> None:
        self._coming = {key: coming for key, coming in self._coming.items() if coming.is_due}

    def _keep(self, worker: WorkerState, keys: Iterable[int]) -> None:
        for key in keys:
            self._known[worker].keys.add(key)
            self._holders[key] = self._holders.get(key, 0) | worker.bit

    def _drop(self, worker: WorkerState, keys: Iterable[int]) -> None:
        for key in keys:
            self._known[worker].keys.discard(key)
            if holders := self._holders.pop(key, 0) & ~worker.bit:
                self._holders[key] = holders

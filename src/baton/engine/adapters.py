"""A worker's LoRA adapters: which one is in each slot, and which sequences wait for theirs.

An adapter is derived state, like KV. A worker that lacks one fetches it, a piece at a time, from
the frontend of a sequence that names it.

- A sequence reaches the scheduler only once its adapter is loaded. It then keeps that slot until
  it ends, so the scheduler need not know of adapters, and no step in flight loses one.
- Adapters get slots in the order in which they were asked for. Each takes an empty slot, or else
  the least recently used of those that no sequence has.
- While an adapter waits for a slot, only so many later sequences may join the loaded ones. So some
  slot is sure to fall idle.
"""

from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Protocol

from baton.engine.state import SequenceState
from baton.protocol.messages import AdapterPiece, NeedAdapter

_MOST_OVERTAKING = 16  # sequences


class SlotStatus(Enum):
    FETCHING = auto()
    LOADING = auto()  # the worker is carrying out its `LoadAdapter`
    LOADED = auto()


@dataclass(eq=False)
class LoadAdapter:
    """Asks the worker to check and load an adapter, and then to call `Engine.adapter_loaded`."""

    slot: int
    digest: str
    pieces: list[bytes]


@dataclass(eq=False)
class _Slot:
    number: int
    status: SlotStatus = SlotStatus.FETCHING
    pieces: list[bytes] = field(default_factory=list)  # what has been fetched so far
    size: int = 0  # of those
    asker: SequenceState | None = None  # whose frontend owes the next piece
    users: int = 0  # sequences that the scheduler has


@dataclass(eq=False)
class _Line:
    """The sequences that wait for one adapter, oldest first."""

    since: int  # how many sequences had been given a slot when it formed
    seqs: dict[SequenceState, None] = field(default_factory=dict)


class Outbox(Protocol):
    def append(self, action: NeedAdapter | LoadAdapter, /) -> None: ...


class AdapterSlots:
    """Call `take_ready` after any of the methods that change it."""

    def __init__(self, count: int, actions: Outbox) -> None:
        self._actions = actions
        self._empty = list(reversed(range(count)))
        self._slots: dict[str, _Slot] = {}  # by digest, least recently used first
        self._lines: dict[str, _Line] = {}  # by digest, oldest first
        self._started = 0  # sequences that have been given a slot

    @property
    def digests(self) -> tuple[str, ...]:
        return tuple(sorted(self._slots))

    @property
    def is_full(self) -> bool:
        """Whether another adapter would have to wait for sequences to end."""
        return not (self._empty or any(map(self._is_idle, self._slots)))

    def waiting(self) -> list[SequenceState]:
        return [seq for line in self._lines.values() for seq in line.seqs]

    def add(self, seq: SequenceState) -> None:
        self._lines.setdefault(seq.scope.adapter, _Line(self._started)).seqs[seq] = None

    def remove(self, seq: SequenceState) -> None:
        digest = seq.scope.adapter
        if seq.adapter_slot >= 0:
            slot = self._slots[digest] = self._slots.pop(digest)
            slot.users -= 1
            return
        del self._lines[digest].seqs[seq]
        if not self._lines[digest].seqs:
            del self._lines[digest]
            if digest in self._slots and self._slots[digest].status is SlotStatus.FETCHING:
                self._clear(digest)

    def receive(self, piece: AdapterPiece) -> None:
        """Ignores a piece that it has had already, through another sequence."""
        slot = self._slots.get(piece.digest)
        if slot and slot.status is SlotStatus.FETCHING and piece.offset == slot.size:
            slot.pieces.append(piece.data)
            slot.size, slot.asker = slot.size + len(piece.data), None
            if piece.is_last:
                self._actions.append(LoadAdapter(slot.number, piece.digest, slot.pieces))
                slot.status, slot.pieces = SlotStatus.LOADING, []

    def loaded(self, digest: str) -> None:
        self._slots[digest].status = SlotStatus.LOADED

    def failed(self, digest: str) -> list[SequenceState]:
        """Returns the sequences that wait for the adapter. The caller must `remove` them."""
        self._clear(digest)
        return list(self._lines[digest].seqs) if digest in self._lines else []

    def take_ready(self) -> list[SequenceState]:
        """Moves each line on, and returns the sequences that the scheduler may now have."""
        ready: list[SequenceState] = []
        is_overdue = False  # an earlier line has waited long enough for a slot
        is_full = False
        for digest, line in list(self._lines.items()):
            slot = self._slots.get(digest) or (None if is_full else self._claim(digest))
            if slot is None:
                is_full = True
                is_overdue |= self._started - line.since >= _MOST_OVERTAKING
            elif slot.status is SlotStatus.FETCHING and slot.asker not in line.seqs:
                slot.asker = next(iter(line.seqs))
                self._actions.append(NeedAdapter(slot.asker.leg, slot.size))
            elif slot.status is SlotStatus.LOADED and not is_overdue:
                del self._lines[digest]
                slot.users += len(line.seqs)
                self._started += len(line.seqs)
                for seq in line.seqs:
                    seq.adapter_slot = slot.number
                ready += line.seqs
        return ready

    def audit(self, scheduled: list[SequenceState]) -> None:
        for digest, slot in self._slots.items():
            users = [seq for seq in scheduled if seq.scope.adapter == digest]
            assert len(users) == slot.users
            assert all(seq.adapter_slot == slot.number for seq in users)
            assert slot.status is SlotStatus.LOADED or not users
        assert all(seq.scope.adapter in self._slots for seq in scheduled if seq.scope.adapter)
        numbers = sorted([*self._empty, *(slot.number for slot in self._slots.values())])
        assert numbers == list(range(len(numbers)))

    def _claim(self, digest: str) -> _Slot | None:
        if not self._empty and (idle := self._victim()):
            self._clear(idle)
        if self._empty:
            self._slots[digest] = _Slot(self._empty.pop())
        return self._slots.get(digest)

    def _victim(self) -> str | None:
        """The least recently used idle adapter. It spares one that is waited for, if it can."""
        idle = list(filter(self._is_idle, self._slots))
        return min(idle, key=self._lines.__contains__, default=None)

    def _is_idle(self, digest: str) -> bool:
        slot = self._slots[digest]
        return slot.status is SlotStatus.LOADED and not slot.users

    def _clear(self, digest: str) -> None:
        self._empty.append(self._slots.pop(digest).number)

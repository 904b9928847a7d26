"""What the engine knows of one tier: its keys, its speed, and what is yet to be written to it.

- The keys are hints, which the worker supplies. A wrong one costs a failed read.
- A write pins nothing. A cached block is never overwritten while it keeps its key, so a copy of it
  is good if the block still has that key afterwards.
- From a cache reset until the worker has emptied a tier, nothing is read from it or written to it.
"""

from collections import OrderedDict
from collections.abc import Iterable

from baton.engine.cache.tier_actions import ClearTier, TierRead, TierWrite
from baton.engine.memory.pool import Block, PagePool
from baton.protocol.pages import short_key
from baton.protocol.tiers import TierChange, TierName

# A tier's speed until it has been measured. It is on the high side, since a tier that is never read
# is never measured, and it counts for as much as a timing of `_GUESS_BYTES`.
_BYTES_PER_SECOND: dict[TierName, float] = {"host": 25e9, "disk": 3e9}
_GUESS_BYTES = 16e6
# Timings fade with each newer one, and with time, so that a tier that was slow is tried again.
_KEPT_PER_TIMING = 0.9
_HALF_LIFE_SECONDS = 15.0
# After a late read, a tier is taken to be this many times slower than computing.
_LATE_PENALTY = 4
# A read is late once computing would have been done, but it is always given this long.
_LEAST_READ_SECONDS = 0.5
_STALL_SECONDS = 5.0  # it is late too if the tier has delivered nothing for this long
# With this many late reads that the worker has not ended, no more are started.
_MAX_STUCK_READS = 4
# One write's blocks, whose copy takes memory. A larger block goes alone.
_WRITE_BYTES = 32 << 20
_WRITE_BLOCKS = 64
_GATHERED_BLOCKS = 20  # a write has a fixed cost, so blocks that can wait gather to this many
# Keys that wait to be written, or to be marked as used. Beyond this the oldest are forgotten.
_MAX_QUEUED = 1 << 16
_MAX_USED = 1024  # in one write


class ReadSpeed:
    def __init__(self, bytes_per_second: float) -> None:
        self._guess_seconds = _GUESS_BYTES / bytes_per_second
        self._bytes = self._seconds = 0.0
        self._now: float | None = None

    def seconds_for(self, size: float) -> float:
        return size * (self._guess_seconds + self._seconds) / (_GUESS_BYTES + self._bytes)

    def timed(self, size: int, seconds: float) -> None:
        self._bytes = _KEPT_PER_TIMING * self._bytes + size
        self._seconds = _KEPT_PER_TIMING * self._seconds + seconds

    def was_late(self, size: int, computing_seconds: float) -> None:
        self._bytes, self._seconds = 0, _LATE_PENALTY * computing_seconds * _GUESS_BYTES / size

    def age(self, now: float) -> None:
        if self._now is not None:
            kept = 0.5 ** (max(0.0, now - self._now) / _HALF_LIFE_SECONDS)
            self._bytes, self._seconds = kept * self._bytes, kept * self._seconds
        self._now = now


class Tier:
    def __init__(self, name: TierName, pool: PagePool, page_bytes: int) -> None:
        self.name = name
        self.speed = ReadSpeed(_BYTES_PER_SECOND[name])
        self.keys: set[int] = set()
        self.changes: list[TierChange] = []  # that the routers have not been sent
        self.reads: dict[TierRead, None] = {}  # that the worker has not ended, wanted or not
        self.read_tokens = self.failed_reads = self.written_blocks = 0
        self._pool, self._page_bytes = pool, page_bytes
        self._stuck = 0
        self._quiet_since: float | None = None  # while a read that is not yet late waits for data
        self._unwritten: OrderedDict[bytes, None] = OrderedDict()
        self._used: OrderedDict[bytes, None] = OrderedDict()
        self._is_urgent = False  # some of `_unwritten` cannot wait
        self._write: TierWrite | None = None
        self._write_is_void = False  # it began before a cache reset
        self._clears = 0  # that the worker has not finished

    def __contains__(self, key: bytes) -> bool:
        return short_key(key) in self.keys

    def change(self, stored: Iterable[int], removed: Iterable[int]) -> None:
        if self._clears:
            return
        gone = self.keys.intersection(removed)
        self.keys -= gone
        new = set(stored) - self.keys
        self.keys |= new
        if new or gone:
            self.changes.append(TierChange(self.name, list(new), list(gone)))

    def report_all_keys(self) -> None:
        self.changes = [TierChange(self.name, list(self.keys), is_whole=True)]

    def forget_keys(self) -> None:
        self.keys.clear()
        self.report_all_keys()

    def clear(self) -> ClearTier:
        self._clears += 1
        self._write_is_void = True
        self._unwritten.clear()
        self._used.clear()
        self.forget_keys()
        return ClearTier(self.name)

    def cleared(self) -> None:
        self._clears -= 1

    # Reading

    @property
    def is_readable(self) -> bool:
        return bool(self.keys) and self._stuck < _MAX_STUCK_READS

    def delivered(self, pages: int, seconds: float) -> None:
        self.speed.timed(pages * self._page_bytes, seconds)
        self._quiet_since = None

    def find_late(self, now: float) -> list[TierRead]:
        """The reads that have just become late. One that is filling its pages is left to finish."""
        self.speed.age(now)
        due = [read for read in self.reads if not read.is_late]
        if not due or self._quiet_since is None:
            self._quiet_since = now if due else None
        has_stalled = self._quiet_since is not None and now - self._quiet_since >= _STALL_SECONDS
        # Reads share the tier as their prompts would share the steps.
        allowed = max(_LEAST_READ_SECONDS, sum(read.worth for read in due))
        late = []
        for read in due:
            if read.deadline is None:
                read.deadline = now + allowed
            elif (has_stalled or read.deadline <= now) and not read.is_filling:
                read.is_late = True
                late.append(read)
                self.speed.was_late(len(read.pages) * self._page_bytes, read.worth)
        self._stuck += len(late)
        return late

    def read_failed(self, read: TierRead) -> None:
        read.seq.failed_tiers |= {self.name}
        self.failed_reads += 1

    def read_ended(self, read: TierRead) -> None:
        del self.reads[read]
        self._stuck -= read.is_late
        if not read.is_late:
            self._quiet_since = None

    # Writing

    def save(self, keys: list[bytes], *, can_wait: bool = False) -> None:
        """Queues the blocks that it lacks. They are written if they are still cached by then."""
        _enqueue(self._unwritten, lacking := [key for key in keys if key not in self])
        for block in filter(None, map(self._pool.get, lacking)):
            block.is_unsaved = True
        self._is_urgent |= bool(self._unwritten) and not can_wait

    def mark_used(self, keys: list[bytes]) -> None:
        """In reverse, so that a prefix is evicted later than the pages that follow it."""
        for key in keys:
            self._used.pop(key, None)
        _enqueue(self._used, reversed(keys))

    def next_write(self) -> TierWrite | None:
        is_due = self._is_urgent or self._used or len(self._unwritten) >= _GATHERED_BLOCKS
        if self._write or self._clears or not is_due:
            return None
        keys, blocks, size = list[bytes](), list[Block](), 0
        while self._unwritten and size < _WRITE_BYTES and len(keys) < _WRITE_BLOCKS:
            key, _ = self._unwritten.popitem(last=False)
            if key not in self and (block := self._pool.get(key)) and not block.is_mixed:
                keys.append(key)
                blocks.append(block)
                size += len(block.pages) * self._page_bytes
        self._is_urgent &= bool(self._unwritten)
        # Marks wait for the writes, which would otherwise count as more recent. So many may not.
        count = len(self._used) - (_MAX_USED if self._unwritten else 0)
        used = [self._used.popitem(last=False)[0] for _ in range(min(count, _MAX_USED))]
        if keys or used:
            self._write, self._write_is_void = TierWrite(self.name, keys, blocks, used), False
        return self._write

    def confirm(self, write: TierWrite) -> list[bool]:
        is_current = write is self._write and not self._write_is_void
        pairs = zip(write.keys, write.blocks, strict=True)
        return [is_current and block.key == key for key, block in pairs]

    def write_ended(self, write: TierWrite) -> None:
        assert write is self._write
        self._write = None
        for block in write.blocks:
            block.is_unsaved = False
        self.written_blocks += sum(key in self for key in write.keys)


def _enqueue(queue: OrderedDict[bytes, None], keys: Iterable[bytes]) -> None:
    queue.update(dict.fromkeys(keys))
    while len(queue) > _MAX_QUEUED:
        queue.popitem(last=False)

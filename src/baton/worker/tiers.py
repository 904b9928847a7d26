"""Carries out the engine's work on the KV tiers, on threads that a hung disk may keep for ever.

- A tier's calls never hold the worker's lock, and never touch the page pool. Each thread copies
  between the pool and a buffer of its own.
- A tier has a few threads that read, and one that does all else, in order.
- A tier's error is logged once, and fails only the read or write that met it.
"""

import contextlib
import logging
import queue
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from baton.engine.cache.tier_actions import ClearTier, TierRead, TierWrite
from baton.engine.engine import Engine
from baton.engine.memory.pool import Block
from baton.protocol.cache_shape import CacheShape
from baton.protocol.pages import short_key
from baton.protocol.tiers import TierName, TierStatus
from baton.protocol.workers import Load, WorkerSpec
from baton.tiers.disk import DiskTier
from baton.tiers.host import HostTier
from baton.tiers.namespace import namespace
from baton.tiers.tier import READERS, Tier, buffer_pages
from baton.transfer.arena import Arena
from baton.transfer.threads import ThreadGroup
from baton.worker.load import Loaded

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.25  # how soon a worker learns what the others have written
_RETRY_SECONDS = 1.0
_SLOW_SECONDS = 5.0
_TOUCHED_BYTES = 128 << 20  # of the pool, at the start
_CLOSE_SECONDS = 2.0
_CLEAR_SECONDS = 10.0  # a reset that takes longer is reported as failed, though it goes on

Changing = Callable[[], AbstractContextManager[Engine]]
Guard = Callable[[], AbstractContextManager[None]]


class _Remove(NamedTuple):
    keys: list[bytes]


class _Waiter(NamedTuple):
    """Waits for a tier to be emptied."""

    answer: Callable[[str], None]  # takes the problem, or "" if there is none
    deadline: float


class _Batch(NamedTuple):
    """Blocks that lie one after another in a buffer."""

    numbers: range  # of the blocks, in their read or write
    pages: list[list[int]]  # each one's, in the pool
    places: list[memoryview]  # each one's, in the buffer


class _Warnings:
    """Logs each problem once, whichever threads meet it."""

    def __init__(self, where: str | None) -> None:
        self._where, self._logged = where, dict[str, object]()

    def __call__(self, problem: str) -> None:
        if self._logged.setdefault(problem, mine := object()) is mine:
            log.warning("the KV cache in %s: %s. Answers are not affected.", self._where, problem)


def tier_names(spec: WorkerSpec, loaded: Loaded) -> list[TierName]:
    """The worker's tiers, fastest first."""
    wanted: dict[TierName, object] = {"host": spec.kv_host_bytes, "disk": spec.kv_cache_dir}
    has_kv = loaded.backend and loaded.fingerprint.config.causal
    return [name for name in wanted if wanted[name] and has_kv]


class Tiers:
    """A worker's tiers. Call its methods with the worker's lock held, except `close`."""

    def __init__(self, spec: WorkerSpec, loaded: Loaded, changing: Changing, guard: Guard) -> None:
        names = tier_names(spec, loaded)
        self._runners = {name: _Runner(name, spec, loaded, changing) for name in names}
        self._threads, self._guard = ThreadGroup(), guard
        if self.has_disk:
            # After a restart the first requests are reads, whose time would go on page faults.
            pages = _TOUCHED_BYTES // CacheShape(loaded.fingerprint.config).page_bytes
            loaded.store.expect(list(range(min(pages, loaded.pages))))

    def run(self) -> None:
        def guarded(loop: Callable[[], None]) -> None:
            with self._guard():
                loop()

        for name, runner in self._runners.items():
            self._threads.start(f"baton-{name}-write", guarded, runner.write_loop)
            for _ in range(READERS):
                self._threads.start(f"baton-{name}-read", guarded, runner.read_loop)

    def start(self, work: TierRead | TierWrite | ClearTier) -> None:
        self._runners[work.tier].start(work)

    @property
    def has_disk(self) -> bool:
        return "disk" in self._runners

    def after_clearing(self, answer: Callable[[str], None], now: float) -> None:
        """Answers with "" once the disk has been emptied, or else with the reason why not."""
        if (disk := self._runners["disk"]).clears:
            disk.waiters.append(_Waiter(answer, now + _CLEAR_SECONDS))
        else:
            answer("")

    def with_sizes(self, load: Load) -> Load:
        """Adds the figures that the engine does not have."""
        tiers = tuple(self._runners[status.name].complete(status) for status in load.tiers)
        return replace(load, tiers=tiers) if tiers else load

    def tick(self, now: float) -> None:
        for runner in self._runners.values():
            if now - min([now, *runner.calling_since.copy().values()]) > _SLOW_SECONDS:
                runner.warn(f"it has not answered for {_SLOW_SECONDS:.0f} s")
            while runner.waiters and runner.waiters[0].deadline < now:
                late = f"its disk tier is not empty after {_CLEAR_SECONDS:g} s; try again"
                runner.waiters.pop(0).answer(late)

    def close(self) -> None:
        """Gives the blocks that are not yet written a moment more."""
        for runner in self._runners.values():
            runner.finish()
        self._threads.join(_CLOSE_SECONDS)
        for runner in self._runners.values():
            runner.stopped.set()


class _Runner:
    """One tier, and the loops of its threads."""

    def __init__(
        self, name: TierName, spec: WorkerSpec, loaded: Loaded, changing: Changing
    ) -> None:
        self.clears = 0  # that have not ended
        self.waiters: list[_Waiter] = []  # oldest first
        self.calling_since: dict[int, float] = {}  # by thread
        self._name, self._pool, self._changing = name, loaded.store, changing
        self.warn = _Warnings(spec.kv_cache_dir if name == "disk" else "host memory")
        self._read_bytes = self._written_bytes = self._failures = 0
        self.stopped = threading.Event()
        # The engine bounds these: a read for each sequence, and one write.
        self._reads: queue.SimpleQueue[TierRead | None] = queue.SimpleQueue()
        self._writes: queue.SimpleQueue[TierWrite | ClearTier | _Remove | None] = (
            queue.SimpleQueue()
        )
        shape = CacheShape(loaded.fingerprint.config)
        self._page_bytes, pages = shape.page_bytes, buffer_pages(shape)
        buffers = Arena(READERS + 1, pages * shape.page_bytes, shared=False)
        self._pool.pin(buffers.memory)
        self._buffers = [buffers.block(number) for number in range(READERS + 1)]
        self.tier: Tier
        if name == "host":
            self.tier = HostTier(spec.kv_host_bytes, shape.page_bytes)
        else:
            ours = namespace(loaded.fingerprint, loaded.arithmetic)
            self.tier = DiskTier(
                Path(spec.kv_cache_dir or ""), spec.kv_cache_bytes, ours, self.warn
            )

    def start(self, work: TierRead | TierWrite | ClearTier) -> None:
        if isinstance(work, TierRead):
            self._reads.put(work)
        else:
            self.clears += isinstance(work, ClearTier)
            self._writes.put(work)

    def complete(self, status: TierStatus) -> TierStatus:
        return replace(
            status,
            capacity_bytes=self.tier.capacity_bytes,
            used_bytes=self.tier.used_bytes,
            read_bytes=self._read_bytes,
            written_bytes=self._written_bytes,
            failures=self._failures,
        )

    def finish(self) -> None:
        """The threads end once they have no work."""
        self._writes.put(None)
        for _ in range(READERS):
            self._reads.put(None)

    def read_loop(self) -> None:
        buffer = self._buffers.pop()
        while read := self._reads.get():
            self._read(read, buffer)
            with self._changing() as engine:
                engine.fetch_ended(read)

    def write_loop(self) -> None:
        buffer = self._buffers.pop()
        self._report_changes()
        is_finishing = False
        while not (self.stopped.is_set() or (is_finishing and self._writes.empty())):
            try:
                work = self._writes.get(timeout=_POLL_SECONDS)
            except queue.Empty:
                self._report_changes()
                continue
            match work:
                case None:
                    is_finishing = True
                case TierWrite():
                    self._write(work, buffer)
                case ClearTier():
                    self._clear()
                case _Remove():
                    with self._calling():
                        self.tier.remove(work.keys)
        self.tier.close()

    def _read(self, read: TierRead, buffer: memoryview) -> None:
        filled = expected = 0
        for batch in self._batches(read.blocks, buffer):
            start, pages, count = time.perf_counter(), list[int](), 0
            with self._calling():
                # The disk works on the next batch while this one is checked and copied.
                ahead = batch.numbers.stop + len(batch.numbers)
                self.tier.expect(read.keys[expected:ahead])
                expected = max(expected, ahead)
                for number, own, place in zip(*batch, strict=True):
                    if not self.tier.read(read.keys[number], place):
                        break
                    pages, count = pages + own, count + 1
            if count:
                with self._changing() as engine:
                    if self.stopped.is_set() or not engine.may_fill(read):
                        return
                self._pool.write_pages(pages, buffer[: len(pages) * self._page_bytes])
                filled += len(pages)
                with self._changing() as engine:
                    engine.fetched(read, filled, time.perf_counter() - start)
                    self._read_bytes += len(pages) * self._page_bytes
            if count < len(batch.numbers):
                # The rest may be as bad. It is computed now, and so will be written afresh.
                self._writes.put(_Remove(read.keys[batch.numbers[count] :]))
                return

    def _write(self, write: TierWrite, buffer: memoryview) -> None:
        for batch in self._batches(write.blocks, buffer):
            if self.stopped.is_set():  # the back end may be gone
                return
            pages = [page for own in batch.pages for page in own]
            self._pool.read_pages(pages, buffer[: len(pages) * self._page_bytes])
            with self._changing() as engine:
                intact = engine.confirm_write(write)
            places = zip(batch.numbers, batch.places, strict=True)
            blocks = [(write.keys[number], place) for number, place in places if intact[number]]
            with self._calling(pause=_RETRY_SECONDS):
                self.tier.write(blocks)
                self._written_bytes += sum(len(place) for _, place in blocks)
        if write.used:
            with self._calling():
                self.tier.touch(write.used)
        self._report_changes()
        with self._changing() as engine:
            engine.write_ended(write)

    def _clear(self) -> None:
        """The engine leaves the tier alone until this succeeds."""
        is_cleared = False
        while not is_cleared:
            with self._calling(pause=_RETRY_SECONDS):
                try:
                    self.tier.clear()
                except OSError as error:
                    with self._changing():
                        self._answer(f"its disk tier could not be emptied: {error}")
                    raise
                is_cleared = True
            if self.stopped.is_set():
                return
        with self._changing() as engine:
            engine.tier_cleared(self._name)
            self.clears -= 1
            if not self.clears:
                self._answer("")

    def _answer(self, problem: str) -> None:
        while self.waiters:
            self.waiters.pop().answer(problem)

    def _report_changes(self) -> None:
        while not self.stopped.is_set():
            changes = None
            with self._calling():
                changes = self.tier.changes()
            if changes and (changes.stored or changes.removed or changes.cleared):
                stored, removed = (list(map(short_key, keys)) for keys in changes[:2])
                with self._changing() as engine:
                    engine.tier_changed(self._name, stored, removed, is_whole=changes.cleared)
            if not (changes and changes.has_more):
                return

    def _batches(self, blocks: Sequence[Block], buffer: memoryview) -> Iterator[_Batch]:
        first = 0
        while first < len(blocks):
            pages, places, rest = list[list[int]](), list[memoryview](), buffer
            for number in range(first, len(blocks)):
                if (size := len(blocks[number].pages) * self._page_bytes) > len(rest):
                    break
                pages.append(list(blocks[number].pages))
                places.append(rest[:size])
                rest = rest[size:]
            yield _Batch(range(first, first := first + len(pages)), pages, places)

    @contextlib.contextmanager
    def _calling(self, pause: float = 0) -> Iterator[None]:
        """Goes around a tier's calls. After an error it waits for `pause` seconds, and goes on."""
        self.calling_since[thread := threading.get_ident()] = time.monotonic()
        try:
            yield
        except OSError as error:
            self._failures += 1
            self.warn(error.strerror or str(error))  # without a file's name, so that it repeats
            self.stopped.wait(pause)
        finally:
            del self.calling_since[thread]

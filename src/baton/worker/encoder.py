"""Encodes media with the model's tower. There is a thread for each core, and each takes a tile.

A tile's result does not depend on the thread, so any thread may take any tile. Spare threads run on
other workers' cores, at a priority that gets those cores only while they are idle. If a spare
thread is starved, one of the worker's own threads repeats its tile, and the first result counts.
On a GPU there is one thread, and no spare ones.
"""

import bisect
import contextlib
import itertools
import logging
import os
import sys
import threading
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np

from baton.cluster.host import topology as host
from baton.engine.engine import Engine
from baton.engine.media.cache import Encoding
from baton.protocol.model import PAGE_TOKENS
from baton.protocol.workers import OVERTAKING, Placement
from baton.transfer.arena import Arena

if TYPE_CHECKING:
    from baton.media.tower.tower import Tile, Tower

log = logging.getLogger(__name__)

# If a step of the language model wants the same core, the step gets three quarters of it.
_NICENESS = 5
# A spare thread is starved if, after this long, it has had less than this share of a core.
_PATIENCE_SECONDS = 0.25
_STARVED = 0.5


class _Interrupted(Exception):
    pass


@dataclass(eq=False)
class _ItemWork:
    """The progress of encoding one item of media."""

    item: Encoding
    priority: int  # lowest first; small items overtake large ones, but not for ever
    tiles: "list[Tile] | None" = None
    starts: list[int] = field(default_factory=list)  # each tile's first row, and then the end
    left: list[int] = field(default_factory=list)  # the tiles that are not done
    tasks: "list[_Task]" = field(default_factory=list)
    failure: str | None = None

    @property
    def is_over(self) -> bool:
        return bool(self.failure) or not self.item.wanted or self.item.filled == self.item.rows


class _Task:
    """One thread's attempt at a tile. With `tile` None, it divides the item into tiles."""

    def __init__(self, work: _ItemWork, tile: int | None, is_spare: bool) -> None:
        self.work, self.tile = work, tile
        self._clock = time.pthread_getcpuclockid(threading.get_ident()) if is_spare else None
        self._began, self._used = time.monotonic(), time.thread_time()

    @property
    def is_needless(self) -> bool:
        return self.work.is_over or (self.tile is not None and self.tile not in self.work.left)

    @property
    def is_starved(self) -> bool:
        if self._clock is None or (age := time.monotonic() - self._began) < _PATIENCE_SECONDS:
            return False
        return time.clock_gettime(self._clock) - self._used < _STARVED * age


class Encoder:
    """Call its methods with the worker's lock held. `changing` takes that lock too."""

    def __init__(
        self,
        load_tower: "Callable[[], Tower]",
        arena: Arena,
        placement: Placement,
        lock: threading.RLock,
        changing: Callable[[], AbstractContextManager[Engine]],
        start_thread: Callable[..., None],
    ) -> None:
        self._load_tower = load_tower
        self._rows = np.frombuffer(arena.memory, np.float32).reshape(
            -1, PAGE_TOKENS, arena.block_bytes // PAGE_TOKENS // 4
        )
        self._placement = placement
        self._changed = threading.Condition(lock)
        self._changing = changing
        self._start_thread = start_thread
        self._tower: Tower | None = None
        self._loading = threading.Lock()
        self._items: list[_ItemWork] = []  # by priority
        self._clock = 0  # rows encoded
        self._generation: object | None = None  # identifies the current threads; older ones exit
        self._current = threading.local()

    @property
    def is_busy(self) -> bool:
        return bool(self._items)

    def load(self) -> "Tower":
        with self._loading:
            if self._tower is None:
                self._tower = self._load_tower()
                self._tower.interrupt = self._check
            return self._tower

    def begin(self, item: Encoding) -> None:
        work = _ItemWork(item, self._clock + OVERTAKING * item.rows)
        bisect.insort(self._items, work, key=lambda each: each.priority)
        self._start_threads()
        self._changed.notify_all()

    def arrange(self, placement: Placement) -> None:
        if placement != self._placement:
            self._placement, self._generation = placement, None
            self._changed.notify_all()
            if self._items:
                self._start_threads()

    def close(self) -> None:
        self._generation = None
        for work in self._items:
            work.failure = "its encoder has stopped"
        self._items.clear()
        self._changed.notify_all()

    def _start_threads(self) -> None:
        if self._generation is None:
            self._generation, placement = object(), self._placement
            spares = len(placement.idle) if sys.platform == "linux" else 0
            threads = [False] * placement.threads + [True] * spares
            for spare in threads if placement.platform == "cpu" else [False]:
                self._start_thread("baton-encode", self._serve, self._generation, placement, spare)

    def _serve(self, generation: object, placement: Placement, is_spare: bool) -> None:
        if sys.platform == "linux":  # elsewhere these calls affect the whole process
            with contextlib.suppress(OSError):
                os.nice(_NICENESS)
                if is_spare:
                    os.sched_setscheduler(0, os.SCHED_IDLE, os.sched_param(0))
        while task := self._await_task(generation, is_spare):
            host.pin(placement.cpus + placement.idle * is_spare)
            self._current.task = task
            try:
                self._divide(task.work) if task.tile is None else self._encode(task, task.tile)
            except _Interrupted:
                pass
            except Exception as error:  # no request may end a worker
                log.warning("an item could not be encoded: %r", error)
                task.work.failure = f"an item could not be encoded: {error}"
            with self._changed:
                task.work.tasks.remove(task)
                self._changed.notify_all()

    def _await_task(self, generation: object, is_spare: bool) -> _Task | None:
        while True:
            with self._changing() as engine:
                for work in [work for work in self._items if work.is_over]:
                    self._items.remove(work)
                    engine.embeddings.stopped(work.item, work.failure)
            with self._changed:
                if self._generation is not generation:
                    return None
                if task := self._claim(is_spare):
                    return task
                self._changed.wait(_PATIENCE_SECONDS if self._items else None)

    def _claim(self, is_spare: bool) -> _Task | None:
        for work in self._items:
            if work.is_over or (is_spare and work.tiles is None):
                continue
            taken = {task.tile for task in work.tasks if is_spare or not task.is_starved}
            for tile in [None] if work.tiles is None else work.left:
                if tile not in taken:
                    work.tasks.append(task := _Task(work, tile, is_spare))
                    return task
        return None

    def _divide(self, work: _ItemWork) -> None:
        tower = self.load()
        with self._changing() as engine:
            engine.embeddings.start(work.item)
        tiles = tower.tiles(work.item.payload)
        starts = list(itertools.accumulate((tile.rows for tile in tiles), initial=0))
        if starts[-1] != work.item.rows:
            raise ValueError(f"it has {starts[-1]} rows and {work.item.rows} placeholders")
        with self._changed:
            work.tiles, work.starts, work.left = tiles, starts, list(range(len(tiles)))

    def _encode(self, task: _Task, tile: int) -> None:
        work = task.work
        assert work.tiles
        rows = work.tiles[tile].encode()
        if not np.isfinite(rows).all():
            raise ValueError("the tower gave a NaN or an infinity")
        blocks, offsets = np.divmod(np.arange(*work.starts[tile : tile + 2]), PAGE_TOKENS)
        with self._changing() as engine:
            if not task.is_needless:
                self._rows[np.array(work.item.blocks)[blocks], offsets] = rows
                work.left.remove(tile)
                self._clock += len(rows)
                engine.embeddings.fill(work.item, work.starts[work.left[0] if work.left else -1])

    def _check(self) -> None:
        if self._current.task.is_needless:
            raise _Interrupted

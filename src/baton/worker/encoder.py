"""Runs a model's tower, with a thread for each core and one tile at a time on each.

A tile's bits do not depend on its thread, so any may take it. Spare threads are on other workers'
cores, and the kernel runs them only while those are idle. A tile that one is getting nowhere with
is done again by one of the worker's own threads, and the first to finish counts.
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

# Where a step wants the same core, the step gets three quarters of it.
_NICENESS = 5
_PATIENCE_SECONDS = 0.25
# A spare thread that has had less than this share of a core is getting nowhere.
_STARVED = 0.5


class _Interrupted(Exception):
    pass


@dataclass(eq=False)
class _Job:
    item: Encoding
    turn: int  # small items overtake large ones, but only for so long
    tiles: "list[Tile] | None" = None
    starts: list[int] = field(default_factory=list)  # each tile's first row, and then the end
    left: list[int] = field(default_factory=list)  # the tiles that are not done
    tasks: "list[_Task]" = field(default_factory=list)
    failure: str | None = None

    @property
    def is_over(self) -> bool:
        return bool(self.failure) or not self.item.wanted or self.item.filled == self.item.rows


class _Task:
    """One thread's try at a tile, or with None at dividing the item into tiles."""

    def __init__(self, job: _Job, tile: int | None, is_spare: bool) -> None:
        self.job, self.tile = job, tile
        self._clock = time.pthread_getcpuclockid(threading.get_ident()) if is_spare else None
        self._began, self._used = time.monotonic(), time.thread_time()

    @property
    def is_needless(self) -> bool:
        return self.job.is_over or (self.tile is not None and self.tile not in self.job.left)

    @property
    def is_starved(self) -> bool:
        if self._clock is None or (age := time.monotonic() - self._began) < _PATIENCE_SECONDS:
            return False
        return time.clock_gettime(self._clock) - self._used < _STARVED * age


class Encoder:
    """Its methods are called with the worker's lock held, which `changing` takes too."""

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
        self._work = threading.Condition(lock)
        self._changing = changing
        self._start_thread = start_thread
        self._tower: Tower | None = None
        self._loading = threading.Lock()
        self._jobs: list[_Job] = []  # by turn
        self._clock = 0  # rows encoded
        self._shift: object | None = None  # the threads that were hired last; all others end
        self._current = threading.local()

    @property
    def is_busy(self) -> bool:
        return bool(self._jobs)

    def load(self) -> "Tower":
        with self._loading:
            if self._tower is None:
                self._tower = self._load_tower()
                self._tower.interrupt = self._check
            return self._tower

    def begin(self, item: Encoding) -> None:
        job = _Job(item, self._clock + OVERTAKING * item.rows)
        bisect.insort(self._jobs, job, key=lambda each: each.turn)
        self._hire()
        self._work.notify_all()

    def arrange(self, placement: Placement) -> None:
        if placement != self._placement:
            self._placement, self._shift = placement, None
            self._work.notify_all()
            if self._jobs:
                self._hire()

    def close(self) -> None:
        self._shift = None
        for job in self._jobs:
            job.failure = "its encoder has stopped"
        self._jobs.clear()
        self._work.notify_all()

    def _hire(self) -> None:
        if self._shift is None:
            self._shift, placement = object(), self._placement
            spares = len(placement.idle) if sys.platform == "linux" else 0
            hands = [False] * placement.threads + [True] * spares
            for is_spare in hands if placement.platform == "cpu" else [False]:
                self._start_thread("baton-encode", self._serve, self._shift, placement, is_spare)

    def _serve(self, shift: object, placement: Placement, is_spare: bool) -> None:
        if sys.platform == "linux":  # elsewhere these are not a thread's own
            with contextlib.suppress(OSError):
                os.nice(_NICENESS)
                if is_spare:
                    os.sched_setscheduler(0, os.SCHED_IDLE, os.sched_param(0))
        while task := self._await_task(shift, is_spare):
            host.pin(placement.cpus + placement.idle * is_spare)
            self._current.task = task
            try:
                self._divide(task.job) if task.tile is None else self._encode(task, task.tile)
            except _Interrupted:
                pass
            except Exception as error:  # no request may end a worker
                log.warning("an item could not be encoded: %r", error)
                task.job.failure = f"an item could not be encoded: {error}"
            with self._work:
                task.job.tasks.remove(task)
                self._work.notify_all()

    def _await_task(self, shift: object, is_spare: bool) -> _Task | None:
        while True:
            with self._changing() as engine:
                for job in [job for job in self._jobs if job.is_over]:
                    self._jobs.remove(job)
                    engine.embeddings.stopped(job.item, job.failure)
            with self._work:
                if self._shift is not shift:
                    return None
                if task := self._claim(is_spare):
                    return task
                self._work.wait(_PATIENCE_SECONDS if self._jobs else None)

    def _claim(self, is_spare: bool) -> _Task | None:
        for job in self._jobs:
            if job.is_over or (is_spare and job.tiles is None):
                continue
            taken = {task.tile for task in job.tasks if is_spare or not task.is_starved}
            for tile in [None] if job.tiles is None else job.left:
                if tile not in taken:
                    job.tasks.append(task := _Task(job, tile, is_spare))
                    return task
        return None

    def _divide(self, job: _Job) -> None:
        tower = self.load()
        with self._changing() as engine:
            engine.embeddings.start(job.item)
        tiles = tower.tiles(job.item.payload)
        starts = list(itertools.accumulate((tile.rows for tile in tiles), initial=0))
        if starts[-1] != job.item.rows:
            raise ValueError(f"it has {starts[-1]} rows and {job.item.rows} placeholders")
        with self._work:
            job.tiles, job.starts, job.left = tiles, starts, list(range(len(tiles)))

    def _encode(self, task: _Task, tile: int) -> None:
        job = task.job
        assert job.tiles
        rows = job.tiles[tile].encode()
        if not np.isfinite(rows).all():
            raise ValueError("the tower gave a NaN or an infinity")
        blocks, offsets = np.divmod(np.arange(*job.starts[tile : tile + 2]), PAGE_TOKENS)
        with self._changing() as engine:
            if not task.is_needless:
                self._rows[np.array(job.item.blocks)[blocks], offsets] = rows
                job.left.remove(tile)
                self._clock += len(rows)
                engine.embeddings.fill(job.item, job.starts[job.left[0] if job.left else -1])

    def _check(self) -> None:
        if self._current.task.is_needless:
            raise _Interrupted

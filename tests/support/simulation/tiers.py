"""KV tiers that may be slow, hang, lose blocks or refuse them.

A worker's jobs follow engine/cache/tier_actions.py. Each is a generator, which yields wherever
another thread could get in: True after some work, and False while the tier hangs.
"""

from itertools import compress

from baton.engine.cache.tier_actions import TierRead, TierWrite
from baton.protocol.pages import short_key


class FakeTier:
    """A disk is given to several workers, and outlives them."""

    def __init__(self, name, capacity=1000):
        self.name, self.capacity = name, capacity
        self.blocks = {}  # by key, least recently used first
        self.writers = {}  # by key
        self.workers = []
        self.seconds = 1e-4  # to read a block
        self.hangs = self.refuses = False

    def attach(self, worker):
        self.workers.append(worker)
        worker.engine.tier_changed(self.name, map(short_key, self.blocks))

    def job(self, worker, action):
        if isinstance(action, TierRead):
            return self._read(worker, action)
        return self._write(worker, action) if isinstance(action, TierWrite) else self._clear(worker)

    def _wait(self):
        while self.hangs:
            yield False

    def _read(self, worker, read):
        engine, pages = worker.engine, 0
        for key, block in zip(read.keys, read.blocks, strict=True):
            yield from self._wait()
            if (contents := self.blocks.get(key)) is None or not engine.may_fill(read):
                break
            yield True
            assert block in engine._cache.pulls.held_blocks(), "a read fills pages that it lost"
            for page, values in zip(block.pages, contents, strict=True):
                worker.memory[page] = values.copy()
            engine.fetched(read, pages := pages + len(block.pages), self.seconds)
            worker.writers_read.add(self.writers[key])
            yield True
        engine.fetch_ended(read)

    def _write(self, worker, write):
        yield from self._wait()
        if write.keys and not self.refuses:
            copies = [[worker.memory[page].copy() for page in each.pages] for each in write.blocks]
            yield True
            pairs, clears = zip(write.keys, copies, strict=True), worker.clears
            confirmed = dict(compress(pairs, worker.engine.confirm_write(write)))
            yield True
            yield from self._wait()
            if worker.clears == clears:
                self.store(worker, confirmed)
        for key in filter(self.blocks.__contains__, write.used):
            self.blocks[key] = self.blocks.pop(key)
        worker.engine.write_ended(write)

    def _clear(self, worker):
        yield from self._wait()
        worker.clears += 1
        self._remove(worker, list(self.blocks))
        worker.engine.tier_cleared(self.name)

    def store(self, worker, blocks):
        self.blocks |= blocks
        self.writers |= dict.fromkeys(blocks, worker)
        self._announce(worker, stored=list(map(short_key, blocks)))
        self._remove(worker, list(self.blocks)[: -self.capacity])

    def _remove(self, worker, keys):
        for key in keys:
            del self.blocks[key]
        self._announce(worker, removed=list(map(short_key, keys)))

    def _announce(self, worker, **change):
        """The worker that made the change knows at once, and the others later, in any order."""
        if any(change.values()):
            worker.engine.tier_changed(self.name, **change)
            for other in self.workers:
                if other is not worker:
                    other.tier_jobs.append(self._notice(other, change))

    def _notice(self, worker, change):
        yield from self._wait()
        worker.engine.tier_changed(self.name, **change)

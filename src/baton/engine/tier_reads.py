"""Follows each read from a tier until it ends, however that comes about.

The worker writes to a read's pages only between `may_fill` and `filled`, which is a copy in memory.
At any other time the read can be dropped at once, and its sequence computes what has not arrived.
So a tier that hangs keeps no pages.
"""

from baton.engine.cache.tier_actions import TierRead
from baton.engine.scheduler import Scheduler
from baton.protocol.pages import short_key


class TierReads:
    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler, self._cache = scheduler, scheduler.cache
        self._pulls, self._tiers = self._cache.pulls, self._cache.tiers

    def may_fill(self, read: TierRead) -> bool:
        read.is_filling = self._pulls.is_wanted(read)
        return read.is_filling

    def filled(self, read: TierRead, pages: int, seconds: float) -> None:
        assert read.is_filling
        read.is_filling = False
        seq, start, tier = read.seq, read.start, self._tiers.by_name[read.tier]
        tier.delivered(pages - read.received_pages, seconds)
        if self._pulls.is_wanted(read) and not read.is_void:
            self._cache.receive(read, pages)
            if not seq.awaited:
                read.start = max(start, seq.computed)
                tier.read_tokens += read.start - start
                self._tiers.save_progress(seq, start, seq.computed)  # to the other tiers
                if not seq.announced:  # what it reads after a preemption is its own work
                    seq.cached = max(seq.cached or 0, seq.computed - seq.fetched)
            if not read.is_complete:
                return
        self._stop(read)

    def ended(self, read: TierRead) -> None:
        """The worker has finished with it."""
        tier = self._tiers.by_name[read.tier]
        tier.read_ended(read)
        if self._pulls.is_wanted(read) and not read.is_void:
            tier.read_failed(read)
            # What did not arrive is forgotten, so that it is written again once it is computed.
            tier.change((), map(short_key, read.keys[read.received_blocks :]))

    def expire(self, now: float) -> None:
        for tier in self._tiers.by_name.values():
            for read in filter(self._pulls.is_wanted, tier.find_late(now)):
                tier.read_failed(read)
                self._stop(read)

    def stop_all(self) -> None:
        """After a cache reset, nothing more of what they have read may enter the cache."""
        for read in [pull for pull in self._pulls if isinstance(pull, TierRead)]:
            read.is_void = True
            if not read.is_filling:
                self._stop(read)

    def _stop(self, read: TierRead) -> None:
        self._pulls.end(read)
        self._scheduler.proceed(read.seq)

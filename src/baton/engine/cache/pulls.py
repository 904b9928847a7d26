"""The taker's side of a hand-off: copies of another worker's pages that are in progress.

A pull pins its target pages. So if its sequence ends while the pull is still writing, the pages are
not used again until it has stopped.
"""

from dataclasses import dataclass

from baton.engine.cache.pages import PagePool
from baton.engine.state import SequenceState
from baton.protocol.messages import Source


@dataclass(frozen=True, eq=False)
class Fetch:
    """Asks the worker to copy a lease's pages, from its page `first` on, into `pages`."""

    seq: SequenceState
    source: Source
    first: int
    pages: list[int]
    tokens: int  # the position up to which it should copy


@dataclass(frozen=True)
class Abandon:
    """Asks the worker to stop a fetch early."""

    fetch: Fetch


class Pulls:
    def __init__(self, pool: PagePool) -> None:
        self._pool = pool
        self._active: dict[SequenceState, Fetch] = {}
        self._abandoned: set[Fetch] = set()

    @property
    def freeing(self) -> bool:
        """Whether an abandoned pull is about to free some pages."""
        return bool(self._abandoned)

    def held_pages(self) -> list[int]:
        return [p for fetch in [*self._active.values(), *self._abandoned] for p in fetch.pages]

    def is_wanted(self, fetch: Fetch) -> bool:
        return fetch not in self._abandoned

    def get(self, seq: SequenceState) -> Fetch | None:
        return self._active.get(seq)

    def start(self, fetch: Fetch) -> None:
        self._pool.hold(fetch.pages)
        self._active[fetch.seq] = fetch

    def abandon(self, seq: SequenceState) -> Fetch | None:
        """Nothing that the sequence's pull copies will count any more."""
        if fetch := self._active.pop(seq, None):
            self._abandoned.add(fetch)
        return fetch

    def end(self, fetch: Fetch) -> None:
        self._pool.release(fetch.pages)
        if self.is_wanted(fetch):
            del self._active[fetch.seq]
            fetch.seq.pull_failed = fetch.seq.computed < fetch.tokens
        self._abandoned.discard(fetch)

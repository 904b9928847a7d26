"""The taker's side of a pull.

A pull holds its target pages itself. So if its leg ends while it is still writing, the pages are
not used again until it has stopped.
"""

from dataclasses import dataclass

from baton.engine.cache.pages import PagePool
from baton.engine.state import SequenceState
from baton.protocol.messages import Source
from baton.protocol.model import PAGE_TOKENS
from baton.protocol.pages import pages_for, whole_pages


@dataclass(frozen=True, eq=False)
class Fetch:
    """Asks the worker to copy a lease's pages, from its page `first` on, into `pages`."""

    seq: SequenceState
    source: Source
    first: int
    pages: list[int]
    tokens: int  # where it may stop


@dataclass(frozen=True)
class Abandon:
    """Asks the worker to cut a fetch short."""

    fetch: Fetch


class Pulls:
    def __init__(self, pool: PagePool) -> None:
        self._pool = pool
        self._active: dict[SequenceState, Fetch] = {}
        self._abandoned: set[Fetch] = set()

    def __contains__(self, seq: SequenceState) -> bool:
        return seq in self._active

    @property
    def freeing(self) -> bool:
        """Whether pages will come back soon with nothing else being done."""
        return bool(self._abandoned)

    def held_pages(self) -> list[int]:
        return [p for fetch in [*self._active.values(), *self._abandoned] for p in fetch.pages]

    def is_wanted(self, fetch: Fetch) -> bool:
        return fetch not in self._abandoned

    def start(self, seq: SequenceState) -> Fetch | None:
        """A fetch of what the slot lacks and its source has, if there is any."""
        tokens = min(seq.pull_to, seq.reusable)
        if seq.source is None or seq.pull_failed or seq.computed >= tokens:
            return None
        # A part-filled page is overwritten whole, so it no longer counts.
        seq.fetched -= seq.computed % PAGE_TOKENS
        seq.computed = whole_pages(seq.computed)
        first = seq.computed // PAGE_TOKENS
        fetch = Fetch(seq, seq.source, first, seq.pages[first : pages_for(tokens)], tokens)
        self._pool.hold(fetch.pages)
        self._active[seq] = fetch
        return fetch

    def cut_short(self, seq: SequenceState) -> Abandon | None:
        """What it has copied by the time it stops still counts."""
        return Abandon(self._active[seq]) if seq in self._active else None

    def abandon(self, seq: SequenceState) -> Abandon | None:
        if (fetch := self._active.pop(seq, None)) is None:
            return None
        self._abandoned.add(fetch)
        return Abandon(fetch)

    def end(self, fetch: Fetch) -> None:
        self._pool.release(fetch.pages)
        if self.is_wanted(fetch):
            del self._active[fetch.seq]
            fetch.seq.pull_failed = fetch.seq.computed < fetch.tokens
        self._abandoned.discard(fetch)

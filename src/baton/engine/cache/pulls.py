"""The taker's side of a hand-off: copies of another worker's pages that are in progress.

A pull pins its target pages. So if its sequence ends while the pull is still writing, the pages are
not used again until it has stopped.
"""

from collections.abc import Iterator
from dataclasses import dataclass

from baton.engine.memory.pool import Block, PagePool
from baton.engine.state import SequenceState
from baton.protocol.lease import Selection
from baton.protocol.messages import Source


@dataclass(eq=False)
class Fetch:
    """Asks the worker to copy some of a lease's pages into `pages`."""

    seq: SequenceState
    source: Source
    selection: Selection
    targets: list[tuple[int, Block]]  # each block and its page number, in the order of the copy
    has_every_part: bool  # so that the sequence can resume where it ends
    received_blocks: int = 0
    received_pages: int = 0  # in those blocks

    @property
    def blocks(self) -> list[Block]:
        return [block for _, block in self.targets]

    @property
    def pages(self) -> list[int]:
        return [page for _, block in self.targets for page in block.pages]

    @property
    def is_complete(self) -> bool:
        return self.received_blocks == len(self.targets)

    def receive(self, pages: int) -> Iterator[tuple[int, Block]]:
        """Its first `pages` pages have arrived. Yields the targets that this completes."""
        while not self.is_complete:
            number, block = self.targets[self.received_blocks]
            if self.received_pages + len(block.pages) > pages:
                return
            self.received_blocks += 1
            self.received_pages += len(block.pages)
            yield number, block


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

    def held_blocks(self) -> list[Block]:
        return [b for fetch in [*self._active.values(), *self._abandoned] for b in fetch.blocks]

    def is_wanted(self, fetch: Fetch) -> bool:
        return fetch not in self._abandoned

    def get(self, seq: SequenceState) -> Fetch | None:
        return self._active.get(seq)

    def start(self, fetch: Fetch) -> None:
        self._pool.hold(fetch.blocks)
        self._active[fetch.seq] = fetch

    def abandon(self, seq: SequenceState) -> Fetch | None:
        """Nothing that the sequence's pull copies will count any more."""
        if fetch := self._active.pop(seq, None):
            self._abandoned.add(fetch)
        return fetch

    def end(self, fetch: Fetch) -> None:
        self._pool.release(fetch.blocks)
        if self.is_wanted(fetch):
            del self._active[fetch.seq]
            fetch.seq.pull_failed = not fetch.is_complete
        self._abandoned.discard(fetch)

"""Pulls that are in progress: copies into a sequence's pages, from another worker or a tier.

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
class Copy:
    """The blocks that a sequence lacks, and how many of them have arrived."""

    seq: SequenceState
    selection: Selection
    targets: list[tuple[int, Block]]  # each block and its page number, in the order of the copy
    has_every_part: bool  # so that the sequence can resume where it ends
    received_blocks: int = 0
    received_pages: int = 0  # in those blocks
    is_filling: bool = True  # the worker may be writing to its pages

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


@dataclass(eq=False, kw_only=True)
class Fetch(Copy):
    """Asks the worker to copy some of a lease's pages into `pages`."""

    source: Source


@dataclass(frozen=True)
class Abandon:
    """Asks the worker to stop a fetch early."""

    fetch: Fetch


class Pulls:
    def __init__(self, pool: PagePool) -> None:
        self._pool = pool
        self._active: dict[SequenceState, Copy] = {}
        self._abandoned: set[Copy] = set()

    def __iter__(self) -> Iterator[Copy]:
        """Those that are still wanted."""
        return iter(self._active.values())

    @property
    def freeing(self) -> bool:
        """Whether an abandoned pull is about to free some pages."""
        return bool(self._abandoned)

    def held_blocks(self) -> list[Block]:
        return [block for pull in [*self, *self._abandoned] for block in pull.blocks]

    def is_wanted(self, pull: Copy) -> bool:
        return self._active.get(pull.seq) is pull

    def get(self, seq: SequenceState) -> Copy | None:
        return self._active.get(seq)

    def start(self, pull: Copy) -> None:
        self._pool.hold(pull.blocks)
        self._active[pull.seq] = pull

    def abandon(self, seq: SequenceState) -> Copy | None:
        """Nothing that the sequence's pull copies will count any more."""
        if pull := self._active.pop(seq, None):
            self._abandoned.add(pull)
            if not pull.is_filling:
                self.end(pull)
        return pull

    def end(self, pull: Copy) -> None:
        """Unpins its pages, unless that has been done."""
        if self.is_wanted(pull):
            del self._active[pull.seq]
        elif pull in self._abandoned:
            self._abandoned.remove(pull)
        else:
            return
        self._pool.release(pull.blocks)

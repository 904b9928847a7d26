"""A sequence's recurrent state, which cannot be rewound as KV can.

A step reads the state from one block and writes it to another, which becomes the current one when
the step is committed. If the step is discarded instead, the sequence goes on from the block before.
A snapshot is such a block, left in the prefix cache, so nothing is ever copied. A step with drafts
also leaves the state before each of them in a block, and goes on from the last that was right.

To save memory, a step overwrites the block that it reads if nobody can want the old state.
"""

from collections import deque
from typing import NamedTuple

from baton.engine.memory.pool import Block, PagePool


class _Write(NamedTuple):
    block: Block
    is_snapshot: bool
    earlier: list[Block]  # the state before each draft


class RecurrentState:
    def __init__(self, pool: PagePool, *, may_discard: bool) -> None:
        self.current: Block | None = None  # the committed state; None at the start, or until pulled
        self.spare: list[Block] = []  # its own blocks that hold nothing
        self._pool = pool
        self._may_discard = may_discard
        self._writes: deque[_Write] = deque()  # of the steps in flight, oldest first

    def blocks(self) -> list[Block]:
        """It has one hold on each."""
        used = self.current, *(b for write in self._writes for b in (*write.earlier, write.block))
        return [*dict.fromkeys(filter(None, used)), *self.spare]

    @property
    def lacking(self) -> int:
        """How many more spare blocks it needs before its next step. Negative if it has too many."""
        if self._latest is None:
            return 1 + self._may_discard - len(self.spare)
        return self._keeps_latest - len(self.spare)

    @property
    def drafts(self) -> int:
        """Of the oldest step in flight."""
        return len(self._writes[0].earlier)

    def reset(self, snapshot: Block | None = None) -> None:
        """Gives up all its blocks. It takes over the caller's hold on `snapshot`."""
        self._pool.release(self.blocks())
        self.current, self.spare = snapshot, []
        self._writes.clear()

    def begin_step(self, extra: Block | None, drafts: int = 0) -> list[int]:
        """Returns the pages to read, and then the pages to write.

        With an `extra` block for the step after it, what this step writes stays as a snapshot.
        """
        read = self._latest
        write = self.spare.pop() if read is None or self._keeps_latest else read
        earlier = [self.spare.pop() for _ in range(drafts)]
        self._writes.append(_Write(write, extra is not None, earlier))
        if extra:
            self.spare.append(extra)
        return [page for block in (read or write, *earlier, write) for page in block.pages]

    def commit_step(self, rejected: int = 0) -> Block | None:
        """Goes on from the oldest step's state, before its last `rejected` drafts.

        Returns that state, if it is to be a snapshot.
        """
        former, write = self.current, self._writes.popleft()
        written = [*write.earlier, write.block]
        self.current = written[-1 - rejected]
        for block in dict.fromkeys([former, *written]):
            if block and block is not self.current:
                self._retire(block)
        return self.current if write.is_snapshot and not rejected else None

    def discard_step(self) -> None:
        """Goes on from the state before the only step in flight."""
        [write] = self._writes
        assert write.block is not self.current
        self._writes.clear()
        for block in (*write.earlier, write.block):
            self._retire(block)

    def trim(self) -> None:
        while self.lacking < 0:
            self._pool.release([self.spare.pop()])

    @property
    def _latest(self) -> Block | None:
        """The block that its next step reads."""
        return self._writes[-1].block if self._writes else self.current

    @property
    def _keeps_latest(self) -> bool:
        if self._writes:
            return self._may_discard or self._writes[-1].is_snapshot
        return self._may_discard or (self.current is not None and _is_shared(self.current))

    def _retire(self, block: Block) -> None:
        if _is_shared(block):
            self._pool.release([block])
        else:
            self.spare.append(block)


def _is_shared(block: Block) -> bool:
    return block.key is not None or block.holds > 1

"""What the engine asks its worker to do with a tier, and how the worker answers.

A tier may hang for ever, so its I/O never touches the page pool. The worker copies between the pool
and a buffer of its own, and only that buffer is read from the tier or written to it.
"""

from dataclasses import dataclass

from baton.engine.cache.pulls import Copy
from baton.engine.memory.pool import Block
from baton.engine.state import SequenceState
from baton.protocol.model import PAGE_TOKENS
from baton.protocol.tiers import TierName


@dataclass(eq=False, kw_only=True)
class TierRead(Copy):
    """Read `keys` into `blocks`, in order, and stop at the first that is missing or damaged.

    For each batch: read and check it, ask `Engine.may_fill`, copy it into its pages, and call
    `Engine.fetched`. Call `Engine.fetch_ended` last, whatever has happened.
    """

    tier: TierName
    keys: list[bytes]
    start: int  # the position that the sequence has reached, from which the read spares it work
    worth: float  # the seconds that computing these tokens would take
    deadline: float | None = None  # set by the first `Engine.expire` that sees it
    is_filling: bool = False  # from `may_fill` until `fetched`
    is_late: bool = False
    is_void: bool = False  # it began before a cache reset

    def is_bringing(self, seq: SequenceState) -> bool:
        """Whether its next block is one that `seq` could use."""
        page, _ = self.targets[min(self.received_blocks, len(self.targets) - 1)]
        return page < seq.reusable // PAGE_TOKENS and seq.key(page) == self.seq.key(page)


@dataclass(eq=False, frozen=True)
class TierWrite:
    """Store `blocks` under `keys`, and then mark `used` as recently used, in that order.

    The blocks are not pinned. Copy them out, and store only those that `Engine.confirm_write` then
    finds intact. Report them with `Engine.tier_changed`, and call `Engine.write_ended` last,
    whatever has happened. A tier has one write at a time.
    """

    tier: TierName
    keys: list[bytes]
    blocks: list[Block]
    used: list[bytes]


@dataclass(frozen=True)
class ClearTier:
    """Empty the tier, of a write that has been confirmed too, and call `Engine.tier_cleared`."""

    tier: TierName

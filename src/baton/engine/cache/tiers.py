"""The prefix cache's tiers, together: what is worth saving to them, and what is worth reading.

Full attention's blocks are saved as they fill. Windows and snapshots are saved only for positions
where a later sequence is likely to resume: a prompt's checkpoints and regular snapshots, and the
last full page of a sequence that leaves.

A sequence reads from the fastest tier that saves it time, and may then go on with a slower one.
"""

from collections.abc import Sequence

from baton.engine.cache.tier import Tier
from baton.engine.cache.tier_actions import TierWrite
from baton.engine.memory.pool import PagePool
from baton.engine.state import SequenceState
from baton.protocol.cache_shape import CacheShape
from baton.protocol.costs import Costs
from baton.protocol.lease import Selection
from baton.protocol.model import PAGE_TOKENS
from baton.protocol.pages import part_key, whole_pages
from baton.protocol.tiers import TierChange, TierName, TierStatus


class Tiers:
    def __init__(self, names: Sequence[TierName], pool: PagePool, shape: CacheShape) -> None:
        """`names` has the fastest first."""
        self.by_name = {name: Tier(name, pool, shape.page_bytes) for name in names}
        self._all = list(self.by_name.values())
        self._pool, self._shape = pool, shape

    def __bool__(self) -> bool:
        return bool(self._all)

    @property
    def have_changed(self) -> bool:
        return any(tier.changes for tier in self._all)

    def take_changes(self) -> list[TierChange]:
        changes = [change for tier in self._all for change in tier.changes]
        for tier in self._all:
            tier.changes = []
        return changes

    def statuses(self) -> tuple[TierStatus, ...]:
        token_bytes = self._shape.width * self._shape.page_bytes / PAGE_TOKENS
        return tuple(
            TierStatus(
                tier.name,
                tier.speed.seconds_for(token_bytes),
                len(tier.keys),
                tier.read_tokens,
                tier.failed_reads,
                tier.written_blocks,
            )
            for tier in self._all
        )

    # Saving

    def admitted(self, seq: SequenceState) -> None:
        """Notes the windows and snapshot that it has found, and where it should leave some."""
        keys = [] if seq.awaited else self._resume_keys(seq, seq.computed)
        for tier in self._all:
            tier.mark_used(keys)
            # Where it parts from the prompts in the tier. See `PrefixCache.checkpoints`.
            if self._shape.has_full_attention and (pages := _run_end(tier, seq, 0)):
                seq.checkpoints.add(pages * PAGE_TOKENS)

    def save_progress(self, seq: SequenceState, start: int, end: int) -> None:
        """The sequence has just come by the full blocks from position `start` to `end`."""
        if seq.is_mixed or seq.predates_reset:
            return
        shape, keys = self._shape, self._full_keys(seq, start, end)
        positions = [each for each in seq.checkpoints if start < each <= end]
        if shape.state_pages and end <= seq.prompt_length and not end % shape.snapshot_interval:
            positions.append(end)
        keys += [key for position in positions for key in self._resume_keys(seq, position)]
        # The sequence pins full attention's blocks. Other workers may soon want a whole prompt.
        can_wait = not (positions or start < whole_pages(seq.prompt_length) <= end)
        for tier in self._all:
            tier.save(keys, can_wait=can_wait)

    def save_sequence(self, seq: SequenceState) -> None:
        """The sequence is leaving. What it found in memory counts as used in the tiers too."""
        if seq.is_mixed or seq.predates_reset:
            return
        keys = self._full_keys(seq, 0, seq.computed)
        for position in sorted({seq.computed, *seq.checkpoints}):
            if position <= seq.computed and not seq.awaited:
                keys += self._resume_keys(seq, position)
        for tier in self._all:
            tier.save(keys)
            tier.mark_used(keys)

    def next_writes(self) -> list[TierWrite]:
        return [write for tier in self._all if (write := tier.next_write())]

    def _full_keys(self, seq: SequenceState, start: int, end: int) -> list[bytes]:
        pages = range(start // PAGE_TOKENS, end // PAGE_TOKENS)
        return list(map(seq.key, pages)) if self._shape.has_full_attention else []

    def _resume_keys(self, seq: SequenceState, position: int) -> list[bytes]:
        """Of the windows' blocks and the snapshot, for resuming at the start of that page."""
        shape, stop = self._shape, position // PAGE_TOKENS
        keys = [
            part_key(seq.key(page), part)
            for part, group in enumerate(shape.groups)
            if group.window
            for page in range(group.first_kept(position), stop)
        ]
        if shape.state_pages and stop:
            keys.append(part_key(seq.key(stop - 1), shape.state_part))
        return keys

    # Reading

    def choose(self, seq: SequenceState, start: int, costs: Costs) -> tuple[TierName, int] | None:
        """A tier that takes the sequence on from `start` sooner than computing, and how far."""
        shape, first = self._shape, start // PAGE_TOKENS
        limit, in_memory = seq.reusable // PAGE_TOKENS, first
        if shape.has_full_attention:
            in_memory += len(self._pool.find(map(seq.key, range(first, limit))))
        for tier in self._all:
            if not tier.is_readable or tier.name in seq.failed_tiers:
                continue
            position = self._reach(tier, seq, first, in_memory)
            if position <= start:
                continue
            firsts = [
                max(first, g.first_kept(position)) if g.window else in_memory for g in shape.groups
            ]
            order = shape.pull_order(Selection(position, tuple(firsts), shape.state_pages > 0))
            size = shape.page_bytes * sum(shape.block_pages(part) for part, _ in order)
            if beats_computing(tier.speed.seconds_for(size), costs.prefill(start, position)):
                return tier.name, position
        return None

    def _reach(self, tier: Tier, seq: SequenceState, first: int, in_memory: int) -> int:
        """The furthest position to resume from. Full attention is in memory to page `in_memory`."""
        stop = seq.reusable // PAGE_TOKENS
        if self._shape.has_full_attention:
            stop = _run_end(tier, seq, in_memory)

        def has(part: int, page: int) -> bool:
            return part_key(seq.key(page), part) in tier

        return PAGE_TOKENS * self._shape.resume_page(has, stop, first)


def _run_end(tier: Tier, seq: SequenceState, first: int) -> int:
    """The first page from `first` on whose full attention the tier cannot give the sequence."""
    stop = seq.reusable // PAGE_TOKENS
    return next((page for page in range(first, stop) if seq.key(page) not in tier), stop)


def beats_computing(read_seconds: float, computing_seconds: float) -> bool:
    return read_seconds < computing_seconds

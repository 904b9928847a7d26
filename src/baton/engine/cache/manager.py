"""Gives sequences their pages, and moves them along as they are computed, cached or pulled.

Only this class changes a sequence's blocks, or moves its `computed` count. The scheduler decides
who gets memory, and never which pages.

- For full attention, a sequence has blocks for all its tokens.
- For a window, it has the blocks that it still sees and a few ahead, even in a long prompt.
- For recurrent layers, it has its state, and a spare block if its next step must keep that.
- A taker's windows and state are laid out for the position that it will pull. Until they arrive it
  cannot compute, and if they never do it starts again from the prefix cache. The same goes for a
  sequence that reads from a tier.
- Snapshots, and longer chunks for windows, get only pages that no sequence is about to need. With a
  tier, a checkpoint's snapshot gets any that are free, since the saved KV is useless without it.
"""

from collections import Counter
from collections.abc import Collection, Iterable, Sequence

from baton.engine.cache.leases import Leases
from baton.engine.cache.prefix import PrefixCache
from baton.engine.cache.pulls import Copy, Fetch, Pulls
from baton.engine.cache.tier_actions import TierRead
from baton.engine.cache.tiers import Tiers
from baton.engine.memory.pool import Block, PagePool
from baton.engine.memory.recurrent import RecurrentState
from baton.engine.memory.tables import BlockTable
from baton.engine.state import Mode, SequenceState
from baton.protocol.cache_shape import CacheShape, PageGroup
from baton.protocol.costs import Costs
from baton.protocol.lease import Selection
from baton.protocol.model import PAGE_TOKENS
from baton.protocol.pages import pages_for, part_key, whole_pages
from baton.protocol.sequence import LegId
from baton.protocol.tiers import TierName


class KVCacheManager:
    def __init__(self, pages: int, shape: CacheShape, tiers: Sequence[TierName] = ()) -> None:
        self.shape = shape
        self.pool = PagePool(pages)
        self.leases = Leases(self.pool, shape)
        self.pulls = Pulls(self.pool)
        self.tiers = Tiers(tiers, self.pool, shape)
        self._prefixes = PrefixCache(self.pool, shape)
        self._sequences = 0  # that have pages
        self._has_one_table = shape.is_plain and shape.width == 1
        # The group of each of the layout's tables, and its column there.
        self._columns = [
            (part, group.tables.index(table))
            for table in range(shape.width)
            for part, group in enumerate(shape.groups)
            if table in group.tables
        ]

    # Admission and growth

    def match(self, seq: SequenceState) -> int:
        """The furthest position that the sequence could resume from, using the prefix cache."""
        return self._prefixes.resume_position(seq.key, seq.reusable)

    def spare_after(self, seq: SequenceState, victims: Collection[SequenceState] = ()) -> int:
        """The pages that would be left after allocating for `seq`, if `victims` were released."""
        hits = self._prefixes.hits(seq.key, max(self.match(seq), self._pull_goal(seq)))
        needed = self.shape.state_pages * (1 if hits.snapshot else 1 + seq.may_discard_steps)
        for group, first, run in zip(self.shape.groups, hits.firsts, hits.runs, strict=True):
            needed += group.width * (_stop(seq, group, first) - first - len(run))
        shared = set(hits.blocks())
        needed += sum(len(block.pages) for block in shared if not block.holds)
        released = Counter(block for each in victims for block in each.blocks())
        freed = (b for b, holds in released.items() if b.holds == holds and b not in shared)
        return self.pool.available + sum(len(block.pages) for block in freed) - needed

    def allocate(self, seq: SequenceState) -> None:
        """Gives a sequence that has no pages what it needs, cached blocks first."""
        self._sequences += 1
        seq.tables = [BlockTable(*each) for each in enumerate(self.shape.groups)]
        if self.shape.state_pages:
            seq.state = RecurrentState(self.pool, may_discard=seq.may_discard_steps)
        if not self.shape.is_plain:
            seq.checkpoints = self._prefixes.checkpoints(seq)
        seq.computed = self.match(seq)
        self._skip_to(seq, max(seq.computed, self._pull_goal(seq)))
        if self.tiers and not self.shape.is_plain:
            self.tiers.admitted(seq)
        self.grow(seq)

    def follow_source(self, seq: SequenceState) -> bool:
        """Lays a reserved sequence out for what it is to pull now. False if it must start again."""
        goal, reached = self._pull_goal(seq), seq.awaited or seq.computed
        if goal > reached:
            self._skip_to(seq, goal)
        return not seq.awaited or goal >= reached

    def grow(self, seq: SequenceState) -> bool:
        """Adds the blocks that its next step needs. False, and none are added, if too few exist."""
        stops = [_stop(seq, table.group, table.first) for table in seq.tables]
        states = max(0, seq.state.lacking) if seq.state else 0
        needed = self._pages_to(seq, stops) + states * self.shape.state_pages
        if can_grow := needed <= self.pool.available:
            self._extend(seq, stops)
            if seq.state:
                seq.state.spare += [self._new_state() for _ in range(states)]
        _measure_room(seq)
        return can_grow

    # Skipping what is cached

    def skip_cached(self, seq: SequenceState) -> bool:
        """Moves the sequence past any of its next pages that the prefix cache has by now.

        False if there are some, but it cannot give up its own until its step in flight is recorded.
        """
        position = self._prefixes.resume_position(seq.key, seq.reusable, seq.scheduled)
        if position <= seq.scheduled or not self._can_move(seq):
            return True
        if seq.in_flight:
            return False
        self._skip_to(seq, position)
        self.grow(seq)
        return True

    def fork(self, seq: SequenceState, parent: SequenceState) -> None:
        """Resumes a prompt's later choice at its last token, if it can.

        The prefix cache has only full pages, so the last, partial one comes from the first choice.
        A recurrent model has no state for that token, and computes the page again.
        """
        shared = len(seq.tokens) - 1
        if seq.state or parent.computed < shared or seq.reusable != shared:
            return
        if not seq.computed == whole_pages(shared) < shared:
            return
        if seq.media and seq.media[-1].end > shared:  # the last token would wait for an encoder
            return
        page = shared // PAGE_TOKENS
        if all(table.first <= page for table in parent.tables):
            seq.is_mixed |= parent.is_mixed
            self._copy_partial_page(seq, [table[page] for table in parent.tables], shared)

    def skip_media_tail(self, seq: SequenceState) -> None:
        """Resumes past the end of an image, if a cached partial page covers that.

        The image then need not be encoded again.
        """
        number, offset = divmod(seq.computed, PAGE_TOKENS)
        if offset or seq.needs_prompt_outputs or not (tail := seq.tail(number, seq.reusable)):
            return
        end, blocks = tail[0], self._prefixes.find_tail(tail[1])
        # The copy is made in a step, so there must be a token that can be computed at once.
        is_stuck = end + seq.mask_is_late == len(seq.tokens)
        if blocks is None or is_stuck or any(span.start == end for span in seq.media):
            return
        if seq.cached == seq.computed:
            seq.cached = end
        self._copy_partial_page(seq, blocks, end)

    # Steps

    def chunk_end(self, seq: SequenceState, end: int) -> int:
        """How far towards `end` its next chunk can go. It stops where a snapshot is wanted."""
        if seq.state:
            start, interval = seq.scheduled, self.shape.snapshot_interval
            ahead = (position for position in seq.checkpoints if position > start)
            end = min(end, start - start % interval + interval, *ahead)
        if end > seq.room > 0 and self.shape.has_windows:
            stops = [pages_for(end)] * len(seq.tables)
            if self._can_spare(self._pages_to(seq, stops)):
                self._extend(seq, stops)
                _measure_room(seq)
        return min(end, seq.room)

    def make_room_for_drafts(self, seq: SequenceState, count: int) -> int:
        """How many of so many drafts its next step can have. They get only spare pages."""
        length = len(seq.tokens)
        if seq.state:
            # Each needs a block of state. Only a step's last row can leave a snapshot.
            count = min(count, -length % PAGE_TOKENS)
            while count and not self._can_spare(count * self.shape.state_pages):
                count -= 1
            seq.state.spare += [self._new_state() for _ in range(count)]
            return count
        stops = [pages_for(length + count)] * len(seq.tables)
        if length + count > seq.room and self._can_spare(self._pages_to(seq, stops)):
            self._extend(seq, stops)
            _measure_room(seq)
        return min(count, seq.room - length)

    def begin_step(self, seq: SequenceState, end: int, drafts: int = 0) -> list[int]:
        """`Chunk.pages` for its rows from `scheduled` to `end`, which must then be computed."""
        pages = self._pages_read(seq, seq.scheduled, pages_for(end))
        if seq.state:
            is_wanted = not end % PAGE_TOKENS and (
                end >= seq.prompt_length or self._is_lasting_snapshot(seq, end)
            )
            size = self.shape.state_pages
            has_room = self._can_spare(size)
            if self.tiers and end in seq.checkpoints:  # admission has left room for this one
                has_room = size <= self.pool.available
            takes_snapshot = is_wanted and has_room
            pages += seq.state.begin_step(self._new_state() if takes_snapshot else None, drafts)
            _measure_room(seq)
        return pages

    def _pages_read(self, seq: SequenceState, start: int, stop: int) -> list[int]:
        """The KV pages that rows from position `start` on read, up to page `stop`."""
        tables, pages = seq.tables, []
        if self._has_one_table:
            return tables[0].columns[0][:stop]
        places = [slice(t.group.first_read(start) - t.first, stop - t.first) for t in tables]
        for part, column in self._columns:
            pages += tables[part].columns[column][places[part]]
        return pages

    def commit(self, seq: SequenceState, end: int, unwanted: int = 0) -> None:
        """Takes the sequence's oldest step, which ended at `end`, less its `unwanted` last rows.

        Recurrent state can lose only drafted rows. If it must lose more, it loses the whole step.
        """
        if seq.copy_sources:
            self.pool.release(seq.copy_sources)
            seq.copy_sources = []
        start, state = seq.computed, seq.state
        if state is None:
            end -= unwanted
        elif unwanted > state.drafts:
            state.discard_step()
            end = start
        else:
            end -= unwanted
            if snapshot := state.commit_step(unwanted):
                self._publish_snapshot(seq, snapshot, end)
        seq.computed = end
        if end // PAGE_TOKENS > start // PAGE_TOKENS:
            for table in seq.tables:
                for page in range(table.filled, end // PAGE_TOKENS):
                    self._publish(seq, table, page)
                self._slide(seq, table, end)
            if self.tiers:
                self.tiers.save_progress(seq, start, end)
        if state:
            state.trim()
            _measure_room(seq)
        # What it has just given up is replaced at once, before a newcomer can take the room.
        if not self.shape.is_plain and seq.room < seq.length:
            self.grow(seq)

    # Hand-offs and tiers

    def lend(self, leg: LegId, keys: list[bytes], now: float) -> None:
        """Opens a lease on as much of these pages as another worker could resume from."""
        position = self._prefixes.resume_position(keys.__getitem__, len(keys) * PAGE_TOKENS)
        self.leases.lend_cached(leg, self._prefixes.hits(keys.__getitem__, position), position, now)

    def start_pull(self, seq: SequenceState) -> Fetch | None:
        """A fetch of what the sequence lacks and its source has, if there is any."""
        if seq.source is None or seq.pull_failed:
            return None
        tokens, tables, state = min(seq.pull_to, seq.reusable), seq.tables, seq.state
        has_every_part = self.shape.is_plain or not seq.source_goes_on
        if not has_every_part:  # while the holder decodes, only full attention stays as it is
            tokens = whole_pages(min(tokens, seq.awaited))
            tables, state = tables[: self.shape.has_full_attention], None
            if not tables or seq.computed >= tokens:
                return None
        elif seq.computed >= tokens and not seq.awaited:
            return None
        seq.is_mixed |= seq.source.is_mixed
        selection = Selection(tokens, tuple(table.filled for table in tables), state is not None)
        targets = self._targets(seq, selection)
        self.pulls.start(fetch := Fetch(seq, selection, targets, has_every_part, source=seq.source))
        return fetch

    def start_read(self, seq: SequenceState, costs: Costs) -> TierRead | None:
        """A read from a tier, if that beats computing. With none, check that `awaited` is 0."""
        self.skip_cached(seq)
        start = seq.computed
        if (choice := self.tiers.choose(seq, start, costs)) is None:
            return None
        tier, position = choice
        if not self.shape.is_plain:
            self._skip_to(seq, position)
            if not (self.grow(seq) and seq.awaited):
                seq.failed_tiers |= {tier}
                return None
        firsts = tuple(table.filled for table in seq.tables)
        targets = self._targets(seq, selection := Selection(position, firsts, bool(seq.state)))
        keys = [part_key(seq.key(page), block.part) for page, block in targets]
        worth = costs.prefill(start, position)
        read = TierRead(
            seq, selection, targets, True, tier=tier, keys=keys, start=start, worth=worth
        )
        self.pulls.start(read)
        self.tiers.by_name[tier].reads[read] = None
        return read

    def _targets(self, seq: SequenceState, selection: Selection) -> list[tuple[int, Block]]:
        # A partial page is overwritten whole, so it no longer counts.
        seq.fetched -= seq.computed % PAGE_TOKENS
        seq.computed = whole_pages(seq.computed)
        tables, state = seq.tables, seq.state
        return [
            (page, state.spare[-1] if state and part == len(tables) else tables[part][page])
            for part, page in self.shape.pull_order(selection)
        ]

    def receive(self, fetch: Copy, pages: int) -> None:
        """The fetch's first `pages` pages are valid. Its full blocks join the prefix cache."""
        seq, tokens = fetch.seq, fetch.selection.tokens
        for page, block in fetch.receive(pages):
            is_full = page < tokens // PAGE_TOKENS
            if seq.state and block.part == self.shape.state_part:
                seq.state.current = seq.state.spare.pop()
                if is_full and self._can_spare(self.shape.state_pages):
                    self._prefixes.publish(seq, block, page)
                    seq.state.spare.append(self._new_state())
            elif is_full:
                self._publish(seq, seq.tables[block.part], page)
        self._count_full_attention(seq)
        if fetch.is_complete and fetch.has_every_part:
            seq.computed, seq.awaited = tokens, 0
            seq.checkpoints.add(whole_pages(tokens))

    def release(self, seq: SequenceState) -> Copy | None:
        """Takes the sequence's pages back. Returns its pull, if any, which must be stopped."""
        if not seq.tables:
            return None
        pull, page = self.pulls.abandon(seq), seq.computed // PAGE_TOKENS
        if seq.computed % PAGE_TOKENS and not (pull or seq.awaited):
            for table in seq.tables:
                self._prefixes.publish_tail(seq, table[page], page, seq.computed)
        if self.tiers:
            self.tiers.save_sequence(seq)
        if seq.state:
            seq.state.reset()
        self._refresh_checkpoints(seq)
        self.pool.release([block for table in seq.tables for block in table.blocks])
        self._sequences -= 1
        seq.tables, seq.state, seq.passing_snapshot = [], None, None
        seq.computed = seq.awaited = seq.room = 0
        seq.is_mixed = seq.predates_reset = False
        return pull

    def audit(self, seqs: Iterable[SequenceState]) -> None:
        """Checks that these sequences, the leases and the pulls account for every pinned page."""
        held = [block for seq in seqs for block in seq.blocks() + seq.copy_sources]
        self.pool.audit(held + self.leases.held_blocks() + self.pulls.held_blocks())

    # Moving a sequence

    def _pull_goal(self, seq: SequenceState) -> int:
        """The position whose windows and state it expects to pull, or 0."""
        if self.shape.is_plain or seq.pull_failed:
            return 0
        if seq.source and not seq.source_goes_on:
            return min(seq.pull_to, seq.reusable)
        return len(seq.tokens) - 1 if seq.mode is Mode.RESERVE else 0

    def _skip_to(self, seq: SequenceState, position: int) -> None:
        """Takes what the cache has of what it needs at `position`. Anything else is awaited."""
        hits = self._prefixes.hits(seq.key, position, [table.filled for table in seq.tables])
        self.pool.hold(found := hits.blocks())
        for block in found:
            block.was_hit = True
            seq.is_mixed |= block.is_mixed
        for table, run in zip(seq.tables, hits.runs, strict=True):
            self._slide(seq, table, position)
            self.pool.release(table.adopt(run))
        if seq.state:
            seq.state.reset(hits.snapshot)
        if hits.is_whole:
            seq.computed, seq.awaited = position, 0
        else:
            seq.awaited = position
            self._count_full_attention(seq)

    def _can_move(self, seq: SequenceState) -> bool:
        """Whether there are pages for new windows and state, even if others pin its old ones."""
        windows = (group for group in self.shape.groups if group.window)
        pages = sum(group.width * group.blocks(seq.length, seq.longest_span) for group in windows)
        return pages + 2 * self.shape.state_pages <= self.pool.available

    def _count_full_attention(self, seq: SequenceState) -> None:
        if self.shape.has_full_attention:
            seq.computed = max(seq.computed, seq.tables[0].filled * PAGE_TOKENS)

    def _copy_partial_page(self, seq: SequenceState, sources: list[Block], end: int) -> None:
        self.pool.hold(sources)
        seq.copy_sources, seq.computed = sources, end
        seq.is_mixed |= any(block.is_mixed for block in sources)

    def _publish(self, seq: SequenceState, table: BlockTable, page: int) -> None:
        self._prefixes.publish(seq, table[page], page)
        table.filled = page + 1

    def _slide(self, seq: SequenceState, table: BlockTable, position: int) -> None:
        """Releases the blocks behind a window."""
        group, first = table.group, table.first
        for page, block in enumerate(table.drop_before(group.first_kept(position)), first):
            is_likely = any(
                group.first_read(each) <= page <= each // PAGE_TOKENS for each in seq.checkpoints
            )
            self.pool.release([block], unlikely=not is_likely)

    # What stays cached

    def _is_lasting_snapshot(self, seq: SequenceState, position: int) -> bool:
        return position in seq.checkpoints or not position % self.shape.snapshot_interval

    def _publish_snapshot(self, seq: SequenceState, snapshot: Block, end: int) -> None:
        """An answer leaves a snapshot at each page's end, and only its latest stays."""
        self._prefixes.publish(seq, snapshot, end // PAGE_TOKENS - 1)
        former = seq.passing_snapshot
        if former and former.key and not (former.holds or former.was_hit):
            self.pool.evict(former)
        seq.passing_snapshot = None if self._is_lasting_snapshot(seq, end) else snapshot

    def _refresh_checkpoints(self, seq: SequenceState) -> None:
        """Their windows and snapshots were released long ago, and should last as its KV does."""
        for position in sorted(seq.checkpoints):
            if not self.shape.is_plain and position <= seq.computed:
                filled = [0 if t.group.window else position // PAGE_TOKENS for t in seq.tables]
                self.pool.hold(blocks := self._prefixes.hits(seq.key, position, filled).blocks())
                self.pool.release(blocks)

    # New blocks

    def _can_spare(self, pages: int) -> bool:
        """Whether every sequence could still start a new page."""
        return pages + self._sequences * self.shape.width <= self.pool.available

    def _new_state(self) -> Block:
        return self.pool.allocate(self.shape.state_part, self.shape.state_pages)

    def _pages_to(self, seq: SequenceState, stops: list[int]) -> int:
        pairs = zip(seq.tables, stops, strict=True)
        return sum(table.group.width * max(0, stop - table.stop) for table, stop in pairs)

    def _extend(self, seq: SequenceState, stops: list[int]) -> None:
        for table, stop in zip(seq.tables, stops, strict=True):
            part, width = table.part, table.group.width
            table.append([self.pool.allocate(part, width) for _ in range(table.stop, stop)])


def _stop(seq: SequenceState, group: PageGroup, first: int) -> int:
    """The page up to which a sequence must have the group's blocks, if they begin at `first`."""
    return min(pages_for(seq.length), first + group.blocks(seq.length, seq.longest_span))


def _measure_room(seq: SequenceState) -> None:
    lacks_state = seq.state and seq.state.lacking > 0
    seq.room = 0 if lacks_state else PAGE_TOKENS * min(table.stop for table in seq.tables)

"""Decides who holds pages, and what each step computes.

There are no phases: a slot has tokens, and some of them are computed. A step decodes first. Prompts
get what is left of its tokens, which is at least a quarter, and of its time if anything decodes.
If there are more streams than tokens in a step, they take turns. fairness.py orders the prompts.

A slot is admitted with pages for all the tokens that it has, so only a new token can find the pool
full. Then leases go first, then reservations, and then the newest slot of whoever has the most. The
oldest running slot is never the one to go, which is why the scheduler always makes progress.
"""

import math
from collections import Counter, deque
from collections.abc import Iterator
from operator import attrgetter

from baton.backends.batch import Chunk
from baton.engine.cache.leases import Leases
from baton.engine.cache.pages import PagePool
from baton.engine.cache.pulls import Abandon, Fetch, Pulls
from baton.engine.fairness import SlotShares, WaitingQueue
from baton.engine.grammar import ComputeMask, DropGrammar
from baton.engine.media.cache import Encoding
from baton.engine.media.inputs import AbandonEmbeddings, EmbeddingFetch, EncoderInputs
from baton.engine.state import Mode, SequenceState, SequenceStatus
from baton.protocol.costs import Costs, prompt_allowance
from baton.protocol.messages import (
    CachedMedia,
    CacheEvents,
    CaughtUp,
    Computing,
    Counted,
    LowOnPages,
    Offered,
    Report,
    Reserved,
)
from baton.protocol.model import PAGE_TOKENS
from baton.protocol.pages import pages_for, whole_pages
from baton.protocol.workers import CROWDED_PAGES, Limits

Work = Fetch | Abandon | ComputeMask | DropGrammar | Encoding | EmbeddingFetch | AbandonEmbeddings
Action = Report | CacheEvents | CachedMedia | Counted | Work
Plan = dict[SequenceState, Chunk]

# Prompt logprobs need a row of logits for each token, which is up to a megabyte.
_SCORED_ROWS = 256
# Slots that wait for an encoder get this many seats at most, and about half of the seats and pages.
_AWAITING = 16
_STEPPED = attrgetter("stepped")


class Scheduler:
    def __init__(self, limits: Limits, costs: Costs, actions: list[Action]) -> None:
        self.limits = limits
        self.costs = costs
        self.pool = PagePool(limits.pages)
        self.leases = Leases(self.pool)
        self.pulls = Pulls(self.pool)
        self.encoder_inputs = EncoderInputs(actions)
        self.waiting = WaitingQueue()  # bounded by what the frontends admit
        self.reserved: dict[SequenceState, None] = {}
        self.running: dict[SequenceState, None] = {}  # oldest first
        self.preemptions = 0
        self._actions = actions

    def plan(self) -> Plan:
        plan: Plan = {}
        budget = self.limits.step_tokens
        for seq in list(self.running):
            if (
                seq.status is SequenceStatus.RUNNING
                and len(seq.tokens) > len(seq.pages) * PAGE_TOKENS
            ):
                self._grow(seq)
        if not self.running:
            self._make_way()
        if self.waiting:
            self._share_room()
            self._backfill()
        if self.pool.available < CROWDED_PAGES * len(self.running):
            self._ask_for_room()
        if any(seq.isolated and self._schedule(seq, budget, plan) for seq in self.running):
            return plan
        streams = [seq for seq in self.running if seq.decodes]
        if len(streams) == len(self.running) <= budget and not self.waiting:  # as in most steps
            for seq in streams:
                self._schedule(seq, 1, plan)
        else:
            self._plan_with_prompts(streams, plan)
        self.waiting.clock += sum(len(chunk.tokens) for chunk in plan.values())
        return plan

    def enqueue(self, seq: SequenceState) -> None:
        uncached = len(seq.tokens) - PAGE_TOKENS * len(self.pool.find(seq.reusable_keys()))
        if seq.media:  # a tail may cover its last page
            seq.awaits_media = seq.media[-1].end > len(seq.tokens) - uncached + PAGE_TOKENS
        self.waiting.add(seq, uncached)

    def admit_takers(self) -> None:
        """Admits slots that need no step yet.

        The others wait for one with room for them, by when more of their prefix may be cached.
        """
        while self.waiting and self._is_taker(self.waiting.first()) and self._admit_next():
            pass

    def advance(self, seq: SequenceState, computed: int) -> None:
        """Notes that the slot's KV is now complete up to `computed`."""
        for page in range(seq.computed // PAGE_TOKENS, computed // PAGE_TOKENS):
            if self.pool.publish(seq.pages[page], seq.key(page)):
                self.pool.events.append(seq.stored(page))
            self._publish_tail(seq, page, computed)
        seq.computed = computed
        if seq.copied:
            self.pool.release([seq.copied.pop()])

    def proceed(self, seq: SequenceState) -> None:
        """Takes a reserved slot as far as it can go: pull what is missing, and then run."""
        if seq.status is not SequenceStatus.RESERVED or seq in self.pulls:
            return
        missing = pages_for(len(seq.tokens)) - len(seq.pages)
        # Requeued, it finds its full pages again in the prefix cache.
        if seq.computed > seq.reusable or missing > self.pool.available:
            self._requeue(seq)
            return
        seq.pages += self.pool.allocate(missing)
        if fetch := self.pulls.start(seq):
            self._actions.append(fetch)
        elif seq.mode is not Mode.RESERVE:
            seq.source = None
            del self.reserved[seq]
            seq.move(SequenceStatus.RUNNING)
            self.running[seq] = None
            if seq.mode is Mode.HAND_OFF and not seq.offered:
                self.offer(seq)
        elif seq.source and (seq.mask or not seq.sampling.grammar):
            self._actions.append(CaughtUp(seq.leg))

    def offer(self, seq: SequenceState) -> None:
        """Opens the slot's one lease. A slot that is not running has nothing to lend."""
        if seq.status is SequenceStatus.RUNNING and not seq.offered:
            seq.offered = True
            self.leases.open(seq)
        self._actions.append(Offered(seq.leg))

    def end(self, seq: SequenceState) -> None:
        if seq.status is SequenceStatus.WAITING:
            self.waiting.remove(seq)
        self.waiting.ended(seq)
        self._evict(seq, SequenceStatus.ENDED)

    @staticmethod
    def _is_taker(seq: SequenceState) -> bool:
        return seq.mode is Mode.RESERVE or seq.source is not None

    def _plan_with_prompts(self, streams: list[SequenceState], plan: Plan) -> None:
        budget = self.limits.step_tokens
        kept = min(budget - 1, max(1, budget // 4))  # for prompts
        if take_turns := len(streams) > budget - kept:
            streams.sort(key=_STEPPED)
        unplanned = iter(streams)
        while budget > kept and (seq := next(unplanned, None)):
            budget -= self._schedule(seq, 1, plan)
        budget = self._plan_prompts(budget, plan)
        while budget > 0 and (seq := next(unplanned, None)):
            budget -= self._schedule(seq, 1, plan)
        for seq in plan if take_turns else ():
            seq.stepped = self.waiting.clock + 1

    def _plan_prompts(self, budget: int, plan: Plan) -> int:
        """Returns what is left of the budget."""
        seconds, leader = math.inf, None
        # A stream that is moving here should not find a long step in its way.
        if plan or any(len(seq.tokens) > seq.prompt_length for seq in self.reserved):
            decoding = self.costs.decode(len(plan), sum(seq.computed for seq in plan))
            seconds = prompt_allowance(decoding, self.limits.gap_target)
        prompts = self._prompts()
        while budget > 0 and seconds > 0 and (prompt := next(prompts, None)):
            self._skip_cached(prompt)
            if prompt.isolated:  # it has just been admitted, and gets this step or the next
                if not plan:
                    self._schedule(prompt, budget, plan)
                return 0 if plan else self._plan_prompts(budget, plan)
            each = self.costs.prefill(prompt.computed, prompt.computed + 1)
            count = self._schedule(prompt, math.ceil(min(budget, seconds / each)), plan)
            budget, seconds = budget - count, seconds - count * each
            leader = leader or (prompt if count else None)
        if leader:
            self.waiting.led(leader)
        return budget

    def _share_room(self) -> None:
        """If the worker is full, preempts those who have too much for those who have too little."""
        while self.waiting and not self.pulls.freeing and self._is_full_for(self.waiting.first()):
            slots = SlotShares([*self.running, *self.reserved], self.limits)
            newcomer = next(filter(slots.owes, self.waiting), None)
            if newcomer is None or (newcomer.awaits_media and self._enough_await_media()):
                return
            if (victims := self._victims(newcomer, slots)) is None:
                return
            for victim in victims:
                self.preemptions += 1
                self._requeue(victim)
            if not self._admit(newcomer):
                return

    def _backfill(self) -> None:
        """While the first in line lacks pages, lets much smaller ones use those that are free.

        They are preempted as soon as that would let it in, so they never delay it.
        """
        if not self.waiting or self.pulls.freeing or not self._is_full_for(self.waiting.first()):
            return
        first = self.waiting.first()
        passers = [seq for seq in [*self.running, *self.reserved] if seq.passed is first]
        if self._would_fit(first, passers):
            for seq in passers:
                self.preemptions += 1
                self._requeue(seq)
            if passers:
                self._admit(first)
            return
        longest = min(len(first.tokens) // 4, self.limits.pages * PAGE_TOKENS // 8)
        for seq in [s for s in self.waiting if len(s.tokens) <= longest and not s.awaits_media]:
            if not self._admit(seq):
                return
            seq.passed = first

    def _would_fit(self, seq: SequenceState, victims: list[SequenceState]) -> bool:
        hits = self.pool.find(seq.reusable_keys())
        needed = pages_for(len(seq.tokens)) - len(hits) + self.pool.unpinned(hits)
        freed = self.pool.freed_by(Counter(page for each in victims for page in each.pages))
        admitted = len(self.running) + len(self.reserved) - len(victims)
        room = self.pool.available + len(freed.difference(hits))
        return admitted < self.limits.max_num_seqs and needed + admitted <= room

    def _is_full_for(self, seq: SequenceState) -> bool:
        """At a glance: it ignores the pages that the slot would share with others."""
        admitted = len(self.running) + len(self.reserved)
        needed = pages_for(len(seq.tokens)) + admitted
        return admitted >= self.limits.max_num_seqs or needed > self.pool.available

    def _victims(self, newcomer: SequenceState, slots: SlotShares) -> list[SequenceState] | None:
        """Those whose preemption makes room for `newcomer`. None if all that is owed would not."""
        victims: list[SequenceState] = []
        while not self._would_fit(newcomer, victims):
            if (victim := slots.owes(newcomer)) is None:
                return None
            slots.vacate(victim)
            victims.append(victim)
        return victims

    def _ask_for_room(self) -> None:
        staying = [seq for seq in self.running if not seq.crowded]
        spare = self.pool.available + sum(len(s.pages) for s in self.running if s.crowded)
        while len(staying) > 1 and spare < CROWDED_PAGES * len(staying):
            (newest := staying.pop()).crowded = True
            spare += len(newest.pages)
            self._actions.append(LowOnPages(newest.leg))

    def _prompts(self) -> Iterator[SequenceState]:
        """The slots with more to compute than decoding, in order. Those that wait are admitted."""
        waiting, rank = self.waiting, self.waiting.rank
        begun = deque(sorted((s for s in self.running if not (s.decodes or s.isolated)), key=rank))
        while begun or waiting:
            is_next = waiting and not (begun and rank(begun[0]) <= rank(waiting.first()))
            if is_next and (admitted := self._admit_next()):
                if admitted.status is SequenceStatus.RUNNING:
                    yield admitted
            elif begun:
                yield begun.popleft()
            else:
                return

    def _skip_cached(self, seq: SequenceState) -> None:
        """Takes the pages that another slot has computed since this one was admitted."""
        first = seq.computed // PAGE_TOKENS
        if hits := self.pool.find(seq.reusable_keys(first)):
            end = first + len(hits)
            self.pool.hold(hits)
            self.pool.release(seq.pages[first:end])
            seq.pages[first:end] = hits
            seq.computed = end * PAGE_TOKENS

    def _schedule(self, seq: SequenceState, budget: int, plan: Plan) -> int:
        copy_from = self._borrow(seq, plan) if seq.fork_of and budget > 0 else None
        embeddings = None
        if seq.media and budget > 0:
            copy_from = self._borrow_tail(seq) if copy_from is None else copy_from
            budget = min(budget, self.encoder_inputs.reach(seq) - seq.computed)
            embeddings = self.encoder_inputs.embeddings(seq)
        if seq.sampling.prompt_logprobs is not None and seq.needs_prompt_outputs:
            scored = sum(len(chunk.logprobs.targets) for chunk in plan.values() if chunk.logprobs)
            budget = min(budget, _SCORED_ROWS - scored)
        start = seq.computed
        end = min(len(seq.tokens) - seq.mask_is_late, start + budget, len(seq.pages) * PAGE_TOKENS)
        if end > start:
            if not (seq.announced and seq.decodes):
                seq.announced = True
                self._actions.append(Computing(seq.leg, start))
            plan[seq] = seq.chunk(end, copy_from, embeddings)
        return max(0, end - start)

    @staticmethod
    def _borrow(seq: SequenceState, plan: Plan) -> int | None:
        """The twin's copy of the prompt's last page, which the prefix cache cannot supply.

        The twin must be in this step, so that the page stays its own until it has been copied.
        """
        fork_of, seq.fork_of = seq.fork_of, None
        shared = len(seq.tokens) - 1
        if fork_of not in plan or fork_of.computed < shared or seq.reusable != shared:
            return None
        if not seq.computed == whole_pages(shared) < shared:
            return None
        if seq.media and seq.media[-1].end > shared:  # that token could not be computed at once
            return None
        seq.computed = shared
        return fork_of.pages[shared // PAGE_TOKENS]

    def _borrow_tail(self, seq: SequenceState) -> int | None:
        """A cached page that takes the slot past the end of an item, and on to some text."""
        number, offset = divmod(seq.computed, PAGE_TOKENS)
        if offset or seq.needs_prompt_outputs or not (tail := seq.tail(number, seq.reusable)):
            return None
        end, page = tail[0], self.pool.find_tail(tail[1])
        # The copy is made in a step, so there must be a token that can be computed at once.
        is_stuck = end + seq.mask_is_late == len(seq.tokens)
        if page is None or is_stuck or any(span.start == end for span in seq.media):
            return None
        self.pool.hold([page])
        seq.copied.append(page)
        if seq.hits == seq.computed:
            seq.hits = end
        seq.computed = end
        return page

    def _publish_tail(self, seq: SequenceState, page: int, computed: int) -> None:
        if seq.media and (tail := seq.tail(page, computed)):
            self.pool.publish_tail(seq.pages[page], tail[1])

    def _admit_next(self) -> SequenceState | None:
        seq: SequenceState | None = self.waiting.first()
        if seq and seq.awaits_media and self._enough_await_media():
            seq = next((other for other in self.waiting if not other.awaits_media), None)
        return seq if seq and self._admit(seq) else None

    def _admit(self, seq: SequenceState) -> bool:
        admitted = len(self.running) + len(self.reserved)
        if admitted >= self.limits.max_num_seqs:
            return False
        hits = self.pool.find(seq.reusable_keys())
        fresh = pages_for(len(seq.tokens)) - len(hits)
        # A spare page for each seated slot keeps a newcomer from being preempted straight away.
        while fresh + self.pool.unpinned(hits) + admitted > self.pool.available:
            # Or two workers could each be full of what they have lent to the other.
            if not self.leases.revoke_one(only_from_cache=True):
                return False
        self.waiting.remove(seq)
        self.pool.hold(hits)
        seq.pages = hits + self.pool.allocate(fresh)
        seq.computed = len(hits) * PAGE_TOKENS
        seq.move(SequenceStatus.RESERVED)
        self.reserved[seq] = None
        if seq.hits is None:
            seq.hits = seq.computed
            if seq.mode is Mode.RESERVE:
                self._actions.append(Reserved(seq.leg))
        self.proceed(seq)
        return True

    def _enough_await_media(self) -> bool:
        admitted = [*self.running, *self.reserved]
        idle = [s for s in admitted if s.awaits_media and s.computed < s.media[-1].end]
        slots = max(1, min(_AWAITING, self.limits.max_num_seqs // 2))
        return len(idle) >= slots or 2 * sum(len(s.pages) for s in idle) > self.limits.pages

    def _make_way(self) -> None:
        """With nothing to compute, a slot that could run goes ahead of reservations.

        Otherwise two workers could each be full of reservations that wait on the other.
        """
        seq = next((seq for seq in self.waiting if seq.mode is not Mode.RESERVE), None)
        if seq is None or any(other.mode is not Mode.RESERVE for other in self.reserved):
            return
        while not self._admit(seq) and self.reserved and not self.pulls.freeing:
            self._requeue(next(reversed(self.reserved)))

    def _grow(self, seq: SequenceState) -> None:
        while not self.pool.available:
            if self.pulls.freeing:
                return
            if self.leases.revoke_one():
                continue
            victim = SlotShares(self.reserved or self.running, self.limits).most_privileged()
            self.preemptions += 1
            self._requeue(victim)
            if victim is seq:
                return
        seq.pages += self.pool.allocate(1)

    def _requeue(self, seq: SequenceState) -> None:
        self.leases.end(seq.leg)
        self._evict(seq, SequenceStatus.WAITING)
        self.waiting.put_first(seq)

    def _evict(self, seq: SequenceState, status: SequenceStatus) -> None:
        seq.move(status)
        self.reserved.pop(seq, None)
        self.running.pop(seq, None)
        if abandon := self.pulls.abandon(seq):
            self._actions.append(abandon)
        elif seq.computed % PAGE_TOKENS:
            self._publish_tail(seq, seq.computed // PAGE_TOKENS, seq.computed)
        self.encoder_inputs.forget(seq)
        self.pool.release(seq.pages)
        seq.pages = []
        seq.computed, seq.passed = 0, None

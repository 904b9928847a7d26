"""Decides what each step computes, and which sequences hold memory.

There is no prefill phase or decode phase: a sequence has tokens, and some of them are computed.
A step serves the decoding sequences first. Prompts get the rest of its token budget, which is at
least a quarter, and a bounded share of its time if anything decodes. If there are more decoding
sequences than the budget allows, they take turns. fairness.py orders the prompts.

A sequence is admitted with the pages that its tokens need, so it is mostly a new token that finds
the pool full. Then leases are revoked first, then reservations, and then the newest sequence of
whoever has the most is preempted. That is never the oldest running one, so the scheduler always
makes progress.

A step may be planned while the one before it is in flight, and then goes on from where that ends.
It is left empty if it would have to preempt, or if an isolated sequence is running. The next plan
then finds nothing in flight, and may do either. The same goes for drafts, which need a sequence's
latest token, and leave it unknown where the next step starts. A step with prompts has no drafts.
"""

import math
from collections import deque
from collections.abc import Collection, Iterator, Sequence
from itertools import chain
from operator import attrgetter

from baton.backends.batch import Chunk
from baton.engine.adapters import LoadAdapter
from baton.engine.cache.manager import KVCacheManager
from baton.engine.cache.pulls import Abandon, Fetch
from baton.engine.cache.tier_actions import ClearTier, TierRead, TierWrite
from baton.engine.fairness import SlotShares, WaitingQueue
from baton.engine.grammar import ComputeDraftMasks, ComputeMask, DropGrammar
from baton.engine.media.cache import Encoding
from baton.engine.media.inputs import AbandonEmbeddings, EmbeddingFetch, EncoderInputs
from baton.engine.speculation.drafts import Draft
from baton.engine.speculator import Speculator
from baton.engine.state import Mode, SequenceState, SequenceStatus
from baton.protocol import messages as m
from baton.protocol.cache_shape import CacheShape
from baton.protocol.costs import Costs, prompt_allowance, spare_seconds
from baton.protocol.model import PAGE_TOKENS
from baton.protocol.tiers import TierName
from baton.protocol.workers import CROWDED_PAGES, Limits

# What the engine asks its worker to do, and that with what it asks the worker to send.
GrammarWork = ComputeMask | ComputeDraftMasks | DropGrammar
MediaWork = Encoding | EmbeddingFetch | AbandonEmbeddings
TierWork = TierRead | TierWrite | ClearTier
Work = Fetch | Abandon | GrammarWork | MediaWork | TierWork | LoadAdapter
Action = m.Report | m.CacheEvents | m.CachedMedia | m.Counted | Work
Plan = dict[SequenceState, Chunk]

# Prompt logprobs need a row of logits for each token, which is up to a megabyte.
_MAX_LOGPROB_ROWS = 256
# Sequences that wait for an encoder may hold this many slots, and about half of slots and pages.
_MAX_AWAITING_MEDIA = 16


class _StepInFlightError(Exception):
    """Memory cannot be taken from a sequence yet. The step in flight may use it, or free some."""


class Scheduler:
    def __init__(
        self,
        limits: Limits,
        shape: CacheShape,
        costs: Costs,
        actions: list[Action],
        tiers: Sequence[TierName] = (),
    ) -> None:
        self.limits = limits
        self.costs = costs
        self.cache = KVCacheManager(limits.pages, shape, tiers)
        self.encoder_inputs = EncoderInputs(actions)
        self.waiting = WaitingQueue()  # bounded by what the frontends admit
        self.reserved: dict[SequenceState, None] = {}
        self.running: dict[SequenceState, None] = {}  # oldest first
        self.preemptions = 0
        self.lends_cores = False  # its spare time goes to another worker's prompts, not to drafts
        self.speculator = Speculator(limits, costs)
        self._shape = shape
        self._actions = actions
        self._in_flight: Plan = {}  # the step that the one being planned will follow

    @property
    def speculates(self) -> bool:
        return self.limits.speculate and not self.lends_cores

    def plan(self, in_flight: Plan) -> Plan:
        self._in_flight = in_flight
        if any(seq.drafts.planned for seq in in_flight):
            return {}
        try:
            self._make_room()
        except _StepInFlightError:
            return {}

        plan: Plan = {}
        budget = self.limits.step_tokens
        for seq in self.running:
            if seq.isolated and (in_flight or self._schedule(seq, budget, plan)):
                return plan
        decoding = [seq for seq in self.running if seq.decodes]
        if len(decoding) == len(self.running) <= budget and not self.can_admit():  # as is usual
            drafts = self.speculator.choose(decoding, self.costs) if self.speculates else {}
            if drafts and in_flight:
                return {}
            for seq in decoding:
                self._schedule(seq, 1, plan, drafts.get(seq))
        else:
            self._plan_mixed(decoding, plan)
        self.waiting.clock += sum(len(chunk.tokens) for chunk in plan.values())
        return plan

    def slack(self) -> float:
        """How long after the last step the next may start. Only streams that ran here can wait."""
        seqs, limits = self.running, self.limits
        if self.waiting or not 0 < len(seqs) <= limits.step_tokens:
            return 0.0
        if not all(seq.decodes and seq.announced for seq in seqs):
            return 0.0
        decoding = self.costs.decode(len(seqs), sum(seq.computed for seq in seqs))
        longest = self.costs.prefill(0, limits.step_tokens)  # as if the prompts were in its step
        return min(spare_seconds(decoding, limits.gap_target), longest)

    def enqueue(self, seq: SequenceState) -> None:
        cached = self.cache.match(seq)
        if seq.media:  # a cached partial page may cover one page more
            seq.awaits_media = seq.media[-1].end > cached + PAGE_TOKENS
        if self.cache.tiers and (choice := self.cache.tiers.choose(seq, cached, self.costs)):
            _, cached = choice
        self.waiting.add(seq, len(seq.tokens) - cached)

    def admit_takers(self) -> None:
        """Admits sequences that only reserve or pull, since those need no step yet.

        Others wait until a step has room for them, by when more of their prefix may be cached.
        """
        while self.waiting and self.waiting.first().is_taker and self._admit_next():
            pass

    def proceed(self, seq: SequenceState) -> None:
        """Takes a reserved sequence as far as it can go: pull what is missing, and then run."""
        if seq.status is not SequenceStatus.RESERVED or self.cache.pulls.get(seq):
            return
        cache = self.cache
        if seq.computed > seq.reusable or not (cache.follow_source(seq) and cache.grow(seq)):
            self._requeue(seq)  # it will find its full pages again in the prefix cache
        elif fetch := cache.start_pull(seq):
            self._actions.append(fetch)
        elif seq.mode is not Mode.RESERVE:
            seq.source = None
            self._read_or_run(seq)
        elif seq.source and (seq.mask or not seq.sampling.grammar):
            self._actions.append(m.CaughtUp(seq.leg))

    def _read_or_run(self, seq: SequenceState) -> None:
        if self.cache.tiers and (read := self.cache.start_read(seq, self.costs)):
            self._actions.append(read)
        elif seq.awaited:  # there were no pages for what it would have read
            self._requeue(seq)
        else:
            del self.reserved[seq]
            seq.move(SequenceStatus.RUNNING)
            self.running[seq] = None
            if seq.mode is Mode.HAND_OFF and not seq.offered:
                self.offer(seq)

    def offer(self, seq: SequenceState) -> None:
        """Opens the sequence's one lease. A sequence that is not running has nothing to lend."""
        if seq.status is SequenceStatus.RUNNING and not seq.offered:
            seq.offered = True
            self.cache.leases.open(seq)
        self._actions.append(m.Offered(seq.leg))

    def end(self, seq: SequenceState) -> None:
        if seq.status is SequenceStatus.WAITING:
            self.waiting.remove(seq)
        self.waiting.ended(seq)
        self._evict(seq, SequenceStatus.ENDED)

    # Filling a step

    def _plan_mixed(self, decoding: list[SequenceState], plan: Plan) -> None:
        budget = self.limits.step_tokens
        for_prompts = min(budget - 1, max(1, budget // 4))
        if take_turns := len(decoding) > budget - for_prompts:
            decoding.sort(key=attrgetter("last_turn"))
        unplanned = iter(decoding)
        while budget > for_prompts and (seq := next(unplanned, None)):
            budget -= self._schedule(seq, 1, plan)
        budget = self._plan_prompts(budget, plan)
        while budget > 0 and (seq := next(unplanned, None)):
            budget -= self._schedule(seq, 1, plan)
        for seq in plan if take_turns else ():
            seq.last_turn = self.waiting.clock + 1

    def _plan_prompts(self, budget: int, plan: Plan) -> int:
        """Returns what is left of the budget."""
        seconds, leader = math.inf, None
        # Nor should a long step delay a stream that is being moved here, or that sits this one out.
        absent = chain(self.reserved, self._in_flight)
        if plan or any(len(seq.tokens) > seq.prompt_length for seq in absent):
            decoding = self.costs.decode(len(plan), sum(seq.computed for seq in plan))
            seconds = prompt_allowance(decoding, self.limits.gap_target)
        prompts = self._prompts()
        while budget > 0 and seconds > 0 and (prompt := next(prompts, None)):
            if not self.cache.skip_cached(prompt):
                continue
            if prompt.isolated:  # it has just been admitted, and gets this step or the next
                if plan or self._in_flight or self._schedule(prompt, budget, plan):
                    return 0
                return self._plan_prompts(budget, plan)
            each = self.costs.prefill(prompt.scheduled, prompt.scheduled + 1)
            count = self._schedule(prompt, math.ceil(min(budget, seconds / each)), plan)
            budget, seconds = budget - count, seconds - count * each
            leader = leader or (prompt if count else None)
        if leader:
            self.waiting.led(leader)
        return budget

    def _prompts(self) -> Iterator[SequenceState]:
        """The sequences that have a prompt to compute, in order. Waiting ones are admitted."""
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

    def _schedule(
        self, seq: SequenceState, budget: int, plan: Plan, draft: Draft | None = None
    ) -> int:
        """Adds up to `budget` of the sequence's tokens to the plan, and returns how many."""
        if seq.deferred:  # otherwise it would always be in flight, and its commands would starve
            return 0
        embeddings, limit = None, seq.length - seq.mask_is_late
        if (seq.fork_of or seq.media) and budget > 0:
            self._skip_partial_page(seq, plan)
            limit = min(limit, self.encoder_inputs.computable(seq))
            embeddings = self.encoder_inputs.embeddings(seq)
        if seq.sampling.prompt_logprobs is not None and seq.needs_prompt_outputs:
            scored = sum(len(chunk.logprobs.targets) for chunk in plan.values() if chunk.logprobs)
            budget = min(budget, _MAX_LOGPROB_ROWS - scored)
        start = seq.scheduled
        end = min(limit, start + budget)
        if seq.state or end > seq.room:
            end = self.cache.chunk_end(seq, end)
        if seq.longest_span and end > start and (span := seq.span_around(end)):
            # It stops before the span, or if it starts there, goes over its budget to the end.
            is_ready = span.start <= start and span.end <= min(limit, seq.room)
            end = span.end if is_ready else span.start
        if end <= start:
            return 0
        if not (seq.announced and seq.decodes):
            seq.announced = True
            self._actions.append(m.Computing(seq.leg, seq.computed))
        drafts = self._take_draft(seq, draft) if draft else ()
        pages = self.cache.begin_step(seq, end + len(drafts), len(drafts))
        plan[seq] = seq.chunk(end, pages, embeddings, drafts)
        return end - start

    def _skip_partial_page(self, seq: SequenceState, plan: Plan) -> None:
        """Moves the sequence into its next page, if another's copy of that page is of use."""
        parent, seq.fork_of = seq.fork_of, None
        if seq.room > seq.computed and not seq.in_flight:
            if parent and parent in plan:
                self.cache.fork(seq, parent)
            if seq.media:
                self.cache.skip_media_tail(seq)

    def _take_draft(self, seq: SequenceState, draft: Draft) -> Sequence[int]:
        """As many of the draft's tokens as there are spare pages for."""
        tokens = draft.tokens[: self.cache.make_room_for_drafts(seq, len(draft.tokens))]
        seq.drafts.planned, seq.draft_masks = draft if tokens else None, []
        if tokens and seq.sampling.grammar:
            self._actions.append(ComputeDraftMasks(seq, tokens))
        return tokens

    # Admission

    @property
    def _admitted(self) -> list[SequenceState]:
        return [*self.running, *self.reserved]

    def _fits(self, seq: SequenceState, victims: Collection[SequenceState] = ()) -> bool:
        has_slot = len(self.running) + len(self.reserved) - len(victims) < self.limits.max_num_seqs
        return has_slot and self.cache.spare_after(seq, victims) >= self._headroom(seq, victims)

    def _headroom(self, seq: SequenceState, victims: Collection[SequenceState] = ()) -> int:
        """The pages that must stay spare if `seq` is admitted in place of `victims`.

        A page for each other sequence keeps a new one from being preempted at once. With a tier,
        each prompt gets room for a snapshot too, without which its saved KV would be of no use.
        """
        others = len(self.running) + len(self.reserved) - len(victims)
        pages = others * self._shape.width
        if others and self._shape.state_pages and self.cache.tiers:
            staying = [seq, *(each for each in self._admitted if each not in victims)]
            pages += self._shape.state_pages * sum(s.computed < s.prompt_length for s in staying)
        return pages

    @property
    def only_decodes(self) -> bool:
        """Whether the next step would have no prompt in it."""
        return all(seq.decodes for seq in self.running) and not self.can_admit()

    def can_admit(self) -> bool:
        """Whether a waiting sequence may get a slot."""
        return bool(self.waiting) and len(self._admitted) < self.limits.max_num_seqs

    def _admit_next(self) -> SequenceState | None:
        seq: SequenceState | None = self.waiting.first()
        if seq and seq.awaits_media and self._enough_await_media():
            seq = next((other for other in self.waiting if not other.awaits_media), None)
        if seq and self.cache.tiers and self._awaits_read(seq):
            others = (s for s in self.waiting if not (s.awaits_media or self._awaits_read(s)))
            seq = next(others, None)
        return seq if seq and self._admit(seq) else None

    def _awaits_read(self, seq: SequenceState) -> bool:
        """Whether another sequence is reading its next pages, as with a prompt's choices."""
        reads = (pull for pull in self.cache.pulls if isinstance(pull, TierRead))
        return not seq.is_taker and any(read.is_bringing(seq) for read in reads)

    def _admit(self, seq: SequenceState) -> bool:
        if len(self.running) + len(self.reserved) >= self.limits.max_num_seqs:
            return False
        while not self._fits(seq):
            # Otherwise two workers could each be full of prefixes that they lent to the other.
            if not self.cache.leases.revoke_one(only_from_cache=True):
                return False
        self.waiting.remove(seq)
        self.cache.allocate(seq)
        seq.move(SequenceStatus.RESERVED)
        self.reserved[seq] = None
        if seq.cached is None:
            seq.cached = seq.computed
            if seq.mode is Mode.RESERVE:
                self._actions.append(m.Reserved(seq.leg))
        self.proceed(seq)
        return True

    def _enough_await_media(self) -> bool:
        idle = [s for s in self._admitted if s.awaits_media and s.computed < s.media[-1].end]
        slots = max(1, min(_MAX_AWAITING_MEDIA, self.limits.max_num_seqs // 2))
        return len(idle) >= slots or 2 * sum(s.pages for s in idle) > self.limits.pages

    # Making room

    def _make_room(self) -> None:
        for seq in list(self.running):
            if seq.length > seq.room and seq in self.running:
                self._grow(seq)
        if not self.running:
            self._pass_reservations()
        if self.waiting:
            self._preempt_for_fairness()
            self._backfill()
        if self.cache.pool.available < CROWDED_PAGES * self._shape.width * len(self.running):
            self._report_low_on_pages()

    def _may_be_blocked(self) -> bool:
        """Whether the first in line may not fit. It is quick, since it ignores cached pages."""
        if not self.waiting or self.cache.pulls.freeing:
            return False
        admitted = len(self.running) + len(self.reserved)
        first, shape = self.waiting.first(), self._shape
        needed = shape.most_pages(len(first.tokens), first.longest_span) + self._headroom(first)
        return admitted >= self.limits.max_num_seqs or needed > self.cache.pool.available

    def _preempt_for_fairness(self) -> None:
        """On a full worker, users and requests that hold too much give way to those with less."""
        while self._may_be_blocked():
            shares = SlotShares(self._admitted, self.limits)
            newcomer = next(filter(shares.victim_for, self.waiting), None)
            if newcomer is None or (newcomer.awaits_media and self._enough_await_media()):
                return
            victims: list[SequenceState] = []
            while not self._fits(newcomer, victims):
                if (victim := shares.victim_for(newcomer)) is None:
                    return
                shares.remove(victim)
                victims.append(victim)
            active = {seq for seq in self._admitted if seq.mode is not Mode.RESERVE}
            if newcomer.mode is Mode.RESERVE and active and active.issubset(victims):
                return  # only reservations would be left, and `_pass_reservations` would undo that
            self._preempt(victims)
            if not self._admit(newcomer):
                return

    def _backfill(self) -> None:
        """While the first in line lacks pages, lets much shorter sequences use the free ones.

        They are preempted as soon as that would let it in, so they never delay it.
        """
        if not self._may_be_blocked():
            return
        first = self.waiting.first()
        passers = [seq for seq in self._admitted if first in seq.passed]
        if self._fits(first, passers):
            if passers:
                self._preempt(passers)
                self._admit(first)
            return
        longest = min(len(first.tokens) // 4, self._shape.pool_tokens(self.limits.pages) // 8)
        ahead = []
        for seq in list(self.waiting):
            if len(seq.tokens) > longest or seq.awaits_media:
                ahead.append(seq)
            elif self._admit(seq):
                seq.passed = frozenset(ahead)
            else:
                return

    def _pass_reservations(self) -> None:
        """With nothing to compute, a sequence that could run takes the place of reservations.

        Otherwise two workers could each be full of reservations that wait on the other.
        """
        seq = next((seq for seq in self.waiting if seq.mode is not Mode.RESERVE), None)
        if seq is None or any(other.mode is not Mode.RESERVE for other in self.reserved):
            return
        while not self._admit(seq) and self.reserved and not self.cache.pulls.freeing:
            self._requeue(next(reversed(self.reserved)))

    def _report_low_on_pages(self) -> None:
        """Asks the router to move the newest sequences elsewhere, before they are preempted."""
        staying = [seq for seq in self.running if not seq.asked_to_move]
        leaving = sum(seq.pages for seq in self.running if seq.asked_to_move)
        spare = self.cache.pool.available + leaving
        while len(staying) > 1 and spare < CROWDED_PAGES * self._shape.width * len(staying):
            (newest := staying.pop()).asked_to_move = True
            spare += newest.pages
            self._actions.append(m.LowOnPages(newest.leg))

    def _grow(self, seq: SequenceState) -> None:
        """Finds pages for a running sequence's next step, unless the sequence is preempted."""
        while seq in self.running and not self.cache.grow(seq) and not self.cache.pulls.freeing:
            if self._in_flight:
                raise _StepInFlightError
            if not self.cache.leases.revoke_one():
                self._preempt([SlotShares(self.reserved or self.running, self.limits).victim()])

    def _preempt(self, victims: list[SequenceState]) -> None:
        if victims and self._in_flight:
            raise _StepInFlightError
        self.preemptions += len(victims)
        for seq in victims:
            self._requeue(seq)

    def _requeue(self, seq: SequenceState) -> None:
        self.cache.leases.end(seq.leg)
        self._evict(seq, SequenceStatus.WAITING)
        self.waiting.put_first(seq)

    def _evict(self, seq: SequenceState, status: SequenceStatus) -> None:
        seq.move(status)
        seq.passed = frozenset()
        self.reserved.pop(seq, None)
        self.running.pop(seq, None)
        if isinstance(pull := self.cache.release(seq), Fetch):
            self._actions.append(Abandon(pull))
        self.encoder_inputs.forget(seq)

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
from baton.engine.fairness import Seats, WaitingQueue
from baton.engine.grammar import Constrain, Unconstrain
from baton.engine.media.cache import Encoding
from baton.engine.media.inputs import Decline, Deliveries, Delivery
from baton.engine.state import Order, Slot, State
from baton.protocol.costs import Costs, prompt_allowance
from baton.protocol.messages import (
    CachedMedia,
    CacheEvents,
    CaughtUp,
    Computing,
    Counted,
    Crowded,
    Offered,
    Report,
    Reserved,
)
from baton.protocol.model import PAGE_TOKENS
from baton.protocol.pages import pages_for, whole_pages
from baton.protocol.workers import CROWDED_PAGES, Limits

Work = Fetch | Abandon | Constrain | Unconstrain | Encoding | Delivery | Decline
Action = Report | CacheEvents | CachedMedia | Counted | Work
Plan = dict[Slot, Chunk]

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
        self.deliveries = Deliveries(actions)
        self.waiting = WaitingQueue()  # bounded by what the frontends admit
        self.reserved: dict[Slot, None] = {}
        self.running: dict[Slot, None] = {}  # oldest first
        self.preemptions = 0
        self._actions = actions

    def plan(self) -> Plan:
        plan: Plan = {}
        budget = self.limits.step_tokens
        for slot in list(self.running):
            if slot.state is State.RUNNING and len(slot.tokens) > len(slot.pages) * PAGE_TOKENS:
                self._grow(slot)
        if not self.running:
            self._make_way()
        if self.waiting:
            self._share_room()
        if self.pool.available < CROWDED_PAGES * len(self.running):
            self._ask_for_room()
        if any(slot.alone and self._schedule(slot, budget, plan) for slot in self.running):
            return plan
        streams = [slot for slot in self.running if slot.decodes]
        if len(streams) == len(self.running) <= budget and not self.waiting:  # as in most steps
            for slot in streams:
                self._schedule(slot, 1, plan)
        else:
            self._plan_with_prompts(streams, plan)
        self.waiting.clock += sum(len(chunk.tokens) for chunk in plan.values())
        return plan

    def enqueue(self, slot: Slot) -> None:
        uncached = len(slot.tokens) - PAGE_TOKENS * len(self.pool.find(slot.reusable_keys()))
        if slot.media:  # a tail may cover its last page
            slot.awaits_media = slot.media[-1].end > len(slot.tokens) - uncached + PAGE_TOKENS
        self.waiting.add(slot, uncached)

    def admit_takers(self) -> None:
        """Admits slots that need no step yet.

        The others wait for one with room for them, by when more of their prefix may be cached.
        """
        while self.waiting and self._is_taker(self.waiting.first()) and self._admit_next():
            pass

    def advance(self, slot: Slot, computed: int) -> None:
        """Notes that the slot's KV is now complete up to `computed`."""
        for page in range(slot.computed // PAGE_TOKENS, computed // PAGE_TOKENS):
            if self.pool.publish(slot.pages[page], slot.key(page)):
                self.pool.events.append(slot.stored(page))
            self._publish_tail(slot, page, computed)
        slot.computed = computed
        if slot.copied:
            self.pool.release([slot.copied.pop()])

    def proceed(self, slot: Slot) -> None:
        """Takes a reserved slot as far as it can go: pull what is missing, and then run."""
        if slot.state is not State.RESERVED or slot in self.pulls:
            return
        missing = pages_for(len(slot.tokens)) - len(slot.pages)
        # Requeued, it finds its full pages again in the prefix cache.
        if slot.computed > slot.reusable or missing > self.pool.available:
            self._requeue(slot)
            return
        slot.pages += self.pool.allocate(missing)
        if fetch := self.pulls.start(slot):
            self._actions.append(fetch)
        elif slot.order is not Order.RESERVE:
            slot.source = None
            del self.reserved[slot]
            slot.move(State.RUNNING)
            self.running[slot] = None
            if slot.order is Order.HAND_OFF and not slot.offered:
                self.offer(slot)
        elif slot.source and (slot.mask or not slot.sampling.grammar):
            self._actions.append(CaughtUp(slot.leg))

    def offer(self, slot: Slot) -> None:
        """Opens the slot's one lease. A slot that is not running has nothing to lend."""
        if slot.state is State.RUNNING and not slot.offered:
            slot.offered = True
            self.leases.open(slot)
        self._actions.append(Offered(slot.leg))

    def end(self, slot: Slot) -> None:
        if slot.state is State.WAITING:
            self.waiting.remove(slot)
        self.waiting.ended(slot)
        self._evict(slot, State.ENDED)

    @staticmethod
    def _is_taker(slot: Slot) -> bool:
        return slot.order is Order.RESERVE or slot.source is not None

    def _plan_with_prompts(self, streams: list[Slot], plan: Plan) -> None:
        budget = self.limits.step_tokens
        kept = min(budget - 1, max(1, budget // 4))  # for prompts
        if take_turns := len(streams) > budget - kept:
            streams.sort(key=_STEPPED)
        unplanned = iter(streams)
        while budget > kept and (slot := next(unplanned, None)):
            budget -= self._schedule(slot, 1, plan)
        budget = self._plan_prompts(budget, plan)
        while budget > 0 and (slot := next(unplanned, None)):
            budget -= self._schedule(slot, 1, plan)
        for slot in plan if take_turns else ():
            slot.stepped = self.waiting.clock + 1

    def _plan_prompts(self, budget: int, plan: Plan) -> int:
        """Returns what is left of the budget."""
        seconds, leader = math.inf, None
        # A stream that is moving here should not find a long step in its way.
        if plan or any(len(slot.tokens) > slot.prompt_length for slot in self.reserved):
            decoding = self.costs.decode(len(plan), sum(slot.computed for slot in plan))
            seconds = prompt_allowance(decoding, self.limits.gap_target)
        prompts = self._prompts()
        while budget > 0 and seconds > 0 and (prompt := next(prompts, None)):
            self._skip_cached(prompt)
            if prompt.alone:  # it has just been admitted, and gets this step or the next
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
            seats = Seats([*self.running, *self.reserved], self.limits)
            newcomer = next(filter(seats.owes, self.waiting), None)
            if newcomer is None or (newcomer.awaits_media and self._enough_await_media()):
                return
            if (victims := self._victims(newcomer, seats)) is None:
                return
            for victim in victims:
                self.preemptions += 1
                self._requeue(victim)
            if not self._admit(newcomer):
                return

    def _is_full_for(self, slot: Slot) -> bool:
        """At a glance: it ignores the pages that the slot would share with others."""
        seated = len(self.running) + len(self.reserved)
        needed = pages_for(len(slot.tokens)) + seated
        return seated >= self.limits.max_num_seqs or needed > self.pool.available

    def _victims(self, newcomer: Slot, seats: Seats) -> list[Slot] | None:
        """Those whose preemption makes room for `newcomer`. None if all that is owed would not."""
        hits = self.pool.find(newcomer.reusable_keys())
        needed = pages_for(len(newcomer.tokens)) - len(hits) + self.pool.unpinned(hits)
        seated, victims, holds = (
            len(self.running) + len(self.reserved),
            list[Slot](),
            Counter[int](),
        )
        while seated >= self.limits.max_num_seqs or needed + seated > self.pool.available + len(
            self.pool.freed_by(holds).difference(hits)
        ):
            if (victim := seats.owes(newcomer)) is None:
                return None
            seats.vacate(victim)
            victims.append(victim)
            holds.update(victim.pages)
            seated -= 1
        return victims

    def _ask_for_room(self) -> None:
        staying = [slot for slot in self.running if not slot.crowded]
        spare = self.pool.available + sum(len(s.pages) for s in self.running if s.crowded)
        while len(staying) > 1 and spare < CROWDED_PAGES * len(staying):
            (newest := staying.pop()).crowded = True
            spare += len(newest.pages)
            self._actions.append(Crowded(newest.leg))

    def _prompts(self) -> Iterator[Slot]:
        """The slots with more to compute than decoding, in order. Those that wait are admitted."""
        waiting, rank = self.waiting, self.waiting.rank
        begun = deque(sorted((s for s in self.running if not (s.decodes or s.alone)), key=rank))
        while begun or waiting:
            is_next = waiting and not (begun and rank(begun[0]) <= rank(waiting.first()))
            if is_next and (admitted := self._admit_next()):
                if admitted.state is State.RUNNING:
                    yield admitted
            elif begun:
                yield begun.popleft()
            else:
                return

    def _skip_cached(self, slot: Slot) -> None:
        """Takes the pages that another slot has computed since this one was admitted."""
        first = slot.computed // PAGE_TOKENS
        if hits := self.pool.find(slot.reusable_keys(first)):
            end = first + len(hits)
            self.pool.hold(hits)
            self.pool.release(slot.pages[first:end])
            slot.pages[first:end] = hits
            slot.computed = end * PAGE_TOKENS

    def _schedule(self, slot: Slot, budget: int, plan: Plan) -> int:
        borrowed = self._borrow(slot, plan) if slot.twin and budget > 0 else None
        embeddings = None
        if slot.media and budget > 0:
            borrowed = self._borrow_tail(slot) if borrowed is None else borrowed
            budget = min(budget, self.deliveries.reach(slot) - slot.computed)
            embeddings = self.deliveries.embeddings(slot)
        if slot.sampling.prompt_logprobs is not None and slot.gathers:
            scored = sum(len(chunk.score.targets) for chunk in plan.values() if chunk.score)
            budget = min(budget, _SCORED_ROWS - scored)
        start = slot.computed
        end = min(
            len(slot.tokens) - slot.mask_is_late, start + budget, len(slot.pages) * PAGE_TOKENS
        )
        if end > start:
            if not (slot.announced and slot.decodes):
                slot.announced = True
                self._actions.append(Computing(slot.leg, start))
            plan[slot] = slot.chunk(end, borrowed, embeddings)
        return max(0, end - start)

    @staticmethod
    def _borrow(slot: Slot, plan: Plan) -> int | None:
        """The twin's copy of the prompt's last page, which the prefix cache cannot supply.

        The twin must be in this step, so that the page stays its own until it has been copied.
        """
        twin, slot.twin = slot.twin, None
        shared = len(slot.tokens) - 1
        if twin not in plan or twin.computed < shared or slot.reusable != shared:
            return None
        if not slot.computed == whole_pages(shared) < shared:
            return None
        if slot.media and slot.media[-1].end > shared:  # that token could not be computed at once
            return None
        slot.computed = shared
        return twin.pages[shared // PAGE_TOKENS]

    def _borrow_tail(self, slot: Slot) -> int | None:
        """A cached page that takes the slot past the end of an item, and on to some text."""
        number, offset = divmod(slot.computed, PAGE_TOKENS)
        if offset or slot.gathers or not (tail := slot.tail(number, slot.reusable)):
            return None
        end, page = tail[0], self.pool.find_tail(tail[1])
        # The copy is made in a step, so there must be a token that can be computed at once.
        is_stuck = end + slot.mask_is_late == len(slot.tokens)
        if page is None or is_stuck or any(span.start == end for span in slot.media):
            return None
        self.pool.hold([page])
        slot.copied.append(page)
        if slot.hits == slot.computed:
            slot.hits = end
        slot.computed = end
        return page

    def _publish_tail(self, slot: Slot, page: int, computed: int) -> None:
        if slot.media and (tail := slot.tail(page, computed)):
            self.pool.publish_tail(slot.pages[page], tail[1])

    def _admit_next(self) -> Slot | None:
        slot: Slot | None = self.waiting.first()
        if slot and slot.awaits_media and self._enough_await_media():
            slot = next((other for other in self.waiting if not other.awaits_media), None)
        return slot if slot and self._admit(slot) else None

    def _admit(self, slot: Slot) -> bool:
        seated = len(self.running) + len(self.reserved)
        if seated >= self.limits.max_num_seqs:
            return False
        hits = self.pool.find(slot.reusable_keys())
        fresh = pages_for(len(slot.tokens)) - len(hits)
        # A spare page for each seated slot keeps a newcomer from being preempted straight away.
        while fresh + self.pool.unpinned(hits) + seated > self.pool.available:
            # Or two workers could each be full of what they have lent to the other.
            if not self.leases.revoke_one(only_from_cache=True):
                return False
        self.waiting.remove(slot)
        self.pool.hold(hits)
        slot.pages = hits + self.pool.allocate(fresh)
        slot.computed = len(hits) * PAGE_TOKENS
        slot.move(State.RESERVED)
        self.reserved[slot] = None
        if slot.hits is None:
            slot.hits = slot.computed
            if slot.order is Order.RESERVE:
                self._actions.append(Reserved(slot.leg))
        self.proceed(slot)
        return True

    def _enough_await_media(self) -> bool:
        seated = [*self.running, *self.reserved]
        idle = [s for s in seated if s.awaits_media and s.computed < s.media[-1].end]
        seats = max(1, min(_AWAITING, self.limits.max_num_seqs // 2))
        return len(idle) >= seats or 2 * sum(len(s.pages) for s in idle) > self.limits.pages

    def _make_way(self) -> None:
        """With nothing to compute, a slot that could run goes ahead of reservations.

        Otherwise two workers could each be full of reservations that wait on the other.
        """
        slot = next((slot for slot in self.waiting if slot.order is not Order.RESERVE), None)
        if slot is None or any(other.order is not Order.RESERVE for other in self.reserved):
            return
        while not self._admit(slot) and self.reserved and not self.pulls.freeing:
            self._requeue(next(reversed(self.reserved)))

    def _grow(self, slot: Slot) -> None:
        while not self.pool.available:
            if self.pulls.freeing:
                return
            if self.leases.revoke_one():
                continue
            victim = Seats(self.reserved or self.running, self.limits).most_privileged()
            self.preemptions += 1
            self._requeue(victim)
            if victim is slot:
                return
        slot.pages += self.pool.allocate(1)

    def _requeue(self, slot: Slot) -> None:
        self.leases.end(slot.leg)
        self._evict(slot, State.WAITING)
        self.waiting.put_first(slot)

    def _evict(self, slot: Slot, state: State) -> None:
        slot.move(state)
        self.reserved.pop(slot, None)
        self.running.pop(slot, None)
        if abandon := self.pulls.abandon(slot):
            self._actions.append(abandon)
        elif slot.computed % PAGE_TOKENS:
            self._publish_tail(slot, slot.computed // PAGE_TOKENS, slot.computed)
        self.deliveries.forget(slot)
        self.pool.release(slot.pages)
        slot.pages = []
        slot.computed = 0

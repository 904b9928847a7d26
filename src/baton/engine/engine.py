"""One worker's state: commands, steps and pulls go in, and actions come out.

A step is `plan = engine.plan()`, the back end's work, and `engine.record(plan, outcomes, now)`.
Every other method may be called while the back end works. A command for a slot in that step waits
until it is recorded, so that pages are never given away while they are being written.
"""

from baton.backends.batch import Outcome
from baton.engine.cache.pulls import Fetch
from baton.engine.costs import after_pull, after_step
from baton.engine.grammar import Constrain, Unconstrain
from baton.engine.media.cache import Embeddings
from baton.engine.message_counts import Ledger
from baton.engine.scheduler import Action, Plan, Scheduler
from baton.engine.state import Order, Slot
from baton.engine.validate import objection
from baton.protocol.costs import Costs
from baton.protocol.lease import Extent
from baton.protocol.media import page_marks
from baton.protocol.messages import (
    AskCache,
    CachedMedia,
    CacheEvents,
    Cancel,
    ClearCache,
    ClearMedia,
    Command,
    Count,
    Directive,
    Dropped,
    Encode,
    Lend,
    Offer,
    Offered,
    Pull,
    Refused,
    Release,
    Released,
    Report,
    Reserve,
    Run,
    Status,
    Supply,
    Token,
)
from baton.protocol.model import PAGE_TOKENS, Fingerprint
from baton.protocol.pages import page_keys, root_key
from baton.protocol.sequence import LegId
from baton.protocol.workers import Limits, Load


class Engine:
    def __init__(self, fingerprint: Fingerprint, limits: Limits, costs: Costs) -> None:
        self._config = fingerprint.config
        self._capacity = limits.pages * PAGE_TOKENS
        self._fingerprint = fingerprint.digest()
        self._actions: list[Action] = []
        self._scheduler = Scheduler(limits, costs, self._actions)
        self.embeddings = Embeddings(limits.embedding_blocks, self._actions)
        self.deliveries = self._scheduler.deliveries
        self._slots: dict[LegId, Slot] = {}
        self._in_step: Plan = {}
        self._deferred: list[Command] = []
        self._ledger = Ledger()
        self._batches = 0  # of cache events
        self._tells_all = False  # in the next one
        self._prefills = 0

    @property
    def costs(self) -> Costs:
        return self._scheduler.costs

    def take_actions(self) -> list[Action]:
        # First, so that whoever hears of a token knows of its pages.
        events = [self._cache_events()] if self._scheduler.pool.events or self._tells_all else []
        actions: list[Action] = [*events, *self._actions]
        self._actions.clear()
        if self.embeddings.changed:
            self.embeddings.changed = False
            actions.insert(0, CachedMedia(self.embeddings.short_keys()))
        return [*actions, *self._ledger.said(actions)]

    def direct(self, directive: Directive, now: float = 0.0) -> None:
        match directive:
            case AskCache():
                self._tells_all = True
                self.embeddings.changed = self._config.media_depth > 0
            case ClearMedia():
                self.embeddings.forget()
            case ClearCache():
                self._scheduler.pool.forget()
            case Count():
                if not self._ledger.check(directive):
                    self.drop_frontend(directive.frontend, now)

    def handle(self, command: Command, now: float) -> None:
        self._ledger.heard(command)
        self._obey(command, now)

    def plan(self) -> Plan:
        self._in_step = self._scheduler.plan()
        return self._in_step

    def record(self, plan: Plan, outcomes: list[Outcome], now: float) -> None:
        self._in_step = {}
        for (slot, chunk), outcome in zip(plan.items(), outcomes, strict=True):
            end = chunk.position + len(chunk.tokens)
            if chunk.draw and outcome.token is None:
                end -= 1
                slot.mask_is_late = slot.mask is None
            if chunk.score or chunk.reduce:
                slot.gathered = end
                slot.scores += outcome.scores or []
                slot.reduced = outcome.reduced or b""
            if chunk.position < slot.prompt_length:
                slot.computed_prompt += min(end, slot.prompt_length) - chunk.position
            self._scheduler.advance(slot, end)
            if end == len(slot.tokens):
                self._emit(slot, outcome, now)
        deferred, self._deferred = self._deferred, []
        for command in deferred:
            self._obey(command, now)

    def timed(self, plan: Plan, seconds: float, own_share: float) -> None:
        """A step took so long, with this share of its work done on the worker's own cores."""
        self._scheduler.costs = after_step(self.costs, plan.values(), seconds, own_share)

    def masked(self, slot: Slot, mask: bytes) -> None:
        """Answers the slot's latest `Constrain`."""
        slot.mask, slot.mask_is_late = mask, False
        if slot.order is Order.RESERVE:
            self._scheduler.proceed(slot)

    def mask_failed(self, slot: Slot, reason: str, now: float) -> None:
        self._actions.append(Refused(slot.leg, reason))
        self._obey(Cancel(slot.leg), now)

    def fetched(self, fetch: Fetch, tokens: int, seconds: float = 0.0) -> None:
        """The holder has confirmed the fetch's pages up to `tokens`. Copying took `seconds`."""
        if self._scheduler.pulls.is_wanted(fetch):
            slot = fetch.slot
            tokens = max(slot.computed, min(tokens, fetch.tokens))
            slot.fetched += tokens - slot.computed
            slot.pull_seconds += seconds
            if seconds and tokens - slot.computed >= PAGE_TOKENS:
                self._scheduler.costs = after_pull(self.costs, tokens - slot.computed, seconds)
            self._scheduler.advance(slot, tokens)

    def fetch_ended(self, fetch: Fetch) -> None:
        """The fetch has stopped writing, whether or not it was complete."""
        self._scheduler.pulls.end(fetch)
        self._scheduler.proceed(fetch.slot)
        self._scheduler.admit_takers()

    def read_lease(self, lease: LegId, first: int, now: float) -> Extent | None:
        return self._scheduler.leases.read(lease, first, now) or self.embeddings.read(
            lease, first, now
        )

    def has_lease(self, lease: LegId) -> bool:
        return lease in self._scheduler.leases or lease in self.embeddings

    def expire(self, now: float) -> None:
        self._scheduler.leases.expire(now)
        self.embeddings.expire(now)

    def drop_frontend(self, frontend: str, now: float) -> None:
        for leg in dict.fromkeys([*self._slots, *self._leases()]):
            if leg.frontend == frontend:
                self._obey(Cancel(leg), now)
                self._actions.append(Dropped(leg))

    def forget_frontend(self, frontend: str, now: float) -> None:
        """Its link has ended. If it comes back, the counts of messages start afresh."""
        self.drop_frontend(frontend, now)
        self._actions[:] = [
            a for a in self._actions if not (isinstance(a, Report) and a.leg.frontend == frontend)
        ]
        self._ledger.forget(frontend)

    def others(self, frontend: str) -> tuple[int, int]:
        """How many sequences other frontends have here, and their tokens yet to be computed."""
        slots = [slot for leg, slot in self._slots.items() if leg.frontend != frontend]
        running = (slot for slot in slots if slot.order is not Order.RESERVE)
        tokens = sum(len(slot.tokens) - slot.computed - 1 for slot in running)
        return sum(slot.order is not Order.HAND_OFF for slot in slots), max(0, tokens)

    def load(self) -> Load:
        scheduler = self._scheduler
        return Load(
            running=len(scheduler.running) + self.embeddings.running,
            waiting=len(scheduler.waiting) + len(scheduler.reserved) + self.embeddings.waiting,
            leases=len(self._leases()),
            preemptions=scheduler.preemptions,
            pages=scheduler.pool.counts(),
            embeddings=self.embeddings.counts(),
        )

    def status(self) -> Status:
        """To be sent after the actions that are waiting have been taken."""
        return Status(self.load(), self.costs, self._batches, prefills=self._prefills)

    def audit(self) -> None:
        scheduler = self._scheduler
        listed = [*scheduler.waiting, *scheduler.reserved, *scheduler.running]
        assert sorted(map(id, listed)) == sorted(map(id, self._slots.values()))
        held = [page for slot in listed for page in slot.pages + slot.copied]
        scheduler.pool.audit(held + scheduler.leases.held_pages() + scheduler.pulls.held_pages())
        self.embeddings.audit()
        assert listed or not self.deliveries

    def _leases(self) -> list[LegId]:
        return self._scheduler.leases.legs() + self.embeddings.legs()

    def _obey(self, command: Command, now: float) -> None:
        slot = self._slots.get(command.leg)
        if slot in self._in_step:
            self._deferred.append(command)
            return
        match command:
            case Reserve() | Run():
                self._accept(command, slot)
            case Cancel():
                self._scheduler.leases.end(command.leg)
                self.embeddings.end(command.leg)
                if slot:
                    self._end(slot)
            case Lend():
                root = root_key(self._fingerprint, command.salt)
                keys = page_keys(root, command.tokens, page_marks(command.media))
                self._scheduler.leases.lend_cached(
                    command.leg, self._scheduler.pool.find(keys), now
                )
                self._actions.append(Offered(command.leg))
            case Encode():
                self.embeddings.open(command, now)
            case Supply() if slot:
                self.deliveries.supply(slot, command)
            case Offer() if slot:
                self._scheduler.offer(slot)
            case Pull() if slot and slot.order is Order.RESERVE:
                slot.source, slot.pull_to = command.source, command.tokens
                self._scheduler.proceed(slot)
            case Release() if slot:
                self._release(slot, now)
            case Offer() | Pull() | Release() | Supply():
                pass
        self._scheduler.admit_takers()

    def _cache_events(self) -> CacheEvents:
        pool = self._scheduler.pool
        everything, self._tells_all = pool.short_keys() if self._tells_all else None, False
        events, pool.events = pool.events, []
        self._batches += 1
        return CacheEvents(self._batches - 1, events, everything)

    def _accept(self, command: Reserve | Run, slot: Slot | None) -> None:
        leg, sequence = command.leg, command.sequence
        if slot and (isinstance(command, Reserve) or slot.order is not Order.RESERVE):
            return
        hand_off = isinstance(command, Run) and command.hand_off
        if reason := objection(sequence, self._config, self._capacity, hand_off=hand_off):
            self._actions.append(Refused(leg, reason))
            if slot:
                self._end(slot)
            return
        if is_new := slot is None:
            prompt, keys = list(sequence.prompt), [root_key(self._fingerprint, sequence.salt)]
            slot = Slot(leg, prompt, len(prompt), sequence.sampling, Order.RESERVE, keys)
            slot.salt, slot.request, slot.user = sequence.salt, sequence.request, sequence.user
            slot.media, slot.marks = sequence.media, page_marks(sequence.media)
            self._slots[leg] = slot
        assert slot
        slot.tokens[slot.prompt_length :] = sequence.output
        if isinstance(command, Run):
            slot.order = Order.HAND_OFF if command.hand_off else Order.RUN
            slot.source, slot.pull_to = command.source, sequence.length - 1
            slot.alone = command.alone
            self._prefills += command.hand_off
            # The holder is lost, and may be frozen with its end of the pull open.
            if command.source is None and (abandon := self._scheduler.pulls.cut_short(slot)):
                self._actions.append(abandon)
            if (twin := command.twin and self._slots.get(command.twin)) and twin.begins(slot):
                slot.twin = twin
            self._constrain(slot)
            self._scheduler.proceed(slot)
        else:
            self._constrain(slot)  # so that its grammar is compiled before anybody waits for it
        if is_new:
            self._scheduler.enqueue(slot)

    def _constrain(self, slot: Slot) -> None:
        if slot.sampling.grammar:
            slot.mask = None
            self._actions.append(Constrain(slot))

    def _emit(self, slot: Slot, outcome: Outcome, now: float) -> None:
        scores = slot.scores if slot.sampling.prompt_logprobs is not None and slot.gathers else None
        slot.tokens.append(token := outcome.token or 0)
        slot.alone = False
        finish, tally = slot.finish(), slot.new_tally()
        self._actions.append(
            Token(
                slot.leg,
                slot.computed,
                token,
                finish,
                outcome.logprobs,
                tally,
                scores,
                outcome.reduced,
            )
        )
        if finish:
            self._scheduler.leases.end(slot.leg)
            self._end(slot)
        elif slot.order is Order.HAND_OFF:
            self._release(slot, now)
        else:
            self._constrain(slot)

    def _release(self, slot: Slot, now: float) -> None:
        self._scheduler.leases.inherit(slot, now)
        self._actions.append(Released(slot.leg, len(slot.tokens)))
        self._end(slot)

    def _end(self, slot: Slot) -> None:
        self._scheduler.end(slot)
        del self._slots[slot.leg]
        if slot.sampling.grammar:
            self._actions.append(Unconstrain(slot))

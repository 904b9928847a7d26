"""One worker's state, with no I/O: commands and results go in, and actions come out.

A step is `plan = engine.plan()`, then the back end's work, then `engine.record(plan, outputs)`.
In between the step is in flight, and any other method may be called. That includes `plan`, once:
so that a GPU never waits for the host, a second step may be planned behind the first.

- Steps are computed and recorded in the order in which they were planned.
- Only what has been recorded is cached, leased or reported.
- A sequence keeps its pages while any step of it is in flight. Commands for it wait until then,
  and meanwhile it joins no further step.
- A stop token is seen one step late. The row that was planned after it is computed and ignored.
"""

from collections import deque
from collections.abc import Iterable, Sequence

from baton.backends.batch import StepOutput
from baton.engine.adapters import AdapterSlots, LoadAdapter
from baton.engine.cache.pulls import Fetch
from baton.engine.cache.tier_actions import TierRead, TierWrite
from baton.engine.commands import Commands
from baton.engine.costs import Timing, after_pull, after_step
from baton.engine.media.cache import EncoderCache
from baton.engine.message_counts import MessageCounts
from baton.engine.pooling import PoolingScheduler
from baton.engine.recording import add_token, record_chunk
from baton.engine.scheduler import Action, Plan, Scheduler
from baton.engine.speculation.drafts import Draft
from baton.engine.speculator import Speculator
from baton.engine.state import Mode, SequenceState, SequenceStatus
from baton.engine.tier_reads import TierReads
from baton.protocol import messages as m
from baton.protocol.cache_shape import CacheShape
from baton.protocol.costs import Costs
from baton.protocol.lease import Extent, Selection
from baton.protocol.model import PAGE_TOKENS, Fingerprint
from baton.protocol.sequence import LegId
from baton.protocol.tiers import TierName
from baton.protocol.workers import Limits, Load


class Engine:
    def __init__(
        self, fingerprint: Fingerprint, limits: Limits, costs: Costs, tiers: Sequence[TierName] = ()
    ) -> None:
        """`tiers` has the fastest first."""
        self._config = fingerprint.config
        self._shape = CacheShape(self._config)
        self._actions: list[Action] = []
        kind = Scheduler if self._config.causal else PoolingScheduler
        self._scheduler = kind(limits, self._shape, costs, self._actions, tiers)
        self._adapters = AdapterSlots(limits.max_loras, self._actions)
        self._cache = self._scheduler.cache
        self._tiers, self._reads = self._cache.tiers.by_name, TierReads(self._scheduler)
        self.embeddings = EncoderCache(limits.embedding_blocks, self._actions)
        self.encoder_inputs = self._scheduler.encoder_inputs
        self._commands = Commands(
            fingerprint, limits, self._scheduler, self._adapters, self.embeddings, self._actions
        )
        self._seqs = self._commands.seqs
        self._in_flight: deque[Plan] = deque()  # oldest first; at most two
        self._message_counts = MessageCounts()
        self._event_batches = 0
        self._sends_all_keys = False  # with the next batch of cache events
        self._lends_until = self._stepped_at = 0.0

    @property
    def costs(self) -> Costs:
        return self._scheduler.costs

    @property
    def has_sequences(self) -> bool:
        return bool(self._seqs)

    @property
    def has_rows_for_drafts(self) -> bool:
        """Whether good drafts would be worth checking, if all running sequences were decoding."""
        scheduler, rows = self._scheduler, len(self._scheduler.running)
        return scheduler.speculates and scheduler.speculator.has_spare_rows(max(rows, 1), 0)

    @property
    def would_check_drafts(self) -> bool:
        """Whether the next step would, so that drafts that are about to come are worth a wait."""
        return self.has_rows_for_drafts and self._scheduler.only_decodes

    @property
    def speculator(self) -> Speculator:
        return self._scheduler.speculator

    def decoding(self) -> list[SequenceState]:
        """The sequences of the next step, if all of them decode, so that it may have drafts."""
        scheduler = self._scheduler
        decode = all(s.prompt_length <= s.computed == len(s.tokens) - 1 for s in scheduler.running)
        may_draft = decode and scheduler.speculates and not scheduler.can_admit()
        return list(scheduler.running) if may_draft else []

    def take_actions(self) -> list[Action]:
        # Cache events go first, so that a frontend knows of a token's pages before the token.
        has_events = bool(self._cache.pool.events) or self._sends_all_keys
        if self._tiers:
            self._actions += self._cache.tiers.next_writes()
            has_events |= self._cache.tiers.have_changed
        events = [self._cache_events()] if has_events else []
        actions: list[Action] = [*events, *self._actions]
        self._actions.clear()
        if self.embeddings.changed:
            self.embeddings.changed = False
            actions.insert(0, m.CachedMedia(self.embeddings.short_keys()))
        return [*actions, *self._message_counts.sent(actions)]

    def direct(self, directive: m.Directive, now: float = 0.0) -> None:
        match directive:
            case m.AskCache():
                self._sends_all_keys = True
                for tier in self._tiers.values():
                    tier.report_all_keys()
                self.embeddings.changed = self._config.media_depth > 0
            case m.ClearMedia():
                self.embeddings.forget()
            case m.ClearCache():
                self._cache.pool.forget()
                self._actions += [tier.clear() for tier in self._tiers.values()]
                for seq in self._seqs.values():
                    seq.predates_reset = bool(seq.tables)
                self._reads.stop_all()
            case m.LendCores():
                self._lends_until = now + directive.seconds
            case m.Count():
                if not self._message_counts.check(directive):
                    self.drop_frontend(directive.frontend, now)

    def handle(self, command: m.Command, now: float) -> None:
        self._message_counts.received(command)
        self._commands.apply(command, now)

    def rest_seconds(self, now: float) -> float:
        """How long to wait before the next `plan`, so that another worker can use the cores."""
        scheduler = self._scheduler
        scheduler.lends_cores = now < self._lends_until
        if self._in_flight or not scheduler.lends_cores:
            return 0.0
        return max(0.0, min(self._stepped_at + scheduler.slack(), self._lends_until) - now)

    def plan(self, sampled_rows: Iterable[Sequence[int]] = ()) -> Plan:
        """The next step, which must be recorded unless it is empty.

        If a step is in flight, `sampled_rows` has, for each of its chunks, the rows of logits
        that are being sampled.
        """
        assert len(self._in_flight) < 2
        before = self._in_flight[0] if self._in_flight else {}
        for seq, rows in zip(before, sampled_rows, strict=False):
            if rows and seq.may_continue and not seq.drafts.planned:
                seq.placeholder = -1 - rows[0]
        if plan := self._scheduler.plan(before):
            self._in_flight.append(plan)
        for seq, chunk in plan.items():
            seq.in_flight += len(chunk.tokens)
        return plan

    def record(self, plan: Plan, outputs: list[StepOutput], now: float) -> None:
        oldest = self._in_flight.popleft()
        assert plan is oldest
        self._stepped_at = now
        commands: list[m.Command] = []
        for (seq, chunk), output in zip(plan.items(), outputs, strict=True):
            seq.in_flight -= len(chunk.tokens)
            seq.placeholder = 0
            if seq.status is SequenceStatus.STOPPED:
                self._commands.end(seq)
            else:
                record_chunk(seq, chunk, output, self._cache, self._actions)
                if seq.computed == len(seq.tokens):
                    self._emit(seq, output, now)
            if seq.deferred and not seq.in_flight:
                commands += seq.deferred
                seq.deferred.clear()
        for command in commands:
            self._commands.apply(command, now)
        self._commands.review_adapters()

    def timed(self, timing: Timing, own_share: float) -> None:
        """Learns from steps' time. `own_share` of their work was done on the worker's own cores."""
        chunks, steps, seconds = timing
        if all(chunk.sample and len(chunk.tokens) == 1 + len(chunk.drafts) for chunk in chunks):
            seconds = self._scheduler.speculator.timed(timing, self.costs)
        self._scheduler.costs = after_step(self.costs, chunks, seconds, own_share, steps)

    def masked(self, seq: SequenceState, mask: bytes) -> None:
        """Takes the result of the sequence's latest `ComputeMask`."""
        seq.mask, seq.mask_is_late = mask, False
        if seq.mode is Mode.RESERVE:
            self._scheduler.proceed(seq)

    def drafted(self, seq: SequenceState, draft: Draft) -> None:
        """Takes a draft that was made outside the engine. One that is out of date is ignored."""
        seq.drafts.offer(draft)

    def mask_failed(self, seq: SequenceState, reason: str, now: float) -> None:
        self._actions.append(m.Refused(seq.leg, reason))
        self._commands.apply(m.Cancel(seq.leg), now)

    def adapter_loaded(self, load: LoadAdapter) -> None:
        self._adapters.loaded(load.digest)
        self._commands.review_adapters()

    def adapter_failed(self, load: LoadAdapter, reason: str) -> None:
        for seq in self._adapters.failed(load.digest):
            self._actions.append(m.Refused(seq.leg, f"its adapter did not load: {reason}", 500))
            self._commands.end(seq)
        self._commands.review_adapters()

    def fetched(self, fetch: Fetch | TierRead, pages: int, seconds: float = 0.0) -> None:
        """The fetch's first `pages` pages are valid. Those that are new took `seconds`."""
        if isinstance(fetch, TierRead):
            self._reads.filled(fetch, pages, seconds)
        elif self._cache.pulls.is_wanted(fetch):
            seq, computed, received = fetch.seq, fetch.seq.computed, fetch.received_pages
            self._cache.receive(fetch, pages)
            seq.fetched += seq.computed - computed
            seq.pull_seconds += seconds
            if seconds and (copied := fetch.received_pages - received):
                tokens = copied * PAGE_TOKENS / self._shape.width
                self._scheduler.costs = after_pull(self.costs, tokens, seconds)

    def fetch_ended(self, fetch: Fetch | TierRead) -> None:
        """The fetch has stopped writing, whether or not it was complete."""
        if isinstance(fetch, TierRead):
            self._reads.ended(fetch)
        elif self._cache.pulls.is_wanted(fetch):
            fetch.seq.pull_failed = not fetch.is_complete
        self._cache.pulls.end(fetch)
        self._scheduler.proceed(fetch.seq)
        self._scheduler.admit_takers()

    def may_fill(self, read: TierRead) -> bool:
        """Whether the worker may write to the read's pages, until its next call of `fetched`."""
        return self._reads.may_fill(read)

    def confirm_write(self, write: TierWrite) -> list[bool]:
        """For each block, whether a copy that has been made of it by now may be stored."""
        return self._tiers[write.tier].confirm(write)

    def write_ended(self, write: TierWrite) -> None:
        self._tiers[write.tier].write_ended(write)

    def save_sequences(self) -> None:
        """The worker is stopping. With the tiers, its successor can resume what is unfinished."""
        for seq in self._seqs.values():
            if self._tiers and seq.tables:
                self._cache.tiers.save_sequence(seq)

    def tier_changed(
        self,
        tier: TierName,
        stored: Iterable[int] = (),
        removed: Iterable[int] = (),
        *,
        is_whole: bool = False,
    ) -> None:
        """As in `TierChange`. Another worker may have made the change, and it may be a repeat."""
        if is_whole:
            self._tiers[tier].forget_keys()
        self._tiers[tier].change(stored, removed)

    def tier_cleared(self, tier: TierName) -> None:
        self._tiers[tier].cleared()

    def read_lease(
        self, lease: LegId, selection: Selection | None, first: int, now: float
    ) -> Extent | None:
        """A taker of embeddings wants them all, and has no selection."""
        if selection is None:
            return self.embeddings.read(lease, first, now)
        return self._cache.leases.read(lease, selection, first, now)

    def has_lease(self, lease: LegId) -> bool:
        return lease in self._cache.leases or lease in self.embeddings

    def expire(self, now: float) -> None:
        self._cache.leases.expire(now)
        self.embeddings.expire(now)
        if self._tiers:
            self._reads.expire(now)

    def drop_frontend(self, frontend: str, now: float) -> None:
        for leg in dict.fromkeys([*self._seqs, *self._leases()]):
            if leg.frontend == frontend:
                self._commands.apply(m.Cancel(leg), now)
                self._actions.append(m.Dropped(leg))

    def forget_frontend(self, frontend: str, now: float) -> None:
        """The frontend's connection has ended. If it returns, message counts start afresh."""
        self.drop_frontend(frontend, now)
        self._actions[:] = [
            a for a in self._actions if not (isinstance(a, m.Report) and a.leg.frontend == frontend)
        ]
        self._message_counts.forget(frontend)

    def others(self, frontend: str) -> tuple[int, int]:
        """How many sequences other frontends have here, and their tokens yet to be computed."""
        seqs = [seq for leg, seq in self._seqs.items() if leg.frontend != frontend]
        running = (seq for seq in seqs if seq.mode is not Mode.RESERVE)
        tokens = sum(len(seq.tokens) - seq.computed - 1 for seq in running)
        streams = sum(seq.mode is not Mode.HAND_OFF for seq in seqs) if self._config.causal else 0
        return streams, max(0, tokens)

    def load(self) -> Load:
        scheduler = self._scheduler
        return Load(
            running=len(scheduler.running) + self.embeddings.running,
            waiting=len(self._seqs) - len(scheduler.running) + self.embeddings.waiting,
            leases=len(self._leases()),
            preemptions=scheduler.preemptions,
            pages=self._cache.pool.counts(),
            embeddings=self.embeddings.counts(),
            tiers=self._cache.tiers.statuses(),
        )

    def status(self) -> m.Status:
        """Send it only after `take_actions`, since it gives the next cache event's number."""
        return m.Status(
            self.load(),
            self.costs,
            self._event_batches,
            prefills=self._commands.prefills,
            adapters=self._adapters.digests,
            adapters_full=self._adapters.is_full,
        )

    def audit(self) -> None:
        scheduler = self._scheduler
        listed = [*scheduler.waiting, *scheduler.reserved, *scheduler.running]
        self._adapters.audit(listed)
        listed += self._adapters.waiting()
        assert sorted(map(id, listed)) == sorted(map(id, self._seqs.values()))
        for seq in listed:
            chunks = [plan[seq] for plan in self._in_flight if seq in plan]
            assert seq.in_flight == sum(len(chunk.tokens) for chunk in chunks)
            assert chunks or not (seq.deferred or seq.status is SequenceStatus.STOPPED)
        self._cache.audit(listed)
        self.embeddings.audit()
        assert listed or not self.encoder_inputs

    def _leases(self) -> list[LegId]:
        return self._cache.leases.legs() + self.embeddings.legs()

    def _cache_events(self) -> m.CacheEvents:
        pool = self._cache.pool
        everything, self._sends_all_keys = (
            pool.short_keys() if self._sends_all_keys else None,
            False,
        )
        events, pool.events = pool.events, []
        self._event_batches += 1
        changes = self._cache.tiers.take_changes() if self._tiers else []
        return m.CacheEvents(self._event_batches - 1, events, everything, changes)

    def _emit(self, seq: SequenceState, output: StepOutput, now: float) -> None:
        """Reports a step's last token, and does what follows from it."""
        seq.isolated = False
        if add_token(seq, output, -1, self._actions):
            self._cache.leases.end(seq.leg)
            if seq.in_flight:
                seq.move(SequenceStatus.STOPPED)
            else:
                self._commands.end(seq)
        elif seq.mode is Mode.HAND_OFF:
            self._commands.release(seq, now)
        else:
            self._commands.ask_for_mask(seq)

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

from baton.backends.batch import Chunk, StepOutput
from baton.engine.adapters import AdapterSlots, LoadAdapter
from baton.engine.cache.pulls import Abandon, Fetch
from baton.engine.costs import Timing, after_pull, after_step
from baton.engine.grammar import ComputeMask, DropGrammar
from baton.engine.media.cache import EncoderCache
from baton.engine.message_counts import MessageCounts
from baton.engine.pooling import PoolingScheduler
from baton.engine.scheduler import Action, Plan, Scheduler
from baton.engine.speculation.drafts import Draft, DraftSource
from baton.engine.speculator import Speculator
from baton.engine.state import Mode, SequenceState, SequenceStatus
from baton.engine.validate import refusal_reason
from baton.protocol import messages as m
from baton.protocol.cache_shape import CacheShape
from baton.protocol.costs import Costs
from baton.protocol.lease import Extent, Selection
from baton.protocol.media import page_marks
from baton.protocol.model import PAGE_TOKENS, Fingerprint
from baton.protocol.pages import page_keys, root_key
from baton.protocol.sequence import Finish, LegId
from baton.protocol.workers import Limits, Load


class Engine:
    def __init__(self, fingerprint: Fingerprint, limits: Limits, costs: Costs) -> None:
        self._config = fingerprint.config
        self._shape = CacheShape(self._config)
        self._capacity = self._shape.worker_capacity(limits)
        self._fingerprint = fingerprint.digest()
        self._actions: list[Action] = []
        kind = Scheduler if self._config.causal else PoolingScheduler
        self._scheduler = kind(limits, self._shape, costs, self._actions)
        self._adapters = AdapterSlots(limits.max_loras, self._actions)
        self._cache = self._scheduler.cache
        self.embeddings = EncoderCache(limits.embedding_blocks, self._actions)
        self.encoder_inputs = self._scheduler.encoder_inputs
        self._seqs: dict[LegId, SequenceState] = {}
        self._in_flight: deque[Plan] = deque()  # oldest first; at most two
        self._message_counts = MessageCounts()
        self._event_batches = 0
        self._sends_all_keys = False  # with the next batch of cache events
        self._prefills = 0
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
        events = [self._cache_events()] if self._cache.pool.events or self._sends_all_keys else []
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
                self.embeddings.changed = self._config.media_depth > 0
            case m.ClearMedia():
                self.embeddings.forget()
            case m.ClearCache():
                self._cache.pool.forget()
            case m.LendCores():
                self._lends_until = now + directive.seconds
            case m.Count():
                if not self._message_counts.check(directive):
                    self.drop_frontend(directive.frontend, now)

    def handle(self, command: m.Command, now: float) -> None:
        self._message_counts.received(command)
        self._apply(command, now)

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
                self._end(seq)
            else:
                self._record_chunk(seq, chunk, output, now)
            if seq.deferred and not seq.in_flight:
                commands += seq.deferred
                seq.deferred.clear()
        for command in commands:
            self._apply(command, now)
        self._review_adapters()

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
        self._apply(m.Cancel(seq.leg), now)

    def adapter_loaded(self, load: LoadAdapter) -> None:
        self._adapters.loaded(load.digest)
        self._review_adapters()

    def adapter_failed(self, load: LoadAdapter, reason: str) -> None:
        for seq in self._adapters.failed(load.digest):
            self._actions.append(m.Refused(seq.leg, f"its adapter did not load: {reason}", 500))
            self._end(seq)
        self._review_adapters()

    def fetched(self, fetch: Fetch, pages: int, seconds: float = 0.0) -> None:
        """The holder has confirmed the fetch's first `pages` pages. Copying took `seconds`."""
        if self._cache.pulls.is_wanted(fetch):
            seq, computed, received = fetch.seq, fetch.seq.computed, fetch.received_pages
            self._cache.receive(fetch, pages)
            seq.fetched += seq.computed - computed
            seq.pull_seconds += seconds
            if seconds and (copied := fetch.received_pages - received):
                tokens = copied * PAGE_TOKENS / self._shape.width
                self._scheduler.costs = after_pull(self.costs, tokens, seconds)

    def fetch_ended(self, fetch: Fetch) -> None:
        """The fetch has stopped writing, whether or not it was complete."""
        self._cache.pulls.end(fetch)
        self._scheduler.proceed(fetch.seq)
        self._scheduler.admit_takers()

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

    def drop_frontend(self, frontend: str, now: float) -> None:
        for leg in dict.fromkeys([*self._seqs, *self._leases()]):
            if leg.frontend == frontend:
                self._apply(m.Cancel(leg), now)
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
        )

    def status(self) -> m.Status:
        """Send it only after `take_actions`, since it gives the next cache event's number."""
        return m.Status(
            self.load(),
            self.costs,
            self._event_batches,
            prefills=self._prefills,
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

    def _apply(self, command: m.Command, now: float) -> None:
        seq = self._seqs.get(command.leg)
        if seq and seq.in_flight:
            seq.deferred.append(command)
            return
        match command:
            case m.Reserve() | m.Run():
                self._accept(command, seq)
            case m.Cancel():
                self._cache.leases.end(command.leg)
                self.embeddings.end(command.leg)
                if seq:
                    self._end(seq)
            case m.Lend():
                root = root_key(self._fingerprint, command.scope)
                keys = page_keys(root, command.tokens, page_marks(command.media))
                self._cache.lend(command.leg, keys, now)
                self._actions.append(m.Offered(command.leg, self._cache.leases.tokens(command.leg)))
            case m.Encode():
                self.embeddings.open(command, now)
            case m.AdapterPiece():
                self._adapters.receive(command)
            case m.Supply() if seq:
                self.encoder_inputs.supply(seq, command)
            case m.Offer() if seq:
                self._scheduler.offer(seq)
            case m.Pull() if seq and seq.mode is Mode.RESERVE:
                seq.source, seq.pull_to = command.source, command.tokens
                seq.source_goes_on = command.goes_on
                self._scheduler.proceed(seq)
            case m.Release() if seq:
                self._release(seq, now)
            case m.Offer() | m.Pull() | m.Release() | m.Supply():
                pass
        self._review_adapters()
        self._scheduler.admit_takers()

    def _review_adapters(self) -> None:
        """Gives the scheduler the sequences that were waiting only for their adapters."""
        if ready := self._adapters.take_ready():
            for seq in ready:
                self._scheduler.enqueue(seq)
            self._scheduler.admit_takers()

    def _record_chunk(
        self, seq: SequenceState, chunk: Chunk, output: StepOutput, now: float
    ) -> None:
        end = chunk.position + len(chunk.tokens)
        # Each row that was to be sampled and gave no token: a wrong draft's, or one with no mask.
        unwanted = 1 + len(chunk.drafts) - len(output.tokens) if chunk.sample else 0
        if unwanted and not output.tokens:
            seq.mask_is_late = seq.mask is None
        if draft := seq.drafts.planned:
            self._accept_drafts(seq, draft.source, chunk.drafts, output)
        if chunk.logprobs or chunk.pool:
            seq.output_rows = end - unwanted
            seq.prompt_logprobs += output.prompt_logprobs or []
            seq.pooled[:] = output.pooled or b""
        self._cache.commit(seq, end, unwanted)
        if chunk.position < seq.prompt_length:
            seq.computed_prompt += min(seq.computed, seq.prompt_length) - chunk.position
        if seq.computed == len(seq.tokens):
            self._emit(seq, output, now)

    def _accept_drafts(
        self, seq: SequenceState, source: DraftSource, drafts: Sequence[int], output: StepOutput
    ) -> None:
        """Reports all of a step's tokens but the last. No draft is one that ends the sequence."""
        seq.drafts.planned, accepted = None, max(0, len(output.tokens) - 1)
        # A draft may also end at a row whose mask was late. The rest of it was then never checked.
        went_wrong = output.tokens and output.tokens[-1] not in drafts[accepted : accepted + 1]
        seq.drafted[source] += len(drafts) if went_wrong else accepted
        for number in range(accepted):
            seq.accepted[source] += 1  # one by one, since a stop string may end it at any
            self._report(seq, output, number)

    def _cache_events(self) -> m.CacheEvents:
        pool = self._cache.pool
        everything, self._sends_all_keys = (
            pool.short_keys() if self._sends_all_keys else None,
            False,
        )
        events, pool.events = pool.events, []
        self._event_batches += 1
        return m.CacheEvents(self._event_batches - 1, events, everything)

    def _accept(self, command: m.Reserve | m.Run, seq: SequenceState | None) -> None:
        leg, sequence = command.leg, command.sequence
        if seq and (isinstance(command, m.Reserve) or seq.mode is not Mode.RESERVE):
            return
        hand_off = isinstance(command, m.Run) and command.hand_off
        capacity, longest_span = self._capacity, 0
        if sequence.media and self._config.bidirectional_media:
            longest_span = max(span.stretch.rows for span in sequence.media)
            capacity = self._shape.capacity(self._cache.pool.total, longest_span)
        if reason := refusal_reason(sequence, self._config, capacity, hand_off=hand_off):
            self._actions.append(m.Refused(leg, reason))
            if seq:
                self._end(seq)
            return
        is_new = seq is None
        if seq is None:
            root = root_key(self._fingerprint, sequence.scope)
            seq = self._seqs[leg] = SequenceState.of(leg, sequence, root, longest_span)
        seq.tokens[seq.prompt_length :] = sequence.output
        if isinstance(command, m.Run):
            seq.mode = Mode.HAND_OFF if command.hand_off else Mode.RUN
            seq.source, seq.pull_to = command.source, sequence.length - 1
            if command.source and command.source.tokens is not None:
                seq.pull_to = min(seq.pull_to, command.source.tokens)
            seq.source_goes_on = False
            seq.isolated = command.isolated
            self._prefills += command.hand_off
            # With no source, the holder is lost. It may be frozen with its end of a pull open.
            if command.source is None and (pull := self._cache.pulls.get(seq)):
                self._actions.append(Abandon(pull))  # what it has copied by then still counts
            parent = command.fork_of and self._seqs.get(command.fork_of)
            if parent and parent.starts_with(seq):
                seq.fork_of = parent
            self._ask_for_mask(seq)
            self._scheduler.proceed(seq)
        else:
            self._ask_for_mask(seq)  # so that its grammar is compiled before anybody waits for it
        if is_new and seq.scope.adapter:
            self._adapters.add(seq)
        elif is_new:
            self._scheduler.enqueue(seq)

    def _ask_for_mask(self, seq: SequenceState) -> None:
        if seq.sampling.grammar:
            seq.mask = None
            self._actions.append(ComputeMask(seq))

    def _emit(self, seq: SequenceState, output: StepOutput, now: float) -> None:
        """Reports a step's last token, and does what follows from it."""
        seq.isolated = False
        if self._report(seq, output, -1):
            self._cache.leases.end(seq.leg)
            if seq.in_flight:
                seq.move(SequenceStatus.STOPPED)
            else:
                self._end(seq)
        elif seq.mode is Mode.HAND_OFF:
            self._release(seq, now)
        else:
            self._ask_for_mask(seq)

    def _report(self, seq: SequenceState, output: StepOutput, number: int) -> Finish | None:
        """Adds one of a step's tokens to the sequence, and sends it."""
        # A pooled sequence samples nothing, and ends with a token that has no meaning.
        token, position = output.tokens[number] if output.tokens else 0, len(seq.tokens)
        is_scored = seq.sampling.prompt_logprobs is not None and seq.needs_prompt_outputs
        seq.drafts.learn(position, token)
        seq.tokens.append(token)
        report = m.Token(
            seq.leg,
            position,
            token,
            seq.finish(),
            output.logprobs[number] if output.logprobs else None,
            seq.new_counts(),
            seq.prompt_logprobs if is_scored else None,
            output.pooled,
        )
        self._actions.append(report)
        return report.finish

    def _release(self, seq: SequenceState, now: float) -> None:
        self._cache.leases.inherit(seq, now)
        lent = self._cache.leases.tokens(seq.leg)
        self._actions.append(m.Released(seq.leg, len(seq.tokens), lent=lent))
        self._end(seq)

    def _end(self, seq: SequenceState) -> None:
        if seq.scope.adapter:
            self._adapters.remove(seq)
        if seq.scope.adapter and seq.adapter_slot < 0:  # the scheduler never had it
            seq.move(SequenceStatus.ENDED)
        else:
            self._scheduler.end(seq)
        del self._seqs[seq.leg]
        if seq.sampling.grammar:
            self._actions.append(DropGrammar(seq))

"""One worker's state: commands, steps and pulls go in, and actions come out.

A step is `plan = engine.plan()`, the back end's work, and `engine.record(plan, outcomes, now)`.
Every other method may be called while the back end works. A command for a slot in that step waits
until it is recorded, so that pages are never given away while they are being written.
"""

from baton.backends.batch import StepOutput
from baton.engine.cache.pulls import Fetch
from baton.engine.costs import after_pull, after_step
from baton.engine.grammar import ComputeMask, DropGrammar
from baton.engine.media.cache import EncoderCache
from baton.engine.message_counts import MessageCounts
from baton.engine.scheduler import Action, Plan, Scheduler
from baton.engine.state import Mode, SequenceState
from baton.engine.validate import refusal_reason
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
        self.embeddings = EncoderCache(limits.embedding_blocks, self._actions)
        self.encoder_inputs = self._scheduler.encoder_inputs
        self._seqs: dict[LegId, SequenceState] = {}
        self._in_step: Plan = {}
        self._deferred: list[Command] = []
        self._message_counts = MessageCounts()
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
        return [*actions, *self._message_counts.said(actions)]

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
                if not self._message_counts.check(directive):
                    self.drop_frontend(directive.frontend, now)

    def handle(self, command: Command, now: float) -> None:
        self._message_counts.heard(command)
        self._apply(command, now)

    def plan(self) -> Plan:
        self._in_step = self._scheduler.plan()
        return self._in_step

    def record(self, plan: Plan, outputs: list[StepOutput], now: float) -> None:
        self._in_step = {}
        for (seq, chunk), output in zip(plan.items(), outputs, strict=True):
            end = chunk.position + len(chunk.tokens)
            if chunk.sample and not output.tokens:  # its mask was late, so the last row runs again
                end -= 1
                seq.mask_is_late = seq.mask is None
            if chunk.logprobs or chunk.pool:
                seq.gathered = end
                seq.prompt_logprobs += output.prompt_logprobs or []
                seq.pooled = output.pooled or b""
            if chunk.position < seq.prompt_length:
                seq.computed_prompt += min(end, seq.prompt_length) - chunk.position
            self._scheduler.advance(seq, end)
            if end == len(seq.tokens):
                self._emit(seq, output, now)
        deferred, self._deferred = self._deferred, []
        for command in deferred:
            self._apply(command, now)

    def timed(self, plan: Plan, seconds: float, own_share: float) -> None:
        """A step took so long, with this share of its work done on the worker's own cores."""
        self._scheduler.costs = after_step(self.costs, plan.values(), seconds, own_share)

    def masked(self, seq: SequenceState, mask: bytes) -> None:
        """Answers the slot's latest `ComputeMask`."""
        seq.mask, seq.mask_is_late = mask, False
        if seq.mode is Mode.RESERVE:
            self._scheduler.proceed(seq)

    def mask_failed(self, seq: SequenceState, reason: str, now: float) -> None:
        self._actions.append(Refused(seq.leg, reason))
        self._apply(Cancel(seq.leg), now)

    def fetched(self, fetch: Fetch, tokens: int, seconds: float = 0.0) -> None:
        """The holder has confirmed the fetch's pages up to `tokens`. Copying took `seconds`."""
        if self._scheduler.pulls.is_wanted(fetch):
            seq = fetch.seq
            tokens = max(seq.computed, min(tokens, fetch.tokens))
            seq.fetched += tokens - seq.computed
            seq.pull_seconds += seconds
            if seconds and tokens - seq.computed >= PAGE_TOKENS:
                self._scheduler.costs = after_pull(self.costs, tokens - seq.computed, seconds)
            self._scheduler.advance(seq, tokens)

    def fetch_ended(self, fetch: Fetch) -> None:
        """The fetch has stopped writing, whether or not it was complete."""
        self._scheduler.pulls.end(fetch)
        self._scheduler.proceed(fetch.seq)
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
        for leg in dict.fromkeys([*self._seqs, *self._leases()]):
            if leg.frontend == frontend:
                self._apply(Cancel(leg), now)
                self._actions.append(Dropped(leg))

    def forget_frontend(self, frontend: str, now: float) -> None:
        """Its link has ended. If it comes back, the counts of messages start afresh."""
        self.drop_frontend(frontend, now)
        self._actions[:] = [
            a for a in self._actions if not (isinstance(a, Report) and a.leg.frontend == frontend)
        ]
        self._message_counts.forget(frontend)

    def others(self, frontend: str) -> tuple[int, int]:
        """How many sequences other frontends have here, and their tokens yet to be computed."""
        seqs = [seq for leg, seq in self._seqs.items() if leg.frontend != frontend]
        running = (seq for seq in seqs if seq.mode is not Mode.RESERVE)
        tokens = sum(len(seq.tokens) - seq.computed - 1 for seq in running)
        return sum(seq.mode is not Mode.HAND_OFF for seq in seqs), max(0, tokens)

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
        assert sorted(map(id, listed)) == sorted(map(id, self._seqs.values()))
        held = [page for seq in listed for page in seq.pages + seq.copied]
        scheduler.pool.audit(held + scheduler.leases.held_pages() + scheduler.pulls.held_pages())
        self.embeddings.audit()
        assert listed or not self.encoder_inputs

    def _leases(self) -> list[LegId]:
        return self._scheduler.leases.legs() + self.embeddings.legs()

    def _apply(self, command: Command, now: float) -> None:
        seq = self._seqs.get(command.leg)
        if seq in self._in_step:
            self._deferred.append(command)
            return
        match command:
            case Reserve() | Run():
                self._accept(command, seq)
            case Cancel():
                self._scheduler.leases.end(command.leg)
                self.embeddings.end(command.leg)
                if seq:
                    self._end(seq)
            case Lend():
                root = root_key(self._fingerprint, command.scope)
                keys = page_keys(root, command.tokens, page_marks(command.media))
                self._scheduler.leases.lend_cached(
                    command.leg, self._scheduler.pool.find(keys), now
                )
                self._actions.append(Offered(command.leg))
            case Encode():
                self.embeddings.open(command, now)
            case Supply() if seq:
                self.encoder_inputs.supply(seq, command)
            case Offer() if seq:
                self._scheduler.offer(seq)
            case Pull() if seq and seq.mode is Mode.RESERVE:
                seq.source, seq.pull_to = command.source, command.tokens
                self._scheduler.proceed(seq)
            case Release() if seq:
                self._release(seq, now)
            case Offer() | Pull() | Release() | Supply():
                pass
        self._scheduler.admit_takers()

    def _cache_events(self) -> CacheEvents:
        pool = self._scheduler.pool
        everything, self._tells_all = pool.short_keys() if self._tells_all else None, False
        events, pool.events = pool.events, []
        self._batches += 1
        return CacheEvents(self._batches - 1, events, everything)

    def _accept(self, command: Reserve | Run, seq: SequenceState | None) -> None:
        leg, sequence = command.leg, command.sequence
        if seq and (isinstance(command, Reserve) or seq.mode is not Mode.RESERVE):
            return
        hand_off = isinstance(command, Run) and command.hand_off
        if reason := refusal_reason(sequence, self._config, self._capacity, hand_off=hand_off):
            self._actions.append(Refused(leg, reason))
            if seq:
                self._end(seq)
            return
        if is_new := seq is None:
            prompt, keys = list(sequence.prompt), [root_key(self._fingerprint, sequence.scope)]
            seq = SequenceState(leg, prompt, len(prompt), sequence.sampling, Mode.RESERVE, keys)
            seq.scope, seq.request, seq.user = sequence.scope, sequence.request, sequence.user
            seq.media, seq.marks = sequence.media, page_marks(sequence.media)
            self._seqs[leg] = seq
        assert seq
        seq.tokens[seq.prompt_length :] = sequence.output
        if isinstance(command, Run):
            seq.mode = Mode.HAND_OFF if command.hand_off else Mode.RUN
            seq.source, seq.pull_to = command.source, sequence.length - 1
            seq.isolated = command.isolated
            self._prefills += command.hand_off
            # The holder is lost, and may be frozen with its end of the pull open.
            if command.source is None and (abandon := self._scheduler.pulls.cut_short(seq)):
                self._actions.append(abandon)
            if (fork_of := command.fork_of and self._seqs.get(command.fork_of)) and fork_of.begins(
                seq
            ):
                seq.fork_of = fork_of
            self._constrain(seq)
            self._scheduler.proceed(seq)
        else:
            self._constrain(seq)  # so that its grammar is compiled before anybody waits for it
        if is_new:
            self._scheduler.enqueue(seq)

    def _constrain(self, seq: SequenceState) -> None:
        if seq.sampling.grammar:
            seq.mask = None
            self._actions.append(ComputeMask(seq))

    def _emit(self, seq: SequenceState, output: StepOutput, now: float) -> None:
        """Reports a step's tokens, up to one that ends the sequence."""
        seq.isolated = False
        # A pooled sequence samples nothing, and ends with a token that has no meaning.
        for number, token in enumerate(output.tokens or (0,)):
            is_scored = seq.sampling.prompt_logprobs is not None and seq.needs_prompt_outputs
            seq.tokens.append(token)
            report = Token(
                seq.leg,
                len(seq.tokens) - 1,
                token,
                finish := seq.finish(),
                output.logprobs[number] if output.logprobs else None,
                seq.new_counts(),
                seq.prompt_logprobs if is_scored else None,
                output.pooled,
            )
            self._actions.append(report)
            if finish:
                self._scheduler.leases.end(seq.leg)
                self._end(seq)
                return
        if seq.mode is Mode.HAND_OFF:
            self._release(seq, now)
        else:
            self._constrain(seq)

    def _release(self, seq: SequenceState, now: float) -> None:
        self._scheduler.leases.inherit(seq, now)
        self._actions.append(Released(seq.leg, len(seq.tokens)))
        self._end(seq)

    def _end(self, seq: SequenceState) -> None:
        self._scheduler.end(seq)
        del self._seqs[seq.leg]
        if seq.sampling.grammar:
            self._actions.append(DropGrammar(seq))

"""Carries out the frontends' commands, which start, change and end a worker's sequences.

A command for a sequence that is in a step is deferred. `Engine.record` applies it afterwards.
"""

from baton.engine.adapters import AdapterSlots
from baton.engine.cache.pulls import Abandon, Fetch
from baton.engine.grammar import ComputeMask, DropGrammar
from baton.engine.media.cache import EncoderCache
from baton.engine.scheduler import Action, Scheduler
from baton.engine.state import Mode, SequenceState, SequenceStatus
from baton.engine.validate import refusal_reason
from baton.protocol import messages as m
from baton.protocol.cache_shape import CacheShape
from baton.protocol.media import page_marks
from baton.protocol.model import Fingerprint
from baton.protocol.pages import page_keys, root_key
from baton.protocol.sequence import LegId
from baton.protocol.workers import Limits


class Commands:
    def __init__(
        self,
        fingerprint: Fingerprint,
        limits: Limits,
        scheduler: Scheduler,
        adapters: AdapterSlots,
        embeddings: EncoderCache,
        actions: list[Action],
    ) -> None:
        self.seqs: dict[LegId, SequenceState] = {}
        self.prefills = 0  # how many it has been asked to hand off
        self._config, self._fingerprint = fingerprint.config, fingerprint.digest()
        self._shape = CacheShape(self._config)
        self._capacity = self._shape.worker_capacity(limits)
        self._scheduler, self._cache = scheduler, scheduler.cache
        self._adapters, self._embeddings, self._actions = adapters, embeddings, actions

    def apply(self, command: m.Command, now: float) -> None:
        seq = self.seqs.get(command.leg)
        if seq and seq.in_flight:
            seq.deferred.append(command)
            return
        match command:
            case m.Reserve() | m.Run():
                self._accept(command, seq)
            case m.Cancel():
                self._cache.leases.end(command.leg)
                self._embeddings.end(command.leg)
                if seq:
                    self.end(seq)
            case m.Lend():
                root = root_key(self._fingerprint, command.scope)
                keys = page_keys(root, command.tokens, page_marks(command.media))
                self._cache.lend(command.leg, keys, now)
                self._actions.append(m.Offered(command.leg, self._cache.leases.tokens(command.leg)))
            case m.Encode():
                self._embeddings.open(command, now)
            case m.AdapterPiece():
                self._adapters.receive(command)
            case m.Supply() if seq:
                seq.is_mixed |= bool(command.source and command.source.is_mixed)
                self._scheduler.encoder_inputs.supply(seq, command)
            case m.Offer() if seq:
                self._scheduler.offer(seq)
            case m.Pull() if seq and seq.mode is Mode.RESERVE:
                seq.source, seq.pull_to = command.source, command.tokens
                seq.source_goes_on = command.goes_on
                self._scheduler.proceed(seq)
            case m.Release() if seq:
                self.release(seq, now)
            case m.Offer() | m.Pull() | m.Release() | m.Supply():
                pass
        self.review_adapters()
        self._scheduler.admit_takers()

    def review_adapters(self) -> None:
        """Gives the scheduler the sequences that were waiting only for their adapters."""
        if ready := self._adapters.take_ready():
            for seq in ready:
                self._scheduler.enqueue(seq)
            self._scheduler.admit_takers()

    def ask_for_mask(self, seq: SequenceState) -> None:
        if seq.sampling.grammar:
            seq.mask = None
            self._actions.append(ComputeMask(seq))

    def release(self, seq: SequenceState, now: float) -> None:
        self._cache.leases.inherit(seq, now)
        lent = self._cache.leases.tokens(seq.leg)
        self._actions.append(m.Released(seq.leg, len(seq.tokens), lent=lent))
        self.end(seq)

    def end(self, seq: SequenceState) -> None:
        if seq.scope.adapter:
            self._adapters.remove(seq)
        if seq.scope.adapter and seq.adapter_slot < 0:  # the scheduler never had it
            seq.move(SequenceStatus.ENDED)
        else:
            self._scheduler.end(seq)
        del self.seqs[seq.leg]
        if seq.sampling.grammar:
            self._actions.append(DropGrammar(seq))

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
                self.end(seq)
            return
        is_new = seq is None
        if seq is None:
            root = root_key(self._fingerprint, sequence.scope)
            seq = self.seqs[leg] = SequenceState.of(leg, sequence, root, longest_span)
        seq.tokens[seq.prompt_length :] = sequence.output
        if isinstance(command, m.Run):
            seq.mode = Mode.HAND_OFF if command.hand_off else Mode.RUN
            seq.source, seq.pull_to = command.source, sequence.length - 1
            if command.source and command.source.tokens is not None:
                seq.pull_to = min(seq.pull_to, command.source.tokens)
            seq.source_goes_on = False
            seq.isolated = command.isolated
            self.prefills += command.hand_off
            # With no source, the holder is lost. It may be frozen with its end of a pull open.
            if command.source is None and isinstance(pull := self._cache.pulls.get(seq), Fetch):
                self._actions.append(Abandon(pull))  # what it has copied by then still counts
            parent = command.fork_of and self.seqs.get(command.fork_of)
            if parent and parent.starts_with(seq):
                seq.fork_of = parent
            self.ask_for_mask(seq)
            self._scheduler.proceed(seq)
        else:
            self.ask_for_mask(seq)  # so that its grammar is compiled before anybody waits for it
        if is_new and seq.scope.adapter:
            self._adapters.add(seq)
        elif is_new:
            self._scheduler.enqueue(seq)

"""The hand-off: the state machine that takes one sequence from worker to worker.

The holder is the leg that generates tokens. The taker is a leg that has reserved pages on another
worker, pulls the holder's KV, and then becomes the holder. A lender only keeps pages under a lease
for the holder to pull: it is the previous holder, or a worker that has the prefix cached.

    phase            event                                 next phase
    UNPLACED         place(), with a taker                 RESERVING
    UNPLACED         place(), without one                  (start)
    RESERVING        taker: Reserved or Refused            (start)
    RESERVING        taker: Reserved, --prefill-queue      TICKETED
    TICKETED         redeem()                              (start)
    AWAITING_PREFIX  lender: Offered, or skip_prefix()     (start)
    HELD             move()                                MOVING
    MOVING           holder: Released, Dropped or lost     HELD, by the taker
    MOVING           taker: Refused, Dropped or lost       HELD, by the same holder
    before a start   taker: Dropped or lost                UNPLACED
    any              holder: Dropped or lost               HELD by the taker, or else UNPLACED
    any              the last token, end() or fail()       ENDED

(start) is AWAITING_PREFIX if a lender has yet to be asked. Otherwise the holder is told to run, and
the phase is MOVING if there is a taker and HELD if not. protocol/messages.py lists the messages.

- There is at most one holder, and only its token for the next position is accepted.
- Every leg has a new epoch, so late messages from an earlier leg are ignored.
- Every leg is closed exactly once, and its worker gets a `Cancel` unless it already knows.
- If the taker fails, the holder keeps going. If the holder fails, the taker recomputes what it
  lacks, except that a prefill from the queue (router/tickets.py) is placed again.
- A sequence with a `history`, such as a grammar's state, can only leave a worker that can "recall"
  it. Otherwise it stays where it began, and fails if that worker does.
"""

from collections.abc import Mapping
from enum import Enum, auto
from typing import NamedTuple

from msgspec.structs import replace

from baton.errors import RequestError
from baton.protocol import messages as m
from baton.protocol.pages import whole_pages
from baton.protocol.sequence import LegId, Sequence
from baton.router.encodes import EncodeLegs, refusal
from baton.router.legs import Legs, Send
from baton.router.policy.choice import Route
from baton.router.worker_state import Leg, Reason, Stage, WorkerState

# A sequence may be what crashes its workers. After this many deaths of workers that were computing
# it, the sequence runs in steps of its own. After one more, it fails.
_ISOLATE_AFTER = 2


class Phase(Enum):
    UNPLACED = auto()  # there is no holder
    RESERVING = auto()  # the holder will start when the taker has reserved its pages
    TICKETED = auto()  # the taker has reserved, and whoever claims the ticket will be the holder
    AWAITING_PREFIX = auto()  # the holder will start when the lender offers its cached prefix
    HELD = auto()  # the holder runs, and there is no taker
    MOVING = auto()  # the holder runs, and the taker is catching up
    ENDED = auto()


# The legal changes of phase. Any other raises.
_STARTED = {Phase.AWAITING_PREFIX, Phase.MOVING}  # where a start leads, if there is a taker
MOVES = {
    Phase.UNPLACED: {Phase.RESERVING, Phase.AWAITING_PREFIX, Phase.HELD, Phase.ENDED},
    Phase.RESERVING: {Phase.TICKETED, *_STARTED, Phase.HELD, Phase.UNPLACED, Phase.ENDED},
    Phase.TICKETED: {*_STARTED, Phase.UNPLACED, Phase.ENDED},
    Phase.AWAITING_PREFIX: {Phase.MOVING, Phase.HELD, Phase.UNPLACED, Phase.ENDED},
    Phase.HELD: {Phase.MOVING, Phase.UNPLACED, Phase.ENDED},
    Phase.MOVING: {Phase.HELD, Phase.UNPLACED, Phase.ENDED},
    Phase.ENDED: set(),
}


class Fail(NamedTuple):
    sequence: int
    error: RequestError


class Began(NamedTuple):
    """A leg has been told to run. This and `Ended` are for metrics and logs."""

    seq: "RoutedSequence"
    leg: Leg


class Ended(NamedTuple):
    seq: "RoutedSequence"


class Drained(NamedTuple):
    """A draining worker has no legs, leases or attached frontends left, and may stop."""

    worker_id: str


class Publish(NamedTuple):
    """Put this ticket on the prefill queue."""

    ticket: LegId


# What the router asks the dispatcher to do. A Token goes to its request.
Action = Send | m.Token | Fail | Began | Ended | Drained | Publish


class RoutedSequence:
    """A sequence, its legs and its phase. Its methods append what is to be done to `actions`."""

    def __init__(
        self,
        frontend: str,
        number: int,
        sequence: Sequence,
        payloads: Mapping[bytes, bytes],
        now: float,
        actions: list[Action],
    ) -> None:
        self.number = number
        self.phase = Phase.UNPLACED
        self.arrived = now
        self.progressed = now  # when it last had a token, a report of progress or a new phase
        self.output = list(sequence.output)
        self.holder: Leg | None = None
        self.legs: list[Leg] = []  # the legs that were told to run, in order
        self.request = sequence.request
        self.forwards = sequence.forward is not None
        self.prompt_length = len(sequence.prompt)
        self.kv_tokens = sequence.kv_tokens
        self.error: RequestError | None = None
        self._sequence = sequence
        self._actions = actions
        self._all_legs = Legs(frontend, number, actions)
        self.encodes = EncodeLegs(sequence, payloads, self._all_legs, self._encode_began)
        self._losses = 0  # workers that have died while computing it, since its last token
        self._taker: Leg | None = None
        self._lender: Leg | None = None
        # A worker to ask for its cached prefix before the holder starts, and the prefix's length.
        self._prefix_source: tuple[WorkerState, int] | None = None
        self._by_ticket = False  # its last placement went through the prefill queue

    def sequence(self) -> Sequence:
        return replace(self._sequence, output=tuple(self.output)) if self.output else self._sequence

    @property
    def has_new_token(self) -> bool:
        """Whether a worker has given it a token. A resumed sequence comes with some output."""
        return len(self.output) > len(self._sequence.output)

    @property
    def has_settled(self) -> bool:
        """Whether the sequence has ended, or its prompt's KV is on the worker that decodes."""
        return self.phase is Phase.ENDED or any(
            leg.tokens and leg.stage != "prefill" for leg in self.legs
        )

    @property
    def is_queued(self) -> bool:
        """Whether the holder has done no work yet, so that placing it again would lose nothing."""
        leg = self.holder
        return bool(leg and leg.stage != "decode" and leg.computing is None and not leg.tokens)

    @property
    def is_isolated(self) -> bool:
        return self._losses >= _ISOLATE_AFTER

    def can_leave(self, worker: WorkerState) -> bool:
        return not (self.output and self._sequence.history) or worker.can("recall")

    def uses(self, worker: WorkerState) -> bool:
        return any(leg and leg.worker is worker for leg in (self.holder, self._taker))

    def runs_isolated_on(self, worker: WorkerState) -> bool:
        return self.is_isolated and self._computes_on(worker)

    # Events from the router.

    def unplace(self, now: float) -> None:
        """Takes back a sequence that `is_queued`, as if it had never been placed."""
        if self.legs and self.legs[-1] is self.holder:
            self.legs.pop()
        self._cancel_taker(now)
        self._replace_holder(now)

    def avoid(self, worker: WorkerState, now: float) -> None:
        """Calls off a move to `worker`, if the holder can go on decoding."""
        holder, taker = self.holder, self._taker
        if holder and taker and taker.worker is worker and holder.stage != "prefill":
            self._lose_taker(now)

    def place(self, route: Route, now: float) -> Leg:
        """Opens the route's legs, and returns the holder."""
        last = len(self.output) + 1 == self._sequence.sampling.max_tokens
        cannot_decode = route.holder.role == "prefill" or not route.holder.is_causal
        only_prefills = route.taker or (last and cannot_decode)
        stage: Stage = "prefill" if only_prefills else "both"
        holder, self._by_ticket = self._open_holder(route, stage, now), route.by_ticket
        if route.taker:
            self._reserve(route.taker, route.reason, now)
            self._enter(Phase.RESERVING, now)
        else:
            self._start(holder, now, route.fork_of)
        return holder

    def redeem(self, route: Route, now: float) -> Leg:
        """Starts a ticketed prefill on the route's holder. The taker stays."""
        assert self.holder
        self._all_legs.close(self.holder, now)  # the stand-in's worker was never sent this leg
        self._start(holder := self._open_holder(route, "prefill", now), now)
        return holder

    def skip_prefix(self, now: float) -> None:
        """Starts the holder without the cached prefix, whose lender is gone or has not answered."""
        self._release_lender(now)
        if self.holder and self.phase is Phase.AWAITING_PREFIX:
            self._start(self.holder, now)

    def move(self, worker: WorkerState, reason: Reason, now: float) -> bool:
        """Starts a hand-off to `worker`, if the sequence is free to move there."""
        holder = self.holder
        if self.phase is not Phase.HELD or not holder or holder.worker is worker:
            return False
        if not (worker.is_causal and worker.fits(self.kv_tokens) and self.can_leave(holder.worker)):
            return False
        self._reserve(worker, reason, now)
        self._enter(Phase.MOVING, now)
        return True

    def lose(self, worker: WorkerState, now: float, *, blamed: bool) -> None:
        """Carries on without the legs on `worker`. With `blamed`, it may have caused the crash."""
        self._losses += blamed and self._computes_on(worker)
        if self._losses > _ISOLATE_AFTER:
            message = f"{self._losses} workers in a row ended while computing this request"
            self.fail(RequestError(message, status=500), now)
            return
        if any(leg.worker is worker for leg in self.encodes.legs()):
            self.encodes.lose(worker, now)
            self.progressed = now
        if self._prefix_source and self._prefix_source[0] is worker:
            self._prefix_source = None
        if self._taker and self._taker.worker is worker:
            self._lose_taker(now)
        if self.holder and self.holder.worker is worker:
            if self._by_ticket and self.holder.stage == "prefill" and not self.holder.tokens:
                self._cancel_taker(now)
            self._replace_holder(now)
        if self._lender and self._lender.worker is worker:
            self.skip_prefix(now)

    def fail(self, error: RequestError, now: float) -> None:
        self.error = error
        self._actions.append(Fail(self.number, error))
        self.end(now)

    def end(self, now: float) -> None:
        for leg in (self._taker, self.holder, self._lender):
            self._all_legs.cancel(leg, now)
        self.holder = self._taker = self._lender = None
        self.encodes.close(now)
        self._enter(Phase.ENDED, now)
        self._actions.append(Ended(self))

    # Events from workers.

    def receive(self, report: m.Report, now: float) -> None:
        if self.holder and report.leg == self.holder.id:
            self._from_holder(self.holder, report, now)
        elif self.holder and self._taker and report.leg == self._taker.id:
            self._from_taker(self.holder, self._taker, report, now)
        elif self.holder and self._lender and report.leg == self._lender.id:
            if isinstance(report, m.Offered) and self.phase is Phase.AWAITING_PREFIX:
                self._lender.lent, self.holder.fetches_prefix = report.lent, True
                self._start(self.holder, now)
        elif error := self.encodes.receive(report, now):
            self.fail(error, now)

    def _from_holder(self, holder: Leg, report: m.Report, now: float) -> None:
        length = self.prompt_length + len(self.output)
        match report:
            case m.Token() if report.position == length:
                self._accept_token(holder, report, now)
            case m.Token() if report.position > length:  # a token was lost on the way
                self._replace_holder(now)
            case m.Computing():
                holder.computing = now if holder.computing is None else holder.computing
                self.progressed = now
                # The holder has pulled from the lender by now, unless it is a vLLM server.
                if not (self._lender and self._lender.handover):
                    self._release_lender(now)
                if not holder.tokens:
                    holder.worker.expect(holder, report.position)
            case m.Offered() if self._taker:
                # A running holder lends only full pages. The rest follows its release.
                goes_on = holder.stage != "prefill"
                tokens = whole_pages(length - 1) if goes_on else length
                pull = m.Pull(self._taker.id, holder.source(), tokens, goes_on)
                self._all_legs.send(self._taker, pull)
            case m.Released():
                holder.handover, holder.counts = report.handover, report.counts or holder.counts
                holder.lent = report.lent
                self._replace_holder(now, lends=report.length == length)
            case m.Dropped():
                self._replace_holder(now)
            case m.NeedEmbeddings():
                self.progressed = now
                self.encodes.ask(holder, report.keys, now)
            case m.Supplied():
                self.progressed = now
                if error := self.encodes.supplied(report, now):
                    self.fail(error, now)
            case m.LowOnPages():
                holder.crowded = True
            case m.Refused():
                self.fail(refusal(report), now)
            case _:
                pass

    def _from_taker(self, holder: Leg, taker: Leg, report: m.Report, now: float) -> None:
        match report:
            case m.Reserved() if self.phase is Phase.RESERVING and self._by_ticket:
                self._enter(Phase.TICKETED, now)
            case m.Reserved() if self.phase is Phase.RESERVING:
                self._start(holder, now)
            case m.Reserved():
                self._all_legs.send(holder, m.Offer(holder.id))
            case m.CaughtUp() if holder.stage != "prefill":
                self._all_legs.send(holder, m.Release(holder.id))
            case m.Refused() if self.phase is Phase.RESERVING:
                if not holder.worker.fits(self.kv_tokens):  # it was chosen only for the prompt
                    self.fail(refusal(report), now)
                    return
                self._cancel_taker(now)
                holder.stage = "both"
                holder.worker.open(holder)
                self._start(holder, now)
            case m.Refused() | m.Dropped():
                self._lose_taker(now)
            case _:
                pass

    def _accept_token(self, holder: Leg, token: m.Token, now: float) -> None:
        self.output.append(token.id)
        self._actions.append(token)
        self.progressed, self._losses = now, 0
        holder.worker.generated(holder)
        if token.counts:
            holder.counts = token.counts
        if holder.first_token is None:
            holder.first_token = now
            holder.worker.prefilled(holder)
            self.encodes.clear(now)
            self._release_lender(now)
        if token.finish:
            self._all_legs.close(holder, now)
            self.holder = None
            self.end(now)

    # Moves, and their parts.

    def _replace_holder(self, now: float, *, lends: bool = False) -> None:
        """Makes the taker, if any, the holder. With `lends`, the old holder's pages stay."""
        if self.holder and not self.can_leave(self.holder.worker):
            lost, what = self.holder.worker.info.id, self._sequence.history
            message = f"{lost} was lost, and no other can continue {what}; send the request again"
            self.fail(RequestError(message, status=503, code="cannot_continue"), now)
            return
        former, self.holder, self._taker = self.holder, self._taker, None
        self._release_lender(now)
        if former and self.holder and lends:
            self._all_legs.close(former, now)
            self._lender = former
            former.worker.leases.add(former)
        else:
            self._all_legs.cancel(former, now)
        self.encodes.release_finished(now)
        if self.holder:
            if not lends:
                text = "it took over without the holder's last pages"
                self.holder.reason = Reason("resumed", text)
            self._run(self.holder, now)
        self._enter(Phase.HELD if self.holder else Phase.UNPLACED, now)

    def _cancel_taker(self, now: float) -> None:
        self._all_legs.cancel(self._taker, now)
        self._taker = None

    def _lose_taker(self, now: float) -> None:
        self._cancel_taker(now)
        if self.phase in (Phase.RESERVING, Phase.TICKETED, Phase.AWAITING_PREFIX):
            self._replace_holder(now)
        else:
            self._enter(Phase.HELD, now)

    def _open(self, worker: WorkerState, stage: Stage, reason: Reason, now: float) -> Leg:
        length = self.prompt_length + len(self.output)
        return self._all_legs.open(worker, stage, reason, length, now)

    def _open_holder(self, route: Route, stage: Stage, now: float) -> Leg:
        self.holder = self._open(route.holder, stage, route.reason, now)
        route.holder.expect(self.holder, route.computed)
        self._prefix_source = (route.lender, route.computed) if route.lender else None
        return self.holder

    def _start(self, holder: Leg, now: float, fork_of: LegId | None = None) -> None:
        """Tells the holder to run, or first asks a lender for its cached prefix."""
        if self._prefix_source:
            (worker, count), self._prefix_source, sequence = (
                self._prefix_source,
                None,
                self.sequence(),
            )
            self._lender = self._open(worker, "prefill", holder.reason, now)
            tokens = (sequence.prompt + sequence.output)[:count]
            lend = m.Lend(self._lender.id, tokens, sequence.scope, self.request, sequence.media)
            self._all_legs.send(self._lender, lend)
            self._enter(Phase.AWAITING_PREFIX, now)
        else:
            self._run(holder, now, fork_of)
            self._enter(Phase.MOVING if self._taker else Phase.HELD, now)

    def _release_lender(self, now: float) -> None:
        self._all_legs.cancel(self._lender, now)
        self._lender = None

    def _reserve(self, worker: WorkerState, reason: Reason, now: float) -> None:
        self._taker = self._open(worker, "decode", reason, now)
        files = self.encodes.files_for(worker)
        self._all_legs.send(self._taker, m.Reserve(self._taker.id, self.sequence(), files))

    def _run(self, leg: Leg, now: float, fork_of: LegId | None = None) -> None:
        leg.started = now
        self.legs.append(leg)
        self._actions.append(Began(self, leg))
        source = self._lender.source() if self._lender else None
        files = {} if leg.stage == "decode" else self.encodes.files_for(leg.worker)
        hand_off, isolated = self._taker is not None, self.is_isolated
        run = m.Run(leg.id, self.sequence(), source, hand_off, fork_of, isolated, files)
        self._all_legs.send(leg, run)

    def _encode_began(self, leg: Leg) -> None:
        self.legs.insert(-1, leg)  # before the holder's leg, which waits for the embeddings
        self._actions.append(Began(self, leg))

    def _computes_on(self, worker: WorkerState) -> bool:
        legs = self.holder, *self.encodes.legs()
        return any(leg and leg.worker is worker and leg.computing is not None for leg in legs)

    def _enter(self, phase: Phase, now: float) -> None:
        if phase not in MOVES[self.phase]:
            raise ValueError(f"a sequence cannot go from {self.phase.name} to {phase.name}")
        self.phase, self.progressed = phase, now

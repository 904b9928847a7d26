"""One sequence's way from worker to worker. protocol/messages.py shows a hand-off's messages.

- There is at most one holder, and only its next position is accepted.
- Every leg has a new epoch, so whatever an earlier leg still says is ignored.
- Every leg that is opened is closed once, and its worker is told unless it already knows.
- If the taker fails, the holder keeps going. If the holder fails, the taker starts with no source,
  unless it is a prefill for the queue (router/tickets.py), which is placed again.
- A sequence with a history moves only between workers that can recall it. Otherwise it stays where
  it began, and fails with that worker.
"""

from collections.abc import Collection, Mapping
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

# After so many deaths of workers that were computing it, it runs alone; after one more it fails.
_ISOLATE_AFTER = 2


class Phase(Enum):
    UNPLACED = auto()
    RESERVING = auto()  # the holder will start when the taker has room
    TICKETED = auto()  # the taker has room, and whoever claims its ticket will be the holder
    BORROWING = auto()  # the holder will start when a peer has lent it a cached prefix
    HELD = auto()  # a holder runs, and there is no taker
    MOVING = auto()  # a holder runs, and a taker is catching up
    ENDED = auto()


_STARTED = {Phase.BORROWING, Phase.MOVING}
MOVES = {
    Phase.UNPLACED: {Phase.RESERVING, Phase.BORROWING, Phase.HELD, Phase.ENDED},
    Phase.RESERVING: {Phase.TICKETED, *_STARTED, Phase.HELD, Phase.UNPLACED, Phase.ENDED},
    Phase.TICKETED: {*_STARTED, Phase.UNPLACED, Phase.ENDED},
    Phase.BORROWING: {Phase.MOVING, Phase.HELD, Phase.UNPLACED, Phase.ENDED},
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
    """Nothing needs this worker any more."""

    worker: str


class Publish(NamedTuple):
    """Put this on the prefill queue."""

    ticket: LegId


Action = Send | m.Token | Fail | Began | Ended | Drained | Publish


class RoutedSequence:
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
        self.progressed = now  # the last token or change of phase
        self.output = list(sequence.output)
        self.legs: list[Leg] = []  # those that were told to run, in order
        self.request = sequence.request
        self.forwards = sequence.forward is not None
        self.prompt_length = len(sequence.prompt)
        self.kv_tokens = sequence.kv_tokens
        self.error: RequestError | None = None
        self._sequence = sequence
        self._actions = actions
        self._all_legs = Legs(frontend, number, actions)
        self.encodes = EncodeLegs(sequence, payloads, self._all_legs, self._encoding)
        self._losses = 0  # since the last token
        self._holder: Leg | None = None
        self._taker: Leg | None = None
        # A lease that the holder may still need: the last holder's, or one on a peer's cache.
        self._lender: Leg | None = None
        self._loan: tuple[WorkerState, int] | None = (
            None  # the peer to ask, and for how many tokens
        )
        self._by_ticket = False  # as it was last placed

    def sequence(self) -> Sequence:
        return replace(self._sequence, output=tuple(self.output))

    @property
    def has_settled(self) -> bool:
        """Whether its prompt's KV has reached the worker that decodes, or ever will."""
        return self.phase is Phase.ENDED or any(
            leg.tokens and leg.stage != "prefill" for leg in self.legs
        )

    @property
    def holder(self) -> Leg | None:
        return self._holder

    @property
    def is_queued(self) -> bool:
        """Whether it has been placed, and would lose nothing by being placed again."""
        holder = self._holder
        return (
            holder is not None
            and holder.stage != "decode"
            and holder.computing is None
            and not holder.tokens
        )

    def can_leave(self, worker: WorkerState) -> bool:
        return not (self.output and self._sequence.history) or worker.can("recall")

    def uses(self, worker: WorkerState) -> bool:
        return any(leg and leg.worker is worker for leg in (self._holder, self._taker))

    def runs_isolated_on(self, worker: WorkerState) -> bool:
        return self._losses >= _ISOLATE_AFTER and self._computes_on(worker)

    def find_encoders(
        self, workers: Collection[WorkerState], now: float, *, wait_for_pool: bool
    ) -> None:
        isolated = self._losses >= _ISOLATE_AFTER
        self.encodes.place(workers, now, isolated=isolated, wait_for_pool=wait_for_pool)

    def unplace(self, now: float) -> None:
        """Takes back a sequence that `is_queued`, as if it had never been placed."""
        if self.legs and self.legs[-1] is self._holder:
            self.legs.pop()
        self._all_legs.cancel(self._taker, now)
        self._taker = None
        self._replace_holder(now)

    def avoid(self, worker: WorkerState, now: float) -> None:
        """Calls off a move to `worker`, if the holder can go on decoding."""
        holder, taker = self._holder, self._taker
        if holder and taker and taker.worker is worker and holder.stage != "prefill":
            self._lose_taker(now)

    def place(self, route: Route, now: float) -> Leg:
        last = len(self.output) + 1 == self._sequence.sampling.max_tokens
        only_prefills = route.taker or (last and route.holder.role == "prefill")
        stage: Stage = "prefill" if only_prefills else "both"
        holder, self._by_ticket = self._hold(route, stage, now), route.by_ticket
        if route.taker:
            self._reserve(route.taker, route.reason, now)
            self._enter(Phase.RESERVING, now)
        else:
            self._start(holder, now, route.fork_of)
        return holder

    def redeem(self, route: Route, now: float) -> Leg:
        """Starts a ticketed prefill on the route's holder. The taker stays."""
        assert self._holder
        self._all_legs.close(self._holder, now)  # its worker has never heard of it
        self._start(holder := self._hold(route, "prefill", now), now)
        return holder

    def stop_borrowing(self, now: float) -> None:
        """Starts without the lender, which is gone or has not answered."""
        self._return_loan(now)
        if self._holder and self.phase is Phase.BORROWING:
            self._start(self._holder, now)

    def move(self, worker: WorkerState, reason: Reason, now: float) -> bool:
        """Starts a hand-off to `worker`, if the sequence is free to move there."""
        holder = self._holder
        if self.phase is not Phase.HELD or not holder or holder.worker is worker:
            return False
        if not worker.fits(self.kv_tokens) or not self.can_leave(holder.worker):
            return False
        self._reserve(worker, reason, now)
        self._enter(Phase.MOVING, now)
        return True

    def receive(self, report: m.Report, now: float) -> None:
        if self._holder and report.leg == self._holder.id:
            self._from_holder(self._holder, report, now)
        elif self._holder and self._taker and report.leg == self._taker.id:
            self._from_taker(self._holder, self._taker, report, now)
        elif self._holder and self._lender and report == m.Offered(self._lender.id):
            self._borrow(self._holder, now)
        elif error := self.encodes.receive(report, now):
            self.fail(error, now)

    def lose(self, worker: WorkerState, now: float, *, blamed: bool) -> None:
        """Goes on without its legs on `worker`. With `blamed`, it may be what ended that worker."""
        self._losses += blamed and self._computes_on(worker)
        if self._losses > _ISOLATE_AFTER:
            message = f"{self._losses} workers in a row ended while computing this request"
            self.fail(RequestError(message, status=500), now)
            return
        if any(leg.worker is worker for leg in self.encodes.legs()):
            self.encodes.lose(worker, now)
            self.progressed = now
        if self._loan and self._loan[0] is worker:
            self._loan = None
        if self._taker and self._taker.worker is worker:
            self._lose_taker(now)
        if self._holder and self._holder.worker is worker:
            if self._by_ticket and self._holder.stage == "prefill" and not self._holder.tokens:
                self._all_legs.cancel(self._taker, now)
                self._taker = None
            self._replace_holder(now)
        if self._lender and self._lender.worker is worker:
            self.stop_borrowing(now)

    def fail(self, error: RequestError, now: float) -> None:
        self.error = error
        self._actions.append(Fail(self.number, error))
        self.end(now)

    def end(self, now: float) -> None:
        for leg in (self._taker, self._holder, self._lender):
            self._all_legs.cancel(leg, now)
        self._holder = self._taker = self._lender = None
        self.encodes.close(now)
        self._enter(Phase.ENDED, now)
        self._actions.append(Ended(self))

    def _encoding(self, leg: Leg) -> None:
        self.legs.insert(-1, leg)  # before the holder's, which waits for it
        self._actions.append(Began(self, leg))

    def _computes_on(self, worker: WorkerState) -> bool:
        legs = self._holder, *self.encodes.legs()
        return any(leg and leg.worker is worker and leg.computing is not None for leg in legs)

    def _from_holder(self, holder: Leg, report: m.Report, now: float) -> None:
        length = self.prompt_length + len(self.output)
        match report:
            case m.Token() if report.position == length:
                self._accept(holder, report, now)
            case m.Token() if report.position > length:
                self._replace_holder(now)
            case m.Computing():
                holder.computing = now if holder.computing is None else holder.computing
                self.progressed = now
                if not (self._lender and self._lender.handover):  # which is pulled only now
                    self._return_loan(now)
                if not holder.tokens:
                    holder.worker.expect(holder, report.position)
            case m.Offered() if self._taker:
                # A running holder lends only full pages. The rest follows its release.
                tokens = length if holder.stage == "prefill" else whole_pages(length - 1)
                self._all_legs.send(self._taker, m.Pull(self._taker.id, holder.source(), tokens))
            case m.Released():
                holder.handover, holder.counts = report.handover, report.counts or holder.counts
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
                self._all_legs.cancel(taker, now)
                self._taker, holder.stage = None, "both"
                holder.worker.open(holder)
                self._start(holder, now)
            case m.Refused() | m.Dropped():
                self._lose_taker(now)
            case _:
                pass

    def _accept(self, holder: Leg, token: m.Token, now: float) -> None:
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
            self._return_loan(now)
        if token.finish:
            self._all_legs.close(holder, now)
            self._holder = None
            self.end(now)

    def _replace_holder(self, now: float, *, lends: bool = False) -> None:
        if self._holder and not self.can_leave(self._holder.worker):
            lost, what = self._holder.worker.info.id, self._sequence.history
            message = f"{lost} was lost, and no other can continue {what}; send the request again"
            self.fail(RequestError(message, status=503, code="cannot_continue"), now)
            return
        former, self._holder, self._taker = self._holder, self._taker, None
        self._return_loan(now)
        if former and self._holder and lends:
            self._all_legs.close(former, now)
            self._lender = former
            former.worker.leases.add(former)
        else:
            self._all_legs.cancel(former, now)
        self.encodes.let_go(now)
        if self._holder:
            if not lends:
                self._holder.reason = Reason(
                    "resumed", "it took over without the holder's last pages"
                )
            self._run(self._holder, now)
        self._enter(Phase.HELD if self._holder else Phase.UNPLACED, now)

    def _lose_taker(self, now: float) -> None:
        self._all_legs.cancel(self._taker, now)
        self._taker = None
        if self.phase in (Phase.RESERVING, Phase.TICKETED, Phase.BORROWING):
            self._replace_holder(now)
        else:
            self._enter(Phase.HELD, now)

    def _open(self, worker: WorkerState, stage: Stage, reason: Reason, now: float) -> Leg:
        return self._all_legs.open(
            worker, stage, reason, self.prompt_length + len(self.output), now
        )

    def _hold(self, route: Route, stage: Stage, now: float) -> Leg:
        self._holder = self._open(route.holder, stage, route.reason, now)
        route.holder.expect(self._holder, route.computed)
        self._loan = (route.lender, route.computed) if route.lender else None
        return self._holder

    def _start(self, holder: Leg, now: float, fork_of: LegId | None = None) -> None:
        if self._loan:
            (worker, count), self._loan, sequence = self._loan, None, self.sequence()
            self._lender = self._open(worker, "prefill", holder.reason, now)
            tokens = (sequence.prompt + sequence.output)[:count]
            lend = m.Lend(self._lender.id, tokens, sequence.scope, self.request, sequence.media)
            self._all_legs.send(self._lender, lend)
            self._enter(Phase.BORROWING, now)
        else:
            self._run(holder, now, fork_of)
            self._enter(Phase.MOVING if self._taker else Phase.HELD, now)

    def _borrow(self, holder: Leg, now: float) -> None:
        if self.phase is Phase.BORROWING:
            holder.borrows = True
            self._start(holder, now)

    def _return_loan(self, now: float) -> None:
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
        self._all_legs.send(
            leg,
            m.Run(
                leg.id,
                self.sequence(),
                source,
                self._taker is not None,
                fork_of,
                self._losses >= _ISOLATE_AFTER,
                {} if leg.stage == "decode" else self.encodes.files_for(leg.worker),
            ),
        )

    def _enter(self, phase: Phase, now: float) -> None:
        if phase not in MOVES[self.phase]:
            raise ValueError(f"a sequence cannot go from {self.phase.name} to {phase.name}")
        self.phase, self.progressed = phase, now

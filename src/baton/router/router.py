"""Routes every sequence of one frontend, and keeps the router's view of every worker.

A request enters at `Router.submit`. It is checked (limits.py), given a route (policy/choice.py),
and then driven from worker to worker by its `RoutedSequence` (handoff.py).

The router does no I/O and reads no clock. Each method takes an event and the time, and
`take_actions` returns what is to be done.
"""

import itertools
import math
from collections.abc import Collection, Container, Iterable, Mapping

from baton.errors import RequestError
from baton.protocol import messages as m
from baton.protocol.adapters import Adapter
from baton.protocol.sequence import LegId, Sequence
from baton.protocol.workers import Role, WorkerInfo
from baton.router.adapters import next_piece
from baton.router.balance import moves
from baton.router.handoff import Action, Drained, Phase, RoutedSequence
from baton.router.legs import Send
from baton.router.lending import LENDING_SECONDS, should_lend
from baton.router.limits import AdmissionLimits, Queued
from baton.router.pacing import RequestPacer
from baton.router.policy.choice import Route, RoutingOptions, RoutingPolicy
from baton.router.policy.index import PrefixIndex
from baton.router.tickets import Tickets
from baton.router.worker_state import Reason, WorkerState

# How long a sequence may wait for a worker to come up, and for its next token once it has one.
UNPLACED_SECONDS = 120.0
STALLED_SECONDS = 1800.0
# How long a sequence waits for another worker to lend its cached prefix.
PREFIX_WAIT_SECONDS = 0.5
# How long media wait for a dead encode worker's replacement, before another worker loads the tower.
ENCODER_SECONDS = 30.0
_NO_ENCODER = (
    "no worker can encode this request's media; add one that has the multimodal extra and is not "
    "a decode worker"
)


class Router:
    def __init__(self, incarnation: str, options: RoutingOptions) -> None:
        self.workers: dict[str, WorkerState] = {}
        self.seqs: dict[int, RoutedSequence] = {}
        self.index = PrefixIndex()
        self._incarnation = incarnation
        self._options = options
        self._limits = AdmissionLimits(options, self.workers)
        self._policy = RoutingPolicy(options, self.index)
        self._pacers: dict[RoutedSequence, RequestPacer] = {}  # for requests with several sequences
        self._adapters: dict[RoutedSequence, Adapter] = {}  # kept even if they are unloaded
        self._numbers = itertools.count()
        self._actions: list[Action] = []
        self._tickets = Tickets(self.workers, self._policy, self._actions)
        self._draining: list[WorkerState] = []
        self._ticked: float | None = None
        self._encoder_due = -math.inf

    @property
    def largest_capacity(self) -> int:
        """The most KV tokens that any worker holds, counting workers that are being replaced."""
        workers = [*self.workers.values(), *self._limits.expected]
        return max((worker.capacity for worker in workers), default=0)

    def take_actions(self) -> list[Action]:
        for worker in [w for w in self._draining if not (w.legs or w.leases or w.num_attached)]:
            self._draining.remove(worker)
            worker.is_drained = True
            self._actions.append(Drained(worker.info.id))
        actions = self._actions.copy()
        self._actions.clear()
        return actions

    def submit(
        self,
        prompts: Iterable[Iterable[Sequence]],
        now: float,
        payloads: Mapping[bytes, bytes] = {},
        adapter: Adapter | None = None,
    ) -> list[RoutedSequence]:
        """Admits a whole request, or raises. Returns a sequence for each prompt and choice.

        `payloads` has the request's items of media, by key. `adapter` is the one in its scope.
        """
        choices = [list(each) for each in prompts]
        first, tokens = choices[0][0], sum(len(each[0].prompt) for each in choices)
        request = Queued(first.user, sum(map(len, choices)), tokens)
        self._limits.check_queue(request)
        if first.media:
            self._limits.check_media(first)
        if route := self._policy.choose(first, self.workers.values(), now):
            self._limits.check_wait(request, route.wait)
        if len(choices) > 1 or not route:
            self._limits.check_fit(max(each[0].kv_tokens for each in choices))

        groups = [[self._add(sequence, payloads, now) for sequence in each] for each in choices]
        seqs = [seq for group in groups for seq in group]
        self._limits.enqueue(request, groups)
        if adapter:
            self._adapters |= dict.fromkeys(seqs, adapter)
        if payloads:
            self._limits.hold_media(seqs[-1], first.user, payloads)
        if route:
            self._place(seqs[0], route, now)
        if len(seqs) > 1:
            self._pacers |= dict.fromkeys(seqs, pacer := RequestPacer(groups))
            self._release(pacer, now)
        return seqs

    def abort(self, number: int, now: float) -> None:
        if seq := self.seqs.get(number):
            seq.end(now)
            self._follow_up(seq, now)

    def move(self, number: int, worker_id: str, reason: Reason, now: float) -> bool:
        """Hands a running sequence off, while it keeps decoding. False if it cannot move now."""
        seq, worker = self.seqs.get(number), self.workers.get(worker_id)
        return seq is not None and worker is not None and seq.move(worker, reason, now)

    def claim(self, ticket: LegId, worker_id: str, now: float) -> bool:
        """Handles a worker's claim of a ticket from the prefill queue. True if it is granted."""
        seq = self.seqs.get(ticket.sequence)
        return seq is not None and self._tickets.claim(seq, ticket, worker_id, now)

    def set_pullers(self, workers: frozenset[str], now: float) -> None:
        """Names the workers that pull from the prefill queue. With none, the queue is not used."""
        self._tickets.set_pullers(workers, self.seqs.values(), now)

    def receive(self, worker_id: str, message: m.Report | m.Notice, now: float) -> None:
        if (worker := self.workers.get(worker_id)) is None:
            return
        if isinstance(message, m.Notice):
            self._notice(worker, message, now)
            return
        worker.reports += 1
        seq = self.seqs.get(message.leg.sequence)
        if seq and isinstance(message, m.NeedAdapter):
            self._send_adapter(worker, seq, message, now)
        elif seq:
            seq.receive(message, now)
            self._follow_up(seq, now)
            # A sequence can move after its first token, and this worker may want it gone.
            leg, unwanted = seq.holder, worker.draining or worker.role == "prefill"
            must_move = unwanted and leg and leg.tokens == 1 and leg.stage != "prefill"
            if must_move or isinstance(message, m.LowOnPages):
                self._balance(now)

    def join(self, info: WorkerInfo, now: float, *, is_mixed: bool = False) -> None:
        taken = sum(worker.bit for worker in self.workers.values())
        lowest_free = ~taken & (taken + 1)
        joiner = WorkerState(info, lowest_free, is_mixed=is_mixed)
        # Credit it with recent work like the others', or it would get every request for a while.
        joiner.recent = min((worker.recent for worker in self.workers.values()), default=0.0)
        joiner.refresh()
        self.workers[info.id] = joiner
        self.index.add(joiner)
        if info.role == "encode":
            self._encoder_due = -math.inf
        self._actions.append(Send(info.id, m.AskCache()))
        self._rebalance_all(now)

    def set_role(self, worker_id: str, role: Role, now: float) -> None:
        if (worker := self.workers.get(worker_id)) and worker.role != role:
            worker.role = role
            self._rebalance_all(now)

    def drain(self, worker_id: str, now: float) -> None:
        """Routes nothing more to the worker, and moves its sequences away. `Drained` follows."""
        if (worker := self.workers.get(worker_id)) and not worker.draining:
            worker.draining = True
            self._draining.append(worker)
            for seq in self.seqs.values():
                seq.avoid(worker, now)
            self._place_again([r for r in self.seqs.values() if r.uses(worker)], now)
            self._balance(now)

    def lose(self, worker_id: str, now: float) -> None:
        """Forgets a worker that has died or been removed. Its sequences carry on elsewhere."""
        worker = self.workers.pop(worker_id)
        self._group_neighbours()
        self.index.remove(worker)
        if worker in self._draining:
            self._draining.remove(worker)
        if worker.is_restarting or not worker.draining:
            self._limits.expected[worker] = now + UNPLACED_SECONDS
        if worker.role == "encode" and not worker.draining:
            self._encoder_due = now + ENCODER_SECONDS
        # If an isolated sequence was running, the others were not in the step and are not to blame.
        suspects = [seq for seq in self.seqs.values() if seq.runs_isolated_on(worker)]
        self._end_legs(worker, set(suspects or self.seqs.values()), now)

    def tick(self, now: float, starting: Collection[Role] = ()) -> None:
        """Enforces deadlines. Call it once a second, with the roles of the starting workers."""
        self.index.prune()
        self._limits.expected = {w: due for w, due in self._limits.expected.items() if due > now}
        coming = [*starting, *(worker.role for worker in self._limits.expected)]
        expects_encoder = any(role != "decode" for role in coming)
        for name, worker in self.workers.items():
            worker.fade(0 if self._ticked is None else now - self._ticked)
            self._actions.append(Send(name, m.Count(self._incarnation, worker.commands)))
            self._review_lending(worker, now, renew=True)
        self._ticked = now
        self._tickets.review(self.seqs.values(), now)
        for seq in list(self.seqs.values()):
            waited = 0 if self._is_held_back(seq) else now - seq.progressed
            if seq.phase is Phase.UNPLACED and waited > UNPLACED_SECONDS:
                self._fail(seq, "no worker that could serve this request came up", now)
            elif seq.encodes.unplaced and waited > UNPLACED_SECONDS:
                self._fail(seq, "no worker that could encode this request's media came up", now)
            elif seq.encodes.unplaced:
                self._follow_up(seq, now)
                if seq.encodes.unplaced and not expects_encoder:
                    self._fail(seq, _NO_ENCODER, now)
            elif seq.phase is Phase.AWAITING_PREFIX and waited > PREFIX_WAIT_SECONDS:
                seq.skip_prefix(now)
            elif waited > STALLED_SECONDS:
                self._fail(seq, f"this request made no progress for {waited:.0f} s", now)
        self._balance(now)

    def fail_all(self, message: str, now: float) -> None:
        for seq in reversed(list(self.seqs.values())):  # last first, so that none is started
            self._fail(seq, message, now)

    def _send_adapter(
        self, worker: WorkerState, seq: RoutedSequence, need: m.NeedAdapter, now: float
    ) -> None:
        if adapter := self._adapters.get(seq):
            seq.progressed = now
            worker.commands += 1
            self._actions.append(Send(worker.info.id, next_piece(adapter, need)))
        else:
            self._fail(seq, "this frontend does not have the request's adapter", now)

    def _notice(self, worker: WorkerState, notice: m.Notice, now: float) -> None:
        is_current = True
        match notice:
            case m.Status():
                worker.load, worker.costs = notice.load, notice.costs
                worker.threads, worker.num_attached = notice.threads, notice.num_attached
                worker.others_streams = notice.others_streams
                worker.others_tokens = notice.others_tokens
                worker.adapters, worker.adapters_full = set(notice.adapters), notice.adapters_full
                worker.refresh()
                if worker.neighbourhood != notice.neighbourhood:
                    worker.neighbourhood = notice.neighbourhood
                    self._group_neighbours()
                self._review_lending(worker, now)
                is_current = self.index.is_current(worker, notice.next_events)
            case m.CacheEvents():
                is_current = self.index.apply(worker, notice)
            case m.CachedMedia():
                worker.embeddings = set(notice.keys)
            case m.Counted():
                if not notice.whole or notice.reports != worker.reports:  # a message was lost
                    worker.reports = notice.reports
                    self._end_legs(worker, (), now)
            case m.Leaving():
                worker.is_restarting = not notice.for_good
                self.drain(worker.info.id, now)
            case m.RoleChanged():
                self.set_role(worker.info.id, notice.role, now)
            case m.AttachRefused():
                pass
        if not is_current:
            self._actions.append(Send(worker.info.id, m.AskCache()))

    def _end_legs(self, worker: WorkerState, blamed: Container[RoutedSequence], now: float) -> None:
        """Ends every leg on the worker, and then places those sequences again."""
        seqs = list(self.seqs.values())
        for seq in seqs:
            seq.lose(worker, now, blamed=seq in blamed)
        for seq in seqs:
            self._follow_up(seq, now)

    def _rebalance_all(self, now: float) -> None:
        """Shares the work out afresh, after a worker has joined or changed its role."""
        self._place_again(list(self.seqs.values()), now)
        self._balance(now, evenly=True)

    def _place_again(self, seqs: list[RoutedSequence], now: float) -> None:
        for seq in seqs:
            if seq.is_queued:
                seq.unplace(now)
        for seq in seqs:
            self._follow_up(seq, now)

    def _balance(self, now: float, *, evenly: bool = False) -> None:
        for seq, to, reason in moves(self.workers.values(), self.seqs.values(), now, evenly=evenly):
            seq.move(to, reason, now)

    def _review_lending(self, worker: WorkerState, now: float, *, renew: bool = False) -> None:
        lends = should_lend(worker, self._options, now)
        if lends != worker.lends_cores or (lends and renew):
            worker.lends_cores = lends
            self._actions.append(Send(worker.info.id, m.LendCores(LENDING_SECONDS * lends)))

    def _group_neighbours(self) -> None:
        groups: dict[str | None, list[WorkerState]] = {}
        for worker in self.workers.values():
            worker.core_group = groups.setdefault(worker.neighbourhood, [])
            if worker.neighbourhood:
                worker.core_group.append(worker)

    def _route(self, seq: RoutedSequence, now: float) -> None:
        if route := self._policy.choose(seq.sequence(), self.workers.values(), now):
            if legs := [leg for leg in seq.legs if leg.stage != "encode"]:
                text = f"it goes on from {legs[-1].worker.info.id}; {route.reason.text}"
                route = route._replace(reason=Reason("resumed", text, route.reason.ttft))
            self._place(seq, route, now)

    def _place(self, seq: RoutedSequence, route: Route, now: float) -> None:
        route = self._tickets.mark(route)
        leg = seq.place(route, now)
        if route.keys:
            self.index.expect(route.keys, seq.sequence().prompt, leg)
        if adapter := self._adapters.get(seq):  # so that a burst does not load it everywhere
            for worker in filter(None, (route.holder, route.taker)):
                worker.adapters.add(adapter.digest)

    def _add(
        self, sequence: Sequence, payloads: Mapping[bytes, bytes], now: float
    ) -> RoutedSequence:
        number = next(self._numbers)
        seq = RoutedSequence(self._incarnation, number, sequence, payloads, now, self._actions)
        self.seqs[seq.number] = seq
        return seq

    def _fail(self, seq: RoutedSequence, message: str, now: float) -> None:
        seq.fail(RequestError(message, status=503), now)
        self._follow_up(seq, now)

    def _is_held_back(self, seq: RoutedSequence) -> bool:
        return seq in self._pacers and seq in self._pacers[seq].held

    def _follow_up(self, seq: RoutedSequence, now: float) -> None:
        """After any change to a sequence: forgets it, routes it, or starts what waits for it."""
        pacer = self._pacers.get(seq)
        if seq.has_new_token or seq.phase is Phase.ENDED:
            self._limits.dequeue(seq)
        if seq.phase is Phase.ENDED:
            del self.seqs[seq.number]
            self._pacers.pop(seq, None)
            self._adapters.pop(seq, None)
            self._limits.release_media(seq)
        elif seq.phase is Phase.UNPLACED and not self._is_held_back(seq):
            self._route(seq, now)
        elif seq.phase is Phase.TICKETED:
            self._tickets.follow(seq, now)
        elif seq.encodes.unplaced:
            workers, wait = self.workers.values(), now < self._encoder_due
            seq.encodes.place(workers, now, isolated=seq.is_isolated, wait_for_pool=wait)
        if pacer and pacer.held:
            pacer.update(seq)
            self._release(pacer, now)

    def _release(self, pacer: RequestPacer, now: float) -> None:
        for seq, leader in pacer.release(self.workers.values()):
            if seq.phase is Phase.UNPLACED:
                seq.progressed = now
                if not (leader and self._place_follower(seq, leader, now)):
                    self._route(seq, now)

    def _place_follower(self, follower: RoutedSequence, leader: RoutedSequence, now: float) -> bool:
        """Places a choice on the worker that has its prompt's KV. False if that no longer suits."""
        leg = next((leg for leg in reversed(leader.legs) if leg.tokens), None)
        if not leg or self.workers.get(leg.worker.info.id) is not leg.worker or leg.worker.draining:
            return False
        sequence = follower.sequence()
        if leg.stage == "prefill" and sequence.sampling.max_tokens > 1:
            return False
        if leg.stage == "decode" and not leg.worker.shape.is_plain:
            return False  # it pulled no snapshot, and maybe not the window, for the last page
        reason = Reason("choice", "it shares the prefill of its prompt's first choice")
        follower.place(Route(leg.worker, None, reason, sequence.length - 1, fork_of=leg.id), now)
        return True

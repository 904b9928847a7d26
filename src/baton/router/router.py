"""Owns every sequence of one frontend. Events and the time go in, and actions come out."""

import itertools
import math
from collections.abc import Collection, Container, Iterable, Mapping

from baton.errors import RequestError
from baton.protocol.messages import (
    AskCache,
    Became,
    CachedMedia,
    CacheEvents,
    Count,
    Counted,
    Crowded,
    Leaving,
    Notice,
    Report,
    Status,
    TurnedAway,
)
from baton.protocol.sequence import LegId, Sequence
from baton.protocol.workers import Role, WorkerInfo
from baton.router.balance import moves
from baton.router.handoff import Action, Drained, Phase, Relay
from baton.router.legs import Send
from baton.router.limits import Gate, Queued
from baton.router.policy.choice import Chooser, Policy, Route
from baton.router.policy.index import PrefixIndex
from baton.router.tickets import Tickets
from baton.router.window import Window
from baton.router.worker_state import Member, Reason

# How long a sequence may wait for a worker to come up, and for its next token once it has one.
UNPLACED_SECONDS = 120.0
STALLED_SECONDS = 1800.0
# How long it waits for a peer to lend its cached prefix.
BORROWING_SECONDS = 0.5
# How long it waits for a dead encode worker's replacement, before another worker loads the tower.
ENCODER_SECONDS = 30.0
_NO_ENCODER = "no worker can encode this request's media; add one that is not a decode worker"


class Router:
    def __init__(self, incarnation: str, policy: Policy) -> None:
        self.members: dict[str, Member] = {}
        self.relays: dict[int, Relay] = {}
        self.index = PrefixIndex()
        self._incarnation = incarnation
        self._gate = Gate(policy, self.members)
        self._chooser = Chooser(policy, self.index)
        self._windows: dict[Relay, Window] = {}  # of the requests that have several sequences
        self._numbers = itertools.count()
        self._actions: list[Action] = []
        self._tickets = Tickets(self.members, self._chooser, self.index, self._actions)
        self._draining: list[Member] = []
        self._ticked: float | None = None
        self._encoder_due = -math.inf

    @property
    def largest_capacity(self) -> int:
        """In tokens, of any worker that is here or is being replaced."""
        workers = [*self.members.values(), *self._gate.expected]
        return max((member.capacity for member in workers), default=0)

    def take_actions(self) -> list[Action]:
        for member in [m for m in self._draining if not (m.legs or m.leases or m.guests)]:
            self._draining.remove(member)
            member.is_drained = True
            self._actions.append(Drained(member.info.id))
        actions = self._actions.copy()
        self._actions.clear()
        return actions

    def submit(
        self,
        prompts: Iterable[Iterable[Sequence]],
        now: float,
        payloads: Mapping[bytes, bytes] = {},
    ) -> list[Relay]:
        """Admits a request whole or not at all. It has a sequence for each prompt and choice.

        `payloads` are those of its items of media, by key.
        """
        choices = [list(each) for each in prompts]
        first, tokens = choices[0][0], sum(len(each[0].prompt) for each in choices)
        request = Queued(first.user, sum(map(len, choices)), tokens)
        self._gate.check_queue(request)
        if first.media:
            self._gate.check_media(first)
        if route := self._chooser.choose(first, self.members.values(), now):
            self._gate.check_wait(request, route.wait)
        if len(choices) > 1 or not route:
            self._gate.check_fit(max(each[0].kv_tokens for each in choices))

        groups = [[self._add(sequence, payloads, now) for sequence in each] for each in choices]
        relays = [relay for group in groups for relay in group]
        self._gate.enqueue(request, groups)
        if payloads:
            self._gate.hold_media(relays[-1], first.user, payloads)
        if route:
            self._place(relays[0], route, now)
        if len(relays) > 1:
            self._windows |= dict.fromkeys(relays, window := Window(groups))
            self._release(window, now)
        return relays

    def abort(self, number: int, now: float) -> None:
        if relay := self.relays.get(number):
            relay.end(now)
            self._settle(relay, now)

    def move(self, number: int, worker: str, reason: Reason, now: float) -> bool:
        """Hands a running sequence off, while it keeps decoding. False if it cannot move now."""
        relay, member = self.relays.get(number), self.members.get(worker)
        return relay is not None and member is not None and relay.move(member, reason, now)

    def claim(self, ticket: LegId, worker: str, now: float) -> bool:
        """Whether the worker, which has pulled the ticket from the prefill queue, gets its job."""
        relay = self.relays.get(ticket.sequence)
        return relay is not None and self._tickets.claim(relay, ticket, worker, now)

    def set_pullers(self, workers: frozenset[str], now: float) -> None:
        """Those that pull from the prefill queue. With none, every prefill is routed directly."""
        self._tickets.set_pullers(workers, self.relays.values(), now)

    def receive(self, worker: str, message: Report | Notice, now: float) -> None:
        if (member := self.members.get(worker)) is None:
            return
        if isinstance(message, Notice):
            self._notice(member, message, now)
            return
        member.reports += 1
        if relay := self.relays.get(message.leg.sequence):
            relay.receive(message, now)
            self._settle(relay, now)
            # Its first token here makes it free to move, and it may have to.
            leg = relay.holder
            arrived = leg and leg.tokens == 1 and (member.draining or member.role == "prefill")
            if (arrived and leg and leg.stage != "prefill") or isinstance(message, Crowded):
                self._balance(now)

    def join(self, info: WorkerInfo, now: float) -> None:
        taken = sum(member.bit for member in self.members.values())
        joiner = Member(info, bit=~taken & (taken + 1))
        # As if it had done its share, or it would get everything until it had.
        joiner.recent = min((member.recent for member in self.members.values()), default=0.0)
        joiner.refresh()
        self.members[info.id] = joiner
        self.index.add(joiner)
        if info.role == "encode":
            self._encoder_due = -math.inf
        self._actions.append(Send(info.id, AskCache()))
        self._share_out(now)

    def set_role(self, worker: str, role: Role, now: float) -> None:
        if (member := self.members.get(worker)) and member.role != role:
            member.role = role
            self._share_out(now)

    def drain(self, worker: str, now: float) -> None:
        """Gives the worker nothing more, and moves what it has. `Drained` follows."""
        if (member := self.members.get(worker)) and not member.draining:
            member.draining = True
            self._draining.append(member)
            for relay in self.relays.values():
                relay.avoid(member, now)
            self._place_again([r for r in self.relays.values() if r.uses(member)], now)
            self._balance(now)

    def lose(self, worker: str, now: float) -> None:
        member = self.members.pop(worker)
        self._introduce_neighbours()
        self.index.remove(member)
        if member in self._draining:
            self._draining.remove(member)
        if member.is_restarting or not member.draining:
            self._gate.expected[member] = now + UNPLACED_SECONDS
        if member.role == "encode" and not member.draining:
            self._encoder_due = now + ENCODER_SECONDS
        # While one ran alone, the others were not in the step.
        suspects = [relay for relay in self.relays.values() if relay.runs_alone_on(member)]
        self._leave(member, set(suspects or self.relays.values()), now)

    def tick(self, now: float, starting: Collection[Role] = ()) -> None:
        """To be called about once a second, with the roles of any workers that are starting."""
        self.index.tidy()
        self._gate.expected = {m: due for m, due in self._gate.expected.items() if due > now}
        coming = [*starting, *(member.role for member in self._gate.expected)]
        expects_encoder = any(role != "decode" for role in coming)
        for name, member in self.members.items():
            member.fade(0 if self._ticked is None else now - self._ticked)
            self._actions.append(Send(name, Count(self._incarnation, member.commands)))
        self._ticked = now
        self._tickets.review(self.relays.values(), now)
        for relay in list(self.relays.values()):
            waited = 0 if self._is_held(relay) else now - relay.progressed
            if relay.phase is Phase.UNPLACED and waited > UNPLACED_SECONDS:
                self._fail(relay, "no worker that could serve this request came up", now)
            elif relay.supplies.unplaced and waited > UNPLACED_SECONDS:
                self._fail(relay, "no worker that could encode this request's media came up", now)
            elif relay.supplies.unplaced:
                self._settle(relay, now)
                if relay.supplies.unplaced and not expects_encoder:
                    self._fail(relay, _NO_ENCODER, now)
            elif relay.phase is Phase.BORROWING and waited > BORROWING_SECONDS:
                relay.stop_borrowing(now)
            elif waited > STALLED_SECONDS:
                self._fail(relay, f"this request made no progress for {waited:.0f} s", now)
        self._balance(now)

    def fail_all(self, message: str, now: float) -> None:
        for relay in reversed(list(self.relays.values())):  # followers before their leaders
            self._fail(relay, message, now)

    def _notice(self, member: Member, notice: Notice, now: float) -> None:
        is_current = True
        match notice:
            case Status():
                member.load, member.costs = notice.load, notice.costs
                member.threads, member.guests = notice.threads, notice.guests
                member.others_streams = notice.others_streams
                member.others_tokens = notice.others_tokens
                member.refresh()
                if member.neighbourhood != notice.neighbourhood:
                    member.neighbourhood = notice.neighbourhood
                    self._introduce_neighbours()
                is_current = self.index.is_current(member, notice.next_events)
            case CacheEvents():
                is_current = self.index.apply(member, notice)
            case CachedMedia():
                member.embeddings = set(notice.keys)
            case Counted():
                if not notice.whole or notice.reports != member.reports:
                    member.reports = notice.reports
                    self._leave(member, (), now)
            case Leaving():
                member.is_restarting = not notice.for_good
                self.drain(member.info.id, now)
            case Became():
                self.set_role(member.info.id, notice.role, now)
            case TurnedAway():
                pass
        if not is_current:
            self._actions.append(Send(member.info.id, AskCache()))

    def _leave(self, member: Member, blamed: Container[Relay], now: float) -> None:
        """Ends every leg on the member, and then places their sequences."""
        relays = list(self.relays.values())
        for relay in relays:
            relay.lose(member, now, blamed=relay in blamed)
        for relay in relays:
            self._settle(relay, now)

    def _share_out(self, now: float) -> None:
        self._place_again(list(self.relays.values()), now)
        self._balance(now, evenly=True)

    def _place_again(self, relays: list[Relay], now: float) -> None:
        for relay in relays:
            if relay.is_queued:
                relay.unplace(now)
        for relay in relays:
            self._settle(relay, now)

    def _balance(self, now: float, *, evenly: bool = False) -> None:
        for relay, to, reason in moves(
            self.members.values(), self.relays.values(), now, evenly=evenly
        ):
            relay.move(to, reason, now)

    def _introduce_neighbours(self) -> None:
        groups: dict[str | None, list[Member]] = {}
        for member in self.members.values():
            groups.setdefault(member.neighbourhood, []).append(member)
        for name, group in groups.items():
            for member in group:
                member.neighbours = (
                    [other for other in group if other is not member] if name else []
                )

    def _route(self, relay: Relay, now: float) -> None:
        if route := self._chooser.choose(relay.sequence(), self.members.values(), now):
            if legs := [leg for leg in relay.legs if leg.stage != "encode"]:
                text = f"it goes on from {legs[-1].member.info.id}; {route.reason.text}"
                route = route._replace(reason=Reason("resumed", text, route.reason.ttft))
            self._place(relay, route, now)

    def _place(self, relay: Relay, route: Route, now: float) -> None:
        route = self._tickets.mark(route)
        self.index.expect(route.keys or [], relay.sequence().prompt, relay.place(route, now))

    def _add(self, sequence: Sequence, payloads: Mapping[bytes, bytes], now: float) -> Relay:
        number = next(self._numbers)
        relay = Relay(self._incarnation, number, sequence, payloads, now, self._actions)
        self.relays[relay.number] = relay
        return relay

    def _fail(self, relay: Relay, message: str, now: float) -> None:
        relay.fail(RequestError(message, status=503), now)
        self._settle(relay, now)

    def _is_held(self, relay: Relay) -> bool:
        return relay in self._windows and relay in self._windows[relay].held

    def _settle(self, relay: Relay, now: float) -> None:
        """Does whatever a change to the sequence calls for."""
        window = self._windows.get(relay)
        if relay.output or relay.phase is Phase.ENDED:
            self._gate.dequeue(relay)
        if relay.phase is Phase.ENDED:
            del self.relays[relay.number]
            self._windows.pop(relay, None)
            self._gate.release_media(relay)
        elif relay.phase is Phase.UNPLACED and not self._is_held(relay):
            self._route(relay, now)
        elif relay.phase is Phase.TICKETED:
            self._tickets.follow(relay, now)
        elif relay.supplies.unplaced:
            relay.find_encoders(self.members.values(), now, wait_for_pool=now < self._encoder_due)
        if window and window.held:
            window.update(relay)
            self._release(window, now)

    def _release(self, window: Window, now: float) -> None:
        for relay, leader in window.release(self.members.values()):
            if relay.phase is Phase.UNPLACED:
                relay.progressed = now
                if not (leader and self._follow(relay, leader, now)):
                    self._route(relay, now)

    def _follow(self, follower: Relay, leader: Relay, now: float) -> bool:
        """Places a choice beside its prompt's first, if that is still a good place."""
        leg = next((leg for leg in reversed(leader.legs) if leg.tokens), None)
        if not leg or self.members.get(leg.member.info.id) is not leg.member or leg.member.draining:
            return False
        sequence = follower.sequence()
        if leg.stage == "prefill" and sequence.sampling.max_tokens > 1:
            return False
        reason = Reason("choice", "it shares the prefill of its prompt's first choice")
        follower.place(Route(leg.member, None, reason, sequence.length - 1, twin=leg.id), now)
        return True

"""Owns every sequence of one frontend. Events and the time go in, and actions come out."""

import itertools
import math
from collections.abc import Iterable

from baton.protocol.errors import RequestError
from baton.protocol.messages import AskCache, Notice, Report, Status
from baton.protocol.sequence import Sequence
from baton.protocol.workers import WorkerInfo
from baton.router.choice import Chooser, Policy, Route
from baton.router.handoff import Action, Phase, Relay, Send
from baton.router.index import PrefixIndex
from baton.router.member import Member, Reason

# How long a sequence may wait for a worker to come up, and for its next token once it has one.
UNPLACED_SECONDS = 120.0
STALLED_SECONDS = 1800.0
# How long it waits for a peer to lend its cached prefix.
BORROWING_SECONDS = 0.5


class Router:
    def __init__(self, incarnation: str, policy: Policy) -> None:
        self.members: dict[str, Member] = {}
        self.relays: dict[int, Relay] = {}
        self.index = PrefixIndex()
        self._incarnation = incarnation
        self._policy = policy
        self._chooser = Chooser(policy, self.index)
        self._queued: dict[Relay, int] = {}  # those with no token yet, and the tokens they hold
        self._queued_tokens = 0
        # A prompt's other choices wait for its first, and then run where its KV is.
        self._followers: dict[Relay, list[Relay]] = {}
        self._following: set[Relay] = set()
        self._numbers = itertools.count()
        self._actions: list[Action] = []
        self._ticked: float | None = None

    def take_actions(self) -> list[Action]:
        actions = self._actions.copy()
        self._actions.clear()
        return actions

    def submit(self, prompts: Iterable[Iterable[Sequence]], now: float) -> list[Relay]:
        """Admits a request whole or not at all. It has a sequence for each prompt and choice."""
        self._check_queue()
        relays: list[Relay] = []
        for first, *others in prompts:
            route = self._chooser.choose(first, self.members.values(), now)
            if route and not relays:
                self._check_wait(route.wait)
            leader, *followers = (self._add(sequence, now) for sequence in (first, *others))
            self._queued[leader] = first.length
            self._queued_tokens += first.length
            if followers:
                self._followers[leader] = followers
                self._following.update(followers)
            if route:
                self._place(leader, route, now)
            relays += [leader, *followers]
        return relays

    def abort(self, number: int, now: float) -> None:
        if relay := self.relays.get(number):
            relay.end(now)
            self._settle(relay, now)

    def move(self, number: int, worker: str, reason: Reason, now: float) -> bool:
        """Hands a running sequence off, while it keeps decoding. False if it cannot move now."""
        relay, member = self.relays.get(number), self.members.get(worker)
        return relay is not None and member is not None and relay.move(member, reason, now)

    def receive(self, report: Report, now: float) -> None:
        if relay := self.relays.get(report.leg.sequence):
            relay.receive(report, now)
            self._settle(relay, now)

    def notice(self, worker: str, notice: Notice) -> None:
        if (member := self.members.get(worker)) is None:
            return
        if isinstance(notice, Status):
            member.load, member.costs = notice.load, notice.costs
            member.refresh()
            is_current = self.index.is_current(member, notice.next_events)
        else:
            is_current = self.index.apply(member, notice)
        if not is_current:
            self._actions.append(Send(worker, AskCache()))

    def join(self, info: WorkerInfo, now: float) -> None:
        taken = sum(member.bit for member in self.members.values())
        joiner = Member(info, bit=~taken & (taken + 1))
        # As if it had done its share, or it would get everything until it had.
        joiner.recent = min((member.recent for member in self.members.values()), default=0.0)
        self.members[info.id] = joiner
        self._introduce_neighbours()
        self.index.add(joiner)
        self._actions.append(Send(info.id, AskCache()))
        for relay in list(self.relays.values()):
            self._settle(relay, now)

    def lose(self, worker: str, now: float) -> None:
        member = self.members.pop(worker)
        self._introduce_neighbours()
        self.index.remove(member)
        for relay in list(self.relays.values()):
            relay.lose(member, now)
            self._settle(relay, now)

    def expire(self, now: float) -> None:
        """To be called about once a second."""
        self.index.tidy()
        for member in self.members.values():
            member.fade(0 if self._ticked is None else now - self._ticked)
        self._ticked = now
        for relay in list(self.relays.values()):
            waited = 0 if relay in self._following else now - relay.progressed
            if relay.phase is Phase.UNPLACED and waited > UNPLACED_SECONDS:
                self._fail(relay, "no worker that could serve this request came up", now)
            elif relay.phase is Phase.BORROWING and waited > BORROWING_SECONDS:
                relay.stop_borrowing(now)
            elif waited > STALLED_SECONDS:
                self._fail(relay, f"this request made no progress for {waited:.0f} s", now)

    def fail_all(self, message: str, now: float) -> None:
        for relay in reversed(list(self.relays.values())):  # followers before their leaders
            self._fail(relay, message, now)

    def _check_queue(self) -> None:
        for count, limit, what in [
            (len(self._queued), self._policy.max_queued, "sequences"),
            (self._queued_tokens, self._policy.max_queued_tokens, "prompt tokens"),
        ]:
            if count >= limit:
                raise RequestError(
                    f"{count} {what} are already waiting; try again shortly", status=429
                )

    def _check_wait(self, wait: float) -> None:
        limit = self._policy.max_queue_seconds
        if limit is not None and wait > limit:
            message = f"this request would wait about {wait:.0f} s for its turn; try again later"
            raise RequestError(message, status=429, retry_after=math.ceil(wait - limit))

    def _introduce_neighbours(self) -> None:
        groups: dict[str | None, list[Member]] = {}
        for member in self.members.values():
            groups.setdefault(member.info.neighbourhood, []).append(member)
        for name, group in groups.items():
            for member in group:
                member.neighbours = (
                    [other for other in group if other is not member] if name else []
                )

    def _route(self, relay: Relay, now: float) -> None:
        if route := self._chooser.choose(relay.sequence(), self.members.values(), now):
            if relay.legs:
                text = f"it goes on from {relay.legs[-1].member.info.id}; {route.reason.text}"
                route = route._replace(reason=Reason("resumed", text, route.reason.ttft))
            self._place(relay, route, now)

    def _place(self, relay: Relay, route: Route, now: float) -> None:
        self.index.expect(route.keys or [], relay.place(route, now))

    def _add(self, sequence: Sequence, now: float) -> Relay:
        relay = Relay(self._incarnation, next(self._numbers), sequence, now, self._actions)
        self.relays[relay.number] = relay
        self._queued[relay] = 0
        return relay

    def _fail(self, relay: Relay, message: str, now: float) -> None:
        relay.fail(RequestError(message, status=503), now)
        self._settle(relay, now)

    def _settle(self, relay: Relay, now: float) -> None:
        if relay.output or relay.phase is Phase.ENDED:
            self._queued_tokens -= self._queued.pop(relay, 0)
        if relay.phase is Phase.ENDED:
            del self.relays[relay.number]
            self._following.discard(relay)
        elif relay.phase is Phase.UNPLACED and relay not in self._following:
            self._route(relay, now)
        if relay in self._followers and relay.has_settled:
            for follower in self._followers.pop(relay):
                if follower in self._following:
                    self._follow(follower, relay, now)

    def _follow(self, follower: Relay, leader: Relay, now: float) -> None:
        self._following.remove(follower)
        follower.progressed = now
        leg = next((leg for leg in reversed(leader.legs) if leg.tokens), None)
        if leg and self.members.get(leg.member.info.id) is leg.member:
            sequence = follower.sequence()
            if leg.stage != "prefill" or sequence.sampling.max_tokens == 1:
                reason = Reason("choice", "it shares the prefill of its prompt's first choice")
                follower.place(
                    Route(leg.member, None, reason, sequence.length - 1, twin=leg.id), now
                )
        self._settle(follower, now)

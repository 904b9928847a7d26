"""Owns every sequence of one frontend. Events and the time go in, and actions come out."""

import itertools
from collections.abc import Iterable

from baton.protocol.errors import RequestError
from baton.protocol.messages import Report
from baton.protocol.sequence import Sequence
from baton.protocol.workers import Split, WorkerInfo
from baton.router.choice import Member, Route, choose
from baton.router.handoff import Action, Phase, Relay

# How long a sequence may wait for a worker to come up, and for its next token once it has one.
UNPLACED_SECONDS = 120.0
STALLED_SECONDS = 1800.0


class Router:
    def __init__(self, incarnation: str, split: Split, max_queued: int) -> None:
        self.members: dict[str, Member] = {}
        self.relays: dict[int, Relay] = {}
        self._incarnation = incarnation
        self._split = split
        self._max_queued = max_queued
        self._queued: set[int] = set()  # sequences that have no token yet
        # A prompt's other choices wait for its first, and then run where its KV is.
        self._followers: dict[Relay, list[Relay]] = {}
        self._following: set[Relay] = set()
        self._numbers = itertools.count()
        self._actions: list[Action] = []

    def take_actions(self) -> list[Action]:
        actions = self._actions.copy()
        self._actions.clear()
        return actions

    def submit(self, prompts: Iterable[Iterable[Sequence]], now: float) -> list[Relay]:
        """Admits a request whole or not at all. It has a sequence for each prompt and choice."""
        if len(self._queued) >= self._max_queued:
            raise RequestError(
                f"{self._max_queued} sequences are already waiting; try again shortly", status=429
            )
        relays = []
        for choices in prompts:
            leader, *followers = (self._add(sequence, now) for sequence in choices)
            if followers:
                self._followers[leader] = followers
                self._following.update(followers)
            self._settle(leader, now)
            relays += [leader, *followers]
        return relays

    def abort(self, number: int, now: float) -> None:
        if relay := self.relays.get(number):
            relay.end(now)
            self._settle(relay, now)

    def move(self, number: int, worker: str, reason: str, now: float) -> bool:
        """Hands a running sequence off, while it keeps decoding. False if it cannot move now."""
        relay, member = self.relays.get(number), self.members.get(worker)
        return relay is not None and member is not None and relay.move(member, reason, now)

    def receive(self, report: Report, now: float) -> None:
        if relay := self.relays.get(report.leg.sequence):
            relay.receive(report, now)
            self._settle(relay, now)

    def join(self, info: WorkerInfo, now: float) -> None:
        self.members[info.id] = Member(info)
        for relay in list(self.relays.values()):
            self._settle(relay, now)

    def lose(self, worker: str, now: float) -> None:
        member = self.members.pop(worker)
        for relay in list(self.relays.values()):
            relay.lose(member, now)
            self._settle(relay, now)

    def expire(self, now: float) -> None:
        for relay in list(self.relays.values()):
            waited = 0 if relay in self._following else now - relay.progressed
            if relay.phase is Phase.UNPLACED and waited > UNPLACED_SECONDS:
                self._fail(relay, "no worker that could serve this request came up", now)
            elif waited > STALLED_SECONDS:
                self._fail(relay, f"this request made no progress for {waited:.0f} s", now)

    def fail_all(self, message: str, now: float) -> None:
        for relay in reversed(list(self.relays.values())):  # followers before their leaders
            self._fail(relay, message, now)

    def _add(self, sequence: Sequence, now: float) -> Relay:
        relay = Relay(self._incarnation, next(self._numbers), sequence, now, self._actions)
        self.relays[relay.number] = relay
        self._queued.add(relay.number)
        return relay

    def _fail(self, relay: Relay, message: str, now: float) -> None:
        relay.fail(RequestError(message, status=503), now)
        self._settle(relay, now)

    def _settle(self, relay: Relay, now: float) -> None:
        if relay.output or relay.phase is Phase.ENDED:
            self._queued.discard(relay.number)
        if relay.phase is Phase.ENDED:
            del self.relays[relay.number]
            self._following.discard(relay)
        elif relay.phase is Phase.UNPLACED and relay not in self._following:
            route = choose(relay.sequence(), self.members.values(), self._split)
            if route:
                relay.place(route, now)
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
                reason = "it shares the prefill of its prompt's first choice"
                follower.place(Route(leg.member, None, reason, leg.id), now)
        self._settle(follower, now)

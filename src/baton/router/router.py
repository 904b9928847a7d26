"""Owns every sequence of one frontend. Events and the time go in, and actions come out."""

import itertools

from baton.protocol.errors import RequestError
from baton.protocol.messages import Report
from baton.protocol.sequence import Sequence
from baton.protocol.workers import Split, WorkerInfo
from baton.router.choice import Member, choose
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
        self._numbers = itertools.count()
        self._actions: list[Action] = []

    def take_actions(self) -> list[Action]:
        actions = self._actions.copy()
        self._actions.clear()
        return actions

    def submit(self, sequence: Sequence, now: float) -> Relay:
        if len(self._queued) >= self._max_queued:
            raise RequestError(
                f"{self._max_queued} requests are already waiting; try again shortly", status=429
            )
        relay = Relay(self._incarnation, next(self._numbers), sequence, now, self._actions)
        self.relays[relay.number] = relay
        self._queued.add(relay.number)
        self._settle(relay, now)
        return relay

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
            waited = now - relay.progressed
            if relay.phase is Phase.UNPLACED and waited > UNPLACED_SECONDS:
                self._fail(relay, "no worker that could serve this request came up", now)
            elif waited > STALLED_SECONDS:
                self._fail(relay, f"this request made no progress for {waited:.0f} s", now)

    def fail_all(self, message: str, now: float) -> None:
        for relay in list(self.relays.values()):
            self._fail(relay, message, now)

    def _fail(self, relay: Relay, message: str, now: float) -> None:
        relay.fail(RequestError(message, status=503), now)
        self._settle(relay, now)

    def _settle(self, relay: Relay, now: float) -> None:
        if relay.output or relay.phase is Phase.ENDED:
            self._queued.discard(relay.number)
        if relay.phase is Phase.ENDED:
            del self.relays[relay.number]
        elif relay.phase is Phase.UNPLACED:
            route = choose(relay.sequence(), self.members.values(), self._split)
            if route:
                relay.place(route, now)

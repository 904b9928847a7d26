"""The router's side of `--prefill-queue`, where idle prefill workers pull prompts from a queue.

- A sequence is routed as usual, but its holder is only a stand-in that its load is counted against.
- The ticket is the stand-in's leg id. It is published once the taker has reserved its pages.
- The first claim of a ticket is granted. A sequence that is placed again gets a new ticket.
- The queue may lose, delay or repeat anything. An unclaimed ticket is published again, while its
  earlier copy keeps its place. After a deadline, or with no broker, the stand-in does the prefill.
"""

from collections.abc import Iterable, Mapping

from baton.protocol.sequence import LegId
from baton.router.handoff import Action, Phase, Publish, RoutedSequence
from baton.router.policy.choice import Route, RoutingPolicy
from baton.router.worker_state import Leg, WorkerState

REPUBLISH_SECONDS = 3.0
# Directly routed work may keep every worker too busy to pull, so a ticket waits only this long.
UNCLAIMED_SECONDS = 15.0


class Tickets:
    def __init__(
        self, workers: Mapping[str, WorkerState], policy: RoutingPolicy, actions: list[Action]
    ) -> None:
        self._pullers: frozenset[str] = frozenset()  # the ids of the workers that pull now
        self._former: set[str] = set()  # the ids of workers that have pulled before
        self._workers = workers
        self._policy = policy
        self._actions = actions
        self._published: dict[Leg, float] = {}  # when each stand-in's ticket was last published

    def set_pullers(
        self, workers: frozenset[str], seqs: Iterable[RoutedSequence], now: float
    ) -> None:
        if workers != self._pullers:
            self._former = self._workers.keys() & (self._former | self._pullers)
            self._pullers = workers
            self.review(seqs, now)

    def mark(self, route: Route) -> Route:
        if route.taker and self._stands_in(route.holder):
            return route._replace(by_ticket=True)
        return route

    def follow(self, seq: RoutedSequence, now: float) -> None:
        """Publishes a ticketed sequence's ticket if that is due, or gives up on the queue."""
        leg = seq.holder
        assert leg
        if not self._stands_in(leg.worker):
            self._redeem(seq, leg, leg.worker, "the prefill queue was out of reach", now)
        elif now - seq.progressed >= UNCLAIMED_SECONDS:
            self._redeem(seq, leg, leg.worker, "no worker claimed its ticket", now)
        elif leg not in self._published or now - self._published[leg] >= REPUBLISH_SECONDS:
            self._published[leg] = now
            self._actions.append(Publish(leg.id))

    def review(self, seqs: Iterable[RoutedSequence], now: float) -> None:
        self._published = {leg: at for leg, at in self._published.items() if leg.closed is None}
        for seq in seqs:
            if seq.phase is Phase.TICKETED:
                self.follow(seq, now)

    def claim(self, seq: RoutedSequence, ticket: LegId, worker_id: str, now: float) -> bool:
        leg = seq.holder
        if not (leg and leg.id == ticket and seq.phase is Phase.TICKETED):
            return False
        worker = self._workers.get(worker_id)
        if worker and _can_prefill(worker, leg.length):
            self._redeem(seq, leg, worker, "it was pulled from the prefill queue", now)
            return True
        # Back on the queue, it would go to the same idle worker again.
        self._redeem(seq, leg, leg.worker, "the worker that pulled it could not serve it", now)
        return False

    def _stands_in(self, worker: WorkerState) -> bool:
        """Whether a prefill that is routed to this worker goes through the queue.

        A worker that has never pulled gets its prefills directly. One that has stopped pulling may
        have died unnoticed, so its prefills go to the queue if any other worker pulls.
        """
        if worker.info.id in self._former and worker.info.id not in self._pullers:
            others = (w for name, w in self._workers.items() if name in self._pullers)
            return any(_can_prefill(other, 1) for other in others)
        return worker.info.id in self._pullers

    def _redeem(
        self, seq: RoutedSequence, stand_in: Leg, worker: WorkerState, why: str, now: float
    ) -> None:
        sequence = seq.sequence()
        reason = stand_in.reason._replace(text=f"{why}; {stand_in.reason.text}")
        stand_in.worker.prefilled(stand_in)  # or its own prompt would look like a prefix to come
        route = self._policy.prefill_on(worker, sequence, self._workers.values(), reason)
        self._policy.index.expect(route.keys or [], sequence.prompt, seq.redeem(route, now))


def _can_prefill(worker: WorkerState, tokens: int) -> bool:
    lends = worker.can("stream_pages") or worker.can("hand_over")
    is_prefiller = worker.role == "prefill" and lends
    return is_prefiller and worker.fits(tokens) and not worker.draining

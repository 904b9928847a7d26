"""The real router, engines and planner on a simulated clock.

A worker takes the time that its costs predict, and computes nothing. Messages take no time.
"""

import heapq
import itertools
import random
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from msgspec.structs import replace

from baton.backends.batch import StepOutput
from baton.engine.cache.pulls import Abandon, Fetch
from baton.engine.costs import guess_costs
from baton.engine.engine import Engine
from baton.engine.state import SequenceStatus
from baton.protocol.costs import Costs
from baton.protocol.messages import Directive, Token
from baton.protocol.model import PAGE_TOKENS, Fingerprint, ModelConfig, Rope
from baton.protocol.sequence import Sampling, Sequence
from baton.protocol.workers import Endpoint, Limits, Role, WorkerInfo
from baton.router.handoff import Drained, RoutedSequence
from baton.router.legs import Send
from baton.router.policy.choice import RoutingOptions
from baton.router.router import Router
from baton.router.scaling.demand import measure
from baton.router.scaling.planner import Assign, Change, Pace, Planner, Start, Stop, Worker

VOCAB = 1 << 30
FINGERPRINT = Fingerprint(
    "w", ModelConfig(VOCAB, 16, 16, 1, 1, 1, 16, 1 << 20, 1e-5, Rope(1), True)
)
# SmolLM2-1.7B on 8 cores, as a worker guesses before it has timed a step.
CPU_COSTS = guess_costs(
    ModelConfig(49152, 2048, 8192, 24, 32, 32, 64, 8192, 1e-5, Rope(1), True), 8
)


class Traffic(NamedTuple):
    """Poisson arrivals. Lengths are uniform, from a half to one and a half of these."""

    rate: float
    prompt: int
    answer: int

    def draw(self, rng: random.Random, start: float, end: float) -> list[tuple[float, Sequence]]:
        arrivals = []
        while (start := start + rng.expovariate(self.rate)) < end:
            prompt, answer = (round(mean * rng.uniform(0.5, 1.5)) for mean in self[1:])
            tokens = (rng.randrange(1, VOCAB),) * prompt
            arrivals.append((start, Sequence(tokens, Sampling(answer, VOCAB))))
        return arrivals


@dataclass
class _Step:
    plan: dict
    seconds: float  # that it takes on the cores that it has now
    end: float


class Cluster:
    def __init__(
        self,
        roles: Iterable[Role],
        costs: Costs,
        limits: Limits,
        policy: RoutingOptions,
        *,
        pulls: bool = True,
        costs_alone: Costs | None = None,
    ) -> None:
        """With `costs_alone`, cores are lent. They are a worker's costs while no other is busy."""
        self.costs_alone = costs_alone
        self.costs, self.limits, self.policy = costs, limits, policy
        self.router = Router("frontend", policy)
        self.now = 0.0
        self.engines: dict[str, Engine] = {}
        self.computed: Counter[str] = Counter()
        self.token_times: dict[int, list[float]] = defaultdict(list)  # by sequence
        self.changes: list[tuple[float, Change]] = []
        self._abilities = frozenset(["reserve", "stream_pages"] if pulls else [])
        self._starting: dict[str, Role] = {}
        self._steps: dict[str, _Step] = {}  # by worker
        self._rests: dict[str, float] = {}  # when each worker's latest rest ends
        self._waiting: dict[str, list[Callable[[], None]]] = defaultdict(list)  # pulls, by holder
        self._events: list[tuple[float, int, Callable[[], None]]] = []
        self._order, self._names = itertools.count(), map(str, itertools.count())
        for role in roles:
            self._join(next(self._names), role)

    def at(self, moment: float, event: Callable[[], None]) -> None:
        heapq.heappush(self._events, (moment, next(self._order), event))

    def run(self) -> None:
        while self._events:
            self.now, _, event = heapq.heappop(self._events)
            event()
            while actions := self.router.take_actions():
                for action in actions:
                    if isinstance(action, Send):
                        self._deliver(action)
                    elif isinstance(action, Token):
                        self.token_times[action.leg.sequence].append(self.now)
                    elif isinstance(action, Drained):
                        self.router.lose(action.worker_id, self.now)

    def serve(self, arrivals: list[tuple[float, Sequence]]) -> list[RoutedSequence]:
        """Runs until every one of them has ended."""
        seqs: list[RoutedSequence] = []

        def submit(sequence: Sequence) -> None:
            seqs.extend(self.router.submit([[sequence]], self.now))

        def tick() -> None:
            self.router.tick(self.now)
            if self.router.seqs or len(seqs) < len(arrivals):
                self.at(self.now + 1, tick)

        for moment, sequence in arrivals:
            self.at(moment, partial(submit, sequence))
        self.at(0, tick)
        self.run()
        assert all(len(r.output) == r.sequence().sampling.max_tokens for r in seqs)
        return seqs

    def autoscale(self, least: int, most: int, seconds: float, start_seconds: float = 0) -> None:
        """Has a planner run for the first `seconds`."""
        planner = Planner(least, most, self.policy.split, pace := Pace())
        for sample in range(int(seconds / pace.sample)):
            self.at(sample * pace.sample, partial(self._plan, planner, start_seconds))

    def _plan(self, planner: Planner, start_seconds: float) -> None:
        router = self.router
        workers = [Worker.of(m, owned=True) for m in router.workers.values() if not m.draining]
        workers += [Worker(name, role, ready=False) for name, role in self._starting.items()]
        if change := planner.plan(workers, measure(router, self.policy.ttft_target), self.now):
            self.changes.append((self.now, change))
        match change:
            case Assign():
                for name in change.workers:
                    router.set_role(name, change.role, self.now)
            case Start():
                for role, name in zip(change.roles, self._names, strict=False):
                    self._starting[name] = role
                    self.at(self.now + start_seconds, partial(self._join, name, role))
            case Stop():
                for name in change.workers:
                    router.drain(name, self.now)

    def _join(self, name: str, role: Role) -> None:
        self._starting.pop(name, None)
        self.engines[name], self.computed[name] = Engine(FINGERPRINT, self.limits, self.costs), 0
        about = self._abilities, FINGERPRINT, self.limits, Endpoint("tcp", name, name), self.costs
        self.router.join(WorkerInfo(name, role, 0, "", "", "", *about), self.now)

    def _deliver(self, send: Send) -> None:
        if isinstance(send.command, Directive):
            self.engines[send.worker_id].direct(send.command, self.now)
        else:
            self.engines[send.worker_id].handle(send.command, self.now)
        self._attend(send.worker_id)

    def _attend(self, worker: str) -> None:
        engine = self.engines[worker]
        self._wake(worker)
        if (rest := engine.rest_seconds(self.now)) > 1e-9:
            if self._rests.get(worker) != (end := round(self.now + rest, 9)):
                self._rests[worker] = end
                self.at(end, partial(self._attend, worker))
        elif worker not in self._steps and (plan := engine.plan()):
            self.computed[worker] += sum(len(chunk.tokens) for chunk in plan.values())
            seconds = _step_seconds(self.costs, plan)
            self._steps[worker] = _Step(plan, seconds, self.now + seconds)
            self.at(self.now + seconds, partial(self._finish_step, worker))
            self._share_cores()
        for action in engine.take_actions():
            if isinstance(action, Fetch):
                self._pull(worker, action, 0)
            elif isinstance(action, Abandon):
                self._wake(action.fetch.source.endpoint.address)
            else:
                self.router.receive(worker, action, self.now)

    def _finish_step(self, worker: str) -> None:
        if (step := self._steps.get(worker)) is None or step.end != self.now:
            return  # its end has moved
        del self._steps[worker]
        outcomes = [StepOutput((0,) if chunk.sample else ()) for chunk in step.plan.values()]
        (engine := self.engines[worker]).record(step.plan, outcomes, self.now)
        self._attend(worker)
        if self.costs_alone:
            self.router.receive(worker, replace(engine.status(), neighbourhood="host"), self.now)
            self._share_cores()

    def _share_cores(self) -> None:
        """Moves the ends of the steps that have gained or lost cores."""
        for worker, step in self._steps.items() if self.costs_alone else ():
            costs = self.costs_alone if len(self._steps) == 1 else self.costs
            if (seconds := _step_seconds(costs, step.plan)) != step.seconds:
                step.end = self.now + (step.end - self.now) * seconds / step.seconds
                step.seconds = seconds
                self.at(step.end, partial(self._finish_step, worker))

    def _pull(self, worker: str, fetch: Fetch, copied: int) -> None:
        """Copies what the holder has by now, and comes back for the rest. It counts pages."""
        holder = fetch.source.endpoint.address
        lease = self.engines[holder].read_lease(fetch.source.lease, fetch.selection, 0, self.now)
        if not lease or fetch.seq.status is not SequenceStatus.RESERVED:
            self.at(self.now, partial(self._finish_pull, worker, fetch, copied, True))
        elif (filled := len(lease.blocks)) > copied or lease.final:
            moment = self.now + self.costs.moved * PAGE_TOKENS * (filled - copied)
            is_last = lease.final or filled == len(fetch.pages)
            self.at(moment, partial(self._finish_pull, worker, fetch, filled, is_last))
        else:
            self._waiting[holder].append(partial(self._pull, worker, fetch, copied))

    def _wake(self, holder: str) -> None:
        for pull in self._waiting.pop(holder, ()):
            pull()

    def _finish_pull(self, worker: str, fetch: Fetch, filled: int, is_last: bool) -> None:
        self.engines[worker].fetched(fetch, filled)
        if is_last:
            self.engines[worker].fetch_ended(fetch)
            self._attend(worker)
        else:
            self._pull(worker, fetch, filled)


def _step_seconds(costs: Costs, plan: dict) -> float:
    return costs.step + sum(
        costs.stream + costs.key * chunk.position
        if len(chunk.tokens) == 1
        else costs.prefill(chunk.position, chunk.position + len(chunk.tokens))
        for chunk in plan.values()
    )

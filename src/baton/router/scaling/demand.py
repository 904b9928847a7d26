"""Measures demand: how many workers the present load needs to meet the TTFT and gap targets.

It only reads what the router already counts, so it adds no cost to a request or a token.
"""

from collections import defaultdict
from typing import NamedTuple

from baton.protocol.costs import prompt_allowance
from baton.router.handoff import Phase
from baton.router.router import Router
from baton.router.worker_state import Leg, WorkerState

# Unless the operator sets a TTFT target, it is this long, or this many times a prompt's own work.
_TTFT_SECONDS = 1.0
_TTFT_PROMPTS = 4.0


class Demand(NamedTuple):
    prefill: float = 0.0  # in workers, each just meeting its target
    decode: float = 0.0
    # The load behind those two figures.
    queued: float = 0.0  # seconds of prefill that wait behind another prompt
    streams: float = 0.0

    def towards(self, other: "Demand", share: float) -> "Demand":
        return Demand(*(a + (b - a) * share for a, b in zip(self, other, strict=True)))

    def __str__(self) -> str:
        return (
            f"the TTFT target needs {self.prefill:.1f} workers ({self.queued:.1f} s of prompts are "
            f"queued), and the gap target {self.decode:.1f} ({self.streams:.0f} streams)"
        )


def measure(router: Router, ttft_target: float | None) -> Demand:
    prompts: dict[WorkerState, list[float]] = defaultdict(list)
    streams: dict[WorkerState, list[Leg]] = defaultdict(list)
    blocked: list[Leg] = []  # prompts that wait for room to decode, and so need decode workers
    for seq in router.seqs.values():
        if (leg := seq.holder) is None or any(seq.encodes.legs()):
            continue
        if leg not in leg.worker.prompts:
            streams[leg.worker].append(leg)
        elif seq.phase is Phase.RESERVING or _lacks_room(leg):
            blocked.append(leg)
        else:
            prompts[leg.worker].append(leg.worker.prompts[leg])
    workers = [worker for worker in router.workers.values() if worker.role != "encode"]
    parts = [_of_worker(w, prompts[w] + _others(w), streams[w], ttft_target) for w in workers]
    room = sum(_room(leg.worker, 1, leg.length) for leg in blocked)
    return Demand(*map(sum, zip(Demand(decode=room), *parts, strict=True)))


def _of_worker(
    worker: WorkerState, prompts: list[float], legs: list[Leg], ttft_target: float | None
) -> Demand:
    costs, count = worker.costs, len(legs) + worker.others_streams
    context_tokens = sum(leg.length + leg.tokens for leg in legs)
    if legs:  # other frontends' streams are taken to be as long
        context_tokens = context_tokens * count // len(legs)
    # The time that a step may take beyond reading the weights, and how much these streams use.
    spare = prompt_allowance(costs.step, worker.info.limits.gap_target)
    spent = costs.decode(count, context_tokens) - costs.step
    # Steps that are shorter than the target come more often, and so do their tokens.
    pace = max(1.0, (costs.step + spare) / (costs.step + spent))
    if prompts or worker.lends_cores:
        pace = 1.0
    decode = min(count, max(pace * spent / spare, _room(worker, count, context_tokens)))
    if not (work := sum(prompts)):
        return Demand(0, decode, 0, count)
    busy = max(0, 1 - decode) * min(1, work / spare) if count else 1
    usual = work / len(prompts)
    target = ttft_target or max(_TTFT_SECONDS, _TTFT_PROMPTS * usual)
    # One prompt is never helped by a second worker, however long it is.
    queued = work - usual
    return Demand(busy + queued / max(target - usual, usual), decode, queued, count)


def _lacks_room(leg: Leg) -> bool:
    return leg.computing is None and leg.worker.wait_for_room(0) > 0


def _others(worker: WorkerState) -> list[float]:
    """Other frontends' prompts in seconds. Only their sum is known, so they are taken as equal."""
    count = worker.load.waiting + 1 if worker.others_tokens else 0
    return [worker.others_tokens * worker.costs.token / count for _ in range(count)]


def _room(worker: WorkerState, streams: int, context_tokens: int) -> float:
    return max(streams / worker.info.limits.max_num_seqs, worker.fullness(streams, context_tokens))

"""Predicts a prompt's time to first token on a worker, and the delay to that worker's streams."""

from typing import NamedTuple

from baton.protocol.costs import prompt_allowance, spare_seconds
from baton.protocol.workers import OVERTAKING
from baton.router.policy.search import Option
from baton.router.worker_state import WorkerState


class Forecast(NamedTuple):
    """In seconds."""

    wait: float  # until the prompt's prefill starts
    ttft: float
    stall: float  # the total delay to each stream on that worker
    gap: float  # those streams' longest gap between tokens; 0 if there are no streams

    def __str__(self) -> str:
        stall = f", and {1000 * self.stall:.0f} ms lost by each stream" if self.gap else ""
        return f"first token in {1000 * self.ttft:.0f} ms{stall}"


def forecast(option: Option, decoder: WorkerState, length: int, now: float) -> Forecast:
    """Forecasts a prefill on the option's worker, which starts only when `decoder` has room."""
    worker, work = option.worker, option.work
    # The worker takes short prompts first, unless a long one has waited its turn.
    turn = now + OVERTAKING * work
    ahead = sum(
        seconds
        for leg, seconds in worker.prompts.items()
        if leg.opened + OVERTAKING * seconds <= turn
    )
    limits, decode = worker.info.limits, worker.decode_seconds
    # `chunk` is the seconds that one step spends on prompts.
    chunk = worker.costs.prefill(0, limits.step_tokens)
    if worker.streams:
        chunk = min(chunk, prompt_allowance(decode, limits.gap_target))
    speedup = _speedup(worker)
    slowdown = (1 + decode / chunk) / speedup
    under_way = min(chunk, worker.backlog - ahead) / 2
    wait = (ahead + under_way) * slowdown + decoder.wait_for_room(length)
    ttft = wait + option.reading + max(work * slowdown, (work + decode) / speedup)
    gap = decode + min(work, chunk) if worker.streams else 0.0
    return Forecast(wait, ttft, work / speedup, gap)


def _speedup(worker: WorkerState) -> float:
    """How much faster the worker runs for borrowing the cores of its neighbours."""
    others = (w for w in worker.core_group if w is not worker)
    return 1 + sum(w.threads * _idle_share(w) for w in others) / worker.threads


def _idle_share(worker: WorkerState) -> float:
    if all(leg.started is None for leg in worker.legs):
        return 1.0
    if not worker.lends_cores or worker.prompts:
        return 0.0
    decode = worker.decode_seconds
    return 1 - decode / (decode + spare_seconds(decode, worker.info.limits.gap_target))

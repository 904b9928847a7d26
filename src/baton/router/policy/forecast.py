"""Predicts what a prompt would wait on a worker, and what it would cost the streams there."""

from typing import NamedTuple

from baton.protocol.costs import prompt_allowance
from baton.protocol.workers import OVERTAKING
from baton.router.policy.search import Option
from baton.router.worker_state import WorkerState


class Forecast(NamedTuple):
    wait: float  # before its own prefill starts
    ttft: float
    stall: float  # what each stream on that worker loses in all
    gap: float  # and their longest gap meanwhile; 0 if there are none

    def __str__(self) -> str:
        stall = f", and {1000 * self.stall:.0f} ms lost by each stream" if self.gap else ""
        return f"first token in {1000 * self.ttft:.0f} ms{stall}"


def forecast(option: Option, decoder: WorkerState, length: int, now: float) -> Forecast:
    """Prefill starts only when `decoder` has room."""
    worker, work = option.worker, option.work
    # The worker takes short prompts first, unless a long one has waited its turn.
    turn = now + OVERTAKING * work
    ahead = sum(
        seconds
        for leg, seconds in worker.prompts.items()
        if leg.opened + OVERTAKING * seconds <= turn
    )
    limits, decode = worker.info.limits, worker.decode_seconds
    # How long prompts get in one step, and how long that step is.
    chunk = worker.costs.prefill(0, limits.step_tokens)
    if worker.streams:
        chunk = min(chunk, prompt_allowance(decode, limits.gap_target))
    speedup = _speedup(worker)
    slowdown = (1 + decode / chunk) / speedup
    under_way = min(chunk, worker.backlog - ahead) / 2
    wait = (ahead + under_way) * slowdown + decoder.wait_for_room(length)
    ttft = wait + max(work * slowdown, (work + decode) / speedup)
    return Forecast(
        wait, ttft, work / speedup, decode + min(work, chunk) if worker.streams else 0.0
    )


def _speedup(worker: WorkerState) -> float:
    idle = [m for m in worker.neighbours if not any(leg.started is not None for leg in m.legs)]
    return 1 + sum(m.threads for m in idle) / worker.threads

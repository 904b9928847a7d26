"""Decides when a decode worker lends its cores to a busy prefill worker, between its own steps.

An idle worker's cores are always lent. But one stream is enough to keep a decode worker busy,
reading all the weights for a few tokens, far more often than the gap target asks. So while prompts
queue on a worker that can borrow its cores, it steps only once in each gap. The two then share the
cores as one worker's step would: the streams get what they need, and the oldest prompt the rest.

Routing the queue to the decode worker does less good. Each prompt then has only one worker's cores.
"""

from baton.router.policy.choice import RoutingOptions
from baton.router.worker_state import WorkerState

# A request to lend is renewed at every tick, and lapses after this long if its frontend is gone.
LENDING_SECONDS = 2.5
# A queue that is shorter than this, or than one step, is not worth slowing streams for.
_LEAST_QUEUE_SECONDS = 1.0


def should_lend(worker: WorkerState, options: RoutingOptions, now: float) -> bool:
    if options.split != "auto" or worker.role not in ("decode", "both") or worker.draining:
        return False
    if worker.wait_for_room(0):
        return False  # prompts wait for its streams to end, so slowing those would not help
    prefillers = (other for other in worker.core_group if other.role == "prefill")
    if worker.lends_cores:  # until the queue is gone, since its last prompt has waited the longest
        return any(leg.started is not None for other in prefillers for leg in other.prompts)
    return any(_is_behind(other, options.ttft_target, now) for other in prefillers)


def _is_behind(worker: WorkerState, ttft_target: float | None, now: float) -> bool:
    """Whether prompts queue behind another, and may miss the TTFT target if there is one."""
    prompts = {leg: seconds for leg, seconds in worker.prompts.items() if leg.started is not None}
    work, step = sum(prompts.values()), worker.costs.prefill(0, worker.info.limits.step_tokens)
    if work - max(prompts.values(), default=0) <= max(_LEAST_QUEUE_SECONDS, step):
        return False
    return ttft_target is None or now - min(leg.opened for leg in prompts) + work > ttft_target

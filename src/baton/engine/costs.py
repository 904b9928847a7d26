"""Estimates what a worker's steps and page pulls cost, and refines that from their timings."""

import math
from collections.abc import Iterable
from typing import NamedTuple

from msgspec.structs import astuple, replace

from baton.backends.batch import Chunk
from baton.protocol.cache_shape import CacheShape
from baton.protocol.costs import Costs
from baton.protocol.model import PAGE_TOKENS, ModelConfig
from baton.protocol.page_layout import page_layout

# The assumed speed of one core, until it has been measured.
_BYTES_PER_SECOND = 10e9
_FLOPS = 70e9
_MOVED_BYTES_PER_SECOND = 1e9
_FIXED_SECONDS = 2e-4
# The same for one GPU, where the host takes some time to launch each layer's kernels.
_GPU_BYTES_PER_SECOND = 1e12
_GPU_FLOPS = 150e12
_GPU_LAYER_SECONDS = 2e-4
# Costs are linear in the context, so windows are counted as they are at this length.
_USUAL_CONTEXT = 2048
_LEARNING_RATE = 0.25
# Limits how far one slow step, held up by a page fault or another process, can move a cost.
_MAX_RATIO = 2.0
# A shorter wait for a step means that it had ended already.
_LEAST_WAIT_SECONDS = 2e-4
# If the host is slower than the device it never waits, and this many steps are timed together.
_MAX_TIMED_STEPS = 8


class Timing(NamedTuple):
    chunks: list[Chunk]
    steps: int
    seconds: float


class StepTimer:
    """Times steps that may overlap. A step starts when it is submitted or the one before ends.

    The host sees when a step ends only if it is waiting for it then. If it was busy submitting the
    next step, the two are timed together, so that neither is charged for the other.
    """

    def __init__(self) -> None:
        self._in_flight = 0
        self._start = 0.0
        self._chunks: list[Chunk] = []
        self._steps = 0

    def submitted(self, now: float) -> None:
        if not self._in_flight:
            self._start = now
        self._in_flight += 1

    def collected(self, chunks: Iterable[Chunk], waited: float, now: float) -> Timing | None:
        """The oldest step's results were read at `now`, after waiting for `waited` seconds."""
        self._in_flight -= 1
        self._chunks += chunks
        self._steps += 1
        if self._in_flight and waited < _LEAST_WAIT_SECONDS and self._steps < _MAX_TIMED_STEPS:
            return None
        timing = Timing(self._chunks, self._steps, now - self._start)
        self._chunks, self._steps, self._start = [], 0, now
        return timing


def guess_costs(config: ModelConfig, threads: int, gpus: int = 0, weight_bytes: float = 2) -> Costs:
    """`weight_bytes` is the mean size of one weight.

    With experts, a step of one token reads only the chosen ones. Further streams choose others,
    which the timings then add to `stream`.
    """
    body, head = config.layer_parameters, config.vocab * config.hidden * config.causal
    shape, page_bytes = CacheShape(config), page_layout(config).page_bytes
    state_bytes = shape.state_pages * page_bytes
    kv_bytes = (shape.usual_pages(1, _USUAL_CONTEXT) * page_bytes - state_bytes) / _USUAL_CONTEXT
    attending = sum(
        len(group.layers) * group.head_dim * min(1, (group.window or math.inf) / _USUAL_CONTEXT)
        for group in config.attention
    )
    if not config.causal:  # it has no such groups, and twice the pairs
        attending = 2 * config.layers * config.head_dim
    reading, computing = _BYTES_PER_SECOND * threads, _FLOPS * threads
    fixed = _FIXED_SECONDS
    if gpus:
        reading, computing = _GPU_BYTES_PER_SECOND * gpus, _GPU_FLOPS * gpus
        fixed += _GPU_LAYER_SECONDS * config.layers
    return Costs(
        step=fixed + weight_bytes * (body + head) / reading,
        stream=2 * (body + head) / computing + 2 * state_bytes / reading,
        key=2 * kv_bytes / reading,
        token=2 * (body + state_bytes) / computing,
        pair=6 * config.heads * attending / computing,
        moved=shape.width * page_bytes / PAGE_TOKENS / _MOVED_BYTES_PER_SECOND,
    )


def after_step(
    costs: Costs, chunks: Iterable[Chunk], seconds: float, own_share: float, steps: int = 1
) -> Costs:
    """Corrects the costs after `steps`, each in proportion to its part of the predicted time.

    `own_share` is the part of the work that was not done on borrowed cores. `seconds` leaves out
    what drafts cost.
    """
    streams = keys = tokens = pairs = 0.0
    for chunk in chunks:
        if (count := len(chunk.tokens) - len(chunk.drafts)) == 1:
            streams, keys = streams + 1, keys + chunk.position
        else:
            tokens, pairs = tokens + count, pairs + count * (chunk.position + count / 2)
    amounts = steps, *(own_share * amount for amount in (streams, keys, tokens, pairs)), 0
    parts = [cost * amount for cost, amount in zip(astuple(costs), amounts, strict=True)]
    predicted = sum(parts)
    miss = _bounded(seconds / predicted)
    scales = (miss ** (_LEARNING_RATE * part / predicted) for part in parts)
    return Costs(*(cost * scale for cost, scale in zip(astuple(costs), scales, strict=True)))


def after_pull(costs: Costs, tokens: float, seconds: float) -> Costs:
    return replace(costs, moved=costs.moved * nudge(seconds / tokens / costs.moved))


def nudge(ratio: float) -> float:
    """What to multiply a cost by, when something took `ratio` times what it predicted."""
    return float(_bounded(ratio) ** _LEARNING_RATE)


def _bounded(ratio: float) -> float:
    return min(max(ratio, 1 / _MAX_RATIO), _MAX_RATIO)

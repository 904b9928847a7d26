"""Chooses a sequence's route: prefill on the worker that will decode, or prefill and hand off."""

import itertools
from collections import defaultdict
from collections.abc import Collection, Iterator
from operator import attrgetter
from typing import NamedTuple

from msgspec import Struct

from baton.protocol.costs import prompt_allowance
from baton.protocol.sequence import LegId, Sequence
from baton.protocol.workers import RouterName, Split
from baton.router.encodes import encoding_seconds
from baton.router.policy.forecast import Forecast, forecast
from baton.router.policy.index import PrefixIndex
from baton.router.policy.search import Option, Roles, Search
from baton.router.worker_state import Cause, Reason, WorkerState

PREFILLERS: Roles = ("prefill",)
DECODERS: Roles = ("decode", "both")
# The cost of a second of prefill on a decode worker that has 0, 1, 2 or more streams, relative to a
# second of the request's own wait. It is above zero with no streams, since one may soon arrive.
_STALL_WEIGHTS = (0.5, 0.5, 1.0, 1.5)


class RoutingOptions(Struct, frozen=True):
    split: Split = "auto"
    router: RouterName = "kv"
    ttft_target: float | None = None  # in seconds
    max_queued: int = 1024  # sequences that have no token yet
    max_queued_tokens: int = 1 << 21
    max_media_bytes: int = 2 << 30  # held in all for the requests that are being served
    max_queue_seconds: float | None = None


class Route(NamedTuple):
    holder: WorkerState
    taker: WorkerState | None
    reason: Reason
    computed: int = 0  # tokens that the holder should not have to compute
    lender: WorkerState | None = None  # has some of those cached, which the holder does not
    wait: float = 0.0  # the predicted seconds until its prefill starts
    keys: list[int] | None = None  # of the prompt's pages
    fork_of: LegId | None = None  # see `Run.fork_of`
    by_ticket: bool = False  # the holder is a stand-in; see router/tickets.py


class _Decision(NamedTuple):
    option: Option
    taker: WorkerState | None
    cause: Cause
    text: str


class RoutingPolicy:
    def __init__(self, options: RoutingOptions, index: PrefixIndex) -> None:
        self._options = options
        self.index = index
        self._turns: dict[Roles, Iterator[int]] = defaultdict(itertools.count)

    def choose(
        self, sequence: Sequence, workers: Collection[WorkerState], now: float
    ) -> Route | None:
        """Returns the best route, or None if no worker has room for the whole sequence."""
        if not all(worker.is_causal for worker in workers):
            return self._whole(sequence, workers)
        search = Search(sequence, workers, self.index, self._options.router, self._turns)
        if (decision := self._decide(sequence, search, now)) is None:
            return None
        option, taker, cause, text = decision
        seen = forecast(option, taker or option.worker, sequence.length, now)
        if sequence.media:
            wait, work = encoding_seconds(sequence, option.computed, option.worker, workers)
            seen = seen._replace(wait=max(seen.wait, wait), ttft=max(seen.ttft, wait + work))
        reason = Reason(cause, f"{text}; predicted: {seen}", seen.ttft)
        return Route(
            option.worker, taker, reason, option.computed, option.lender, seen.wait, search.keys
        )

    def prefill_on(
        self,
        holder: WorkerState,
        sequence: Sequence,
        workers: Collection[WorkerState],
        reason: Reason,
    ) -> Route:
        """Returns the route for a given holder, which may still fetch another worker's prefix."""
        search = Search(sequence, workers, self.index, self._options.router, self._turns)
        option = search.to_prefill([holder])
        return Route(holder, None, reason, option.computed, option.lender, keys=search.keys)

    def _whole(self, sequence: Sequence, workers: Collection[WorkerState]) -> Route | None:
        """With no KV there is nothing to find or hand off. It is quick, since texts are many."""
        able = [w for w in workers if w.fits(len(sequence.prompt)) and not w.draining]
        if not able:
            return None
        if self._options.router == "round-robin":
            worker = able[next(self._turns[DECODERS]) % len(able)]
        else:
            worker = min(able, key=attrgetter("load_score"))
        ttft = worker.backlog + worker.costs.step + worker.costs.prefill(0, len(sequence.prompt))
        reason = Reason("one_token", "the model computes a text whole, in one step", ttft)
        return Route(worker, None, reason, wait=worker.backlog)

    def _decide(self, sequence: Sequence, search: Search, now: float) -> _Decision | None:
        split, length, needed = self._options.split, sequence.length, sequence.kv_tokens

        def unsplit(workers: list[WorkerState], cause: Cause, text: str) -> _Decision | None:
            return _Decision(search.to_prefill(workers), None, cause, text) if workers else None

        if sequence.sampling.reduction or (needed == length and split != "never"):
            workers = search.shortlist(PREFILLERS, needed) or search.shortlist(DECODERS, needed)
            return unsplit(
                workers, "one_token", "one token is wanted, so there is nothing to decode"
            )
        if not (decoders := search.shortlist(DECODERS, needed)):
            workers = search.shortlist(PREFILLERS, needed)
            return unsplit(workers, "no_pool", "no decode worker that it fits is ready")
        if split == "never":
            return unsplit(decoders, "policy", "--split is never")
        if sequence.forward and not sequence.forward.splits:
            return unsplit(decoders, "policy", "a request of this kind is passed through whole")
        holders = [w for w in search.shortlist(PREFILLERS, length) if w.hands_off(sequence)]
        takers = [w for w in decoders if w.can("reserve")]
        if not (holders and takers):
            return unsplit(decoders, "no_pool", "no prefill worker that it fits is ready")
        remote, taker = search.to_prefill(holders), search.to_take(takers)
        if split == "always":
            return _Decision(remote, taker, "policy", "--split is always")
        return self._weigh(search.to_prefill(decoders), remote, taker, length, now)

    def _weigh(
        self, local: Option, remote: Option, taker: WorkerState, length: int, now: float
    ) -> _Decision:
        """`--split auto`: compares a prefill on the decode worker with a prefill and a hand-off."""
        decoder = local.worker
        gap_target, ttft_target = decoder.info.limits.gap_target, self._options.ttft_target
        allowance = prompt_allowance(decoder.decode_seconds, gap_target)
        if not decoder.streams and local.reading + local.work <= allowance:
            return _Decision(local, None, "short", "it is quick to read, and would stall nobody")

        def misses(seen: Forecast) -> int:
            late = ttft_target is not None and seen.ttft > ttft_target
            return late + (gap_target is not None and seen.gap > gap_target * 1.001)

        here, there = forecast(local, decoder, length, now), forecast(remote, taker, length, now)
        weight = _STALL_WEIGHTS[min(len(decoder.streams), len(_STALL_WEIGHTS) - 1)]
        # A hand-off delays the second token by up to a step.
        hands_off = there.ttft + taker.decode_seconds < here.ttft + weight * here.stall
        if misses(there) != misses(here):
            hands_off = misses(there) < misses(here)
        elif ttft_target is not None and not misses(there) and decoder.streams:
            hands_off = True  # the TTFT target is met either way, so spare the running streams
        if not hands_off:
            return _Decision(local, None, "quicker", f"handing off would be slower ({there})")
        if there.ttft < here.ttft and not decoder.streams:
            return _Decision(
                remote, taker, "quicker", f"{decoder.info.id} would be slower ({here})"
            )
        text = f"it would stall any stream on {decoder.info.id} ({here})"
        return _Decision(remote, taker, "no_stall", text)

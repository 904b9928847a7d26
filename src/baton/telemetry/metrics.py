"""The Prometheus metrics at /metrics. The manual describes each one.

A scrape contacts no worker. Counting is done on the event loop in plain numbers, because
prometheus_client's counters would take a lock for every token.
"""

import time
from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, Literal, get_args

from msgspec import Struct
from prometheus_client import generate_latest
from prometheus_client.metrics_core import HistogramMetricFamily, Metric
from prometheus_client.registry import Collector

from baton.protocol.messages import Token
from baton.protocol.sequence import LegId, Reply, TokenCounts
from baton.protocol.tiers import TierStatus
from baton.router.dispatcher import Dispatcher, Observer
from baton.router.handoff import RoutedSequence
from baton.router.router import Router
from baton.router.worker_state import Leg, WorkerState
from baton.telemetry.usage import cached_tokens, expansion

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"

Outcome = Literal["completed", "aborted", "failed", "invalid", "overloaded"]

_WAIT_BUCKETS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 20, 40, 80, 160, 640)
_GAP_BUCKETS = (0.0025, 0.005, 0.01, 0.02, 0.03, 0.04, 0.06, 0.08, 0.1, 0.15, 0.25, 0.5, 1, 2.5, 10)
_TRANSFER_BUCKETS = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 1, 5)
# The per-worker metrics are cached, so that rendering them takes at most this share of the event
# loop's time, however many workers there are.
_WORKERS_SHARE = 0.02

_HISTOGRAMS: dict[str, tuple[str, tuple[float, ...]]] = {
    "time_to_first_token": ("From admission to a first token.", _WAIT_BUCKETS),
    "inter_token_latency": ("Between a sequence's tokens.", _GAP_BUCKETS),
    "request_queue_time": ("From admission to a first step.", _WAIT_BUCKETS),
    "transfer": ("Time spent copying a leg's KV.", _TRANSFER_BUCKETS),
}
_SEQUENCES = {
    "running": "Sequences that have started to run.",
    "waiting": "Sequences waiting to start.",
}
_TOKENS = {
    "prompt": "Prompt tokens of sequences that got a first token.",
    "cached": "Prompt tokens found in a prefix cache.",
    "computed_prompt": "Prompt tokens that workers computed.",
    "fetched": "Tokens whose KV moved between workers.",
    "generation": "Tokens generated.",
    "encoded_media": "Rows of embeddings that workers computed.",
    "cached_media": "Rows of embeddings found in a cache.",
    "drafted": "Drafted tokens that a step checked.",
    "accepted": "Drafted tokens that were right.",
}
_VLLM_NAMES = {
    "drafted": "vllm:spec_decode_num_draft_tokens",
    "accepted": "vllm:spec_decode_num_accepted_tokens",
}
# Each one's name, help and labels. In `Totals`, its label values are joined by spaces.
_LABELLED_COUNTERS = [
    ("requests", "Requests that have ended.", ["outcome"]),
    ("routes", "Legs that began.", ["stage", "cause"]),
    ("hand_offs", "Legs that took over from another.", ["cause"]),
]
_WORKER_METRICS: list[tuple[str, str, str, Callable[[WorkerState], float]]] = [
    ("running", "gauge", "Sequences that the worker is running.", lambda w: w.load.running),
    ("waiting", "gauge", "Sequences that wait or are reserved.", lambda w: w.load.waiting),
    ("leases", "gauge", "Open leases.", lambda w: w.load.leases),
    ("pages", "gauge", "KV pages in all.", lambda w: w.info.limits.pages),
    ("pinned_pages", "gauge", "Pages in use.", lambda w: w.load.pages.pinned),
    ("cached_pages", "gauge", "Pages kept for a prefix hit.", lambda w: w.load.pages.cached),
    ("embedding_blocks", "gauge", "Blocks for media in all.", lambda w: w.load.embeddings.total),
    ("pinned_embedding_blocks", "gauge", "Blocks in use.", lambda w: w.load.embeddings.pinned),
    ("cached_embedding_blocks", "gauge", "Blocks cached.", lambda w: w.load.embeddings.cached),
    ("step_seconds", "gauge", "Predicted time of a decode step.", lambda w: w.decode_seconds),
    ("preemptions", "counter", "Sequences preempted.", lambda w: w.load.preemptions),
]
_TIER_METRICS: list[tuple[str, str, str, Callable[[TierStatus], float]]] = [
    ("capacity_bytes", "gauge", "The tier's bound.", lambda t: t.capacity_bytes),
    ("used_bytes", "gauge", "On disk, the whole folder's.", lambda t: t.used_bytes),
    ("blocks", "gauge", "Blocks that the worker could read.", lambda t: t.blocks),
    ("read_tokens", "counter", "Tokens that were read, not computed.", lambda t: t.read_tokens),
    ("failed_reads", "counter", "Reads that were short or late.", lambda t: t.failed_reads),
    ("written_blocks", "counter", "Blocks that the worker wrote.", lambda t: t.written_blocks),
    ("read_bytes", "counter", "Bytes that the worker read.", lambda t: t.read_bytes),
    ("written_bytes", "counter", "Bytes that the worker wrote.", lambda t: t.written_bytes),
    ("failures", "counter", "I/O errors and damaged blocks.", lambda t: t.failures),
]

_Values = dict[str, dict[str, float]]  # by metric, and then by label
_Sample = tuple[dict[str, str], float]


class Totals(Struct, frozen=True):
    """One frontend's counts, by model. The totals of several frontends can be added."""

    counts: dict[str, _Values] = {}
    gauges: dict[str, _Values] = {}

    def __add__(self, other: "Totals") -> "Totals":
        return Totals(_add(self.counts, other.counts), _add(self.gauges, other.gauges))


def _add(left: dict[str, Any], right: dict[str, Any]) -> dict[str, Any]:
    """Adds two trees of numbers."""
    both = left | right
    for key in left.keys() & right.keys():
        ours, theirs = left[key], right[key]
        both[key] = _add(ours, theirs) if isinstance(ours, dict) else ours + theirs
    return both


def is_stream(reply: Reply) -> bool:
    return reply.content_type.startswith("text/event-stream")


class _Histogram:
    def __init__(self, name: str) -> None:
        self.name, self._bounds = name, _HISTOGRAMS[name][1]
        self._counts = [0] * (len(self._bounds) + 1)
        self._sum = 0.0

    def add(self, seconds: float) -> None:
        self._counts[bisect_left(self._bounds, seconds)] += 1
        self._sum += seconds

    def values(self) -> dict[str, float]:
        buckets = zip(_edges(self._bounds), accumulate(self._counts), strict=True)
        return {"sum": self._sum, **dict(buckets)}


def _edges(bounds: tuple[float, ...]) -> list[str]:
    return [*(str(float(bound)) for bound in bounds), "+Inf"]


@dataclass
class _Collected(Collector):
    """Metrics in the form that `generate_latest` takes."""

    metrics: Iterator[Metric]

    def collect(self) -> Iterator[Metric]:
        return self.metrics


class ModelMetrics(Observer):
    """One model's counts. They go on when its weights, and so its router, are replaced."""

    def __init__(self, *, generates: bool) -> None:
        self.requests: Counter[Outcome] = Counter(dict.fromkeys(get_args(Outcome), 0))
        self.routers: list[Router] = []  # two during a swap of weights
        self.held = 0  # requests that wait for new weights, and so have no sequences yet
        self._generates = generates
        self._histograms = [_Histogram(name) for name in _HISTOGRAMS]
        self._ttft, self._gap, self._queue, self._transfer = self._histograms
        self._tokens = dict.fromkeys(_TOKENS, 0)
        self._routes: Counter[tuple[str, str]] = Counter()
        self._hand_offs: Counter[str] = Counter()
        self._last_token: dict[RoutedSequence, float] = {}
        self._counted: dict[LegId, TokenCounts] = {}  # of legs that have had drafts

    def workers(self) -> list[WorkerState]:
        return [worker for router in self.routers for worker in router.workers.values()]

    def counts(self) -> _Values:
        return {
            **{histogram.name: histogram.values() for histogram in self._histograms},
            "tokens": dict(self._tokens),
            "requests": {str(outcome): count for outcome, count in self.requests.items()},
            "routes": {" ".join(route): count for route, count in self._routes.items()},
            "hand_offs": dict(self._hand_offs),
        }

    def gauges(self) -> _Values:
        seqs = [seq for router in self.routers for seq in router.seqs.values()]
        running = sum(bool(r.output or (r.legs and r.legs[-1].computing)) for r in seqs)
        return {
            "sequences": {"running": running, "waiting": len(seqs) - running + self.held},
            "backlog": {w.info.id: w.backlog for w in self.workers() if w.backlog},
        }

    def began(self, seq: RoutedSequence, leg: Leg) -> None:
        self._routes[leg.stage, leg.reason.cause] += 1
        first = next((each for each in seq.legs if each.stage != "encode"), leg)
        if leg.stage != "encode" and leg is not first:
            self._hand_offs[leg.reason.cause] += 1

    def token(self, seq: RoutedSequence, token: Token, now: float) -> None:
        last = self._last_token.get(seq)
        if last is None and not seq.forwards and seq.sequence().sampling.reduction:
            # An embedding or a score. It generates nothing, and its wait is not an answer's.
            self._count_prompt(seq)
            if not self._generates:
                self._time_first_token(seq, now)
            return
        if not seq.forwards:
            self._tokens["generation"] += 1
        elif not (token.reply and token.reply.data and is_stream(token.reply)):
            return  # an unstreamed reply from vLLM has no token times
        is_draft = self._count_drafts(token)
        if last is None:
            self._count_prompt(seq)
            self._time_first_token(seq, now)
        elif is_draft:
            return  # a step's last token counts its one gap; gaps of zero would hide long ones
        else:
            self._gap.add(now - last)
        self._last_token[seq] = now

    def count_usage(self, prompt: int, cached: int, generation: int) -> None:
        """Counts a forwarded reply's tokens from its `usage`, since its chunks are not tokens."""
        self._tokens["prompt"] += prompt
        self._tokens["cached"] += cached
        self._tokens["generation"] += generation

    def ended(self, seq: RoutedSequence, now: float) -> None:
        self._last_token.pop(seq, None)
        for leg in seq.legs:
            self._counted.pop(leg.id, None)
            if leg.stage == "encode":
                self._tokens["encoded_media"] += leg.counts.computed_prompt
                self._tokens["cached_media"] += leg.counts.cached
                continue
            self._tokens["computed_prompt"] += leg.counts.computed_prompt
            if leg.counts.fetched:
                self._tokens["fetched"] += leg.counts.fetched
                self._transfer.add(leg.counts.pull_seconds)

    def _count_drafts(self, token: Token) -> bool:
        """Returns whether the token is an accepted draft."""
        if not ((counts := token.counts) and counts.drafted):
            return False
        before, self._counted[token.leg] = self._counted.get(token.leg, TokenCounts()), counts
        self._tokens["drafted"] += counts.drafted - before.drafted
        self._tokens["accepted"] += counts.accepted - before.accepted
        return counts.accepted > before.accepted

    def _time_first_token(self, seq: RoutedSequence, now: float) -> None:
        self._ttft.add(now - seq.arrived)
        computing = next((leg.computing for leg in seq.legs if leg.computing), now)
        self._queue.add(computing - seq.arrived)

    def _count_prompt(self, seq: RoutedSequence) -> None:
        leg = next(leg for leg in seq.legs if leg.tokens)
        # As in `usage`, a shared prompt counts once.
        if leg.reason.cause != "choice" and not seq.forwards:
            self._tokens["prompt"] += seq.prompt_length + expansion(seq)
            self._tokens["cached"] += cached_tokens(seq)


class Metrics:
    """The metrics of every model that this frontend serves."""

    def __init__(self) -> None:
        self._models: dict[str, ModelMetrics] = {}
        self._listed: list[WorkerState] = []
        self._listing = b""
        self._listing_expires = 0.0

    def watch(self, name: str, dispatcher: Dispatcher, *, generates: bool) -> ModelMetrics:
        """Counts the dispatcher's work as this model's, on top of any earlier dispatcher's."""
        model = self._models.setdefault(name, ModelMetrics(generates=generates))
        model.routers.append(dispatcher.router)
        dispatcher.observers.append(model)
        return model

    def forget(self, dispatcher: Dispatcher) -> None:
        """Lets go of a closed dispatcher. What it counted stays."""
        for model in self._models.values():
            model.routers = [router for router in model.routers if router is not dispatcher.router]

    def totals(self) -> Totals:
        return Totals(
            {name: model.counts() for name, model in self._models.items()},
            {name: model.gauges() for name, model in self._models.items()},
        )

    def scrape(self, others: Sequence[Totals] = ()) -> bytes:
        """Renders the metrics, adding the other frontends' totals.

        Pass `others` in the same order each time, or float rounding could make a sum decrease.
        """
        totals, now = sum(others, self.totals()), time.monotonic()
        workers = [worker for model in self._models.values() for worker in model.workers()]
        if workers != self._listed or now >= self._listing_expires:
            start = time.thread_time()
            self._listed = workers
            self._listing = generate_latest(_Collected(self._worker_metrics(totals)))
            self._listing_expires = now + (time.thread_time() - start) / _WORKERS_SHARE
        return generate_latest(_Collected(self._model_metrics(totals))) + self._listing

    def _model_metrics(self, totals: Totals) -> Iterator[Metric]:
        def by_model(values: dict[str, _Values], group: str, key: str) -> list[_Sample]:
            return [({"model_name": model}, values[model][group][key]) for model in self._models]

        for state, text in _SEQUENCES.items():
            samples = by_model(totals.gauges, "sequences", state)
            yield _metric(f"vllm:num_requests_{state}", "gauge", text, samples)
        samples = [({"model_name": n}, _kv_usage(m.workers())) for n, m in self._models.items()]
        yield _metric("vllm:kv_cache_usage_perc", "gauge", "The share of KV pages in use.", samples)
        for name, (text, bounds) in _HISTOGRAMS.items():
            family = HistogramMetricFamily(f"baton:{name}_seconds", text, labels=["model_name"])
            for model in self._models:
                values = totals.counts[model][name]
                family.add_metric([model], [(e, values[e]) for e in _edges(bounds)], values["sum"])
            yield family
        for name, text in _TOKENS.items():
            full_name = _VLLM_NAMES.get(name, f"baton:{name}_tokens")
            yield _metric(full_name, "counter", text, by_model(totals.counts, "tokens", name))
        for name, text, labels in _LABELLED_COUNTERS:
            samples = [
                ({"model_name": model, **dict(zip(labels, key.split(), strict=True))}, count)
                for model in self._models
                for key, count in totals.counts[model][name].items()
            ]
            yield _metric(f"baton:{name}", "counter", text, samples)

    def _worker_metrics(self, totals: Totals) -> Iterator[Metric]:
        workers = [
            ({"model_name": name, "worker": worker.info.id, "role": str(worker.role)}, worker)
            for name, model in self._models.items()
            for worker in model.workers()
        ]
        backlogs = {w: s for gauges in totals.gauges.values() for w, s in gauges["backlog"].items()}

        def backlog(worker: WorkerState) -> float:
            return backlogs.get(worker.info.id, 0.0)

        pending = ("backlog_seconds", "gauge", "Predicted time of its pending prefill.", backlog)
        for name, kind, text, read in [*_WORKER_METRICS, pending]:
            samples = [(labels, read(worker)) for labels, worker in workers]
            yield _metric(f"baton:worker_{name}", kind, text, samples)
        tiers = [(labels | {"tier": t.name}, t) for labels, w in workers for t in w.load.tiers]
        for name, kind, text, figure in _TIER_METRICS if tiers else ():
            samples = [(labels, figure(tier)) for labels, tier in tiers]
            yield _metric(f"baton:worker_tier_{name}", kind, text, samples)


def _kv_usage(workers: list[WorkerState]) -> float:
    pinned = sum(worker.load.pages.pinned for worker in workers)
    return pinned / max(sum(worker.info.limits.pages for worker in workers), 1)


def _metric(name: str, kind: str, text: str, samples: list[_Sample]) -> Metric:
    metric = Metric(name, text, kind)
    for labels, value in samples:
        metric.add_sample(name + "_total" * (kind == "counter"), labels, value)
    return metric

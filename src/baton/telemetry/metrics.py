"""The Prometheus metrics at /metrics. The manual describes each one.

A scrape contacts no worker. Counting is done on the event loop in plain numbers, because
prometheus_client's counters would take a lock for every token.
"""

import time
from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Literal, get_args

from msgspec import Struct
from prometheus_client import generate_latest
from prometheus_client.metrics_core import HistogramMetricFamily, Metric
from prometheus_client.registry import Collector

from baton.protocol.messages import Token
from baton.protocol.sequence import LegId, Reply, TokenCounts
from baton.router.dispatcher import Observer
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

_Values = dict[str, dict[str, float]]  # by metric, and then by label


class Totals(Struct, frozen=True):
    """One frontend's counts. The totals of several frontends can be added."""

    counts: _Values = {}
    gauges: _Values = {}

    def __add__(self, other: "Totals") -> "Totals":
        return Totals(_add(self.counts, other.counts), _add(self.gauges, other.gauges))


def _add(left: _Values, right: _Values) -> _Values:
    both = left | right
    for name in left.keys() & right.keys():
        ours, theirs = left[name], right[name]
        both[name] = ours | {label: ours.get(label, 0) + value for label, value in theirs.items()}
    return both


def is_stream(reply: Reply) -> bool:
    return reply.content_type.startswith("text/event-stream")


class _Histogram:
    def __init__(self, name: str, text: str, bounds: tuple[float, ...]) -> None:
        self.name, self._text, self._bounds = f"baton:{name}_seconds", text, bounds
        self._edges = [*(str(float(bound)) for bound in bounds), "+Inf"]
        self._counts = [0] * len(self._edges)
        self._sum = 0.0

    def add(self, seconds: float) -> None:
        self._counts[bisect_left(self._bounds, seconds)] += 1
        self._sum += seconds

    def values(self) -> dict[str, float]:
        return {"sum": self._sum, **dict(zip(self._edges, accumulate(self._counts), strict=True))}

    def metric(self, labels: dict[str, str], values: Mapping[str, float]) -> Metric:
        metric = HistogramMetricFamily(self.name, self._text, labels=list(labels))
        buckets = [(edge, values[edge]) for edge in self._edges]
        metric.add_metric(list(labels.values()), buckets, values["sum"])
        return metric


@dataclass
class _Collected(Collector):
    """Metrics in the form that `generate_latest` takes."""

    metrics: Iterator[Metric]

    def collect(self) -> Iterator[Metric]:
        return self.metrics


class Metrics(Observer):
    def __init__(self, model_name: str, router: Router) -> None:
        self.requests: Counter[Outcome] = Counter(dict.fromkeys(get_args(Outcome), 0))
        self._labels = {"model_name": model_name}
        self._router = router
        self._ttft = _Histogram(
            "time_to_first_token", "From admission to a first token.", _WAIT_BUCKETS
        )
        self._gap = _Histogram("inter_token_latency", "Between a sequence's tokens.", _GAP_BUCKETS)
        self._queue = _Histogram(
            "request_queue_time", "From admission to a first step.", _WAIT_BUCKETS
        )
        self._transfer = _Histogram("transfer", "Time spent copying a leg's KV.", _TRANSFER_BUCKETS)
        self._histograms = (self._ttft, self._gap, self._queue, self._transfer)
        self._tokens = dict.fromkeys(_TOKENS, 0)
        self._routes: Counter[tuple[str, str]] = Counter()
        self._hand_offs: Counter[str] = Counter()
        self._last_token: dict[RoutedSequence, float] = {}
        self._counted: dict[LegId, TokenCounts] = {}  # of legs that have had drafts
        self._listed: list[WorkerState] = []
        self._listing = b""
        self._listing_expires = 0.0

    def totals(self) -> Totals:
        seqs, workers = self._router.seqs.values(), self._router.workers
        running = sum(bool(r.output or (r.legs and r.legs[-1].computing)) for r in seqs)
        counts: _Values = {
            **{histogram.name: histogram.values() for histogram in self._histograms},
            "tokens": dict(self._tokens),
            "requests": {str(outcome): count for outcome, count in self.requests.items()},
            "routes": {" ".join(route): count for route, count in self._routes.items()},
            "hand_offs": dict(self._hand_offs),
        }
        gauges: _Values = {
            "sequences": {"running": running, "waiting": len(seqs) - running},
            "backlog": {name: worker.backlog for name, worker in workers.items() if worker.backlog},
        }
        return Totals(counts, gauges)

    def scrape(self, others: Sequence[Totals] = ()) -> bytes:
        """Renders the metrics, adding the other frontends' totals.

        Pass `others` in the same order each time, or float rounding could make a sum decrease.
        """
        totals = sum(others, self.totals())
        workers, now = list(self._router.workers.values()), time.monotonic()
        if workers != self._listed or now >= self._listing_expires:
            start = time.thread_time()
            self._listed = workers
            self._listing = generate_latest(_Collected(self._worker_metrics(totals)))
            self._listing_expires = now + (time.thread_time() - start) / _WORKERS_SHARE
        return generate_latest(_Collected(self._server_metrics(totals))) + self._listing

    def began(self, seq: RoutedSequence, leg: Leg) -> None:
        self._routes[leg.stage, leg.reason.cause] += 1
        first = next((each for each in seq.legs if each.stage != "encode"), leg)
        if leg.stage != "encode" and leg is not first:
            self._hand_offs[leg.reason.cause] += 1

    def token(self, seq: RoutedSequence, token: Token, now: float) -> None:
        if not seq.forwards:
            self._tokens["generation"] += 1
        elif not (token.reply and token.reply.data and is_stream(token.reply)):
            return  # an unstreamed reply from vLLM has no token times
        is_draft = self._count_drafts(token)
        if (last := self._last_token.get(seq)) is None:
            self._first_token(seq, now)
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

    def _first_token(self, seq: RoutedSequence, now: float) -> None:
        self._ttft.add(now - seq.arrived)
        computing = next((leg.computing for leg in seq.legs if leg.computing), now)
        self._queue.add(computing - seq.arrived)
        leg = next(leg for leg in seq.legs if leg.tokens)
        # As in `usage`, a shared prompt counts once.
        if leg.reason.cause != "choice" and not seq.forwards:
            self._tokens["prompt"] += seq.prompt_length + expansion(seq)
            self._tokens["cached"] += cached_tokens(seq)

    def _server_metrics(self, totals: Totals) -> Iterator[Metric]:
        counts, sequences = totals.counts, totals.gauges["sequences"]
        workers = self._router.workers.values()
        pinned = sum(worker.load.pages.pinned for worker in workers)
        pages = sum(worker.info.limits.pages for worker in workers)
        for name, text, value in [
            ("num_requests_running", "Sequences that have started to run.", sequences["running"]),
            ("num_requests_waiting", "Sequences waiting to start.", sequences["waiting"]),
            ("kv_cache_usage_perc", "The share of KV pages in use.", pinned / max(pages, 1)),
        ]:
            yield self._metric(f"vllm:{name}", "gauge", text, [({}, value)])
        for histogram in self._histograms:
            yield histogram.metric(self._labels, counts[histogram.name])
        for name, text in _TOKENS.items():
            full_name = _VLLM_NAMES.get(name, f"baton:{name}_tokens")
            yield self._metric(full_name, "counter", text, [({}, counts["tokens"][name])])
        for name, text, labels in _LABELLED_COUNTERS:
            samples = [
                (dict(zip(labels, key.split(), strict=True)), count)
                for key, count in counts[name].items()
            ]
            yield self._metric(f"baton:{name}", "counter", text, samples)

    def _worker_metrics(self, totals: Totals) -> Iterator[Metric]:
        workers = self._router.workers.values()

        def backlog(worker: WorkerState) -> float:
            return totals.gauges["backlog"].get(worker.info.id, 0.0)

        pending = ("backlog_seconds", "gauge", "Predicted time of its pending prefill.", backlog)
        for name, kind, text, read in [*_WORKER_METRICS, pending]:
            samples = [({"worker": w.info.id, "role": str(w.role)}, read(w)) for w in workers]
            yield self._metric(f"baton:worker_{name}", kind, text, samples)

    def _metric(
        self, name: str, kind: str, text: str, samples: list[tuple[dict[str, str], float]]
    ) -> Metric:
        metric = Metric(name, text, kind)
        for labels, value in samples:
            metric.add_sample(name + "_total" * (kind == "counter"), self._labels | labels, value)
        return metric

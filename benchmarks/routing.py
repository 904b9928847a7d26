"""The real router and engines over a Mooncake-format trace, on a simulated clock.

python benchmarks/routing.py TRACE --workers 8 [--copies 1] [--shrink 1] [--router kv] [--no-pulls]

A worker stands for a GPU: it takes the time that COSTS predict, and computes nothing. `--copies`
interleaves copies of the trace that share no tokens, and `--shrink` divides lengths and KV.
"""

import argparse
import gc
import heapq
import itertools
import json
import statistics
import time
from collections import Counter, OrderedDict
from collections.abc import Callable
from functools import partial
from pathlib import Path

from baton.engine.engine import Engine
from baton.engine.pulls import Abandon, Fetch
from baton.protocol.costs import Costs
from baton.protocol.messages import Directive
from baton.protocol.model import PAGE_TOKENS, Fingerprint, ModelConfig, Rope
from baton.protocol.pages import short_keys
from baton.protocol.sequence import Sampling, Sequence
from baton.protocol.steps import Outcome
from baton.protocol.workers import Endpoint, Limits, WorkerInfo
from baton.router.choice import Policy
from baton.router.legs import Send
from baton.router.router import Router

VOCAB = 1 << 30
FINGERPRINT = Fingerprint(
    "w", ModelConfig(VOCAB, 16, 16, 1, 1, 1, 16, 1 << 20, 1e-5, Rope(1), True)
)
# About those of an 8B model on one GPU, with 10 GB/s between workers.
COSTS = Costs(step=0.012, stream=1e-4, key=5e-8, token=6e-5, pair=2e-9, moved=1.3e-5)
KV_TOKENS = 1 << 19
STEP_TOKENS = 8192


class Cluster:
    def __init__(self, options: argparse.Namespace) -> None:
        shrink = options.shrink
        # With shorter sequences, a token stands for several.
        self.costs = Costs(
            COSTS.step * shrink,
            COSTS.stream * shrink,
            COSTS.key * shrink**2,
            COSTS.token * shrink,
            COSTS.pair * shrink**2,
            COSTS.moved * shrink,
        )
        self.router = Router("frontend", Policy(router=options.router, max_queued_tokens=1 << 40))
        self.now = 0.0
        self.engines: dict[str, Engine] = {}
        self.computed: dict[str, int] = {}
        self.decisions: list[float] = []
        self._busy: set[str] = set()
        self._events: list[tuple[float, int, Callable[[], None]]] = []
        self._order = itertools.count()
        limits = Limits(KV_TOKENS // shrink // PAGE_TOKENS, STEP_TOKENS // shrink, 256)
        abilities = frozenset([] if options.no_pulls else ["reserve", "stream_pages"])
        for name in map(str, range(options.workers)):
            self.engines[name], self.computed[name] = Engine(FINGERPRINT, limits, self.costs), 0
            endpoint = Endpoint("tcp", name, name)
            info = WorkerInfo(
                name, "both", 0, "", "", "", abilities, FINGERPRINT, limits, endpoint, self.costs
            )
            self.router.join(info, 0)

    def at(self, moment: float, event: Callable[[], None]) -> None:
        heapq.heappush(self._events, (moment, next(self._order), event))

    def run(self) -> None:
        while self._events:
            self.now, _, event = heapq.heappop(self._events)
            event()
            while actions := self.router.take_actions():
                for worker, command in (action for action in actions if isinstance(action, Send)):
                    if isinstance(command, Directive):
                        self.engines[worker].direct(command)
                    else:
                        self.engines[worker].handle(command, self.now)
                    self._attend(worker)

    def submit(self, make: Callable[[], Sequence], legs: list) -> None:
        sequence, start = make(), time.thread_time()
        [relay] = self.router.submit([[sequence]], self.now)
        self.decisions.append(time.thread_time() - start)
        legs.append(relay.legs)

    def _attend(self, worker: str) -> None:
        engine, costs = self.engines[worker], self.costs
        if worker not in self._busy and (plan := engine.plan()):
            self._busy.add(worker)
            seconds = costs.step
            for chunk in plan.values():
                self.computed[worker] += (count := len(chunk.tokens))
                decoding = costs.stream + costs.key * chunk.position
                seconds += (
                    decoding
                    if count == 1
                    else costs.prefill(chunk.position, chunk.position + count)
                )
            self.at(self.now + seconds, partial(self._finish_step, worker, plan))
        for action in engine.take_actions():
            if isinstance(action, Fetch):
                lease = self.engines[action.source.endpoint.address].read_lease(
                    action.source.lease, 0, self.now
                )
                filled = lease.filled if lease else 0
                seconds = costs.moved * max(0, filled - action.first * PAGE_TOKENS)
                self.at(self.now + seconds, partial(self._finish_pull, worker, action, filled))
            elif not isinstance(action, Abandon):
                self.router.receive(worker, action, self.now)

    def _finish_step(self, worker: str, plan: dict) -> None:
        outcomes = [Outcome(0 if chunk.draw else None) for chunk in plan.values()]
        self._busy.remove(worker)
        self.engines[worker].record(plan, outcomes, self.now)
        self._attend(worker)

    def _finish_pull(self, worker: str, fetch: Fetch, filled: int) -> None:
        self.engines[worker].fetched(fetch, filled)
        self.engines[worker].fetch_ended(fetch)
        self._attend(worker)


def make_sequence(line: dict, copy: int, shrink: int) -> Sequence:
    blocks = ((1 + name + (copy << 22),) * (512 // shrink) for name in line["hash_ids"])
    prompt = tuple(itertools.chain.from_iterable(blocks))[: max(1, line["input_length"] // shrink)]
    return Sequence(prompt, Sampling(max(1, line["output_length"] // shrink), VOCAB))


def pooled_hits(makers: list[Callable[[], Sequence]], pages: int) -> tuple[int, int]:
    """The tokens that one cache of so many pages would hit, and all prompt tokens."""
    cache: OrderedDict[int, None] = OrderedDict()
    hits = total = 0
    for make in makers:
        prompt, answer = (sequence := make()).prompt, (0,) * (sequence.sampling.max_tokens - 1)
        keys = short_keys(b"", b"", prompt + answer)
        usable = keys[: (len(prompt) - 1) // PAGE_TOKENS]
        hits += PAGE_TOKENS * len(list(itertools.takewhile(cache.__contains__, usable)))
        total += len(prompt)
        for key in reversed(keys):
            cache[key] = None
            cache.move_to_end(key)
        while len(cache) > pages:
            cache.popitem(last=False)
    return hits, total


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trace", type=Path)
    parser.add_argument("--workers", type=int, default=8)
    parser.add_argument("--copies", type=int, default=1)
    parser.add_argument("--shrink", type=int, default=1, choices=[1, 2, 4, 8, 16])
    parser.add_argument("--router", default="kv", choices=["kv", "least-loaded", "round-robin"])
    parser.add_argument("--no-pulls", action="store_true")
    options = parser.parse_args()

    lines = list(map(json.loads, options.trace.read_text().splitlines()))
    # The trace gives times in steps of 3 s, so the copies are spread over that.
    arrivals = sorted(
        (line["timestamp"] / 1000 + 3 * copy / options.copies, number, copy)
        for copy in range(options.copies)
        for number, line in enumerate(lines)
    )
    makers = [partial(make_sequence, lines[n], copy, options.shrink) for _, n, copy in arrivals]
    cluster, requests = Cluster(options), []
    for (moment, *_), make in zip(arrivals, makers, strict=True):
        cluster.at(moment, partial(cluster.submit, make, requests))
    for second in range(int(arrivals[-1][0])):
        cluster.at(second, partial(cluster.router.tick, second))
    gc.disable()  # or a decision would be charged for collecting among all the simulated workers
    cluster.run()
    assert not cluster.router.relays

    pages = options.workers * KV_TOKENS // options.shrink // PAGE_TOKENS
    pooled, total = pooled_hits(makers, pages)
    legs = [first for first, *_ in requests]
    computed = sum(leg.tally.computed_prompt for leg in legs)
    pulled = sum(leg.tally.fetched for leg in legs)
    loads, decisions = list(cluster.computed.values()), sorted(cluster.decisions)
    print(f"one pooled cache hits {pooled / total:.1%} of prompt tokens")
    print(f"hits: {(total - computed) / pooled:.1%} of that, and {pulled / pooled:.1%} were pulled")
    print(
        f"busiest worker: {max(loads) / statistics.mean(loads):.2f} times the mean tokens computed"
    )
    counts = Counter(leg.member for leg in legs).values()
    print(f"and {max(counts) * options.workers / len(legs):.2f} times the mean number of requests")
    print(f"mean TTFT: {statistics.mean(leg.first_token - leg.opened for leg in legs):.2f} s")
    ranks = {"median": len(decisions) // 2, "p99": len(decisions) * 99 // 100}
    times = [f"{name} {1000 * decisions[rank]:.2f} ms" for name, rank in ranks.items()]
    print(f"a decision, with hashing: mean {1000 * statistics.mean(decisions):.2f} ms,", *times)


if __name__ == "__main__":
    main()

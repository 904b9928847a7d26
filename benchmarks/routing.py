"""The real router and engines over a Mooncake-format trace, on a simulated clock.

python benchmarks/routing.py TRACE --workers 8 [--copies 1] [--shrink 1] [--router kv] [--no-pulls]

A worker stands for a GPU: it takes the time that COSTS predict, and computes nothing. `--copies`
interleaves copies of the trace that share no tokens, and `--shrink` divides lengths and KV.
"""

import argparse
import gc
import itertools
import json
import statistics
import time
from collections import Counter, OrderedDict
from collections.abc import Callable
from functools import partial
from pathlib import Path

from simulated import VOCAB, Cluster

from baton.protocol.costs import Costs
from baton.protocol.model import PAGE_TOKENS
from baton.protocol.pages import short_keys
from baton.protocol.sequence import Sampling, Scope, Sequence
from baton.protocol.workers import Limits
from baton.router.policy.choice import RoutingOptions

# About those of an 8B model on one GPU, with 10 GB/s between workers.
COSTS = Costs(step=0.012, stream=1e-4, key=5e-8, token=6e-5, pair=2e-9, moved=1.3e-5)
KV_TOKENS = 1 << 19
STEP_TOKENS = 8192


def make_cluster(options: argparse.Namespace) -> Cluster:
    shrink = options.shrink
    # With shorter sequences, a token stands for several.
    costs = Costs(
        COSTS.step * shrink,
        COSTS.stream * shrink,
        COSTS.key * shrink**2,
        COSTS.token * shrink,
        COSTS.pair * shrink**2,
        COSTS.moved * shrink,
    )
    limits = Limits(KV_TOKENS // shrink // PAGE_TOKENS, STEP_TOKENS // shrink, 256)
    policy = RoutingOptions(router=options.router, max_queued_tokens=1 << 40)
    return Cluster(["both"] * options.workers, costs, limits, policy, pulls=not options.no_pulls)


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
        keys = short_keys(b"", Scope(), prompt + answer)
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
    cluster, requests, decisions = make_cluster(options), [], []

    def submit(make: Callable[[], Sequence]) -> None:
        sequence, start = make(), time.thread_time()
        [seq] = cluster.router.submit([[sequence]], cluster.now)
        decisions.append(time.thread_time() - start)
        requests.append(seq.legs)

    for (moment, *_), make in zip(arrivals, makers, strict=True):
        cluster.at(moment, partial(submit, make))
    for second in range(int(arrivals[-1][0])):
        cluster.at(second, partial(cluster.router.tick, second))
    gc.disable()  # or a decision would be charged for collecting among all the simulated workers
    cluster.run()
    assert not cluster.router.seqs

    pages = options.workers * KV_TOKENS // options.shrink // PAGE_TOKENS
    pooled, total = pooled_hits(makers, pages)
    legs = [first for first, *_ in requests]
    computed = sum(leg.counts.computed_prompt for leg in legs)
    pulled = sum(leg.counts.fetched for leg in legs)
    loads, decisions = list(cluster.computed.values()), sorted(decisions)
    print(f"one pooled cache hits {pooled / total:.1%} of prompt tokens")
    print(f"hits: {(total - computed) / pooled:.1%} of that, and {pulled / pooled:.1%} were pulled")
    print(
        f"busiest worker: {max(loads) / statistics.mean(loads):.2f} times the mean tokens computed"
    )
    counts = Counter(leg.worker for leg in legs).values()
    print(f"and {max(counts) * options.workers / len(legs):.2f} times the mean number of requests")
    print(f"mean TTFT: {statistics.mean(leg.first_token - leg.opened for leg in legs):.2f} s")
    ranks = {"median": len(decisions) // 2, "p99": len(decisions) * 99 // 100}
    times = [f"{name} {1000 * decisions[rank]:.2f} ms" for name, rank in ranks.items()]
    print(f"a decision, with hashing: mean {1000 * statistics.mean(decisions):.2f} ms,", *times)


if __name__ == "__main__":
    main()

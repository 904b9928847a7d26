"""Simulated goodput on a load that swings: the planner against every fixed split of its workers.

python benchmarks/autoscale.py [--splits always auto] [--periods 240] [--seeds 0] [--load 1]

Each half of a period brings about 80% of what the best split for that half could carry. A request
is good if its TTFT is within the target and its mean gap within 1.1 times the target: a step that
shares its time with a prompt is planned to end at the target, and may end a token later.
"""

import argparse
import itertools
import random

from simulated import CPU_COSTS, Cluster, Traffic

from baton.protocol.sequence import Sequence
from baton.protocol.workers import Limits, Role
from baton.router.handoff import RoutedSequence
from baton.router.policy.choice import RoutingOptions

WORKERS = 6
SECONDS = 480
SPLITS = ["always", "auto"]
TTFT, GAP = 8.0, 0.1
PROMPT_HEAVY = Traffic(rate=1.3, prompt=512, answer=16)
ANSWER_HEAVY = Traffic(rate=2.7, prompt=32, answer=128)
LIMITS = Limits(pages=2048, step_tokens=256, max_num_seqs=256, gap_target=GAP)


def swinging(period: int, seed: int, load: float) -> list[tuple[float, Sequence]]:
    rng, half, arrivals = random.Random(seed), period // 2, []
    halves = itertools.cycle([PROMPT_HEAVY, ANSWER_HEAVY])
    for start, traffic in zip(range(0, max(SECONDS, period), half), halves, strict=False):
        arrivals += traffic._replace(rate=traffic.rate * load).draw(rng, start, start + half)
    return arrivals


def is_good(seq: RoutedSequence) -> bool:
    first = next(leg.first_token for leg in seq.legs if leg.tokens)
    gap = (seq.progressed - first) / (len(seq.output) - 1)
    return first - seq.arrived <= TTFT and gap <= 1.1 * GAP


def pools(prefill: int) -> list[Role]:
    return ["prefill"] * prefill + ["decode"] * (WORKERS - prefill)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--periods", type=int, nargs="+", default=[240])
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    parser.add_argument("--splits", nargs="+", default=SPLITS, choices=SPLITS)
    parser.add_argument("--load", type=float, default=1, help="multiplies both rates")
    options = parser.parse_args()

    print("Simulated: the share of requests that are good")
    sizes = [f"{prefill}P+{WORKERS - prefill}D" for prefill in range(1, WORKERS)]
    names = [
        "--split",
        "period",
        "seed",
        *sizes,
        "both",
        "planner",
        "changes",
        "vs split",
        "vs both",
    ]
    print(*(f"{name:>8}" for name in names))
    for split, period, seed in itertools.product(options.splits, options.periods, options.seeds):
        policy = RoutingOptions(split=split, ttft_target=TTFT)
        arrivals = swinging(period, seed, options.load)
        layouts = [*map(pools, range(1, WORKERS)), ["both"] * WORKERS, pools(WORKERS // 2)]
        clusters = [Cluster(roles, CPU_COSTS, LIMITS, policy) for roles in layouts]
        clusters[-1].autoscale(WORKERS, WORKERS, arrivals[-1][0])
        shares = [sum(map(is_good, each.serve(arrivals))) / len(arrivals) for each in clusters]
        *fixed, both, planned = shares
        cells = [split, period, seed, *(f"{share:.0%}" for share in shares)]
        cells += [
            len(clusters[-1].changes),
            f"{planned / max(fixed):.2f}x",
            f"{planned / both:.2f}x",
        ]
        print(*(f"{cell:>8}" for cell in cells), flush=True)


if __name__ == "__main__":
    main()

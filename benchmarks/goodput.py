"""Goodput against rate, on the mixed workload's lengths: half short requests, half long prompts.

python benchmarks/goodput.py LABEL=URL ... --gap MS --ttft MS --plot FILE

Each run is judged twice: by the gap limit, and by a quarter of it. Rates go downwards, and a server
drops out once it has sustained one under both limits, or two under the first.
"""

import argparse
import asyncio
import itertools

from matplotlib.figure import Figure

from baton.bench.client import Client
from baton.bench.figures import Targets
from baton.bench.jobs import Job, Sender
from baton.bench.loads import Users, poisson

SUSTAINED = 0.9  # the share of requests that must be good


async def good_shares(url: str, rate: float, requests: int, limits: list[Targets]) -> list[float]:
    async with Client(url) as client:
        model = await client.model()
        await Users(Job(32, 4), 2, 2).run(Sender(client, model))
        load = poisson(rate, Job(32, 128), requests, seed=0, long_share=0.5).load
        run = await load.run(Sender(client, model))
    served = [outcome for outcome in run.outcomes if not outcome.error]
    return [sum(map(limit.met_by, served)) / requests for limit in limits]


def sustainable(points: list[tuple[float, float]]) -> str:
    """Where the share of good requests first falls below SUSTAINED, between the rates run."""
    points = sorted(points)
    if points[0][1] < SUSTAINED:
        return f"below {points[0][0]}"
    for (low, above), (high, below) in itertools.pairwise(points):
        if below < SUSTAINED:
            return f"{low + (high - low) * (above - SUSTAINED) / (above - below):.2f}"
    return f"above {points[-1][0]}"


def report(results: dict[str, dict[float, list[float]]], limits: list[Targets], path: str) -> None:
    figure = Figure(figsize=(9, 3.6), layout="constrained")
    for number, axes in enumerate(figure.subplots(1, 2, sharey=True)):
        top, limit = max(map(max, results.values())), limits[number]
        axes.plot([0, top], [0, top], color="0.8", linestyle=":", label="all good")
        for label, by_rate in results.items():
            points = [(rate, shares[number]) for rate, shares in by_rate.items()]
            axes.plot(list(by_rate), [rate * share for rate, share in points], "o-", label=label)
            print(f"gap {limit.gap_ms:.0f} ms: {label} sustains {sustainable(points)} requests/s")
        title = f"p99 gap within {limit.gap_ms:.0f} ms, TTFT within {limit.ttft_ms / 1000:.1f} s"
        axes.set(title=title, xlabel="requests/s offered", ylabel="good requests/s")
        axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("servers", nargs="+")
    parser.add_argument("--gap", type=float, required=True)
    parser.add_argument("--ttft", type=float, required=True)
    parser.add_argument("--rates", type=float, nargs="+", default=[1, 0.7, 0.5, 0.35, 0.25, 0.17])
    parser.add_argument("--requests", type=int, default=24)
    parser.add_argument("--plot", required=True)
    options = parser.parse_args()

    urls = dict(server.split("=", 1) for server in options.servers)
    limits = [Targets(options.ttft, options.gap), Targets(options.ttft, options.gap / 4)]
    results: dict[str, dict[float, list[float]]] = {label: {} for label in urls}
    for rate, label in itertools.product(sorted(options.rates, reverse=True), urls):
        sustained = [shares for shares in results[label].values() if shares[0] >= SUSTAINED]
        if len(sustained) < 2 and not any(min(shares) >= SUSTAINED for shares in sustained):
            shares = asyncio.run(good_shares(urls[label], rate, options.requests, limits))
            results[label][rate] = shares
            print(f"{label} at {rate}/s: {shares[0]:.0%} and {shares[1]:.0%} are good", flush=True)

    report(results, limits, options.plot)


if __name__ == "__main__":
    main()

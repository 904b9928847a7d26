"""Compares servers' speed for one stream after a long prompt.

    python benchmarks/long_context.py baton=127.0.0.1:8001 llama=127.0.0.1:8002

Every round sends the same prompt, so a server with a prefix cache computes it only once. Only the
time between the answer's first and last tokens counts.
"""

import argparse
import asyncio
import random
import statistics
import time

from baton.bench.client import Client


async def tokens_per_second(url: str, prompt: list[int], count: int) -> float:
    async with Client(url, silence=3600) as client:
        body = {"model": await client.model(), "prompt": prompt, "max_tokens": count}
        events = client.stream("/v1/completions", body | {"temperature": 0, "ignore_eos": True})
        times = [time.perf_counter() async for event in events if event.get("choices")]
    return (count - 1) / (times[-1] - times[0])


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("servers", nargs="+", metavar="NAME=URL")
    parser.add_argument("--input-tokens", type=int, default=7000)
    parser.add_argument("--output-tokens", type=int, default=32)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    servers = dict(each.split("=", 1) for each in options.servers)
    prompt = random.Random(0).choices(range(1000, 30000), k=options.input_tokens)

    for url in servers.values():
        await tokens_per_second(url, prompt, 2)
    speeds = {name: [] for name in servers}
    for _ in range(options.rounds):
        for name, url in servers.items():
            speeds[name].append(await tokens_per_second(url, prompt, options.output_tokens))
    first, *_ = speeds.values()
    for name, own in speeds.items():
        ratios = sorted(a / b for a, b in zip(own, first, strict=True))
        spread = f"{statistics.median(ratios):.2f} ({ratios[0]:.2f}-{ratios[-1]:.2f})"
        print(f"{name}: {statistics.median(own):.2f} tokens/s, {spread} of the first")


if __name__ == "__main__":
    asyncio.run(main())

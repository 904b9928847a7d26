"""Measures how long a stream pauses when its worker is drained or killed.

python benchmarks/pauses.py [ROUNDS]

A drain's pause is a moved stream's longest gap from the call to just after its hand-off. A kill's
is the longest gap across the hand-off of any stream that moved. Its recompute runs from when the
next worker was told to continue until its first token. A stream that is still queued behind
another's recompute when the replacement joins is routed again, and that wait is shown apart. The
same prompts are then timed on the idle server, which has every core for them and no other streams.
"""

import asyncio
import bisect
import contextlib
import itertools
import signal
import statistics
import sys
import time
from collections import defaultdict
from dataclasses import dataclass, field

import numpy as np

from baton.bench.client import Client
from baton.verify import pools
from baton.verify.server import PrivateServer

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
STREAMS, CONTEXTS = (1, 4), (64, 512)
STEADY_TOKENS = 16  # of every stream, before the fault


@dataclass
class Stream:
    context: int
    id: str = ""
    arrivals: list[float] = field(default_factory=list)
    before: int = 0  # tokens that came from the worker that was lost
    resuming: float = 0.0  # seconds from the start of the next leg to its first token
    queued: float = 0.0  # and from the end of the lost leg to that start

    async def read(self, client: Client, tokens: int) -> None:
        prompt = np.random.default_rng().integers(1000, 30000, self.context).tolist()
        body = {"prompt": prompt, "max_tokens": tokens, "temperature": 0, "ignore_eos": True}
        async with contextlib.aclosing(client.stream("/v1/completions", body)) as events:
            async for event in events:
                self.id = event["id"]
                self.arrivals.append(time.perf_counter())


async def advance(streams: list[Stream], tokens: int) -> None:
    goals = [(stream, len(stream.arrivals) + tokens) for stream in streams]
    async with asyncio.timeout(60):
        while any(len(stream.arrivals) < goal for stream, goal in goals):  # noqa: ASYNC110
            await asyncio.sleep(0.02)


async def interrupt(
    server: PrivateServer, client: Client, streams: list[Stream], fault: str
) -> tuple[float, list[Stream]]:
    """When the busier worker was struck, and the streams that moved off it."""
    async with asyncio.TaskGroup() as group:
        reading = [group.create_task(stream.read(client, 2000)) for stream in streams]
        await advance(streams, STEADY_TOKENS)
        victim = max(await pools.workers(client), key=lambda worker: worker.running)
        if fault == "drain":
            struck = time.perf_counter()
            await client.post(f"/cluster/workers/{victim.id}/drain")
            await pools.settle(client, {}, 60, gone=victim.id)
        else:
            server.signal(victim.pid, signal.SIGKILL)
            struck = time.perf_counter()
        await advance(streams, 6)
        for task in reading:
            task.cancel()
    for stream in streams:
        legs = (await client.get(f"/cluster/requests/{stream.id}"))["legs"]
        ends = itertools.accumulate(leg["output_tokens"] for leg in legs)
        for (leg, following), end in zip(itertools.pairwise(legs), ends, strict=False):
            if leg["worker"] == victim.id and legs[-1]["worker"] != victim.id:
                stream.before = end
                stream.resuming = (following["first_token_ms"] - following["started_ms"]) / 1000
                stream.queued = (following["started_ms"] - leg["ended_ms"]) / 1000
    await client.post("/cluster/scale", {"both": 2})
    await pools.settle(client, {"both": 2}, 60, gone=victim.id)
    moved = [stream for stream in streams if stream.before]
    assert moved, "the fault moved no stream"
    return struck, moved


async def recompute(client: Client, length: int) -> float:
    began = time.perf_counter()
    await (stream := Stream(length)).read(client, 1)
    return stream.arrivals[0] - began


async def measure(
    server: PrivateServer, client: Client, count: int, context: int, rounds: int
) -> dict[str, list[float]]:
    figures = defaultdict(list)
    for _ in range(rounds):
        streams = [Stream(context) for _ in range(count)]
        struck, moved = await interrupt(server, client, streams, "drain")
        for stream in moved:
            gaps = np.diff(stream.arrivals)
            first = min(bisect.bisect(stream.arrivals, struck), stream.before) - 1
            pause, step = gaps[first : stream.before + 1].max(), np.median(gaps)
            figures["decode step, ms"].append(1000 * step)
            figures["drain: pause, steps"].append(pause / step)

        streams = [Stream(context) for _ in range(count)]
        _, moved = await interrupt(server, client, streams, "kill")
        pause, resuming, queued = max(
            (np.diff(s.arrivals)[s.before - 1], s.resuming, s.queued) for s in moved
        )
        alone = sum([await recompute(client, context + stream.before) for stream in moved])
        figures["kill: pause, ms"].append(1000 * pause)
        figures["kill: recompute, ms"].append(1000 * resuming)
        figures["kill: queued, ms"].append(1000 * queued)
        figures["kill: remainder, ms"].append(1000 * (pause - resuming - queued))
        figures["recompute if idle, ms"].append(1000 * alone)
    return figures


async def main(rounds: int) -> None:
    with PrivateServer(SMOL, ["--workers=2", "--kv-tokens=16384", "--no-speculate"]) as server:
        async with await server.connect() as client:
            for count, context in itertools.product(STREAMS, CONTEXTS):
                figures = await measure(server, client, count, context, rounds)
                print(f"{f'{count} x {context} tokens':24}{'median':>9}{'worst':>9}")
                for name, values in figures.items():
                    median = statistics.median(values)
                    print(f"  {name:22}{median:9.1f}{max(values):9.1f}", flush=True)


if __name__ == "__main__":
    asyncio.run(main(int(sys.argv[1]) if sys.argv[1:] else 3))

"""Measures questions about a picture against transformers, and what pictures do to text streams.

python benchmarks/images.py [ROUNDS [ttft] [plain] [aside]]

TTFT: Baton and transformers take turns on the same cores, with the same new PNG in each round. Both
clocks include decoding and processing it. Baton's also includes HTTP.

Gaps: `baton bench`'s images workload, with no lending of cores, on two topologies.
- Plain: one worker streams and also prefills the pictures, beside an encoder.
- Set aside: a picture is prefilled tile by tile while it is encoded, so no stretch of time holds
  its encoding without its prefill. The prefill is moved instead, to a worker that shares no core
  with the streams' worker. All else still counts: the frontend, the processor, the encoder's use
  of memory bandwidth, and pulling and decoding the pictures' sequences.
"""

import asyncio
import io
import os
import statistics
import sys
import time
from collections import defaultdict

import psutil
import torch
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoProcessor

from baton.bench.client import Client
from baton.bench.figures import Targets, measure
from baton.bench.jobs import Job, Outcome, Sender
from baton.bench.loads import QUESTIONS, Images, question
from baton.bench.pictures import data_url, new_picture
from baton.verify import pools
from baton.verify.server import PrivateServer

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
BESIDE = ["--encode=1", "--workers=1"]
APART = ["--encode=1", "--prefill=1", "--decode=1", "--split=always"]
LOAD = Images(Job(32, 256), users=4, asked_twice=0, arriving=2)


class Transformers:
    def __init__(self, dtype: str) -> None:
        self.processor = AutoProcessor.from_pretrained(MODEL)
        self.model = AutoModelForImageTextToText.from_pretrained(
            MODEL, dtype=dtype, use_kernels=False
        )

    def first_token(self, png: bytes) -> tuple[float, int]:
        """Seconds, and the prompt's length."""
        began = time.perf_counter()
        content = [{"type": "image"}, {"type": "text", "text": QUESTIONS[0]}]
        text = self.processor.apply_chat_template(
            [{"role": "user", "content": content}], add_generation_prompt=True
        )
        inputs = self.processor(
            text=text, images=[Image.open(io.BytesIO(png))], return_tensors="pt"
        )
        self.model.generate(**inputs.to(self.model.dtype), max_new_tokens=1, do_sample=False)
        return time.perf_counter() - began, inputs["input_ids"].shape[1]


async def ask(client: Client, png: bytes, number: int = 0) -> Outcome:
    sender = Sender(client, await client.model())
    outcome = await sender.send(question(data_url(png), number))
    assert not outcome.error, outcome.error
    return outcome


async def first_tokens(rounds: int) -> dict[str, list[float]]:
    theirs = {f"transformers {dtype}, ms": Transformers(dtype) for dtype in ("float32", "bfloat16")}
    figures = defaultdict(list)
    with PrivateServer(MODEL, BESIDE) as server:
        async with await server.connect() as client:
            for _ in range(1 + rounds):
                png = new_picture()
                first, second = [await ask(client, png, number) for number in (0, 1)]
                for name, other in theirs.items():
                    seconds, tokens = other.first_token(png)
                    assert tokens == first.job.prompt_tokens, "the two were not given equal work"
                    figures[name].append(1000 * seconds)
                figures["baton, first question, ms"].append(1000 * first.ttft)
                figures["baton, second question, ms"].append(1000 * second.ttft)
                best = min(figures[name][-1] for name in theirs)
                figures["first / best of transformers"].append(1000 * first.ttft / best)
                figures["second / first"].append(second.ttft / first.ttft)
    return {name: values[1:] for name, values in figures.items()}  # the first round warms up


def cores(process: psutil.Process) -> set[int]:
    return set().union(*(os.sched_getaffinity(thread.id) for thread in process.threads()))


async def gaps(flags: list[str], rounds: int) -> dict[str, list[float]]:
    figures = defaultdict(list)
    with PrivateServer(MODEL, [*flags, "--no-lend-cores", "--no-speculate"]) as server:
        async with await server.connect() as client:
            await ask(client, new_picture())
            others = {w.role: psutil.Process(w.pid) for w in await pools.workers(client)}
            streaming = others.pop("decode", None) or others.pop("both")
            for _ in range(rounds):
                run = await LOAD.run(Sender(client, await client.model()))
                found = measure(run, Targets())
                assert not found["failures"], {outcome.error for outcome in run.outcomes}
                figures["p99 gap, no pictures, ms"].append(found["quiet_gap_p99_ms"])
                figures["p99 gap, pictures arriving, ms"].append(found["gap_p99_ms"])
                figures["ratio"].append(found["gap_p99_ms"] / found["quiet_gap_p99_ms"])
            assert not any(cores(streaming) & cores(process) for process in others.values())
    return figures


def show(title: str, figures: dict[str, list[float]]) -> None:
    print(f"{title:36}{'median':>10}{'low':>10}{'high':>10}")
    for name, values in figures.items():
        row = (statistics.median(values), min(values), max(values))
        print(f"  {name:34}" + "".join(f"{value:10.3f}" for value in row), flush=True)


async def main(rounds: int, parts: list[str]) -> None:
    print(f"{len(os.sched_getaffinity(0))} CPUs; torch uses {torch.get_num_threads()} threads")
    if "ttft" in parts:
        show("TTFT", await first_tokens(rounds))
    if "plain" in parts:
        show("Gaps, plain", await gaps(BESIDE, rounds))
    if "aside" in parts:
        show("Gaps, pictures' prefill set aside", await gaps(APART, rounds))


if __name__ == "__main__":
    asyncio.run(
        main(int(sys.argv[1]) if sys.argv[1:] else 3, sys.argv[2:] or ["ttft", "plain", "aside"])
    )

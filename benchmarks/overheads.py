"""Measures what surrounds the kernels, on real servers.

python benchmarks/overheads.py [streams] [hand-off] [long-prompt] [memory] [bandwidth] [8b]
                               [overload]
"""

import asyncio
import contextlib
import json
import math
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import psutil
from kernel_shares import Peaks

from baton.backends.ops import trace_weights
from baton.bench.client import Client
from baton.bench.jobs import Job, Sender
from baton.bench.loads import LoadResult, Users, poisson
from baton.cluster.host.topology import allowed_cpus
from baton.models.config import forward_of, read_config
from baton.models.hub import find_folder
from baton.models.weights.safetensors import Safetensors

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SPLIT = ("--prefill", "1", "--decode", "1", "--split", "always")
MB = 1e6
# A model so small that its arithmetic is next to nothing.
TINY = {
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
    "num_key_value_heads": 1,
    "vocab_size": 30000,
}


class Server:
    def __init__(self, process: subprocess.Popen[str]) -> None:
        self.url = next(line.split()[-1] for line in process.stderr if " serving " in line)
        self.frontend = psutil.Process(process.pid)
        listed = json.load(urllib.request.urlopen(f"{self.url}/cluster"))["workers"]
        self.workers = [psutil.Process(worker["pid"]) for worker in listed]

    def run(self, job: Job, users: int = 1, requests: int = 1) -> LoadResult:
        async def run() -> LoadResult:
            async with Client(self.url) as client:
                sender = Sender(client, await client.model())
                return await Users(job, users, max(users, requests)).run(sender)

        result = asyncio.run(run())
        assert not any(outcome.error for outcome in result.outcomes)
        return result


@contextlib.contextmanager
def serving(model: str | Path, *flags: str) -> Iterator[Server]:
    command = [sys.executable, "-m", "baton", "serve", str(model), "--port", "0", *flags]
    command.append("--no-speculate")  # random prompts would flatter it
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            yield Server(process)
        finally:
            process.terminate()


@contextlib.contextmanager
def random_model(**fields: int | bool) -> Iterator[Path]:
    """SmolLM2's config and tokeniser with other sizes, and random weights written row by row."""
    with tempfile.TemporaryDirectory() as name:
        folder, source = Path(name), find_folder(SMOL)
        shutil.copyfile(source / "tokenizer.json", folder / "tokenizer.json")
        config = json.loads((source / "config.json").read_text()) | fields
        (folder / "config.json").write_text(json.dumps(config))
        shapes = _shapes(folder)
        header, end = {}, 0
        for tensor, shape in shapes.items():
            start, end = end, end + 2 * math.prod(shape)
            header[tensor] = {"dtype": "BF16", "shape": shape, "data_offsets": [start, end]}
        noise = np.random.default_rng(0).normal(0, 0.02, 10_000_019).astype(np.float32)
        noise = (noise.view(np.uint32) >> 16).astype(np.uint16).tobytes()
        with (folder / "model.safetensors").open("wb") as file:
            text = json.dumps(header).encode()
            file.write(len(text).to_bytes(8, "little") + text)
            for start in range(0, end, len(noise)):
                file.write(noise[: end - start])
        yield folder


def _shapes(folder: Path) -> dict[str, tuple[int, ...]]:
    """The tensors that the decoder names."""
    return {w.name: w.shape for w in trace_weights(forward_of(read_config(folder)))}


def cpu_seconds(process: psutil.Process) -> float:
    """Of all its threads, and so with ZeroMQ's."""
    return sum(process.cpu_times()[:2])


def streams() -> None:
    with random_model(**TINY) as folder, serving(folder, "--cache-dir", str(folder)) as server:
        for users in (16, 64, 256):
            processes = (server.frontend, *server.workers)
            before = list(map(cpu_seconds, processes))
            tokens = sum(o.tokens for o in server.run(Job(8, 128), users, 512).outcomes)
            frontend, worker = (
                1e6 * (cpu_seconds(process) - earlier) / tokens
                for process, earlier in zip(processes, before, strict=True)
            )
            print(f"{users} streams: frontend {frontend:.0f} us a token, worker {worker:.0f} us")


def hand_off() -> None:
    for transfer in ("shm", "tcp"):
        with serving(SMOL, *SPLIT, "--transfer", transfer) as server:
            gaps = [np.diff(o.arrivals) for o in server.run(Job(1536, 24), requests=5).outcomes]
        first = 1000 * statistics.median(each[0] for each in gaps)
        step = 1000 * statistics.median(np.median(each[1:]) for each in gaps)
        print(
            f"{transfer}: first gap {first:.1f} ms, a step {step:.1f} ms, {first / step:.2f} steps"
        )


def long_prompt() -> None:
    c = read_config(find_folder(SMOL))
    linear = c.hidden * (2 * (c.heads + c.kv_heads) * c.head_dim + 3 * c.intermediate)
    with serving(SMOL) as server:
        for length in (1024, 8000):
            run = server.run(Job(length, 1), requests=3 if length < 2000 else 1)
            seconds = statistics.median(outcome.ttft for outcome in run.outcomes)
            flops = 2 * c.layers * length * (linear + c.heads * c.head_dim * length)
            print(f"{length} tokens: {seconds:.2f} s, {flops / seconds / 1e9:.0f} GFLOP/s")


def bandwidth() -> None:
    """The `single` workload on the 1.7B model, in turn with the bandwidth probe."""
    model, peaks = SMOL.replace("135M", "1.7B"), Peaks(len(allowed_cpus()))
    size, whole, decoding = 2 * Safetensors(find_folder(model)).parameters, [], []
    with serving(model) as server:
        for _ in range(5):
            probes = [peaks.bandwidth() for _ in range(3)]
            run = server.run(Job(32, 64))
            ceiling = statistics.mean(probes + [peaks.bandwidth() for _ in range(3)]) / size
            whole.append(64 / run.seconds / ceiling)
            decoding.append(len(run.gaps) / sum(gap for _, gap in run.gaps) / ceiling)
    for name, shares in [("with its prompt", whole), ("decoding", decoding)]:
        spread = f"{min(shares):.0%} to {max(shares):.0%}"
        print(f"{name}: {statistics.median(shares):.0%} of the read bandwidth ({spread})")


def _describe_memory(server: Server) -> None:
    weights = 0
    for worker in server.workers:
        maps = worker.memory_maps()
        weights += sum(m.pss for m in maps if m.path.endswith(".weights"))
        own = sum(m.rss for m in maps if not m.path.endswith(".weights") and "memfd" not in m.path)
        print(f"a worker, besides weights and KV: {own / MB:.0f} MB")
    print(f"weights, over all workers: {weights / MB:.0f} MB")


def memory() -> None:
    with serving(SMOL, *SPLIT) as server:
        server.run(Job(1536, 4))
        server.run(Job(2, 40), users=256)
        _describe_memory(server)


def eight_billion() -> None:
    """Llama 3 8B's shape. It needs 33 GB of disk."""
    sizes = {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32}
    heads = {"num_attention_heads": 32, "num_key_value_heads": 8, "vocab_size": 128256}
    with random_model(**sizes, **heads, tie_word_embeddings=False) as folder:
        for start in ("first", "second"):
            began = time.perf_counter()
            with serving(folder, "--cache-dir", str(folder)) as server:
                print(f"{start} start: {time.perf_counter() - began:.0f} s")
                [outcome] = server.run(Job(32, 16)).outcomes
                print(f"{1 / np.median(np.diff(outcome.arrivals)):.2f} tokens/s")
                _describe_memory(server)
                status = Path(f"/proc/{server.workers[0].pid}/status").read_text()
                print(
                    f"peak resident: {int(status.split('VmHWM:')[1].split()[0]) * 1024 / MB:.0f} MB"
                )


def overload() -> None:
    """Two minutes of goodput.py's load, at about ten times the rate that the server sustains."""
    flags = "--prefill", "1", "--decode", "1", "--kv-tokens", "16000", "--max-queue-seconds", "20"
    with serving(SMOL, *flags) as server:
        # A split sustains a little over one request in the time that a long prompt takes alone.
        rate = 13 / min(outcome.ttft for outcome in server.run(Job(1536, 1), requests=3).outcomes)
        load = poisson(rate, Job(32, 128), round(120 * rate), 0, long_share=0.5).load
        print(f"{rate:.1f} requests a second")

        async def watch() -> None:
            while True:
                await asyncio.sleep(20)
                sizes = [p.memory_info().rss / MB for p in (server.frontend, *server.workers)]
                print("resident MB, frontend and workers:", *map(round, sizes), flush=True)

        async def run() -> LoadResult:
            watching = asyncio.create_task(watch())
            async with Client(server.url) as client:
                sender = Sender(client, await client.model())
                result = await load.run(sender)
            watching.cancel()
            return result

        outcomes = asyncio.run(run()).outcomes
        print(Counter((o.job.prompt_tokens, (o.error or "answered")[:8]) for o in outcomes))
        print(f"longest TTFT: {max(o.ttft for o in outcomes if not o.error):.0f} s")


if __name__ == "__main__":
    parts = {"streams": streams, "hand-off": hand_off, "long-prompt": long_prompt, "memory": memory}
    for part in sys.argv[1:] or list(parts):
        (parts | {"bandwidth": bandwidth, "8b": eight_billion, "overload": overload})[part]()

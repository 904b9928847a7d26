"""Prints each kernel's share of this machine's measured bandwidth and arithmetic peak."""

import argparse
import mmap
import statistics
import subprocess
import tempfile
import time
from pathlib import Path
from subprocess import PIPE
from typing import get_args

from msgspec.structs import replace

from baton.backends.batch import Chunk, SampleRequest, make_batch
from baton.cluster.host.topology import allowed_cpus
from baton.config.groups import default_cache_dir
from baton.models.config import read_config, read_fingerprint
from baton.models.hub import find_folder
from baton.models.sizes import measure_weights
from baton.protocol.model import PAGE_TOKENS, KvType, ModelConfig, Quantization
from baton.protocol.page_layout import page_layout
from baton.protocol.pages import pages_for
from baton.protocol.sequence import Sampling
from baton.protocol.workers import Placement
from baton.worker.load import load_native

# A step is (sequences, new tokens of each, tokens before them).
STEPS = ["1,1,128", "4,1,128", "16,1,192", "1,1,7936", "1,256,0", "1,256,7680"]


class Peaks:
    def __init__(self, threads: int) -> None:
        with tempfile.TemporaryDirectory() as folder:
            source, program = Path(__file__).with_name("peak.cpp"), f"{folder}/peak"
            flags = ["-O3", "-march=native", "-ffp-contract=fast", "-std=c++20", "-pthread"]
            subprocess.run(["c++", *flags, source, "-o", program], check=True)
            self._probe = subprocess.Popen([program, str(threads)], 0, stdin=PIPE, stdout=PIPE)
            self.flops = float(self._probe.stdout.readline())

    def bandwidth(self) -> float:
        self._probe.stdin.write(b"\n")
        return float(self._probe.stdout.readline())


def work(
    c: ModelConfig, weight_bytes: float, sequences: int, new: int, before: int
) -> dict[str, tuple[float, float]]:
    """The bytes that each kernel must read, and the arithmetic that it must do."""
    queries, keys = c.heads * c.head_dim, c.kv_heads * c.head_dim
    rows = sequences * new
    trimmed = rows * (c.layers - 1) + sequences  # the last layer keeps a row of each sequence

    def linear(size: int, count: int, all_rows: int) -> tuple[float, float]:
        return size * count * weight_bytes, 2 * size * all_rows

    return {
        "q_proj+k_proj+v_proj": linear(c.hidden * (queries + 2 * keys), c.layers, rows * c.layers),
        "attention": (
            sequences * (before + new) * page_layout(c).page_bytes / PAGE_TOKENS,
            4 * queries * trimmed * (before + (new + 1) / 2),
        ),
        "o_proj": linear(c.hidden * queries, c.layers, trimmed),
        "gate_proj+up_proj": linear(2 * c.hidden * c.intermediate, c.layers, trimmed),
        "down_proj": linear(c.hidden * c.intermediate, c.layers, trimmed),
        "embed_tokens" if c.tied else "lm_head": linear(c.hidden * c.vocab, 1, sequences),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--threads", type=int, default=len(allowed_cpus()))
    parser.add_argument("--quantization", choices=get_args(Quantization), default="none")
    parser.add_argument("--kv-cache-dtype", choices=get_args(KvType), default="bfloat16")
    parser.add_argument("--steps", nargs="+", default=STEPS, metavar="SEQUENCES,NEW,BEFORE")
    options = parser.parse_args()
    steps = [tuple(map(int, step.split(","))) for step in options.steps]

    peaks = Peaks(options.threads)
    folder = find_folder(options.model)
    config = replace(read_config(folder), kv_type=options.kv_cache_dtype)
    weight_bytes = measure_weights(folder, config, options.quantization).bytes_per_value
    pages = max(sequences * pages_for(before + new) for sequences, new, before in steps)
    memory = mmap.mmap(-1, pages * page_layout(config).page_bytes)
    for _ in range(pages):
        memory.write(b"\x80\x3c" * (page_layout(config).page_bytes // 2))
    backend = load_native(
        folder,
        read_fingerprint(folder, config, options.quantization),
        memoryview(memory),
        Placement(options.threads),
        default_cache_dir(),
    )
    print(f"{backend.isa} on {options.threads} thread(s); peak {peaks.flops / 1e9:.0f} GFLOP/s")

    for sequences, new, before in steps:
        size, draw = pages_for(before + new), SampleRequest(Sampling(1, config.vocab), 0)
        chunks = [
            Chunk(list(range(i, i + new)), before, list(range(i * size, (i + 1) * size)), draw)
            for i in range(sequences)
        ]
        runs: list[dict[str, float]] = []
        bandwidths: list[float] = []
        while len(runs) < 3 or (len(runs) < 30 and sum(run["whole step"] for run in runs) < 3):
            bandwidths.append(peaks.bandwidth())
            earlier, start = backend.seconds(), time.perf_counter()
            backend.submit(make_batch(chunks, config)).result()
            runs.append({"whole step": time.perf_counter() - start})
            runs[-1] |= {name: total - earlier[name] for name, total in backend.seconds().items()}

        needs = work(config, weight_bytes, sequences, new, before)
        needs["whole step"] = tuple(map(sum, zip(*needs.values(), strict=True)))
        print(f"\n{f'{sequences} x {new} after {before}':24}      ms  bandwidth  arithmetic")
        bandwidth = statistics.median(bandwidths)
        for name, (read, computed) in needs.items():
            seconds = statistics.median(run[name] for run in runs)
            shares = f"{read / seconds / bandwidth:11.0%}{computed / seconds / peaks.flops:12.0%}"
            print(f"  {name:22}{1000 * seconds:8.2f}{shares}")
        print(f"  {bandwidth / 1e9:.1f} GB/s was measured between the steps")


if __name__ == "__main__":
    main()

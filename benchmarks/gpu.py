"""Times whole steps of the torch back end, on an 8B-shaped Llama with random weights.

Prints decode as a share of memory bandwidth, and prefill as a share of the bf16 peak. Both are
measured on the spot unless given, and a measured one is below the data sheet's. Nothing is
downloaded, and the model takes about 22 GB of the GPU.
"""

import argparse
import json
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path

import torch
from msgspec.structs import replace

from baton.backends.batch import Chunk, SampleRequest, make_batch
from baton.backends.torch.backend import TorchBackend
from baton.backends.torch.ops import TorchOps
from baton.backends.torch.rank import Rank
from baton.models import rotary
from baton.models.config import forward_of, read_config
from baton.protocol.model import PAGE_TOKENS, Fingerprint, ModelConfig
from baton.protocol.pages import pages_for
from baton.protocol.sequence import Sampling
from baton.protocol.workers import Limits, Placement, WorkerSpec

FIELDS = "vocab_size hidden_size intermediate_size num_hidden_layers num_attention_heads"
SIZES = {"8b": (128256, 4096, 14336, 32, 32), "tiny": (512, 64, 112, 2, 4)}
# A step is (sequences, new tokens of each, tokens before them).
STEPS = {
    "8b": [(1, 1, 512), (1, 1, 16384), (32, 1, 1024), (1, 2048, 0), (1, 2048, 6144)],
    "tiny": [(1, 1, 40), (3, 1, 8), (1, 32, 40)],
}
DECODE_TARGET, PREFILL_TARGET = 0.8, 0.5


class RandomWeights:
    """Stands in for a checkpoint."""

    def require(self, shapes: Mapping[str, tuple[int, ...]]) -> None:
        self._shapes = shapes

    def read(self, name: str, rank: Rank, *_: object) -> torch.Tensor:
        shape = self._shapes[name]
        weight = torch.empty(shape, dtype=rank.dtype, device=rank.device)
        return weight.normal_(float(len(shape) == 1), shape[-1] ** -0.5)


def llama_config(size: str) -> ModelConfig:
    fields = dict(zip(FIELDS.split(), SIZES[size], strict=True))
    fields |= {"model_type": "llama", "architectures": ["LlamaForCausalLM"]}
    fields |= {"num_key_value_heads": fields["num_attention_heads"] // 4}
    fields |= {"max_position_embeddings": 32768, "tie_word_embeddings": False}
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(fields))
        return read_config(Path(folder))


def load(config: ModelConfig, platform: str, steps: list[tuple[int, int, int]]) -> TorchBackend:
    pages = max(count * pages_for(before + new) for count, new, before in steps)
    limits = Limits(pages, max(new for _, new, _ in steps), max(count for count, _, _ in steps))
    placement = Placement(torch.get_num_threads(), platform=platform)
    spec = WorkerSpec("", "both", "", "", (), "", None, limits, placement, exact_pages=True)
    spec = replace(spec, gpu_memory_utilization=1.0)  # or a GPU of 24 GB would be refused
    frequencies = rotary.frequencies(config.rope, config.head_dim)
    forward = forward_of(config)
    build = partial(
        TorchOps, config, forward, frequencies, RandomWeights(), read=RandomWeights.read
    )
    return TorchBackend(Fingerprint("", config, "none", "", ""), build, spec)


def seconds(work: Callable[[], object], rounds: int) -> float:
    """The median, once it is warm. `work` waits for the device."""
    times = []
    for _ in range(3 + rounds):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return statistics.median(times[3:])


def measure_peaks(device: str, side: int, rounds: int) -> tuple[float, float]:
    """Bytes a second of a long read, and operations a second of a large product."""
    dtype = torch.bfloat16 if device == "cuda" else torch.float32
    data, matrix = torch.ones(16 * side * side, device=device), torch.randn(side, side).to(device)
    matrix = matrix.to(dtype)
    reading = seconds(lambda: data.sum().item(), rounds)
    multiplying = seconds(lambda: [matrix @ matrix.T for _ in range(4)][-1][0, 0].item(), rounds)
    return data.nbytes / reading, 4 * 2 * side**3 / multiplying


def time_step(backend: TorchBackend, step: tuple[int, int, int], budget: int, rounds: int) -> float:
    """The tokens before it are computed first, since a GPU's speed depends on its data."""
    config = backend.fingerprint.config
    (count, new, before), vocab = step, config.vocab
    each, chunks = pages_for(before + new), []
    for number in range(count):
        tokens = torch.randint(vocab, (before + new,)).tolist()
        pages = list(range(number * each, (number + 1) * each))
        for start in range(0, before, budget):
            stop = min(start + budget, before)
            chunk = Chunk(tokens[start:stop], start, pages[: pages_for(stop)])
            backend.submit(make_batch([chunk], config)).result()
        draw = SampleRequest(Sampling(1, vocab), len(tokens))
        chunks.append(Chunk(tokens[before:], before, pages, draw))
    return seconds(lambda: backend.submit(make_batch(chunks, config)).result(), rounds)


def work_of(config: ModelConfig, count: int, new: int, before: int, size: int) -> tuple[int, int]:
    """The bytes that a step must read, with weights of that size, and its operations."""
    width = config.heads * config.head_dim
    qkv = config.hidden * (width + 2 * config.kv_heads * config.head_dim)
    rest, head = config.hidden * (width + 3 * config.intermediate), config.hidden * config.vocab
    kv = count * (before + new) * config.page_bytes // PAGE_TOKENS
    # After the last layer's attention, only a sequence's last row goes on.
    products = new * (config.layers * (qkv + rest) - rest) + rest + head
    attention = config.layers * width * new * (2 * before + new + 1)
    return size * (config.layers * (qkv + rest) + head) + kv, 2 * count * (products + attention)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", choices=SIZES, default="8b")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--rounds", type=int, default=20)
    parser.add_argument("--bandwidth", type=float, help="the data sheet's, in GB/s")
    parser.add_argument("--peak", type=float, help="the data sheet's for dense bf16, in TFLOP/s")
    given = parser.parse_args()
    is_gpu = given.device == "cuda"
    if is_gpu and not torch.cuda.is_available():
        sys.exit(f"torch {torch.__version__} sees no GPU")
    bandwidth, peak = measure_peaks(given.device, 8192 if given.size == "8b" else 256, given.rounds)
    bandwidth = given.bandwidth * 1e9 if given.bandwidth else bandwidth
    peak = given.peak * 1e12 if given.peak else peak
    print(
        f"{torch.cuda.get_device_name() if is_gpu else 'CPU'}, torch {torch.__version__}: "
        f"{bandwidth / 1e9:.0f} GB/s ({'given' if given.bandwidth else 'measured'}), "
        f"{peak / 1e12:.1f} TFLOP/s ({'given' if given.peak else 'measured'})\n\n"
        "| sequences | new tokens | before | ms | tokens/s | share | target |\n" + "|---" * 7 + "|"
    )
    config, steps = llama_config(given.size), STEPS[given.size]
    backend, budget = load(config, given.device, steps), max(new for _, new, _ in steps)
    for count, new, before in steps:
        took = time_step(backend, (count, new, before), budget, given.rounds)
        read, operations = work_of(config, count, new, before, 2 if is_gpu else 4)
        if new == 1:
            share = f"{read / took / bandwidth:.0%} of bandwidth | {DECODE_TARGET:.0%}"
        else:
            share = f"{operations / took / peak:.0%} of peak | {PREFILL_TARGET:.0%}"
        speed = f"{took * 1e3:.2f} | {count * new / took:.0f}"
        print(f"| {count} | {new} | {before} | {speed} | {share} |", flush=True)


if __name__ == "__main__":
    main()

"""Times steps of the torch back end with Baton's kernels, and with cuBLAS and torch's attention.

gpu.py runs this in a process of its own, and reads the JSON on its last line. The baseline differs
only in its products and its attention. It keeps Baton's fused norms, rotary positions, sampler and
CUDA graphs, so it is not slowed by plain torch. Its attention is torch's FlashAttention, which has
no page table, so each sequence's KV is kept in one piece for it.
"""

import argparse
import copy
import gc
import json
import statistics
import time
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl
from gpu_model import SHORT_PROMPT, SIZES
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from baton.backends.batch import Batch, Chunk, LogprobsRequest, SampleRequest, make_batch
from baton.backends.torch import reference
from baton.backends.torch.backend import TorchBackend
from baton.backends.torch.network import Network
from baton.backends.torch.rank import Rank
from baton.backends.torch.step import Step
from baton.models.config import read_config
from baton.protocol.model import PAGE_TOKENS, Fingerprint
from baton.protocol.pages import pages_for
from baton.protocol.sequence import Sampling
from baton.protocol.workers import Limits, Placement, WorkerSpec
from baton.worker.load import network_builder

_COLUMNS = 1024
_SCORED_ROWS = 32


class Shape(NamedTuple):
    """Of a step. Its sequences are all alike, and fill the pages one after another."""

    sequences: int
    rows: int  # of each sequence: one, or all of its tokens
    length: int

    @property
    def pages_each(self) -> int:
        return pages_for(self.length)


class Baseline:
    """Stands in for `Rank.kernels`. What it does not define is Baton's."""

    PARTS = 1
    linear = staticmethod(reference.linear)

    def __init__(self) -> None:
        self.own: Any = None
        self.shape: Shape | None = None  # of the timed step; other steps use Baton's attention
        self.attentions = 0

    def __getattr__(self, name: str) -> Any:
        return getattr(self.own, name)

    def partial_products(self, x: Tensor, weight: Tensor, bias: None, parts: int) -> Tensor:
        return functional.linear(x, weight)[None]

    def add_linear(self, total: Tensor, x: Tensor, weight: Tensor, bias: None, parts: int) -> None:
        total.addmm_(x, weight.T)

    def glu(self, x: Tensor, gate_up: Tensor, *options: Any) -> Tensor:
        assert options == ("silu", None, None)
        if self.own is reference:
            return reference.glu(x, gate_up)
        both, width = functional.linear(x, gate_up), len(gate_up) // 2
        out = x.new_empty((len(x), width))
        _silu_mul[len(x), triton.cdiv(width, _COLUMNS)](both, out, width, _COLUMNS)
        return out

    def rotate_and_store(self, qkv: Tensor, keys: Tensor, values: Tensor, *rest: Any) -> Tensor:
        return self.own.rotate_and_store(qkv, _by_token(keys), _by_token(values), *rest)

    def attend(
        self,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        step: Step,
        scale: float,
        window: int,
        *options: Any,
    ) -> Tensor:
        assert options == (0.0, None, 0)
        if not (shape := self.shape):
            return self.own.attend(queries, _by_token(keys), _by_token(values), step, scale, window)
        self.attentions += 1

        def dense(pages: Tensor) -> Tensor:
            used = pages[: shape.sequences * shape.pages_each]
            tokens = used.view(shape.sequences, -1, pages.shape[1], pages.shape[3])
            return tokens[:, : shape.length].transpose(1, 2).to(queries.dtype)

        with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
            attended = functional.scaled_dot_product_attention(
                queries.unflatten(0, (shape.sequences, shape.rows)).transpose(1, 2),
                dense(keys),
                dense(values),
                is_causal=shape.rows > 1,
                scale=scale,
                enable_gqa=True,
            )
        return attended.transpose(1, 2).flatten(0, 1).contiguous()


def _by_token(pages: Tensor) -> Tensor:
    """The same shape, with a token's heads together. Neighbouring pages then form one array."""
    count, heads, _, dim = pages.shape
    return pages.view(count, PAGE_TOKENS, heads, dim).transpose(1, 2)


@triton.jit
def _silu_mul(both, out, WIDTH: tl.constexpr, TILE: tl.constexpr):
    row, columns = tl.program_id(0), tl.program_id(1) * TILE + tl.arange(0, TILE)
    gate = tl.load(both + 2 * row * WIDTH + columns, columns < WIDTH, 0.0).to(tl.float32)
    up = tl.load(both + (2 * row + 1) * WIDTH + columns, columns < WIDTH, 0.0).to(tl.float32)
    tl.store(out + row * WIDTH + columns, gate / (1 + tl.exp(-gate)) * up, columns < WIDTH)


def load(folder: Path, shapes: list[Shape], baseline: Baseline | None) -> TorchBackend:
    config = read_config(folder)

    def build(rank: Rank) -> Network:
        if baseline:
            rank = copy.copy(rank)
            baseline.own, rank.kernels = rank.kernels, baseline
        return network_builder(folder, config)(rank)

    limits = Limits(
        max(shape.sequences * shape.pages_each for shape in shapes),
        max(shape.length for shape in shapes),
        max(shape.sequences for shape in shapes),
    )
    platform = "cuda" if torch.cuda.is_available() else "cpu"
    placement = Placement(torch.get_num_threads(), platform=platform)
    spec = WorkerSpec("", "both", "", "", (), "", None, limits, placement, exact_pages=True)
    return TorchBackend(Fingerprint("", config, "none", "", ""), build, spec)


def prepare(backend: TorchBackend, shape: Shape) -> tuple[Batch, Batch]:
    """Computes the KV before the step. Gives the step, and a copy that scores some tokens."""
    config, before = backend.fingerprint.config, shape.length - shape.rows
    random, sampled, scored = np.random.default_rng(0), [], []
    for number in range(shape.sequences):
        tokens = random.integers(config.vocab, size=shape.length).tolist()
        pages = [number * shape.pages_each + page for page in range(shape.pages_each)]
        if before:
            context = Chunk(tokens[:before], 0, pages[: pages_for(before)])
            backend.submit(make_batch([context], config)).result()
        greedy = SampleRequest(Sampling(1, config.vocab, 0.0), shape.length)
        score = LogprobsRequest(tokens[-min(shape.rows, _SCORED_ROWS) :], 0, config.vocab)
        sampled.append(Chunk(tokens[before:], before, pages, greedy))
        scored.append(Chunk(tokens[before:], before, pages, logprobs=score))
    return make_batch(sampled, config), make_batch(scored, config)


def measure(
    folder: Path, shapes: list[Shape], rounds: int, baseline: Baseline | None
) -> list[tuple[float, list[float]]]:
    """For each shape, the step's median seconds and some of its logprobs."""
    backend, results = load(folder, shapes, baseline), []
    for shape in shapes:
        step, scoring = prepare(backend, shape)
        if baseline:
            baseline.shape, baseline.attentions = shape, 0
        outputs = backend.submit(scoring).result()  # a decode step is captured now
        calls, times = baseline.attentions if baseline else 0, []
        for _ in range(1 + rounds):
            start = time.perf_counter()
            backend.submit(step).result()
            times.append(time.perf_counter() - start)
        if baseline:
            if not calls:
                raise RuntimeError("the baseline ran a graph that has Baton's attention")
            if backend.isa == "cuda" and shape.rows == 1 and baseline.attentions > calls:
                raise RuntimeError("the baseline's decode step did not run as a CUDA graph")
            baseline.shape = None
        logprobs = [each.chosen for output in outputs for each in output.prompt_logprobs]
        results.append((statistics.median(times[1:]), logprobs))
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--size", choices=SIZES, default="8b")
    parser.add_argument("--rounds", type=int, default=20)
    given = parser.parse_args()
    size = SIZES[given.size]
    shapes = [
        Shape(1, 1, SHORT_PROMPT + size.answer // 2),
        Shape(size.streams, 1, size.context + 1),
        Shape(1, size.prompt, size.prompt),
    ]
    own = measure(given.folder, shapes, given.rounds, None)
    gc.collect()  # the GPU may not hold the model twice
    torch.cuda.empty_cache()
    other = measure(given.folder, shapes, given.rounds, Baseline())
    rows = [
        {"own": ours, "baseline": theirs, "difference": np.abs(np.subtract(a, b)).mean()}
        for (ours, a), (theirs, b) in zip(own, other, strict=True)
    ]
    print(json.dumps(rows))


if __name__ == "__main__":
    main()

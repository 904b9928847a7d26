"""One rank's model and KV cache, and the commands that rank 0 broadcasts to every rank."""

from functools import partial

import torch
from msgspec import Struct
from torch import Tensor

from baton.backends.batch import ModelInput
from baton.backends.torch.graphs import DecodeGraphs, is_decode
from baton.backends.torch.kv_cache import KVCache
from baton.backends.torch.memory import pages_that_fit
from baton.backends.torch.network import Network
from baton.backends.torch.rank import Rank
from baton.backends.torch.step import to_device
from baton.protocol.model import ModelConfig
from baton.protocol.workers import WorkerSpec


class _RankCommand(Struct, frozen=True, tag=True, array_like=True):
    pass


class Compute(_RankCommand, frozen=True):
    inputs: ModelInput
    is_head: bool = False  # it is a step of the multi-token head


class ReadPages(_RankCommand, frozen=True):
    pages: list[int]


class WritePages(_RankCommand, frozen=True):
    pages: list[int]


class Measure(_RankCommand, frozen=True):
    """Asks how many pages would fit on every rank, beside the peak memory of the steps so far."""


class AllocateCache(_RankCommand, frozen=True):
    pages: int


class SetThreads(_RankCommand, frozen=True):
    """The threads of rank 0's node, which the ranks there share."""

    threads: int


RankCommand = Compute | ReadPages | WritePages | Measure | AllocateCache | SetThreads


class ModelRunner:
    def __init__(self, config: ModelConfig, rank: Rank, network: Network) -> None:
        self.rank, self.network = rank, network
        self._config = config
        self.kv_cache = KVCache(config, rank, 0)
        self._graphs: DecodeGraphs | None = None
        self.sampled: Tensor | None = None  # on rank 0, a token for each row of the last logits

    @torch.inference_mode()
    def compute(self, inputs: ModelInput) -> tuple[Tensor, Tensor]:
        """Starts a step, and gives its pooled rows and its logits. A GPU fills them in later."""
        self.kv_cache.prepare(inputs)
        graphs = self._graphs if is_decode(inputs) else None
        step = graphs.load(inputs) if graphs else to_device(inputs, self._config, self.rank.device)
        if min(inputs.tokens) < 0:
            self._fill_in_sampled(step.tokens)
        return graphs.run(step) if graphs else self.network.forward(step, self.kv_cache)

    def allocate(self, pages: int) -> None:
        del self.kv_cache
        self._graphs, device = None, self.rank.device
        if device.type == "cuda":
            torch.cuda.synchronize()
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats()
        self.kv_cache = KVCache(self._config, self.rank, pages)
        if self.network.is_capturable:
            forward = partial(self.network.forward, cache=self.kv_cache)
            self._graphs = DecodeGraphs(forward, self._config, device)

    def measure(self, spec: WorkerSpec) -> int:
        return pages_that_fit(spec, self.rank, self.kv_cache)

    def _fill_in_sampled(self, tokens: Tensor) -> None:
        """Replaces each token -1 - r with what was sampled from row r of the last step."""
        if self.sampled is not None:
            tokens.copy_(tokens.where(tokens >= 0, self.sampled[(-1 - tokens).clamp(min=0)]))
        self.rank.broadcast(tokens)

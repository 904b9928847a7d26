"""One rank's model and KV cache, and the commands that rank 0 broadcasts to every rank."""

import torch
from msgspec import Struct
from torch import Tensor

from baton.backends.batch import ModelInput
from baton.backends.torch.kv_cache import KVCache
from baton.backends.torch.memory import pages_that_fit
from baton.backends.torch.rank import Network, Rank
from baton.backends.torch.step import to_device
from baton.protocol.model import ModelConfig
from baton.protocol.workers import WorkerSpec


class _RankCommand(Struct, frozen=True, tag=True, array_like=True):
    pass


class Compute(_RankCommand, frozen=True):
    inputs: ModelInput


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
        self.rank = rank
        self._config = config
        self._network = network
        self.kv_cache = KVCache(config, rank, 0)

    @torch.inference_mode()
    def compute(self, inputs: ModelInput) -> tuple[Tensor, Tensor]:
        for source, target in inputs.copies:
            self.kv_cache.copy(source, target)
        return self._network.forward(to_device(inputs, self.rank.device), self.kv_cache.kv)

    def allocate(self, pages: int) -> None:
        del self.kv_cache
        if self.rank.device.type == "cuda":
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats()
        self.kv_cache = KVCache(self._config, self.rank, pages)

    def measure(self, spec: WorkerSpec) -> int:
        return pages_that_fit(spec, self._config, self.rank, self.kv_cache.kv.nbytes)

"""One rank's model and KV cache, and the commands that rank 0 broadcasts to every rank."""

import torch
from msgspec import Struct
from torch import Tensor, distributed

from baton.backends.batch import ModelInput
from baton.backends.torch.kv_cache import KVCache, shard_bytes
from baton.backends.torch.rank import Network, Rank
from baton.backends.torch.step import to_device
from baton.protocol.model import ModelConfig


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

    utilization: float
    spare_bytes: int


class AllocateCache(_RankCommand, frozen=True):
    pages: int


class SetThreads(_RankCommand, frozen=True):
    """The threads of rank 0's node, which the ranks there share."""

    threads: int


RankCommand = Compute | ReadPages | WritePages | Measure | AllocateCache | SetThreads


def room_for_kv(total: int, free: int, reserved: int, peak: int, utilization: float) -> int:
    """In bytes. torch holds `reserved` of a device now, and has held `peak`.

    What is neither free nor torch's is the context, NCCL's buffers, or another program's.
    """
    return int(total * utilization) - (total - free - reserved) - peak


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

    def measure(self, command: Measure) -> int:
        """The pages that fit on the fullest GPU."""
        free, total = torch.cuda.mem_get_info()
        reserved, peak = torch.cuda.memory_reserved(), torch.cuda.max_memory_reserved()
        room = room_for_kv(
            total, free, reserved, peak - self.kv_cache.kv.nbytes, command.utilization
        )
        pages = (room - command.spare_bytes) // shard_bytes(self._config, self.rank)
        least = torch.tensor([pages], device=self.rank.device)
        if self.rank.group:
            options = distributed.AllreduceOptions()
            options.reduceOp = distributed.ReduceOp.MIN
            self.rank.group.allreduce([least], options).wait()
        return int(least)

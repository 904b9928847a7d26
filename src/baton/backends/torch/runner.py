"""What every rank of a slice does, on the first rank's orders. All obey the same, in order."""

import torch
from msgspec import Struct
from torch import Tensor, distributed

from baton.backends.torch.kv_cache import KVCache, shard_bytes
from baton.backends.torch.rank import Network, Rank
from baton.backends.torch.step import Piece, lay_out
from baton.protocol.model import PAGE_TOKENS, ModelConfig


class _RankCommand(Struct, frozen=True, tag=True, array_like=True):
    pass


class Compute(_RankCommand, frozen=True):
    pieces: list[Piece]


class ReadPages(_RankCommand, frozen=True):
    pages: list[int]


class WritePages(_RankCommand, frozen=True):
    pages: list[int]


class Measure(_RankCommand, frozen=True):
    """How many pages would fit on every rank, beside all that the steps so far have needed?"""

    utilization: float
    spare_bytes: int


class AllocateCache(_RankCommand, frozen=True):
    pages: int


class SetThreads(_RankCommand, frozen=True):
    """The threads of the first rank's node, for its ranks to share."""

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
        self.pool = KVCache(config, rank, 0)

    @torch.inference_mode()
    def compute(self, pieces: list[Piece]) -> tuple[Tensor, Tensor]:
        for piece in pieces:
            if piece.copy_from is not None:
                self.pool.copy(piece.copy_from, piece.pages[piece.position // PAGE_TOKENS])
        return self._network.forward(lay_out(pieces, self.rank.device), self.pool.kv)

    def allot(self, pages: int) -> None:
        del self.pool
        if self.rank.device.type == "cuda":
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats()
        self.pool = KVCache(self._config, self.rank, pages)

    def measure(self, command: Measure) -> int:
        """Only on GPUs."""
        free, total = torch.cuda.mem_get_info()
        reserved, peak = torch.cuda.memory_reserved(), torch.cuda.max_memory_reserved()
        room = room_for_kv(total, free, reserved, peak - self.pool.kv.nbytes, command.utilization)
        pages = (room - command.spare_bytes) // shard_bytes(self._config, self.rank)
        least = torch.tensor([pages], device=self.rank.device)
        if self.rank.group:
            options = distributed.AllreduceOptions()
            options.reduceOp = distributed.ReduceOp.MIN
            self.rank.group.allreduce([least], options).wait()
        return int(least)

"""One rank's model and KV cache, and the commands that rank 0 broadcasts to every rank."""

import contextlib
from functools import partial

import torch
from msgspec import Struct
from torch import Tensor

from baton.backends.batch import ModelInput
from baton.backends.torch.adapters import Adapters, SentLora
from baton.backends.torch.graphs import DecodeGraphs, is_decode
from baton.backends.torch.kv_cache import KVCache
from baton.backends.torch.memory import pages_that_fit, room_for_adapters
from baton.backends.torch.network import Network
from baton.backends.torch.ops import TorchOps
from baton.backends.torch.rank import Rank
from baton.backends.torch.step import to_device
from baton.errors import SetupError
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


class LoadAdapter(_RankCommand, frozen=True):
    slot: int
    loras: dict[str, SentLora]


class SetThreads(_RankCommand, frozen=True):
    """The threads of rank 0's node, which the ranks there share."""

    threads: int


RankCommand = Compute | ReadPages | WritePages | Measure | AllocateCache | LoadAdapter | SetThreads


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
        if self.network.is_capturable and self._config.causal:
            forward = partial(self.network.forward, cache=self.kv_cache)
            self._graphs = DecodeGraphs(forward, self._config, device)

    def measure(self, spec: WorkerSpec) -> int:
        return pages_that_fit(spec, self.rank, self.kv_cache)

    @property
    def adapters(self) -> Adapters:
        if not (isinstance(self.network, TorchOps) and self._config.causal):
            raise SetupError("adapters need a causal model of one of Baton's own architectures")
        return self.network.adapters

    @torch.inference_mode()
    def load_adapter(self, command: LoadAdapter, spec: WorkerSpec) -> bool:
        """Returns false, with the slot as it was, if any rank has no room for the adapter."""
        adapters, room, pairs = self.adapters, room_for_adapters(spec, self.rank), None
        step_bytes = (spec.limits.step_tokens + spec.limits.decode_rows) * adapters.row_bytes()
        if room is None or adapters.bytes_with(command.slot, command.loras) + step_bytes <= room:
            with contextlib.suppress(torch.OutOfMemoryError):  # other programs have that room
                pairs = adapters.upload(command.loras)
        if not self.rank.least(int(pairs is not None)) or pairs is None:
            return False
        extent = adapters.extent
        adapters.put(command.slot, pairs)
        if self._graphs and adapters.extent != extent:
            self._graphs.forget_adapters()
        return True

    def _fill_in_sampled(self, tokens: Tensor) -> None:
        """Replaces each token -1 - r with what was sampled from row r of the last step."""
        if self.sampled is not None:
            tokens.copy_(tokens.where(tokens >= 0, self.sampled[(-1 - tokens).clamp(min=0)]))
        self.rank.broadcast(tokens)

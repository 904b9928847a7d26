"""Runs a step's chunks with torch, on one device or on a slice of several."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import torch
from torch import Tensor

from baton.backends.batch import Chunk, LogprobsRequest, Masks, SampleRequest, StepOutput
from baton.backends.outputs import conclude
from baton.backends.sharding import share
from baton.backends.torch import tp_group
from baton.backends.torch.rank import Network, Rank
from baton.backends.torch.runner import (
    AllocateCache,
    Compute,
    Measure,
    ModelRunner,
    RankCommand,
    ReadPages,
    SetThreads,
    WritePages,
)
from baton.backends.torch.sampling import sample
from baton.backends.torch.step import cut
from baton.errors import SetupError
from baton.protocol.model import PAGE_TOKENS, Fingerprint, ModelConfig
from baton.protocol.pages import pages_for
from baton.protocol.sequence import Sampling
from baton.protocol.workers import Placement, WorkerSpec

Build = Callable[[Rank], Network]
# Of each GPU, for pages on their way in or out, and for the allocator's waste.
_SPARE_BYTES = 3 << 29
_TOWER_BYTES = 1 << 30  # for the activations of one tile
_MAX_HEAD_DIM = 256  # wider tiles of attention do not fit a GPU's shared memory


class TorchBackend:
    name = "torch"

    def __init__(self, fingerprint: Fingerprint, build: Build, spec: WorkerSpec) -> None:
        self.fingerprint = fingerprint
        self._config, self._spec = fingerprint.config, spec
        self._group = tp_group.TPGroup(spec)
        self._rank = self._group.rank
        self.device = self._rank.device
        self.isa = self.device.type
        self.arithmetic = f"torch-{self.isa}"
        if self.isa == "cuda" and (dim := self._config.head_dim) > _MAX_HEAD_DIM:
            raise SetupError(f"head_dim is {dim}; on a GPU the limit is {_MAX_HEAD_DIM}")
        self.arrange(spec.placement)
        with _fitting(spec):
            self._runner = ModelRunner(self._config, self._rank, build(self._rank))
            self.pages = self._size_pool()
            self._allot(self.pages)

    def run(self, chunks: Sequence[Chunk], masks: Masks = dict) -> list[StepOutput]:
        command = Compute([cut(chunk, self._config) for chunk in chunks])
        # Each thread starts with the count that was set last, which may be a tower's.
        if torch.get_num_threads() != self._threads:
            torch.set_num_threads(self._threads)
        with self._on_device():
            with self._group.broadcast(command):
                hidden, logits = self._runner.compute(command.pieces)
            if self.device.type == "cuda":
                # Pages may be lent once this returns, and the masks have had the step's time.
                torch.cuda.current_stream().synchronize()
            states = hidden.float().cpu().numpy()
            return conclude(partial(sample, logits), chunks, states, masks())

    def read_pages(self, pages: list[int]) -> Tensor:
        """uint8 [pages, page_bytes] on `device`, by the current stream. Any thread may ask."""
        with self._group.broadcast(ReadPages(pages)):
            return self._runner.pool.read_pages(pages)

    def write_pages(self, pages: list[int], data: Tensor) -> None:
        """The reverse. The caller waits for its stream before it counts the pages as there."""
        with self._group.broadcast(WritePages(pages)):
            self._runner.pool.write_pages(pages, data)

    def arrange(self, placement: Placement) -> None:
        with self._group.broadcast(SetThreads(placement.threads)):
            _take_threads(placement.threads, self._spec)
        self._threads = torch.get_num_threads()

    def progress(self) -> int:
        return self._rank.beats

    def rest(self) -> None:
        """It lends no cores."""

    def own_share(self) -> float:
        return 1.0

    def _on_device(self) -> contextlib.AbstractContextManager[object]:
        """Each thread has its own current device."""
        is_gpu = self.device.type == "cuda"
        return torch.cuda.device(self.device) if is_gpu else contextlib.nullcontext()

    def _allot(self, pages: int) -> None:
        with self._group.broadcast(AllocateCache(pages)):
            self._runner.allot(pages)

    def _size_pool(self) -> int:
        """Trial steps load the weights, compile the kernels, and show what a step needs at most."""
        spec, most = self._spec, self._spec.limits.pages
        self._allot(2)
        self.run(_trial(self._config, 2, 1))
        if self.device.type != "cuda":
            return most
        tokens = min(spec.limits.step_tokens, self._config.max_positions)
        seats = spec.limits.max_num_seqs
        self._allot(pages_for(tokens) + seats)
        # A smaller batch may need more: for those, transformers copies each token's experts.
        smaller = [(0, seats >> n) for n in range(1, seats.bit_length())]
        for prompt, streams in [(tokens, 0), (2, seats), *smaller]:
            self.run(_trial(self._config, prompt, streams))
        spare = _SPARE_BYTES + _TOWER_BYTES * bool(spec.limits.embedding_blocks)
        with self._group.broadcast(command := Measure(spec.gpu_memory_utilization, spare)):
            fitting = self._runner.measure(command)
        if fitting < (most if spec.exact_pages else 2):
            raise SetupError(
                f"there is room for {max(0, fitting) * PAGE_TOKENS} tokens of KV at "
                f"--gpu-memory-utilization {spec.gpu_memory_utilization}; raise that, use a larger "
                f"slice, or lower --step-tokens{' or --kv-tokens' * spec.exact_pages}"
            )
        return min(most, fitting)


def follow(config: ModelConfig, build: Build, spec: WorkerSpec) -> None:
    """Any rank but the first, until that ends."""
    rank, commands = tp_group.join(spec)
    with _fitting(spec):
        _obey(ModelRunner(config, rank, build(rank)), commands, spec)


@contextlib.contextmanager
def _fitting(spec: WorkerSpec) -> Iterator[None]:
    """Any rank may be the first to run out."""
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise SetupError(
            f"the model does not fit a slice of {spec.ranks}; use a larger slice, or lower "
            f"--step-tokens. torch says: {str(error).partition('. If ')[0]}"
        ) from error


def _obey(shard: ModelRunner, commands: Iterator[RankCommand], spec: WorkerSpec) -> None:
    for command in commands:
        match command:
            case Compute():
                shard.compute(command.pieces)
            case ReadPages():
                shard.pool.read_pages(command.pages)
            case WritePages():
                shard.pool.write_pages(command.pages, None)
            case Measure():
                shard.measure(command)
            case AllocateCache():
                shard.allot(command.pages)
            case SetThreads() if spec.part and spec.part.first:  # another node's cores are its own
                _take_threads(spec.placement.threads, spec)
            case SetThreads():
                _take_threads(command.threads, spec)


def _take_threads(threads: int, spec: WorkerSpec) -> None:
    first, count = (spec.part.first, spec.part.count) if spec.part else (0, 1)
    torch.set_num_threads(max(1, len(share(threads, spec.rank - first, count))))


def _trial(config: ModelConfig, prompt: int, streams: int) -> list[Chunk]:
    """A prompt and some streams, with all that they could ask of sampling."""
    sampling = Sampling(1, config.vocab, 1.0, top_p=0.9, logprobs=1, repetition_penalty=1.1)
    draw = SampleRequest(sampling, [0], 1) if config.generates else None
    score = LogprobsRequest([0] * prompt, 1, config.vocab) if config.generates else None
    pages = list(range(pages_for(prompt)))
    chunks = [Chunk([0], 0, [len(pages) + n], draw) for n in range(streams)]
    return [*chunks, *[Chunk([0] * prompt, 0, pages, score=score)] * bool(prompt)]

"""The torch back end: runs a batch on one device, or on a slice of several."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from baton.backends.batch import Batch
from baton.backends.drafting import CONTEXT_TOKENS, MOST_SEQUENCES, draft_pages
from baton.backends.ops import Lora
from baton.backends.outputs import PendingStep, Sampled, SamplerInput
from baton.backends.sharding import share
from baton.backends.torch import tp_group
from baton.backends.torch.adapters import SentLora
from baton.backends.torch.memory import pool_size
from baton.backends.torch.network import Network
from baton.backends.torch.ops import TorchOps
from baton.backends.torch.rank import Rank
from baton.backends.torch.runner import (
    AllocateCache,
    Compute,
    LoadAdapter,
    Measure,
    ModelRunner,
    RankCommand,
    ReadPages,
    SetThreads,
    WritePages,
)
from baton.backends.torch.sampling import sample
from baton.backends.torch.warmup import trial_batch, trial_batches, trial_pages
from baton.errors import SetupError
from baton.protocol.model import Fingerprint, ModelConfig
from baton.protocol.page_layout import page_layout
from baton.protocol.workers import Limits, Placement, WorkerSpec

Build = Callable[[Rank], Network]
_MAX_HEAD_DIM = 512  # wider tiles of attention do not fit a GPU's shared memory
_STATE_ROWS = 1024  # more than the rows of logits of any step that a head drafts after


class Draft(NamedTuple):
    """A network that drafts for the model."""

    config: ModelConfig
    build: Build
    is_head: bool = False  # every rank then runs its part, with the model's own output layer

    def load(self, target: ModelRunner) -> ModelRunner:
        rank = target.rank if self.is_head else Rank(target.rank.device)
        runner = ModelRunner(self.config, rank, network := self.build(rank))
        if self.is_head:
            assert isinstance(network, TorchOps)
            assert isinstance(target.network, TorchOps)
            network.become_head_of(target.network, _STATE_ROWS)
        runner.allocate(draft_pages(self.config))
        return runner


class TorchBackend:
    name = "torch"

    def __init__(
        self, fingerprint: Fingerprint, build: Build, spec: WorkerSpec, draft: Draft | None = None
    ) -> None:
        self.fingerprint = fingerprint
        self._config, self._spec = fingerprint.config, spec
        self._group = tp_group.TPGroup(spec)
        self._rank = self._group.rank
        self.device = self._rank.device
        self.isa = self.device.type
        self.overlaps = self._rank.uses_triton
        dim = max((g.head_dim for g in self._config.attention), default=self._config.head_dim)
        if self.isa == "cuda" and dim > _MAX_HEAD_DIM:
            raise SetupError(f"head_dim is {dim}; on a GPU the limit is {_MAX_HEAD_DIM}")
        self.arrange(spec.placement)
        with _explaining_oom(spec):
            self._runner = ModelRunner(self._config, self._rank, build(self._rank))
            if draft:  # first, so that the KV pool takes what it leaves
                self._load_draft(draft)
            self.pages = self._size_pool()
            self._allocate(self.pages)
        self.arithmetic = "torch-cpu"
        if self.isa == "cuda":
            major, minor = torch.cuda.get_device_capability(self.device)
            size = "" if self._runner.network.sums_like_one_rank() else f"-tp{spec.ranks}"
            self.arithmetic = f"cuda-sm{major}{minor}{size}"

    def submit(self, batch: Batch) -> PendingStep:
        return self._submit(self._runner, batch, self._group.broadcast(Compute(batch.inputs)))

    def submit_draft(self, batch: Batch) -> PendingStep:
        """A step of the draft network. Rank 0 runs a separate model alone."""
        if self._draft_runner.rank is not self._rank:
            return self._submit(self._draft_runner, batch, contextlib.nullcontext())
        others = self._group.broadcast(Compute(batch.inputs, is_head=True))
        return self._submit(self._draft_runner, batch, others)

    def _submit(
        self, runner: ModelRunner, batch: Batch, others: contextlib.AbstractContextManager[None]
    ) -> PendingStep:
        """Entering `others` starts the other ranks' parts."""
        # Each thread starts with the thread count that was set last, which may be a tower's.
        if torch.get_num_threads() != self._threads:
            torch.set_num_threads(self._threads)
        with self._on_device(), others:
            hidden, logits = runner.compute(batch.inputs)
            hidden = hidden.float().to("cpu", non_blocking=True)
            states = hidden[:0]
            if isinstance(ops := runner.network, TorchOps) and ops.states is not None:
                states = ops.states[: len(logits)]
                states = states.to("cpu", torch.float32, non_blocking=True, copy=True)
            done = torch.cuda.current_stream().record_event() if self.isa == "cuda" else None

        def wait() -> NDArray[np.float32]:
            if done:  # only for this step, since the next may be in the stream by now
                done.synchronize()
            return hidden.numpy()

        def start_sampling(inputs: list[SamplerInput]) -> Callable[[], list[Sampled]]:
            with self._on_device():
                runner.sampled, results = sample(logits, inputs, self._rank.uses_triton)
            return results

        return PendingStep(batch.chunks, wait, start_sampling, states.numpy)

    def load_adapter(self, slot: int, weights: Mapping[str, Lora]) -> None:
        """Raises SetupError, and changes nothing, if the adapter does not fit the model or GPU."""
        self._runner.adapters.check(weights)
        command = LoadAdapter(slot, {name: SentLora.of(lora) for name, lora in weights.items()})
        with self._on_device(), self._group.broadcast(command):
            if not self._runner.load_adapter(command, self._spec):
                raise SetupError(
                    "there is no room for the adapter in the memory that --gpu-memory-utilization "
                    f"{self._spec.gpu_memory_utilization} leaves; lower that, or --max-loras"
                )

    def read_pages(self, pages: list[int]) -> Tensor:
        """Gives uint8 [pages, page_bytes] on `device`, using the current stream. Thread-safe."""
        with self._group.broadcast(ReadPages(pages)):
            return self._runner.kv_cache.read_pages(pages)

    def write_pages(self, pages: list[int], data: Tensor) -> None:
        """The reverse of `read_pages`. The pages are valid once the caller's stream is done."""
        with self._group.broadcast(WritePages(pages)):
            self._runner.kv_cache.write_pages(pages, data)

    def arrange(self, placement: Placement) -> None:
        with self._group.broadcast(SetThreads(placement.threads)):
            _set_threads(placement.threads, self._spec)
        self._threads = torch.get_num_threads()

    def progress(self) -> int:
        return self._rank.beats

    def rest(self) -> None:
        """A torch worker lends no cores."""

    def own_share(self) -> float:
        return 1.0

    def _on_device(self) -> contextlib.AbstractContextManager[object]:
        """Each thread has its own current device."""
        is_gpu = self.device.type == "cuda"
        return torch.cuda.device(self.device) if is_gpu else contextlib.nullcontext()

    def _allocate(self, pages: int) -> None:
        with self._group.broadcast(AllocateCache(pages)):
            self._runner.allocate(pages)

    def _load_draft(self, draft: Draft) -> None:
        config, self._draft_runner = draft.config, draft.load(self._runner)
        self.submit_draft(trial_batch(config, 2, 1)).result()
        if self.device.type == "cuda":
            tokens = min(self._spec.limits.step_tokens, CONTEXT_TOKENS)
            for batch in trial_batches(config, Limits(0, tokens, MOST_SEQUENCES)):
                self.submit_draft(batch).result()

    def _size_pool(self) -> int:
        """Trial steps load the weights, compile the kernels, and show what a step needs at most."""
        spec, config = self._spec, self._config
        self._allocate(trial_pages(config, 2))
        self.submit(trial_batch(config, 2, 1)).result()
        if self.device.type != "cuda":
            return spec.limits.pages
        self._allocate(trial_pages(config, spec.limits.step_tokens))
        for batch in trial_batches(config, spec.limits):
            self.submit(batch).result()
        if not config.causal:
            return 0
        with self._group.broadcast(Measure()):
            fitting = self._runner.measure(spec)
        return pool_size(spec, page_layout(config), fitting)


def follow(config: ModelConfig, build: Build, spec: WorkerSpec, head: Draft | None = None) -> None:
    """Runs a rank other than rank 0, until rank 0 ends."""
    rank, commands = tp_group.join(spec)
    with _explaining_oom(spec):
        runner = ModelRunner(config, rank, build(rank))
        _run_commands(runner, head.load(runner) if head else None, commands, spec)


@contextlib.contextmanager
def _explaining_oom(spec: WorkerSpec) -> Iterator[None]:
    """Explains running out of memory, which any rank may be the first to do."""
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise SetupError(
            f"the model does not fit a slice of {spec.ranks}; use a larger slice, or lower "
            f"--step-tokens. torch says: {str(error).partition('. If ')[0]}"
        ) from error


def _run_commands(
    runner: ModelRunner, head: ModelRunner | None, commands: Iterator[RankCommand], spec: WorkerSpec
) -> None:
    for command in commands:
        match command:
            case Compute() if head and command.is_head:
                head.compute(command.inputs)
            case Compute():
                runner.compute(command.inputs)
            case ReadPages():
                runner.kv_cache.read_pages(command.pages)
            case WritePages():
                runner.kv_cache.write_pages(command.pages, None)
            case Measure():
                runner.measure(spec)
            case AllocateCache():
                runner.allocate(command.pages)
            case LoadAdapter():
                runner.load_adapter(command, spec)
            case SetThreads() if spec.part and spec.part.first:  # another node's cores are its own
                _set_threads(spec.placement.threads, spec)
            case SetThreads():
                _set_threads(command.threads, spec)


def _set_threads(threads: int, spec: WorkerSpec) -> None:
    first, count = (spec.part.first, spec.part.count) if spec.part else (0, 1)
    torch.set_num_threads(max(1, len(share(threads, spec.rank - first, count))))

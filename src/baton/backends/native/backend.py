"""The CPU back end: runs a batch on the C++ kernels in csrc/."""

import contextlib
import os
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from baton import _native
from baton.backends.batch import Batch, ModelInput
from baton.backends.native import cache
from baton.backends.native.packing import Matrix, Packed
from baton.backends.native.rotary import RotaryTable
from baton.backends.native.tracing import Trace, Value
from baton.backends.ops import Checkpoint, Lora, Ops, trace_weights
from baton.backends.outputs import PendingStep, at_once
from baton.backends.quantize import layout_of
from baton.errors import SetupError
from baton.protocol.model import Fingerprint, ModelConfig, Rope
from baton.protocol.page_layout import page_layout
from baton.protocol.workers import Placement


def choose_isa() -> str:
    supported = _native.supported_isas()
    isa = os.environ.get("BATON_ISA") or supported[0]
    if isa not in supported:
        raise SetupError(f"BATON_ISA is {isa!r}, but this CPU runs only: {', '.join(supported)}")
    return isa


def check_shapes(config: ModelConfig) -> None:
    widths = [("hidden_size", config.hidden), ("intermediate_size", config.intermediate)]
    head_dims = [group.head_dim for group in config.attention] or [config.head_dim]
    widths += [("head_dim", dim) for dim in head_dims]
    if state := config.recurrent:
        widths += [
            ("linear_key_head_dim", state.key_dim),
            ("linear_value_head_dim", state.value_dim),
        ]
    for field, width in widths:
        if width % _native.BLOCK:
            raise SetupError(f"{field} is {width}; the kernels need a multiple of {_native.BLOCK}")
        if field == "head_dim" and width > _native.MAX_HEAD_DIM:
            raise SetupError(f"head_dim is {width}; the limit is {_native.MAX_HEAD_DIM}")


class NativeBackend:
    """Implements `Backend`."""

    arithmetic = "native-1"
    overlaps = False
    _machine: _native.Machine
    _vocab_tensors: dict[Packed, NDArray[Any]]  # the embedding and the output layer

    def __init__(
        self,
        outline: Fingerprint,
        forward: Callable[[Ops[Value]], Value],
        frequencies: Mapping[Rope, NDArray[np.float32]],
        checkpoint: Checkpoint,
        *,
        pages: memoryview,
        placement: Placement,
        cache_dir: Path,
        host: "NativeBackend | None" = None,
        is_head: bool = False,
    ) -> None:
        """`pages` is the memory of the KV pool, and `frequencies` are those of each rope.

        `outline` is the fingerprint, less the digest of the packed weights. With a `host`, it runs
        on that back end's threads, between that one's steps. If it `is_head`, it uses that one's
        embedding and output layer too.
        """
        config, quantization = outline.config, outline.quantization
        check_shapes(config)
        self.isa = choose_isa()
        self._machine = _native.Machine(host._machine) if host else _native.Machine(self.isa, 1)
        if not host:
            self.arrange(placement)
        if config.causal:
            layout, int8 = page_layout(config), config.kv_type == "int8"
            self._pool = np.frombuffer(pages, np.uint32).reshape(-1, layout.page_bytes // 4)
            windows = [table.window for table in layout.tables]
            self._machine.use_pages(self._pool, int8, windows, layout.state_pages)

        checkpoint.require({weight.name: weight.shape for weight in trace_weights(forward)})
        layouts = partial(layout_of, checkpoint, quantization=quantization)
        trace = Trace(self._machine, config, layouts)
        forward(trace)
        shared = host._vocab_tensors if host and is_head else {}
        own = [tensor for tensor in trace.tensors if tensor not in shared]
        weights = cache.load(checkpoint, own, cache_dir, placement.node)
        trace.build(weights.tensors | shared)
        tables = [m for m in own if isinstance(m, Matrix) and m.parts[0].split == "vocab"]
        vocab: list[Packed] = [*tables, *(table.order for table in tables if table.order)]
        self._vocab_tensors = {tensor: weights.tensors[tensor] for tensor in vocab}
        self._rotary = [RotaryTable(rope, frequencies[rope]) for rope in trace.ropes]
        self._pooled, self._states = trace.pooled.number, trace.states.number
        self._products = trace.products
        self._labels = [step.label for step in trace.steps]
        trace.steps.clear()  # a cycle, which would keep the weights and KV until a collection
        self.fingerprint = replace(outline, weights=weights.digest)

    def load_adapter(self, slot: int, weights: Mapping[str, Lora]) -> None:
        if unknown := sorted(weights.keys() - self._products.keys()):
            raise SetupError(f"an adapter cannot change {unknown[0]}, which is no linear layer")
        loras = [(*at, *lora) for name, lora in weights.items() for at in self._products[name]]
        self._machine.load_adapter(slot, loras)

    def arrange(self, placement: Placement) -> None:
        """The new threads inherit the calling thread's CPU affinity."""
        board = None
        if placement.board:
            with contextlib.suppress(OSError):  # without it, nothing is lent
                board = np.memmap(placement.board, np.uint64, "r+").reshape(-1, _native.CORE_WORDS)
        own = placement.cpus[: placement.threads]
        self._machine.arrange(placement.threads, board, own, placement.borrowed)

    def progress(self) -> int:
        return self._machine.progress()

    def rest(self) -> None:
        self._machine.rest()

    def own_share(self) -> float:
        return self._machine.own_share()

    def submit(self, batch: Batch) -> PendingStep:
        sampler = at_once(partial(self._machine.sample, self.logits(batch.inputs)))
        pooled, states = (partial(self._machine.rows, n) for n in (self._pooled, self._states))
        return PendingStep(batch.chunks, pooled, sampler, states)

    def logits(self, inputs: ModelInput) -> NDArray[np.float32]:
        """Runs the forward pass. The wanted rows' logits are valid until the next call."""
        for source, target in inputs.copies:
            self._pool[target] = self._pool[source]
        media = [
            (row, np.frombuffer(values, np.float32).reshape(count, -1))
            for row, count, values in inputs.media
        ]
        tokens, pages = np.array(inputs.tokens, np.int32), np.array(inputs.pages, np.int32)
        return self._machine.run(
            *(tokens, self._rotary_rows(inputs), inputs.chunks, pages, media),
            *(inputs.bidirectional, inputs.drafts, inputs.second_segments, inputs.adapters),
        )

    def _rotary_rows(self, inputs: ModelInput) -> NDArray[np.float32]:
        if not self._rotary:
            return np.empty(0, np.float32)
        positions: list[int] = []
        for first, count, _, _ in inputs.chunks:
            positions += range(first, first + count)
        return np.concatenate([each.rows(positions, inputs.grids) for each in self._rotary], None)

    def seconds(self) -> dict[str, float]:
        """The time spent so far in each kind of operation."""
        totals: dict[str, float] = dict.fromkeys(self._labels, 0.0)
        for label, seconds in zip(self._labels, self._machine.seconds(), strict=True):
            totals[label] += seconds
        return totals

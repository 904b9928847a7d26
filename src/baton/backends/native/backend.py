"""Runs a step's chunks on the native kernels."""

import contextlib
import os
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from baton import _native
from baton.backends.batch import Chunk, Masks, StepOutput, wanted_rows
from baton.backends.media import grid_positions, media_rows
from baton.backends.native import cache
from baton.backends.native.tracing import Trace, Value
from baton.backends.ops import Checkpoint, Ops
from baton.backends.outputs import conclude
from baton.errors import SetupError
from baton.protocol.model import Fingerprint, ModelConfig
from baton.protocol.workers import Placement

# Computing a step's rotary angles takes 1% of a small model's step, and less as the context grows.
_TABLED_POSITIONS = 4096


def choose_isa() -> str:
    supported = _native.supported_isas()
    isa = os.environ.get("BATON_ISA") or supported[0]
    if isa not in supported:
        raise SetupError(f"BATON_ISA is {isa!r}, but this CPU runs only: {', '.join(supported)}")
    return isa


def check_shapes(config: ModelConfig) -> None:
    for field, width in [
        ("hidden_size", config.hidden),
        ("intermediate_size", config.intermediate),
        ("head_dim", config.head_dim),
    ]:
        if width % _native.BLOCK:
            raise SetupError(f"{field} is {width}; the kernels need a multiple of {_native.BLOCK}")
    if config.head_dim > _native.MAX_HEAD_DIM:
        raise SetupError(f"head_dim is {config.head_dim}; the limit is {_native.MAX_HEAD_DIM}")


class NativeBackend:
    """Implements `Backend`."""

    arithmetic = "native-1"

    def __init__(
        self,
        outline: Fingerprint,
        forward: Callable[[Ops[Value]], Value],
        frequencies: NDArray[np.float32],
        checkpoint: Checkpoint,
        *,
        pages: memoryview,
        placement: Placement,
        cache_dir: Path,
    ) -> None:
        """`pages` is the memory of the KV pool, and `frequencies` are the rotary ones.

        `outline` is the fingerprint, less the digest of the packed weights.
        """
        config, quantization = outline.config, outline.quantization
        check_shapes(config)
        self.isa = choose_isa()
        self._frequencies = frequencies
        self._amplitude = config.rope.amplitude
        self._axes = np.array(config.rope.axes, np.intp)
        self._tabled = self._rotary(range(_TABLED_POSITIONS), [])
        self._media_width = config.media_width
        self._machine = _native.Machine(self.isa, 1, quantization == "int8")
        self.arrange(placement)
        head_pairs = _native.PAGE_TOKENS * config.head_dim // 2
        pool = np.frombuffer(pages, np.uint32)
        self._pool = pool.reshape(-1, config.layers, 2, config.kv_heads, head_pairs)

        trace = Trace(self._machine, self._pool, config, quantization)
        forward(trace)
        checkpoint.require(dict(part for tensor in trace.tensors for part in tensor.parts))
        weights = cache.load(checkpoint, list(trace.tensors), cache_dir, placement.node)
        trace.build(weights.tensors)
        self._pooled = trace.pooled
        self._labels = [label for label, _ in trace.steps]
        trace.steps.clear()  # a cycle, which would keep the weights and KV until a collection
        self.fingerprint = replace(outline, weights=weights.digest)

    def arrange(self, placement: Placement) -> None:
        """Sets its threads, which run where the calling thread may, and the cores to borrow."""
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

    def run(self, chunks: Sequence[Chunk], masks: Masks = dict) -> list[StepOutput]:
        for chunk in chunks:
            if chunk.copy_from is not None:
                page = chunk.pages[chunk.position // _native.PAGE_TOKENS]
                self._pool[page] = self._pool[chunk.copy_from]
        logits = self.logits(chunks, [wanted_rows(chunk) for chunk in chunks])
        sample = partial(self._machine.sample, logits)
        return conclude(sample, chunks, self._machine.rows(self._pooled), masks())

    def logits(self, chunks: Sequence[Chunk], wanted: Sequence[int]) -> NDArray[np.float32]:
        """Logits for the last `wanted[i]` tokens of each chunk, valid until the next call."""
        tokens: list[int] = []
        positions: list[int] = []
        pages: list[int] = []
        shapes = []
        media: list[tuple[int, NDArray[np.float32]]] = []
        grids: list[tuple[int, NDArray[np.int64]]] = []
        for chunk, rows in zip(chunks, wanted, strict=True):
            if chunk.media:
                row = len(tokens)
                media += [(row + at, part) for at, part in media_rows(chunk, self._media_width)]
                if self._axes.size:
                    grids.append((row, grid_positions(chunk)))
            tokens += chunk.tokens
            positions += range(chunk.position, chunk.position + len(chunk.tokens))
            pages += chunk.pages
            shapes.append((chunk.position, len(chunk.tokens), rows, chunk.reduce is not None))
        if grids or max(positions, default=0) >= _TABLED_POSITIONS:
            rotary = self._rotary(positions, grids)
        else:
            rotary = self._tabled.take(positions, 0)
        return self._machine.run(
            np.array(tokens, np.int32), rotary, shapes, np.array(pages, np.int32), media
        )

    def seconds(self) -> dict[str, float]:
        """The time spent so far in each kind of operation."""
        totals: dict[str, float] = dict.fromkeys(self._labels, 0.0)
        for label, seconds in zip(self._labels, self._machine.seconds(), strict=True):
            totals[label] += seconds
        return totals

    def _rotary(
        self, positions: Sequence[int], grids: list[tuple[int, NDArray[np.int64]]]
    ) -> NDArray[np.float32]:
        """Each grid stands in for the positions from its row on."""
        # The angle is fp32, as in training. Its cosine is fp64, whose last bits may vary by CPU
        # without reaching the fp32 result.
        angles = (np.array(positions, np.float32)[:, None] * self._frequencies).astype(np.float64)
        for row, grid in grids:
            by_pair = grid[self._axes].T.astype(np.float32)
            angles[row : row + len(by_pair)] = by_pair * self._frequencies
        turns = np.concatenate([np.cos(angles), np.sin(angles)], axis=1)
        return np.asarray(turns * self._amplitude, np.float32)

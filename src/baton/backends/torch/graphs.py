"""Runs decode steps from a fixed buffer, and on a GPU replays them as CUDA graphs.

A step is padded to the next of a few sizes, its bucket. A bucket's first step runs eagerly and is
then captured. Every later one only refills the buffer. A CPU does the same, and calls the forward
pass where a GPU replays the graph. Drafts count as rows, and need no graphs of their own.

Steps in which some row has an adapter have other graphs, so the rest launch nothing for adapters.
"""

import contextlib
import logging
from collections.abc import Callable
from functools import partial
from itertools import repeat
from typing import Any

import numpy as np
import torch
from torch import Tensor

from baton.backends.batch import ModelInput
from baton.backends.torch.step import (
    MOST_SPANS,
    SPAN_KEYS,
    Arrays,
    Scan,
    Step,
    lay_out,
    pack,
    view_step,
)
from baton.protocol.model import ModelConfig
from baton.protocol.page_layout import page_layout
from baton.protocol.pages import pages_for

log = logging.getLogger(__name__)

Outputs = tuple[Tensor, Tensor]
Forward = Callable[[Step], Outputs]


def bucket_of(rows: int) -> int:
    """1, 2, 4, 8, 12, 16, 24, 32, 48, 64 and so on."""
    power = 1 << (rows - 1).bit_length()
    return power * 3 // 4 if 8 < rows <= power * 3 // 4 else power


def is_decode(inputs: ModelInput) -> bool:
    """Whether every sequence has one row of text and then any drafts, and wants their logits."""
    chunks = zip(inputs.chunks, inputs.drafts or repeat(0), strict=False)
    return not inputs.media and all(chunk[1:] == (1 + n, 1 + n, False) for chunk, n in chunks)


def _most_pages(config: ModelConfig) -> int:
    """That one decode can list. A draft adds fewer."""
    layout, longest = page_layout(config), config.max_positions
    seen = (min(table.window or longest, longest) for table in layout.tables)
    return sum(pages_for(keys) + 1 for keys in seen) + 2 * layout.state_pages


class DecodeGraphs:
    """A graph holds the addresses of the weights and the KV cache, so make this after them.

    The graphs share their memory: a step's outputs are valid only until the next step starts.
    """

    def __init__(self, forward: Forward, config: ModelConfig, device: torch.device) -> None:
        self._forward, self._config, self._device = forward, config, device
        # Both are by the numbers of rows and of groups that have an adapter.
        self._steps: dict[tuple[int, int], tuple[Tensor, Step]] = {}
        self._replays: dict[tuple[int, int], Callable[[], Outputs]] = {}
        self._capture = _Capturer() if device.type == "cuda" else None

    def load(self, inputs: ModelInput) -> Step:
        """Copies a decode step into its bucket's buffer."""
        rows = bucket_of(len(inputs.tokens))
        arrays = self._padded(lay_out(inputs, self._config), rows)
        if (size := (rows, len(arrays["adapted"]))) not in self._steps:
            most_pages = np.zeros(rows * _most_pages(self._config), np.int32)
            buffer = pack(arrays | {"pages": most_pages}, self._device).to(self._device)
            self._steps[size] = buffer, view_step(arrays, buffer)
        (buffer, step), packed = self._steps[size], pack(arrays, self._device)
        buffer[: len(packed)].copy_(packed, non_blocking=True)
        return step

    def run(self, step: Step) -> Outputs:
        """Computes the step that `load` gave. The outputs include the rows of padding."""
        if replay := self._replays.get(size := (len(step.tokens), len(step.adapted))):
            return replay()
        replay = eager = partial(self._forward, step)
        outputs = eager()
        if self._capture:
            try:
                replay = self._capture(eager)
            except RuntimeError as error:
                self._capture = None
                log.warning(
                    "a CUDA graph could not be captured, so decode launches its kernels one by "
                    "one, which is slower and gives the same answers: %s",
                    str(error.__context__ or error).partition("\n")[0],
                )
        self._replays[size] = replay
        return outputs

    def forget_adapters(self) -> None:
        """The steps that have adapters will be captured again."""
        self._replays = {size: replay for size, replay in self._replays.items() if not size[1]}

    def _padded(self, arrays: Arrays, rows: int) -> Arrays:
        """Gives each array a shape that depends only on `rows`. Padding uses no page."""

        def pad(array: Any, size: int, value: int = 0) -> Any:
            padded = np.full((size, *array.shape[1:]), value, np.int32)
            padded[: len(array)] = array
            return padded

        config, every_row = self._config, np.arange(rows)
        spans = min(rows * -(-config.max_positions // SPAN_KEYS), max(MOST_SPANS, rows))
        grid = arrays["grid"]
        if config.rope.axes and not len(grid):
            grid = np.tile(arrays["positions"], (3, 1))
        if len(scans := arrays["scans"]):
            # Each row of padding has a scan. With drafts some scans are left, which have no rows.
            used, count = len(arrays["tokens"]), len(scans)
            padding = [Scan(row, 1, 0, 0, -1) for row in range(used, rows)]
            scans = np.vstack([scans, *padding, *[Scan(0, 0, 0, 0, -1)] * (used - count)])
            owners = np.concatenate([arrays["owners"], count + np.arange(rows - used)])
            arrays = arrays | {"scans": scans, "owners": owners}
        if len(groups := arrays["adapted"]):
            groups = pad(groups, 1 << (len(groups) - 1).bit_length(), -1)
        return (
            arrays
            | {
                "tokens": pad(arrays["tokens"], rows),
                "positions": pad(arrays["positions"], rows),
                "slots": pad(arrays["slots"].T, rows, -1).T,
                "shifts": pad(arrays["shifts"].T, rows).T,
                "last_keys": pad(arrays["last_keys"], rows * config.bidirectional_media),
                "grid": pad(grid.T, rows).T,
                "decodes": every_row,
                "span_starts": pad(arrays["span_starts"], rows + 1, len(arrays["spans"])),
                "spans": pad(arrays["spans"], spans),
                "wanted": every_row,
                "scored": every_row,
                "adapted": groups,
                "adapted_wanted": groups[:0],  # every row is wanted and scored
                "adapted_scored": groups[:0],
            }
        )


class _Capturer:
    """Does not use `torch.cuda.graph`, which waits for the device and empties torch's cache."""

    def __init__(self) -> None:
        cuda: Any = torch.cuda
        self._stream, self._pool = cuda.Stream(), cuda.graph_pool_handle()

    def __call__(self, work: Callable[[], Outputs]) -> Callable[[], Outputs]:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.stream(self._stream):
            # Other threads go on copying pages and encoding media meanwhile.
            graph.capture_begin(pool=self._pool, capture_error_mode="thread_local")
            try:
                outputs = work()
            finally:
                self._end(graph)

        def replay() -> Outputs:
            graph.replay()
            return outputs

        return replay

    def _end(self, graph: torch.cuda.CUDAGraph) -> None:
        try:
            graph.capture_end()
        except RuntimeError:
            # The allocator of torch 2.11 then thinks that the capture goes on, and never again
            # gives memory back. A torch that has cleaned up by itself raises here.
            with contextlib.suppress(RuntimeError):
                torch._C._cuda_endAllocateToPool(self._stream.device.index, self._pool)
            raise

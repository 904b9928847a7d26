"""A `ModelInput` as tensors on one rank's device."""

from dataclasses import dataclass
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from baton.backends.batch import ModelInput
from baton.protocol.model import PAGE_TOKENS

BLOCK_ROWS = 64  # of a prompt, in one task of attention
SPAN_KEYS = 256  # attention reduces this many keys alone, so a change to it changes answers
MOST_SPANS = 4096  # tasks of all decodes in a step, which bounds the memory for their results

Arrays = dict[str, NDArray[Any]]


class Task(NamedTuple):
    """A piece of attention: some rows of one sequence, and some of its keys."""

    first_row: int
    rows: int
    position: int  # of the first row
    low: int  # the position of the first key
    high: int  # the position after the last key
    table: int  # where the sequence's page table starts in `Step.pages`


@dataclass(frozen=True)
class Step:
    """The rows of all sequences are packed together. Tensors are int32, and on the device.

    A forward pass may read their shapes on the host, but never their values, so that a CUDA graph
    of one step can be replayed for another.
    """

    tokens: Tensor  # [rows]
    positions: Tensor  # [rows]
    slots: Tensor  # [rows]: page * PAGE_TOKENS + the place in that page, or -1 for padding
    grid: Tensor  # [3, rows] of rotary positions; [0, rows] if they are `positions`
    blocks: Tensor  # the `Task`s of sequences that have several rows: some rows and all their keys
    block_count: Tensor  # [1]
    decodes: Tensor  # the rows of sequences that have one row
    span_starts: Tensor  # [decodes + 1]: where each one's tasks begin in `spans`
    spans: Tensor  # the `Task`s of `decodes`: one row and some of its keys
    span_count: Tensor  # [1]: the tasks after these are padding
    wanted: Tensor  # the rows whose output is needed
    pooled: Tensor  # which of the wanted rows are needed as hidden states
    scored: Tensor  # which of them are needed as logits
    media_rows: Tensor
    pages: Tensor  # each sequence's page table, one after another
    media: Tensor | None = None  # fp32 [len(media_rows), media_width]


def to_device(inputs: ModelInput, device: torch.device) -> Step:
    """Everything but the media goes to the device in one copy, which the host does not wait for."""
    arrays, media = lay_out(inputs), None
    if inputs.media:
        values = np.concatenate([np.frombuffer(data, np.float32) for _, _, data in inputs.media])
        media = _pinned(values, device).to(device, non_blocking=True)
        media = media.view(len(arrays["media_rows"]), -1)
    return view_step(arrays, pack(arrays, device).to(device, non_blocking=True), media)


def lay_out(inputs: ModelInput) -> Arrays:
    """The fields of a `Step`, on the host."""
    firsts, counts, wanted_counts, pools = np.array(inputs.chunks, np.int64).T
    first_rows, lengths = _starts(counts)[:-1], firsts + counts
    pages, tables = np.array(inputs.pages, np.int64), _starts(-(-lengths // PAGE_TOKENS))[:-1]
    owners, numbers = _enumerate(counts)
    positions = firsts[owners] + numbers
    page_of_row = pages[tables[owners] + positions // PAGE_TOKENS]
    wanted = np.flatnonzero(numbers >= (counts - wanted_counts)[owners])
    is_pooled = pools[owners[wanted]] > 0
    grid = np.tile(positions, (3 * bool(inputs.grids), 1))
    for row, data in inputs.grids:
        places = np.frombuffer(data, np.int64).reshape(3, -1)
        grid[:, row : row + places.shape[1]] = places
    sequences = np.stack([first_rows, counts, firsts, tables])
    blocks = _blocks(*sequences[:, counts > 1])
    span_starts, spans = _spans(*sequences[:, counts == 1])
    return {
        "tokens": np.array(inputs.tokens),
        "positions": positions,
        "slots": page_of_row * PAGE_TOKENS + positions % PAGE_TOKENS,
        "grid": grid,
        "blocks": blocks,
        "block_count": np.array([len(blocks)]),
        "decodes": first_rows[counts == 1],
        "span_starts": span_starts,
        "spans": spans,
        "span_count": np.array([len(spans)]),
        "wanted": wanted,
        "pooled": np.flatnonzero(is_pooled),
        "scored": np.flatnonzero(~is_pooled),
        "media_rows": np.array([row + n for row, count, _ in inputs.media for n in range(count)]),
        "pages": pages,  # last, so that its length moves no other field
    }


def pack(arrays: Arrays, device: torch.device) -> Tensor:
    """All the arrays in one tensor on the host, ready to be copied to the device."""
    offsets = _offsets(arrays)
    packed = np.zeros(offsets[-1], np.int32)
    for at, array in zip(offsets, arrays.values(), strict=False):
        packed[at : at + array.size] = array.ravel()
    return _pinned(packed, device)


def view_step(arrays: Arrays, packed: Tensor, media: Tensor | None = None) -> Step:
    """The step whose fields are views of `packed`. Its `pages` run to the end of that."""
    offsets = _offsets(arrays)
    fields = {
        name: packed[at : at + array.size].view(array.shape)
        for at, (name, array) in zip(offsets, arrays.items(), strict=False)
    }
    return Step(**fields | {"pages": packed[offsets[-2] :]}, media=media)


def _blocks(
    first_rows: NDArray[Any], counts: NDArray[Any], firsts: NDArray[Any], tables: NDArray[Any]
) -> NDArray[Any]:
    owners, numbers = _enumerate(-(-counts // BLOCK_ROWS))
    before = numbers * BLOCK_ROWS
    rows, positions = np.minimum(counts[owners] - before, BLOCK_ROWS), firsts[owners] + before
    fields = first_rows[owners] + before, rows, positions, 0 * rows, positions + rows
    # The blocks with the most keys start first, so that the GPU's programs end together.
    return np.stack([*fields, tables[owners]], axis=1)[np.argsort(-positions)]


def _spans(
    rows: NDArray[Any], ones: NDArray[Any], positions: NDArray[Any], tables: NDArray[Any]
) -> tuple[NDArray[Any], NDArray[Any]]:
    """A task for each span of keys. If that is too many, each decode's first task takes several."""
    spans, in_first = positions // SPAN_KEYS + 1, 1
    while (counts := np.maximum(spans - in_first, 0) + 1).sum() > max(MOST_SPANS, len(spans)):
        in_first += 1 + in_first // 4
    owners, numbers = _enumerate(counts)
    ends = (numbers + in_first) * SPAN_KEYS
    low, high = np.where(numbers, ends - SPAN_KEYS, 0), np.minimum(ends, positions[owners] + 1)
    fields = rows[owners], ones[owners], positions[owners], low, high, tables[owners]
    return _starts(counts), np.stack(fields, axis=1)


def _starts(counts: NDArray[Any]) -> NDArray[Any]:
    return np.concatenate([[0], np.cumsum(counts)])


def _enumerate(counts: NDArray[Any]) -> tuple[NDArray[Any], NDArray[Any]]:
    """For each item of groups of these sizes: its group, and its number within the group."""
    owners = np.repeat(np.arange(len(counts)), counts)
    return owners, np.arange(len(owners)) - _starts(counts)[owners]


def _offsets(arrays: Arrays) -> list[int]:
    """Triton compiles a kernel again for a pointer that is not aligned to 16 bytes."""
    return [0, *accumulate(-(-array.size // 4) * 4 for array in arrays.values())]


def _pinned(array: NDArray[Any], device: torch.device) -> Tensor:
    """torch does not reuse pinned memory until the copies from it have ended."""
    tensor = torch.from_numpy(array)
    return tensor.pin_memory() if device.type == "cuda" else tensor

"""A `ModelInput` as tensors on one rank's device."""

from dataclasses import dataclass
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from baton.backends.batch import ModelInput
from baton.protocol.model import PAGE_TOKENS, ModelConfig
from baton.protocol.page_layout import PageLayout, page_layout

BLOCK_ROWS = 64  # of a prompt, in one task of attention
SPAN_KEYS = 256  # attention reduces this many keys alone, so a change to it changes answers
MOST_SPANS = 4096  # tasks of all decodes in a step, which bounds the memory for their results
GROUP_ROWS = 16  # that have one adapter, in one task of its kernels

Arrays = dict[str, NDArray[Any]]
_NO_GROUPS = np.empty((0, 1 + GROUP_ROWS), np.int32)


class Task(NamedTuple):
    """A piece of attention: some rows of one sequence, and some of its keys."""

    first_row: int
    rows: int
    position: int  # of the first row
    low: int  # the position of the first key
    high: int  # the position after the last key
    # Where the sequence's first page table starts in `Step.pages`. A window's table lacks its first
    # pages, and this is where it would start with them, so it may be negative.
    table: int


class Scan(NamedTuple):
    """The rows of one sequence, which a recurrent layer takes in order."""

    first_row: int
    rows: int
    position: int  # of the first row
    drafts: int  # the state before each of so many last rows is written too
    table: int  # where its state pages start in `Step.pages`, or -1 for padding


@dataclass(frozen=True)
class Step:
    """The rows of all sequences are packed together. Tensors are int32, and on the device.

    A forward pass may read their shapes on the host, but never their values, so that a CUDA graph
    of one step can be replayed for another.
    """

    tokens: Tensor  # [rows]
    positions: Tensor  # [rows]
    slots: Tensor  # [tables, rows]: page * PAGE_TOKENS + the place in that page, or -1 for padding
    shifts: Tensor  # [tables, rows]: what to add to `Task.table`; [0, rows] if there is one table
    last_keys: Tensor  # [rows]: the last position that each sees; empty if that is always its own
    segments: Tensor  # [rows]: 1 in the second text of a pair, or 0; empty if the model is causal
    grid: Tensor  # [3, rows] of rotary positions; [0, rows] if they are `positions`
    blocks: Tensor  # the `Task`s of prompts: some rows and all their keys
    block_count: Tensor  # [1]
    decodes: Tensor  # the rows of sequences that have one row, or one and then drafts
    span_starts: Tensor  # [decodes + 1]: where each one's tasks begin in `spans`
    spans: Tensor  # the `Task`s of `decodes`: one row and some of its keys
    span_count: Tensor  # [1]: the tasks after these are padding
    scans: Tensor  # a `Scan` for each sequence; empty if the model has no recurrent layers
    owners: Tensor  # [rows]: each one's number in `scans`, if there are any
    wanted: Tensor  # the rows whose output is needed
    pooled: Tensor  # which of the wanted rows are needed as hidden states
    scored: Tensor  # which of them are needed as logits
    # The rows that have an adapter, in groups: a slot and then `GROUP_ROWS` rows, padded with -1.
    adapted: Tensor
    adapted_wanted: Tensor  # the same for a value that has only the wanted rows
    adapted_scored: Tensor  # and for one that has only the scored rows
    media_rows: Tensor
    pages: Tensor  # each sequence's `Chunk.pages`, one after another
    media: Tensor | None = None  # fp32 [len(media_rows), media_width]

    def adapted_among(self, rows: int) -> Tensor:
        """The groups for a value that has so many rows."""
        if rows == len(self.tokens):
            return self.adapted
        return self.adapted_wanted if rows == len(self.wanted) else self.adapted_scored


def to_device(inputs: ModelInput, config: ModelConfig, device: torch.device) -> Step:
    """Everything but the media goes to the device in one copy, which the host does not wait for."""
    arrays, media = lay_out(inputs, config), None
    if inputs.media:
        values = np.concatenate([np.frombuffer(data, np.float32) for _, _, data in inputs.media])
        media = _pinned(values, device).to(device, non_blocking=True)
        media = media.view(len(arrays["media_rows"]), -1)
    return view_step(arrays, pack(arrays, device).to(device, non_blocking=True), media)


def lay_out(inputs: ModelInput, config: ModelConfig) -> Arrays:
    """The fields of a `Step`, on the host."""
    firsts, counts, wanted_counts, pools = np.array(inputs.chunks, np.int64).T
    first_rows = _starts(counts)[:-1]
    pages, starts = _page_tables(inputs, config) if config.causal else _scratch_tables(counts)
    owners, numbers = _enumerate(counts)
    positions = firsts[owners] + numbers
    tables = starts[:-1, owners]
    slots = pages[tables + positions // PAGE_TOKENS] * PAGE_TOKENS + positions % PAGE_TOKENS
    last_keys = positions.copy() if config.causal else counts[owners] - 1
    for row, count in inputs.bidirectional:
        last_keys[row : row + count] = positions[row + count - 1]
    is_wanted, segments = numbers >= (counts - wanted_counts)[owners], numbers[:0]
    if not config.causal:
        is_wanted = np.where(wanted_counts[owners] == 1, numbers == 0, is_wanted)
        seconds = np.array(inputs.second_segments)[owners]
        segments = (seconds > 0) & (numbers >= seconds)
    wanted = np.flatnonzero(is_wanted)
    is_pooled = pools[owners[wanted]] > 0
    grid = np.tile(positions, (3 * bool(inputs.grids), 1))
    for row, data in inputs.grids:
        places = np.frombuffer(data, np.int64).reshape(3, -1)
        grid[:, row : row + places.shape[1]] = places
    drafts = _drafts(inputs)
    is_prompt = counts > 1 + drafts
    blocks = _blocks(last_keys, *np.stack([first_rows, counts, firsts, starts[0]])[:, is_prompt])
    # A step's keys are written before any is read, so a drafted row attends as a decode does.
    decodes = np.flatnonzero(~is_prompt[owners])
    span_starts, spans = _spans(decodes, positions[decodes], tables[0, decodes])
    scans, none = np.stack([first_rows, counts, firsts, drafts, starts[-1]], axis=1), slice(0)
    return {
        "tokens": np.array(inputs.tokens),
        "positions": positions,
        "slots": slots,
        "shifts": tables - tables[0] if len(tables) > 1 else tables[none],
        "last_keys": last_keys[none]
        if config.causal and not config.bidirectional_media
        else last_keys,
        "segments": segments,
        "grid": grid,
        "blocks": blocks,
        "block_count": np.array([len(blocks)]),
        "decodes": decodes,
        "span_starts": span_starts,
        "spans": spans,
        "span_count": np.array([len(spans)]),
        "scans": scans if config.recurrent else scans[none],
        "owners": owners if config.recurrent else owners[none],
        "wanted": wanted,
        "pooled": np.flatnonzero(is_pooled),
        "scored": np.flatnonzero(~is_pooled),
        "adapted": _groups(inputs.adapters, owners),
        "adapted_wanted": _groups(inputs.adapters, owners[wanted]),
        "adapted_scored": _groups(inputs.adapters, owners[wanted[~is_pooled]]),
        "media_rows": np.array([row + n for row, count, _ in inputs.media for n in range(count)]),
        "pages": pages,  # last, so that its length moves no other field
    }


def _page_tables(inputs: ModelInput, config: ModelConfig) -> tuple[NDArray[Any], NDArray[Any]]:
    """`Step.pages`, and where each chunk starts there: a row for each table, and one for state."""
    skipped, listed = listed_pages(inputs, page_layout(config))
    if listed.sum() != len(inputs.pages):
        raise ValueError(f"a step lists {len(inputs.pages)} pages, where it needs {listed.sum()}")
    starts = _starts(listed)[:-1].reshape(listed.shape) - skipped
    return np.array(inputs.pages, np.int64), starts.T


def _scratch_tables(counts: NDArray[Any]) -> tuple[NDArray[Any], NDArray[Any]]:
    """The same for a model with no cache, whose attention has pages that last for one layer."""
    starts = _starts(-(-counts // PAGE_TOKENS))
    return np.arange(starts[-1]), np.tile(starts[:-1], (2, 1))


def _groups(adapters: list[int], owners: NDArray[Any]) -> NDArray[Any]:
    """`Step.adapted`, for rows that belong to those chunks."""
    if not adapters:
        return _NO_GROUPS
    slots = np.array(adapters)[owners]
    rows = np.argsort(slots, kind="stable")[np.count_nonzero(slots < 0) :]
    used, counts = np.unique(slots[rows], return_counts=True)
    sizes, (kinds, numbers) = -(-counts // GROUP_ROWS), _enumerate(counts)
    groups = np.full((sizes.sum(), 1 + GROUP_ROWS), -1)
    groups[:, 0] = used.repeat(sizes)
    groups[_starts(sizes)[kinds] + numbers // GROUP_ROWS, 1 + numbers % GROUP_ROWS] = rows
    return groups


def listed_pages(inputs: ModelInput, layout: PageLayout) -> tuple[NDArray[Any], NDArray[Any]]:
    """`PageLayout.pages_read` for all of a step's chunks: the first pages, and the counts.

    Each has a row for each chunk, and a column for each table and then one for the state pages.
    """
    chunks = np.array(inputs.chunks, np.int64)
    firsts, ends = chunks[:, :1], chunks[:, :1] + chunks[:, 1:2]
    windows = np.array([*(table.window for table in layout.tables), 0])
    skipped = np.maximum(firsts + 1 - windows, 0) // PAGE_TOKENS * (windows > 0)
    counts = -(-ends // PAGE_TOKENS) - skipped
    counts[:, -1] = (2 + _drafts(inputs)) * layout.state_pages
    return skipped, counts


def _drafts(inputs: ModelInput) -> NDArray[Any]:
    return np.array(inputs.drafts or [0] * len(inputs.chunks), np.int64)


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
    last_keys: NDArray[Any],
    first_rows: NDArray[Any],
    counts: NDArray[Any],
    firsts: NDArray[Any],
    tables: NDArray[Any],
) -> NDArray[Any]:
    owners, numbers = _enumerate(-(-counts // BLOCK_ROWS))
    before = numbers * BLOCK_ROWS
    rows, positions = np.minimum(counts[owners] - before, BLOCK_ROWS), firsts[owners] + before
    starts = first_rows[owners] + before
    fields = starts, rows, positions, 0 * rows, last_keys[starts + rows - 1] + 1
    # The blocks with the most keys start first, so that the GPU's programs end together.
    return np.stack([*fields, tables[owners]], axis=1)[np.argsort(-positions)]


def _spans(
    rows: NDArray[Any], positions: NDArray[Any], tables: NDArray[Any]
) -> tuple[NDArray[Any], NDArray[Any]]:
    """A task for each span of keys. If that is too many, each decode's first task takes several."""
    spans, in_first = positions // SPAN_KEYS + 1, 1
    while (counts := np.maximum(spans - in_first, 0) + 1).sum() > max(MOST_SPANS, len(spans)):
        in_first += 1 + in_first // 4
    owners, numbers = _enumerate(counts)
    ends = (numbers + in_first) * SPAN_KEYS
    low, high = np.where(numbers, ends - SPAN_KEYS, 0), np.minimum(ends, positions[owners] + 1)
    fields = rows[owners], np.ones_like(owners), positions[owners], low, high, tables[owners]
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

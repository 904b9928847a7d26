"""A `ModelInput` as tensors on one rank's device."""

from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from baton.backends.batch import ModelInput
from baton.protocol.model import PAGE_TOKENS


class SequenceRows(NamedTuple):
    """Where one sequence is among a step's rows."""

    first: int
    rows: int
    length: int  # of its keys, which end with those of these rows


@dataclass(frozen=True)
class Step:
    """The rows of all sequences are packed together. Tensors are int32, and on the device."""

    sequences: list[SequenceRows]  # on the host
    tokens: Tensor  # [rows]
    positions: Tensor  # [rows]
    slots: Tensor  # [rows]: page * PAGE_TOKENS + the place in that page
    starts: Tensor  # [sequences + 1]: where each one's rows begin
    lengths: Tensor  # [sequences]
    table: Tensor  # [sequences, the most pages that any has], padded with 0
    decodes: Tensor  # the sequences that have one row
    prefills: Tensor  # the sequences that have more
    wanted: Tensor  # the rows whose output is needed
    pooled: Tensor  # which of the wanted rows are needed as hidden states
    scored: Tensor  # which of them are needed as logits
    grid: Tensor  # [3, rows] of rotary positions; [0, rows] if they are `positions`
    media_rows: Tensor
    media: Tensor | None  # fp32 [len(media_rows), media_width]

    @cached_property
    def most_rows(self) -> int:
        return max(each.rows for each in self.sequences)

    @cached_property
    def decode_keys(self) -> tuple[int, int]:
        """The longest context among `decodes`, and the sum of their contexts."""
        lengths = [each.length for each in self.sequences if each.rows == 1]
        return max(lengths, default=0), sum(lengths)


def to_device(inputs: ModelInput, device: torch.device) -> Step:
    """Everything but the media goes to the device in one copy."""
    firsts, counts, wanted_counts, pools = np.array(inputs.chunks, np.int64).T
    starts, lengths = np.cumsum([0, *counts]), firsts + counts
    page_counts = -(-lengths // PAGE_TOKENS)
    table = np.zeros((len(counts), page_counts.max()), np.int32)
    table[np.arange(table.shape[1]) < page_counts[:, None]] = inputs.pages
    owners = np.repeat(np.arange(len(counts)), counts)  # each row's sequence
    from_end = starts[1:][owners] - np.arange(starts[-1])
    positions = lengths[owners] - from_end
    wanted = np.flatnonzero(from_end <= wanted_counts[owners])
    is_pooled = pools[owners[wanted]] > 0
    grid = np.tile(positions, (3 * bool(inputs.grids), 1))
    for row, data in inputs.grids:
        places = np.frombuffer(data, np.int64).reshape(3, -1)
        grid[:, row : row + places.shape[1]] = places
    media_rows = [row + n for row, count, _ in inputs.media for n in range(count)]
    arrays = {
        "tokens": np.array(inputs.tokens),
        "positions": positions,
        "slots": table[owners, positions // PAGE_TOKENS] * PAGE_TOKENS + positions % PAGE_TOKENS,
        "starts": starts,
        "lengths": lengths,
        "table": table,
        "decodes": np.flatnonzero(counts == 1),
        "prefills": np.flatnonzero(counts > 1),
        "wanted": wanted,
        "pooled": np.flatnonzero(is_pooled),
        "scored": np.flatnonzero(~is_pooled),
        "grid": grid,
        "media_rows": np.array(media_rows, np.int64),
    }
    # Triton compiles a kernel again for a pointer that is not aligned to 16 bytes.
    offsets = [0, *accumulate(-(-array.size // 4) * 4 for array in arrays.values())]
    packed = np.empty(offsets[-1], np.int32)
    for at, array in zip(offsets, arrays.values(), strict=False):
        packed[at : at + array.size] = array.ravel()
    whole = torch.from_numpy(packed).to(device)
    tensors = {
        name: whole[at : at + array.size].view(array.shape)
        for at, (name, array) in zip(offsets, arrays.items(), strict=False)
    }
    media = None
    if media_rows:
        values = bytearray().join(data for _, _, data in inputs.media)
        media = torch.frombuffer(values, dtype=torch.float32).view(len(media_rows), -1).to(device)
    sequences = list(map(SequenceRows, starts.tolist(), counts.tolist(), lengths.tolist()))
    return Step(sequences, **tensors, media=media)

"""A step as every rank of a slice is told it, and as tensors on one rank's device."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch
from msgspec import Struct
from numpy.typing import NDArray
from torch import Tensor

from baton.backends.batch import Chunk, wanted_rows
from baton.backends.media import grid_positions, media_rows
from baton.protocol.model import PAGE_TOKENS, ModelConfig


class Piece(Struct, frozen=True, array_like=True):
    """A chunk, without what only sampling needs."""

    tokens: list[int]
    position: int
    pages: list[int]
    wanted: int  # how many of its last rows' outputs somebody needs
    pooled: bool = False  # as hidden states, and not as logits
    copy_from: int | None = None
    media: list[tuple[int, int, bytes]] = []  # a first row, a count, and their embeddings
    grid: bytes = b""  # int64 [3][tokens], where rotary positions follow an image's grid


def cut(chunk: Chunk, config: ModelConfig) -> Piece:
    parts = media_rows(chunk, config.media_width)
    media = [(row, len(part), part.tobytes()) for row, part in parts]
    grid = grid_positions(chunk).tobytes() if chunk.media and config.rope.axes else b""
    wanted, pooled = wanted_rows(chunk), chunk.reduce is not None
    return Piece(
        chunk.tokens, chunk.position, chunk.pages, wanted, pooled, chunk.copy_from, media, grid
    )


class Run(NamedTuple):
    """One sequence's rows."""

    first: int
    rows: int
    length: int  # of its keys, which end with those of these rows
    pages: list[int]


@dataclass(frozen=True)
class Step:
    """The rows of all sequences are packed together. Tensors are int32, and on the device."""

    runs: list[Run]  # for each sequence, on the host
    tokens: Tensor  # [rows]
    positions: Tensor  # [rows]
    slots: Tensor  # [rows]: page * PAGE_TOKENS + the place in that page
    starts: Tensor  # [sequences + 1]: where each one's rows begin
    lengths: Tensor  # [sequences]
    table: Tensor  # [sequences, the most pages that any has], padded with 0
    decodes: Tensor  # the sequences that have one row
    prefills: Tensor  # and those that have more
    wanted: Tensor  # the rows whose output is needed
    pooled: Tensor  # of those, the ones that are wanted as hidden states
    scored: Tensor  # and the ones that are wanted as logits
    grid: Tensor  # [3, rows] of rotary positions; [0, rows] if they are `positions`
    media_rows: Tensor
    media: Tensor | None  # fp32 [len(media_rows), media_width]

    @cached_property
    def most_rows(self) -> int:
        return max(run.rows for run in self.runs)

    @cached_property
    def decode_keys(self) -> tuple[int, int]:
        """The most that any of `decodes` has, and how many they have together."""
        lengths = [run.length for run in self.runs if run.rows == 1]
        return max(lengths, default=0), sum(lengths)


def lay_out(pieces: Sequence[Piece], device: torch.device) -> Step:
    """All but the media go to the device in one copy."""
    starts = [0, *accumulate(len(piece.tokens) for piece in pieces)]
    runs = [
        Run(first, len(piece.tokens), piece.position + len(piece.tokens), piece.pages)
        for first, piece in zip(starts, pieces, strict=False)
    ]
    table = np.zeros((len(runs), max(len(run.pages) for run in runs)), np.int32)
    for row, run in zip(table, runs, strict=True):
        row[: len(run.pages)] = run.pages
    counts, lengths = np.diff(starts), np.array([run.length for run in runs])
    owners = np.repeat(np.arange(len(runs)), counts)
    from_end = np.array(starts[1:])[owners] - np.arange(starts[-1])
    positions = lengths[owners] - from_end
    wanted = np.flatnonzero(from_end <= np.array([piece.wanted for piece in pieces])[owners])
    is_pooled = np.array([piece.pooled for piece in pieces])[owners[wanted]]
    media_at, media = _media(pieces, runs)
    arrays = {
        "tokens": np.array([token for piece in pieces for token in piece.tokens]),
        "positions": positions,
        "slots": table[owners, positions // PAGE_TOKENS] * PAGE_TOKENS + positions % PAGE_TOKENS,
        "starts": np.array(starts),
        "lengths": lengths,
        "table": table,
        "decodes": np.flatnonzero(counts == 1),
        "prefills": np.flatnonzero(counts > 1),
        "wanted": wanted,
        "pooled": np.flatnonzero(is_pooled),
        "scored": np.flatnonzero(~is_pooled),
        "grid": _grid(pieces, runs, positions),
        "media_rows": media_at,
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
    return Step(runs, **tensors, media=None if media is None else media.to(device))


def _grid(
    pieces: Sequence[Piece], runs: list[Run], positions: NDArray[np.int64]
) -> NDArray[np.int64]:
    grid = np.tile(positions, (3 * any(piece.grid for piece in pieces), 1))
    for piece, run in zip(pieces, runs, strict=True):
        if piece.grid:
            places = np.frombuffer(piece.grid, np.int64).reshape(3, -1)
            grid[:, run.first : run.first + run.rows] = places
    return grid


def _media(pieces: Sequence[Piece], runs: list[Run]) -> tuple[NDArray[np.int64], Tensor | None]:
    rows: list[int] = []
    values = bytearray()
    for piece, run in zip(pieces, runs, strict=True):
        for first, count, data in piece.media:
            rows += range(run.first + first, run.first + first + count)
            values += data
    media = torch.frombuffer(values, dtype=torch.float32).view(len(rows), -1) if rows else None
    return np.array(rows, np.int64), media

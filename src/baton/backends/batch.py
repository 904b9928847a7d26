"""What a back end is given for one step, and what it returns.

The scheduler describes a step as one `Chunk` for each sequence. `make_batch` packs the chunks into
the flat arrays that every back end, and every rank of a slice, computes from.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from msgspec import Struct
from msgspec.structs import replace
from numpy.typing import NDArray

from baton.protocol.media import Span
from baton.protocol.model import ModelConfig
from baton.protocol.sequence import Logprobs, Reduction, Sampling


class SampleRequest(Struct, frozen=True, gc=False):
    """Asks for the token at `position` to be sampled, and one more after each right draft."""

    sampling: Sampling
    position: int
    prompt_length: int = 0
    # The tokens before it, for penalties. The last is there once the step before is recorded.
    history: Sequence[int] = ()
    drafts: Sequence[int] = ()  # guesses at the tokens from `position` on; the chunk ends with them


class LogprobsRequest(Struct, frozen=True):
    """Asks for the logprobs of known tokens, one for each of a chunk's last rows."""

    targets: list[int]
    top: int
    vocab: int


class PoolRequest(Struct, frozen=True):
    """Asks for the last `rows` hidden states to be pooled with those of earlier chunks.

    For a model that is not causal, "first" with one row asks for the chunk's first hidden state.
    """

    reduction: Reduction
    rows: int
    so_far: bytes | bytearray  # in float64, once the step before is recorded; empty at first
    spare: int = 0  # set by `make_batch`: wanted rows before those, which are not pooled


class Chunk(Struct, frozen=True, gc=False):
    """Consecutive tokens of one sequence, to be computed in one step.

    Requests apply to its last rows: first the rows for `logprobs`, and then those for `sample`.
    For a model that is not causal, a chunk is a whole sequence, at position 0 and with no pages.
    """

    tokens: list[int]
    position: int
    # For each table in turn, the pages that `PageLayout.pages_read` names. A recurrent model's
    # state pages follow: those to read, and then those to write, which may be the same. At position
    # 0 the state is zero, whatever the pages to read hold. With n drafts there are n + 1 sets to
    # write: the state after each of the last n + 1 rows. Only the last set may be the one to read.
    pages: list[int]
    sample: SampleRequest | None = None
    logprobs: LogprobsRequest | None = None
    pool: PoolRequest | None = None
    copies: Sequence[tuple[int, int]] = ()  # source and target pages, copied before the step
    media: tuple[Span, ...] = ()  # all of the prompt's, since they may shift later positions
    embeddings: Mapping[bytes, memoryview] | None = None  # by item; may be longer than the item
    second_segment: int = 0  # the first token of type 1, in a pair of texts; 0 if there is none
    adapter: int = -1  # a slot that `Backend.load_adapter` has filled; -1 for none

    @property
    def wanted_rows(self) -> int:
        """How many of its last rows need an output."""
        if self.pool:
            return self.pool.spare + self.pool.rows
        scored = len(self.logprobs.targets) if self.logprobs else 0
        return scored + (1 + len(self.sample.drafts) if self.sample else 0)

    @property
    def drafts(self) -> Sequence[int]:
        return self.sample.drafts if self.sample else ()


class ModelInput(Struct, frozen=True, array_like=True, gc=False):
    """The input of one forward pass. The rows of all chunks are packed together."""

    tokens: list[int]  # `-1 - r` is the token sampled from row `r` of the previous step's logits
    # For each chunk: its first position, its rows, its wanted rows, and whether those are pooled.
    # The wanted rows are its last. But if the model is not causal, a single one is its first.
    chunks: list[tuple[int, int, int, bool]]
    pages: list[int]  # each chunk's `pages`, one after another
    copies: list[tuple[int, int]]  # source and target pages, copied before the pass
    media: list[tuple[int, int, memoryview]]  # first row, row count and fp32 embeddings
    grids: list[tuple[int, bytes]]  # first row, and rotary positions as int64 [3][rows]
    # First row and row count of runs whose rows all see keys up to the run's last. How far back
    # they see is as for any row.
    bidirectional: list[tuple[int, int]] = []
    drafts: list[int] = []  # for each chunk, how many of its last rows are drafts
    second_segments: list[int] = []  # each chunk's `second_segment`; empty for a causal model
    adapters: list[int] = []  # each chunk's `adapter`; empty if none has one


class Batch(NamedTuple):
    inputs: ModelInput
    chunks: Sequence[Chunk]  # for what they request; a slice's other ranks get only `inputs`


class StepOutput(Struct, frozen=True, gc=False):
    """What one step gave one sequence."""

    tokens: tuple[int, ...] = ()  # none if none was requested, or a grammar's mask was late
    logprobs: tuple[Logprobs, ...] = ()  # one for each token, if they were requested
    prompt_logprobs: list[Logprobs] | None = None
    pooled: bytes | None = None


def make_batch(chunks: Sequence[Chunk], config: ModelConfig) -> Batch:
    if not config.causal:
        chunks = [_with_spare_row(chunk) for chunk in chunks]
    return Batch(flatten(chunks, config, [chunk.wanted_rows for chunk in chunks]), chunks)


def flatten(chunks: Sequence[Chunk], config: ModelConfig, wanted: Sequence[int]) -> ModelInput:
    """`wanted` says how many of each chunk's last rows need an output."""
    flat = ModelInput([], [], [], [], [], [])
    for chunk, rows in zip(chunks, wanted, strict=True):
        flat.copies.extend(chunk.copies)
        if chunk.media:
            _add_media(flat, chunk, config)
        flat.tokens.extend(chunk.tokens)
        flat.pages.extend(chunk.pages)
        flat.drafts.append(len(chunk.drafts))
        flat.chunks.append((chunk.position, len(chunk.tokens), rows, chunk.pool is not None))
    if not config.causal:
        flat.second_segments.extend(chunk.second_segment for chunk in chunks)
    if any(chunk.adapter >= 0 for chunk in chunks):
        flat.adapters.extend(chunk.adapter for chunk in chunks)
    return flat


def _with_spare_row(chunk: Chunk) -> Chunk:
    """To pool only the last row, want the last two, since a single wanted row means the first."""
    pool = chunk.pool
    if pool and pool.rows == 1 and pool.reduction != "first" and len(chunk.tokens) > 1:
        return replace(chunk, pool=replace(pool, spare=1))
    return chunk


def _add_media(flat: ModelInput, chunk: Chunk, config: ModelConfig) -> None:
    first_row, row_bytes = len(flat.tokens), 4 * config.media_width
    for span in chunk.media:
        if inside := _overlap(chunk, span):
            start = (span.first + inside.start - span.start) * row_bytes
            item = memoryview((chunk.embeddings or {}).get(span.key, b"")).cast("B")
            rows = item[start : start + len(inside) * row_bytes]
            if len(rows) < len(inside) * row_bytes:
                raise ValueError("a chunk lacks the embeddings of its media, or has smaller ones")
            flat.media.append((first_row + inside.start - chunk.position, len(inside), rows))
            if config.bidirectional_media:
                if inside.stop < span.end:
                    raise ValueError("a chunk ends inside media whose rows see each other")
                flat.bidirectional.append(flat.media[-1][:2])
    if config.rope.axes:
        flat.grids.append((first_row, grid_positions(chunk).tobytes()))


def grid_positions(chunk: Chunk) -> NDArray[np.int64]:
    """Rotary positions as [time, height or width][token]. Text has the same on all three."""
    plain = np.arange(chunk.position, chunk.position + len(chunk.tokens))
    positions = np.empty((3, len(plain)), np.int64)
    shift = done = 0
    for span in chunk.media:
        stretch = span.stretch
        if not stretch.places:
            continue
        if inside := _overlap(chunk, span):
            start, stop = inside.start - chunk.position, inside.stop - chunk.position
            places = np.frombuffer(stretch.places, "<i4").reshape(3, stretch.rows)
            positions[:, done:start] = plain[done:start] + shift
            positions[:, start:stop] = places[:, plain[start:stop] - span.start]
            positions[:, start:stop] += span.start + shift
            done = stop
        elif span.start > chunk.position:
            break
        shift += stretch.advance - stretch.rows
    positions[:, done:] = plain[done:] + shift
    return positions


def _overlap(chunk: Chunk, span: Span) -> range:
    return range(max(chunk.position, span.start), min(chunk.position + len(chunk.tokens), span.end))

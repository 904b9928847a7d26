"""What media changes in a chunk: some rows' embeddings, and the rotary positions from there on."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from baton.backends.batch import Chunk
from baton.protocol.media import Span


def media_rows(chunk: Chunk, width: int) -> Iterator[tuple[int, NDArray[np.float32]]]:
    """For each span that it has rows of: its first such row, and a view of their embeddings."""
    for span in chunk.media:
        if inside := _overlap(chunk, span):
            if not chunk.embeddings or span.key not in chunk.embeddings:
                raise ValueError("a chunk lacks the embeddings of its media")
            first = span.first + inside.start - span.start
            item = chunk.embeddings[span.key]
            values = np.frombuffer(item, np.float32, len(inside) * width, first * width * 4)
            yield inside.start - chunk.position, values.reshape(len(inside), width)


def grid_positions(chunk: Chunk) -> NDArray[np.int64]:
    """[time, height or width][token]. Text has the same position on all three."""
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

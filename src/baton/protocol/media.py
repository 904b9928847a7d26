"""Images, video and audio, as a prompt refers to them.

An item's embeddings are a matrix of fp32, with a row for each of its placeholder tokens. A row is
`ModelConfig.media_width` wide. They are kept and moved in blocks of as many rows as a page has.
"""

import struct
from collections.abc import Iterable
from typing import Literal

from msgspec import Struct

from baton.protocol.model import PAGE_TOKENS

Modality = Literal["image", "video", "audio"]
FILE_ROWS = 2 * PAGE_TOKENS


class Stretch(Struct, frozen=True, array_like=True):
    """Placeholders that follow one another with no text between them."""

    rows: int
    # Where positions follow a grid: int32 [3][rows] (time, height, width), counted from the
    # position that the first row would have had as text. The next token comes `advance` after that.
    places: bytes = b""
    advance: int = 0


class Item(Struct, frozen=True):
    """One picture, clip or sound, after the model's processor."""

    key: bytes  # the SHA-256 of its content and of the options that it was processed with
    text: str  # what the template's placeholder is replaced with
    token: int  # the id in that text which stands for one row
    stretches: tuple[Stretch, ...]
    payload: bytes  # all that a tower needs; only the media package looks inside

    @property
    def rows(self) -> int:
        return sum(stretch.rows for stretch in self.stretches)


class File(Struct, frozen=True, array_like=True):
    """In msgpack, an item's payload for workers that read "files" with a processor of their own.

    Only they know its length. Its one stretch has FILE_ROWS, so that it has pages to be routed by.
    """

    modality: Modality
    token: int  # its placeholder
    data: bytes


class Span(Struct, frozen=True, array_like=True):
    """Where a stretch lies in a prompt. A prompt's spans are in order, and do not overlap."""

    start: int
    stretch: Stretch
    key: bytes  # of its item
    first: int  # the item's row that it begins with
    total: int  # of the item's rows

    @property
    def end(self) -> int:
        return self.start + self.stretch.rows


def too_many_rows(rows: int, blocks: int) -> str:
    return (
        f"an item has {rows} tokens, and the embedding cache holds {blocks * PAGE_TOKENS}; "
        "lower its resolution, or raise --mm-cache-gb"
    )


def page_marks(spans: Iterable[Span]) -> dict[int, bytes]:
    """By page, what shapes it besides its tokens."""
    marks: dict[int, bytes] = {}
    for span in spans:
        mark = span.key + struct.pack("<3I", span.start, span.end, span.first)
        for page in range(span.start // PAGE_TOKENS, (span.end - 1) // PAGE_TOKENS + 1):
            marks[page] = marks.get(page, b"") + mark
    return marks

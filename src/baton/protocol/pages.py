"""Page arithmetic and page keys.

Each kind of key is hashed under its own prefix, so no salt can make one kind equal another.
"""

import hashlib
import struct
from collections.abc import Callable, Mapping, Sequence

import msgspec

from baton.protocol.model import PAGE_TOKENS
from baton.protocol.sequence import Scope

_PAGE_BYTES = 4 * PAGE_TOKENS
_STRETCH = 32 * PAGE_TOKENS


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_TOKENS)


def whole_pages(tokens: int) -> int:
    """`tokens`, rounded down to the end of a page."""
    return tokens - tokens % PAGE_TOKENS


def root_key(fingerprint: bytes, scope: Scope) -> bytes:
    """The parent of a sequence's first page."""
    return hashlib.sha256(b"root" + fingerprint + msgspec.msgpack.encode(scope)).digest()


def page_keys(
    parent: bytes, tokens: Sequence[int], marks: Mapping[int, bytes] | None = None, first: int = 0
) -> list[bytes]:
    """The key of each full page of `tokens`, which follow the page `parent`.

    `marks` are those of `media.page_marks`, and `first` is the number of the first page here.
    """
    data, sha256 = struct.pack(f"<{len(tokens)}I", *tokens), hashlib.sha256
    starts = range(0, len(data) - _PAGE_BYTES + 1, _PAGE_BYTES)
    pages = [data[at : at + _PAGE_BYTES] for at in starts]
    if marks:
        pages = [page + marks.get(number, b"") for number, page in enumerate(pages, first)]
    return [parent := sha256(b"page" + parent + page).digest() for page in pages]


def tail_key(parent: bytes, tokens: Sequence[int], mark: bytes) -> bytes:
    """The key of a page's first few tokens."""
    data = struct.pack(f"<B{len(tokens)}I", len(tokens), *tokens)
    return hashlib.sha256(b"tail" + parent + data + mark).digest()


def part_key(key: bytes, part: int) -> bytes:
    """The key of one of a page's blocks (see cache_shape.py). Its short key is `short ^ part`."""
    return bytes([key[0] ^ part]) + key[1:] if part else key


def short_key(key: bytes) -> int:
    """A page's key in routing hints, where a collision costs only a poor route."""
    return int.from_bytes(key[:8], "little")


def short_keys(
    fingerprint: bytes,
    scope: Scope,
    tokens: Sequence[int],
    goes_on: Callable[[int], bool] = lambda _: True,
    marks: Mapping[int, bytes] | None = None,
) -> list[int]:
    """The short keys of the full pages. It hashes 32 at a time, while `goes_on(last key)`."""
    parent, found = root_key(fingerprint, scope), list[int]()
    for start in range(0, whole_pages(len(tokens)), _STRETCH):
        keys = page_keys(parent, tokens[start : start + _STRETCH], marks, start // PAGE_TOKENS)
        parent = keys[-1]
        found += struct.unpack(f"<{4 * len(keys)}Q", b"".join(keys))[::4]
        if not goes_on(found[-1]):
            break
    return found

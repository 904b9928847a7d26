"""Page arithmetic and page keys."""

import hashlib
import struct
from collections.abc import Sequence

from baton.protocol.model import PAGE_TOKENS

_PAGE_BYTES = 4 * PAGE_TOKENS


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_TOKENS)


def whole_pages(tokens: int) -> int:
    """`tokens`, rounded down to the end of a page."""
    return tokens - tokens % PAGE_TOKENS


def root_key(fingerprint: bytes, salt: bytes) -> bytes:
    """The parent of a sequence's first page."""
    return hashlib.sha256(fingerprint + salt).digest() if salt else fingerprint


def page_keys(parent: bytes, tokens: Sequence[int]) -> list[bytes]:
    """The key of each full page of `tokens`, which follow the page `parent`."""
    data, sha256 = struct.pack(f"<{len(tokens)}I", *tokens), hashlib.sha256
    starts = range(0, len(data) - _PAGE_BYTES + 1, _PAGE_BYTES)
    return [parent := sha256(parent + data[at : at + _PAGE_BYTES]).digest() for at in starts]


def short_key(key: bytes) -> int:
    """A page's name in hints, where a collision costs only a poor choice."""
    return int.from_bytes(key[:8], "little")


def short_keys(fingerprint: bytes, salt: bytes, tokens: Sequence[int]) -> list[int]:
    keys = b"".join(page_keys(root_key(fingerprint, salt), tokens))
    return list(struct.unpack(f"<{len(keys) // 8}Q", keys)[::4])

"""Page arithmetic and page keys."""

import hashlib
import struct

from baton.protocol.model import PAGE_TOKENS

_TOKENS = struct.Struct(f"<{PAGE_TOKENS}I")


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_TOKENS)


def whole_pages(tokens: int) -> int:
    """`tokens`, rounded down to the end of a page."""
    return tokens - tokens % PAGE_TOKENS


def root_key(fingerprint: bytes, salt: bytes) -> bytes:
    """The parent of a sequence's first page."""
    return hashlib.sha256(fingerprint + salt).digest() if salt else fingerprint


def page_key(parent: bytes, tokens: list[int]) -> bytes:
    """The key of a full page."""
    return hashlib.sha256(parent + _TOKENS.pack(*tokens)).digest()

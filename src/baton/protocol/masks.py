"""The messages between a worker and its grammar process."""

from msgspec import Struct

from baton.protocol.sequence import Grammar


class MaskRequest(Struct, array_like=True):
    """Asks for the mask after `tokens`, which follow those already sent. None forgets the key."""

    key: int
    tokens: list[int] | None
    grammar: Grammar | None = None  # only in a key's first request


class MaskReply(Struct, array_like=True):
    key: int
    mask: bytes
    quick: bool = False  # it took little time, so the next one is worth waiting for
    error: str | None = None

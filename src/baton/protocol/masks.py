"""What a worker and the process that runs its grammars say to each other."""

from msgspec import Struct

from baton.protocol.sequence import Grammar


class Ask(Struct, array_like=True):
    """Asks for the mask after `tokens`, which follow those already sent. None forgets the key."""

    key: int
    tokens: list[int] | None
    grammar: Grammar | None = None  # the first time


class Answer(Struct, array_like=True):
    key: int
    mask: bytes
    quick: bool = False
    error: str | None = None

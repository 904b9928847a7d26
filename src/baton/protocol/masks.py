"""The messages between a worker and its grammar process."""

from msgspec import Struct

from baton.protocol.sequence import Grammar

GUESS_SECONDS = 0.002  # of CPU time, after which a guess grows no longer


class _Message(Struct, array_like=True, tag=True):
    key: int


class MaskRequest(_Message):
    """Asks for the mask after `tokens`, which follow those already sent. None forgets the key."""

    tokens: list[int] | None
    grammar: Grammar | None = None  # only in a key's first request
    guess: int | None = None  # asks for a `Guess` too, which is to have this position


class DraftMasksRequest(_Message):
    """Asks for the mask after each of `drafts`, which follow the key's last mask."""

    number: int
    drafts: list[int]


class MaskReply(_Message):
    mask: bytes
    quick: bool = False  # it took little time, so the next one is worth waiting for
    error: str | None = None
    guesses: bool = False  # the process now begins on a `Guess`, which it will send


class DraftMasks(_Message):
    """Masks for the first drafts. They end at one that is forbidden, that fails or that is slow."""

    number: int
    masks: list[bytes]


class Guess(_Message):
    """The tokens that are expected to follow the key's last mask, with a `Draft`'s priors."""

    position: int
    tokens: list[int]
    priors: list[float]


ToGrammars = MaskRequest | DraftMasksRequest
FromGrammars = MaskReply | DraftMasks | Guess

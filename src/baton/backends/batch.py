"""What a back end is asked in one step, and what it answers."""

from collections.abc import Callable, Mapping

from msgspec import Struct

from baton.protocol.media import Span
from baton.protocol.sequence import Logprobs, Reduction, Sampling


class SampleRequest(Struct, frozen=True, gc=False):
    """Asks for a token to follow `tokens`."""

    sampling: Sampling
    tokens: list[int]
    prompt_length: int


class LogprobsRequest(Struct, frozen=True):
    """Asks for the logprobs of tokens that are known. Each follows one row."""

    targets: list[int]
    top: int
    vocab: int


class PoolRequest(Struct, frozen=True):
    """Asks for the last `rows` hidden states to be folded into those before them."""

    reduction: Reduction
    rows: int
    so_far: bytes  # in float64; empty at first


class Chunk(Struct, frozen=True, gc=False):
    """Consecutive tokens of one sequence, to be computed in one step.

    What is asked is asked of its last rows: those of `score` and then that of `draw`.
    """

    tokens: list[int]
    position: int
    pages: list[int]  # from the sequence's first token to the chunk's last
    draw: SampleRequest | None = None
    score: LogprobsRequest | None = None
    reduce: PoolRequest | None = None
    copy_from: int | None = None  # a page to be copied to that of its first token beforehand
    media: tuple[Span, ...] = ()  # all of the prompt's, since they may shift later positions
    # By key, those of the items that it has rows of. They may be longer than the item.
    embeddings: Mapping[bytes, memoryview] | None = None


def wanted_rows(chunk: Chunk) -> int:
    if chunk.reduce:
        return chunk.reduce.rows
    return (len(chunk.score.targets) if chunk.score else 0) + (chunk.draw is not None)


class StepOutput(Struct, frozen=True, gc=False):
    token: int | None = None  # None if none was asked for, or its grammar's mask was not ready
    logprobs: Logprobs | None = None
    scores: list[Logprobs] | None = None
    reduced: bytes | None = None


# Called when a step's logits are ready. It gives the grammars' masks that are, by chunk number.
Masks = Callable[[], Mapping[int, bytes]]

"""A sequence, and the values that describe its progress."""

from typing import Literal

from msgspec import Struct

Finish = Literal["stop", "length"]


class Sampling(Struct, frozen=True):
    max_tokens: int
    vocab: int  # ids from here up have no text, and are never chosen
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    seed: int = 0
    choice: int = 0
    stop_ids: tuple[int, ...] = ()
    logprobs: int | None = None  # how many alternatives to list


class Sequence(Struct, frozen=True):
    """All that is needed to continue an answer. Everything else is derived from it."""

    prompt: tuple[int, ...]
    sampling: Sampling
    output: tuple[int, ...] = ()

    @property
    def length(self) -> int:
        return len(self.prompt) + len(self.output)

    @property
    def final_length(self) -> int:
        return len(self.prompt) + self.sampling.max_tokens


class LegId(Struct, frozen=True, array_like=True, gc=False):
    """One sequence's stay on one worker. It also names the lease on that stay's pages."""

    frontend: str  # its incarnation
    sequence: int
    epoch: int


class Logprobs(Struct, frozen=True, array_like=True):
    chosen: float
    top: list[tuple[int, float]]


class Tally(Struct, frozen=True, array_like=True):
    """Where a leg's KV came from, in tokens."""

    cached: int = 0
    fetched: int = 0
    computed_prompt: int = 0


class Chunk(Struct, frozen=True, gc=False):
    """Consecutive tokens of one sequence, to be computed in one step."""

    tokens: list[int]
    position: int
    pages: list[int]  # from the sequence's first token to the chunk's last
    sampling: Sampling | None  # set if a token is to be chosen after the last one


class Sample(Struct, frozen=True, gc=False):
    token: int
    logprobs: Logprobs | None = None

"""A sequence, and the values that describe its progress."""

from typing import Literal

from msgspec import Struct

from baton.protocol.media import Span

# The user of the first API key, and of every request if there is no key.
OPERATOR = ""

Finish = Literal["stop", "length"]
# How a prompt's hidden states are reduced to one. `weighted_sum` weighs position p by p + 1.
# `first` is only for a model that is not causal.
Reduction = Literal["first", "last", "sum", "weighted_sum", "max"]


class Grammar(Struct, frozen=True):
    source: str  # in llguidance's format
    end_ids: tuple[int, ...]  # what it allows once it is complete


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
    min_p: float = 0.0
    min_tokens: int = 0  # until then, `stop_ids` are not chosen
    bias: tuple[tuple[int, float], ...] = ()
    repetition_penalty: float = 1.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    grammar: Grammar | None = None
    # The results of these two are sent with the first token.
    prompt_logprobs: int | None = None
    reduction: Reduction | None = None  # for an embedding; that token's id then has no meaning
    seeded: bool = False  # the client chose the seed

    @property
    def needs_prompt_outputs(self) -> bool:
        """Whether it needs the output of every prompt token, and not only that of the last."""
        return self.prompt_logprobs is not None or self.reduction not in (None, "last")

    @property
    def penalises(self) -> bool:
        return bool(self.repetition_penalty != 1 or self.frequency_penalty or self.presence_penalty)


class Forward(Struct, frozen=True):
    """A client's HTTP request, which a vLLM worker forwards to its server as it came.

    The sequence's prompt is then only a hint for routing, and its tokens bring the `Reply`.
    """

    method: str
    path: str  # with its query
    headers: dict[str, str]
    body: bytes
    splits: bool = False  # it is JSON that asks for one answer to one prompt


class Reply(Struct, frozen=True, array_like=True):
    """The next piece of the reply to a `Forward`: whole events of a stream, or else all of it."""

    status: int
    content_type: str
    data: bytes


class Scope(Struct, frozen=True, array_like=True):
    """What a sequence runs on, and whose it is. Only sequences of one scope share KV pages."""

    model: str = ""  # empty for the server's first model
    adapter: str = ""  # an `Adapter`'s digest; empty for none
    salt: bytes = b""  # from the API key and `cache_salt`


class Sequence(Struct, frozen=True):
    """All that is needed to continue an answer. Everything else is derived from it."""

    prompt: tuple[int, ...]
    sampling: Sampling
    output: tuple[int, ...] = ()
    scope: Scope = Scope()
    request: str = ""  # its response's id, for the logs
    media: tuple[Span, ...] = ()
    forward: Forward | None = None
    user: str = OPERATOR  # workers are shared fairly between users, and then between their requests
    prediction: tuple[int, ...] = ()  # what the client expects the answer to be like
    second_segment: int = 0  # in a pair of texts, the first token of type 1; 0 if there is none
    # For a model that is not causal: how many of the prompt's first tokens are left out of pooling.
    unpooled: int = 0

    @property
    def history(self) -> str | None:
        """In words, any state besides KV that a new worker must rebuild from the output so far."""
        sampling = self.sampling
        if self.forward:
            return "a reply that is passed through"
        if sampling.grammar:
            return "an answer under a grammar"
        if sampling.frequency_penalty or sampling.presence_penalty:
            return "an answer with a frequency or presence penalty"
        return None

    @property
    def needs_prompt_outputs(self) -> bool:
        return self.sampling.needs_prompt_outputs and not self.output

    @property
    def length(self) -> int:
        return len(self.prompt) + len(self.output)

    @property
    def final_length(self) -> int:
        return len(self.prompt) + self.sampling.max_tokens

    @property
    def kv_tokens(self) -> int:
        """The most KV that it can need. The last token is never computed."""
        return self.final_length - 1


class LegId(Struct, frozen=True, array_like=True, gc=False):
    """One sequence's stay on one worker. It also names the lease on that stay's pages."""

    frontend: str  # the id of that frontend's process
    sequence: int
    epoch: int


class Logprobs(Struct, frozen=True, array_like=True):
    chosen: float
    top: list[tuple[int, float]]
    rank: int  # of the chosen token, from 1


class TokenCounts(Struct, frozen=True, array_like=True):
    """Where a leg's KV came from, and what became of its drafts, in tokens."""

    cached: int = 0
    fetched: int = 0
    computed_prompt: int = 0
    pull_seconds: float = 0.0  # spent copying
    expansion: int = 0  # how much longer the prompt became, where the worker reads "files"
    drafted: int = 0  # that a step checked
    accepted: int = 0
    # The part of those two that came from the request's `prediction`.
    predicted: int = 0
    accepted_predicted: int = 0

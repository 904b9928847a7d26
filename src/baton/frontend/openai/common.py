"""What the replies of all routes share: errors, usage, logprobs and the writers' base classes."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from typing import Any, Generic, TypeVar, cast

import msgspec
from msgspec import UNSET, Raw, Struct, UnsetType

from baton.errors import RequestError
from baton.frontend.admission import ServedModel
from baton.frontend.output import Delta, OutputProcessor
from baton.frontend.requests import GenerationRequest
from baton.protocol.sequence import Logprobs

R = TypeVar("R")
G = TypeVar("G", bound=GenerationRequest)
Json = dict[str, Any]
to_json = msgspec.json.Encoder().encode
DONE = b"data: [DONE]\n\n"
# Marks where `json_parts` inserts a long list. Valid JSON never contains this byte.
LAZY_LIST: list[Any] = [Raw(b"\0")]
_USAGE = b'"usage":{'  # no JSON string contains this, since its quotes are escaped


class ErrorInfo(Struct):
    message: str
    type: str
    param: str | None
    code: str | None


class Error(Struct):
    error: ErrorInfo


def error_body(error: RequestError) -> Error:
    kinds = {401: "authentication_error", 429: "rate_limit_error"}
    other = "server_error" if error.status >= 500 else "invalid_request_error"
    return Error(ErrorInfo(str(error), kinds.get(error.status, other), error.param, error.code))


class CachedTokens(Struct):
    cached_tokens: int


class PredictionTokens(Struct):
    accepted_prediction_tokens: int
    rejected_prediction_tokens: int


class Usage(Struct):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: CachedTokens
    completion_tokens_details: PredictionTokens | UnsetType = UNSET


class RankedLogprob(Struct):
    logprob: float
    rank: int
    decoded_token: str


# As in vLLM: for each prompt token but the first, the token and its alternatives, by id.
PromptLogprobs = list[dict[str, RankedLogprob] | None]


def rank_logprobs(
    token: int, score: Logprobs, count: int | None = None
) -> list[tuple[int, float, int]]:
    """The id, logprob and rank of a token, and then of its first `count` alternatives."""
    alternatives = [(*top, rank) for rank, top in enumerate(score.top[:count], 1)]
    return [(token, score.chosen, score.rank), *alternatives]


class ResponseWriter(ABC, Generic[R]):
    """Writes one request's output in a route's format."""

    def __init__(self, model: ServedModel, output: OutputProcessor, request: R) -> None:
        self.output = output
        self._request = request
        self._model = model
        self._created = output.origin.created

    @abstractmethod
    def parts(self, choices: list[list[Delta]]) -> Iterator[bytes]:
        """Yields the unstreamed reply's JSON in parts, so that a large one is never held whole."""


class StreamWriter(ResponseWriter[G]):
    """A writer that can also stream: `opening`, `events` for each delta, `closing` or `failure`."""

    keeps_tokens = False  # whether tokens stay in memory after their events are sent

    def opening(self) -> bytes:
        return b""

    @abstractmethod
    def events(self, delta: Delta) -> bytes: ...

    @abstractmethod
    def closing(self) -> bytes: ...

    @abstractmethod
    def failure(self, error: RequestError) -> bytes: ...

    def invariant_part(self, event: bytes) -> bytes:
        """The part of an event that is the same whenever its answer is. Usage depends on caches."""
        return event.partition(_USAGE)[0]


class ChunkWriter(StreamWriter[G]):
    """The stream of completions and chat: an event for each token, then usage, then `[DONE]`."""

    def __init__(self, model: ServedModel, output: OutputProcessor, request: G) -> None:
        super().__init__(model, output, request)
        options = request.stream_options
        self._final_usage = bool(options and options.include_usage)
        self._running_usage = bool(options and options.continuous_usage_stats)
        self._stop_ids = request.stop_token_ids or ()
        self._streamed = 0
        self._scores_written: dict[int, Raw] = {}  # by prompt; all its choices repeat them

    @property
    def _head(self) -> tuple[str, int, str, str | None]:
        """The fields that open the reply and each of its chunks."""
        output = self.output
        return output.id, self._created, output.admitted.model_name, output.system_fingerprint

    @abstractmethod
    def _chunk(self, delta: Delta | None, usage: Usage | UnsetType | None) -> Struct:
        """One event's body. If `delta` is None, it has usage and no choices."""

    def events(self, delta: Delta) -> bytes:
        self._streamed += delta.token is not None
        usage: Usage | UnsetType | None = UNSET
        if self._final_usage:
            usage = self._usage(self._streamed) if self._running_usage else None
        return event(self._chunk(delta, usage))

    def closing(self) -> bytes:
        return (event(self._chunk(None, self._usage())) if self._final_usage else b"") + DONE

    def failure(self, error: RequestError) -> bytes:
        return error_events(error)

    def invariant_part(self, event: bytes) -> bytes:
        """Leaves out the head too, whose fingerprint may change with --allow-mixed."""
        return event.partition(_USAGE)[0].partition(b'"choices":')[2]

    def _usage(self, written: int | None = None) -> Usage:
        output = self.output
        written = output.completion_tokens if written is None else written
        read = output.prompt_tokens
        return Usage(read, written, read + written, CachedTokens(output.cached_tokens))

    def _spell(self, token: int) -> str:
        as_id = self._request.return_tokens_as_token_ids
        return f"token_id:{token}" if as_id else self._model.tokenizer.spell(token)

    def _token_ids(self, deltas: list[Delta]) -> list[int] | UnsetType:
        return [d.token.id for d in deltas if d.token] if self._request.return_token_ids else UNSET

    def _prompt_ids(self, delta: Delta) -> tuple[int, ...] | UnsetType:
        wanted = self._request.return_token_ids and delta.first
        return self.output.prompt_of(delta.choice) if wanted else UNSET

    def _prompt_logprobs(self, delta: Delta) -> PromptLogprobs | UnsetType:
        if self._request.prompt_logprobs is None or not delta.first:
            return UNSET
        number = delta.choice // self.output.choices_per_prompt
        if number not in self._scores_written:
            entries = b",".join([b"null", *self._score_entries(delta.choice, number)])
            self._scores_written[number] = Raw(b"[%b]" % entries)
        return cast(PromptLogprobs, self._scores_written[number])

    def _score_entries(self, choice: int, number: int) -> Iterator[bytes]:
        output, spell = self.output, self._model.tokenizer.spell
        scores = output.prompt_logprobs.get(number, [])
        for token, score in zip(output.prompt_of(choice)[1:], scores, strict=False):
            ranked = rank_logprobs(token, score, self._request.prompt_logprobs)
            yield to_json({str(t): RankedLogprob(p, rank, spell(t)) for t, p, rank in ranked})


def json_parts(reply: Struct, items: Iterable[Struct]) -> Iterator[bytes]:
    """The JSON of `reply`, with `items` in place of its `LAZY_LIST`."""
    head, tail = to_json(reply).split(b"\0")
    yield head
    for index, item in enumerate(items):
        yield b"," * (index > 0) + to_json(item)
    yield tail


def event(body: Struct) -> bytes:
    return b"data: %b\n\n" % to_json(body)


def named_event(kind: str, fields: Json) -> bytes:
    return b"event: %b\ndata: %b\n\n" % (kind.encode(), to_json({"type": kind, **fields}))


def error_events(error: RequestError) -> bytes:
    """The events that end a stream of completions or chat on an error."""
    return event(error_body(error)) + DONE

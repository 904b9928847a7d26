"""Parses vLLM's replies on both routes, whole or as the events of a stream."""

from collections.abc import Iterator
from typing import Any

import msgspec
from msgspec import Struct

from baton.protocol.sequence import Logprobs
from baton.worker.vllm.client import Problem, ServerError


class _Score(Struct):
    logprob: float
    rank: int | None = None


class _Candidate(Struct):
    token_id: int
    logprob: float


class _Scores(Struct):
    rank: int | None = None
    top_logprobs: list[_Candidate] = []


class _Logprobs(Struct):
    top_logprobs: list[dict[str, float]] | None = None  # by "token_id:N"
    content: list[_Scores] | None = None

    def by_id(self) -> list[dict[int, float]]:
        if self.content is not None:
            return [{c.token_id: c.logprob for c in each.top_logprobs} for each in self.content]
        return [
            {int(name.rpartition(":")[2]): logprob for name, logprob in each.items()}
            for each in self.top_logprobs or []
        ]


_PromptScores = list[dict[int, _Score] | None] | None


class Choice(Struct):
    token_ids: list[int] | None = None
    finish_reason: str | None = None
    logprobs: _Logprobs | None = None
    prompt_logprobs: _PromptScores = None

    def tokens(self, alternatives: int | None) -> list[tuple[int, Logprobs | None]]:
        ids = self.token_ids or []
        if alternatives is None or not self.logprobs:
            return [(token, None) for token in ids]
        ranks = [each.rank for each in self.logprobs.content or []] or [None] * len(ids)
        return [
            (token, _ranked(token, scores, alternatives, rank))
            for token, scores, rank in zip(ids, self.logprobs.by_id(), ranks, strict=True)
        ]


class _Details(Struct):
    cached_tokens: int | None = None


class Usage(Struct):
    prompt_tokens: int
    prompt_tokens_details: _Details | None = None

    @property
    def cached(self) -> int | None:
        return self.prompt_tokens_details.cached_tokens if self.prompt_tokens_details else None


class Reply(Struct):
    choices: list[Choice] = []
    usage: Usage | None = None
    error: Problem | None = None

    def scores(self, prompt: tuple[int, ...], alternatives: int) -> list[Logprobs]:
        """The logprobs of every prompt token but the first."""
        scored = (self.choices[0].prompt_logprobs or [])[1:]
        return [
            _ranked(token, {t: s.logprob for t, s in each.items()}, alternatives, each[token].rank)
            for token, each in zip(prompt[1:], scored, strict=True)
            if each
        ]


class Prefilled(Struct):
    usage: Usage | None = None
    kv_transfer_params: dict[str, Any] | None = None


_decode = msgspec.json.Decoder(Reply).decode


def read_events(events: bytes) -> Iterator[Reply]:
    for event in events.split(b"\n\n"):
        if event.startswith(b"data: {"):
            reply = _decode(event[6:])
            if problem := reply.error:
                status = problem.code if isinstance(problem.code, int) else 500
                raise ServerError(problem.message[:1000], status)
            yield reply


def _ranked(token: int, scores: dict[int, float], count: int, rank: int | None = None) -> Logprobs:
    """The token's logprobs with `count` alternatives. `scores` has it and the likeliest few."""
    top = sorted(scores.items(), key=lambda each: (-each[1], each[0]))
    rank = rank or 1 + [t for t, _ in top].index(token)
    return Logprobs(scores[token], [t for t in top if t[0] != token or rank <= count][:count], rank)

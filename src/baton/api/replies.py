"""OpenAI's shapes for replies and errors."""

import secrets
import time
from abc import ABC, abstractmethod
from typing import Any

from baton.api.admission import ServedModel
from baton.api.answer import Piece
from baton.protocol.errors import RequestError

Json = dict[str, Any]


def error_body(error: RequestError) -> Json:
    kind = "invalid_request_error" if error.status < 500 else "server_error"
    if error.status == 429:
        kind = "rate_limit_error"
    return {
        "error": {"message": str(error), "type": kind, "param": error.param, "code": error.code}
    }


def usage(prompt_tokens: int, completion_tokens: int, cached_tokens: int) -> Json:
    return {
        "prompt_tokens": prompt_tokens,
        "completion_tokens": completion_tokens,
        "total_tokens": prompt_tokens + completion_tokens,
        "prompt_tokens_details": {"cached_tokens": cached_tokens},
    }


class Shape(ABC):
    """How one route writes an answer."""

    prefix: str
    whole_object: str
    chunk_object: str

    def __init__(self, model: ServedModel) -> None:
        self.id = f"{self.prefix}-{secrets.token_hex(16)}"
        self._model = model
        self._created = int(time.time())

    def envelope(self, kind: str, choices: list[Json]) -> Json:
        return {
            "id": self.id,
            "object": kind,
            "created": self._created,
            "model": self._model.name,
            "choices": choices,
        }

    @abstractmethod
    def whole(self, pieces: list[Piece]) -> Json:
        """The choice of an unstreamed reply."""

    @abstractmethod
    def chunk(self, piece: Piece) -> Json:
        """The choice of one event."""


class CompletionShape(Shape):
    prefix = "cmpl"
    whole_object = chunk_object = "text_completion"

    def whole(self, pieces: list[Piece]) -> Json:
        return {
            "index": 0,
            "text": "".join([piece.text for piece in pieces]),
            "logprobs": self._logprobs(pieces) if pieces[0].token.logprobs else None,
            "finish_reason": pieces[-1].finish,
        }

    def chunk(self, piece: Piece) -> Json:
        return self.whole([piece])

    def _logprobs(self, pieces: list[Piece]) -> Json:
        tokens, chosen, tops = [], [], []
        for piece in pieces:
            logprobs = piece.token.logprobs
            assert logprobs
            top: dict[str, float] = {}
            # Parts of characters can share a spelling. The likelier one keeps it.
            for token, logprob in [*logprobs.top, (piece.token.id, logprobs.chosen)]:
                top.setdefault(self._model.tokenizer.spell(token), logprob)
            tokens.append(self._model.tokenizer.spell(piece.token.id))
            chosen.append(logprobs.chosen)
            tops.append(top)
        offsets = [piece.offset for piece in pieces]
        return {
            "tokens": tokens,
            "token_logprobs": chosen,
            "top_logprobs": tops,
            "text_offset": offsets,
        }


class ChatShape(Shape):
    prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def whole(self, pieces: list[Piece]) -> Json:
        message = {"role": "assistant", "content": "".join(piece.text for piece in pieces)}
        finish = pieces[-1].finish
        return {"index": 0, "message": message, "logprobs": None, "finish_reason": finish}

    def chunk(self, piece: Piece) -> Json:
        delta = {"content": piece.text}
        if piece.number == 1:
            delta["role"] = "assistant"
        return {"index": 0, "delta": delta, "logprobs": None, "finish_reason": piece.finish}

"""Finishes what the workers have pooled: divides a mean, normalises, or applies an activation.

Each input's result is computed from its own row, so it is the same bits in any request.
"""

import math
from collections.abc import Iterator
from typing import TypeVar

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from baton.errors import RequestError
from baton.frontend.openai.common import ResponseWriter
from baton.frontend.pooling.request import PoolingRequest
from baton.protocol.defaults import mean_divisor
from baton.protocol.sequence import Sequence

P = TypeVar("P", bound=PoolingRequest)

_BLOCK = 64  # rows that are computed together; a request's may take hundreds of megabytes


class PoolingUsage(Struct):
    prompt_tokens: int
    total_tokens: int


class CompletionUsage(PoolingUsage):
    """vLLM gives scores and classes the usage of a completion."""

    completion_tokens: int = 0


class PoolingWriter(ResponseWriter[P]):
    @property
    def _head(self) -> tuple[str, int, str]:
        """The reply's id, time and model."""
        return self.output.id, self._created, self.output.admitted.model_name

    @property
    def _tokens(self) -> tuple[int, int]:
        """The usage's prompt tokens and total."""
        tokens = self.output.prompt_tokens + self.output.admitted.unread_tokens
        return tokens, tokens

    def _vectors(self, dimensions: int | None, *, normalize: bool) -> Iterator[NDArray[np.float64]]:
        """Each input's result, in order. It raises at once if the request was aborted."""
        count = len(self.output.admitted.prompts)
        if len(self.output.reduced) < count:
            raise RequestError("the request was aborted", status=409, code="aborted")
        blocks = (range(start, min(start + _BLOCK, count)) for start in range(0, count, _BLOCK))
        return (row for block in blocks for row in self._block(block, dimensions, normalize))

    def _block(self, rows: range, dimensions: int | None, normalize: bool) -> NDArray[np.float64]:
        output = self.output
        pooled = np.frombuffer(b"".join(output.reduced[index] for index in rows))
        divisors = np.array([[self._divisor(output.admitted.prompts[index][0])] for index in rows])
        vectors: NDArray[np.float64] = pooled.reshape(len(rows), -1)[:, :dimensions] / divisors
        if normalize:
            vectors /= np.maximum(np.sqrt(np.sum(vectors * vectors, 1, keepdims=True)), 1e-12)
        return vectors

    def _divisor(self, sequence: Sequence) -> float:
        pooling, count = self._model.pooling, len(sequence.prompt) - sequence.unpooled
        return 1.0 if pooling.has_head else mean_divisor(pooling.mode, count, sequence.unpooled)

    def _class_scores(self) -> list[list[float]]:
        """For each input, a classifier's score for each label."""
        each: list[list[float]] = [row.tolist() for row in self._vectors(None, normalize=False)]
        activation = self._model.pooling.activation
        if self._request.use_activation is False or activation == "identity":
            return each
        if activation == "softmax":
            return list(map(_softmax, each))
        return [[_softmax([logit, 0.0])[0] for logit in logits] for logits in each]


def _softmax(logits: list[float]) -> list[float]:
    """NumPy's `exp` differs in its last bit from one instruction set to another."""
    largest = max(logits)
    weights = [math.exp(logit - largest) for logit in logits]
    total = math.fsum(weights)
    return [weight / total for weight in weights]

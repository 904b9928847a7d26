"""/v1/embeddings."""

import base64
from typing import Annotated, ClassVar, Literal

import numpy as np
from msgspec import Meta, Struct
from numpy.typing import NDArray

from baton.api.admission import Job, ServedModel, read_prompt, salt
from baton.api.answer import Answer, Piece
from baton.api.replies import Shape
from baton.api.requests import Prompted, Prompts, Unsupported, each_prompt
from baton.protocol.defaults import PoolingMode
from baton.protocol.errors import RequestError
from baton.protocol.sequence import Reduction, Sampling, Sequence

# In a decoder, the first token's state is the last of a prompt that ends there.
_REDUCTIONS: dict[PoolingMode, Reduction] = {
    "last": "last",
    "first": "last",
    "mean": "sum",
    "mean_sqrt_length": "sum",
    "weighted_mean": "weighted_sum",
    "max": "max",
}


class Embed(Prompted, kw_only=True):
    prefix: ClassVar[str] = "embd-"
    unsupported: ClassVar[Unsupported] = {
        "embed_dtype": ["float32"],
        "endianness": ["native", "little"],
        "messages": [],
        "padding": ["do_not_pad"],
    }

    input: Prompts
    encoding_format: Literal["float", "base64"] | None = None
    dimensions: Annotated[int, Meta(ge=1)] | None = None
    normalize: bool | None = None
    use_activation: bool | None = None  # vLLM's newer name for `normalize`

    def admit(self, model: ServedModel) -> Job:
        if model.pooling.refusal:
            raise RequestError(model.pooling.refusal, param="model")
        if (self.dimensions or 0) > model.hidden:
            raise RequestError(f"dimensions may be {model.hidden} at most", param="dimensions")
        sampling = Sampling(1, model.spoken_vocab, reduction=_REDUCTIONS[model.pooling.mode])
        prompts = [
            read_prompt(model, self, each, "input", special=True)
            for each in each_prompt(self.input, "input")
        ]
        end = 1 if model.pooling.mode == "first" else None
        sequences = [[Sequence(prompt[:end], sampling, salt=salt(self))] for prompt in prompts]
        unread = sum(map(len, prompts)) - len(prompts) if end else 0
        return Job(sequences, silent=True, unread_tokens=unread)

    def shape(self, model: ServedModel, answer: Answer) -> "EmbeddingShape":
        return EmbeddingShape(model, answer, self)


class Embedding(Struct):
    index: int
    embedding: list[float] | str
    object: Literal["embedding"] = "embedding"


class EmbeddingUsage(Struct):
    prompt_tokens: int
    total_tokens: int


class Embeddings(Struct):
    id: str
    created: int
    model: str
    data: list[Embedding]
    usage: EmbeddingUsage
    object: Literal["list"] = "list"


class EmbeddingShape(Shape):
    def __init__(self, model: ServedModel, answer: Answer, request: Embed) -> None:
        super().__init__(model, answer)
        self._request = request

    def whole(self, choices: list[list[Piece]]) -> Embeddings:
        answer, as_text = self.answer, self._request.encoding_format == "base64"
        if len(answer.reduced) < len(choices):
            raise RequestError("the request was aborted", status=409, code="aborted")
        data = [
            Embedding(i, base64.b64encode(vector.data).decode() if as_text else vector.tolist())
            for i, vector in enumerate(map(self._vector, range(len(choices))))
        ]
        tokens = answer.prompt_tokens + answer.job.unread_tokens
        usage = EmbeddingUsage(tokens, tokens)
        return Embeddings(answer.id, self._created, self._model.names[0], data, usage)

    def _vector(self, index: int) -> NDArray[np.float32]:
        request, pooling = self._request, self._model.pooling
        count = len(self.answer.prompt_of(index))
        divisors = {
            "mean": count,
            "mean_sqrt_length": count**0.5,
            "weighted_mean": count * (count + 1) / 2,
        }
        vector = np.frombuffer(self.answer.reduced[index])[: request.dimensions]
        vector = vector / divisors.get(pooling.mode, 1)
        asked = [request.use_activation, request.normalize, pooling.normalize]
        if next(choice for choice in asked if choice is not None):
            vector = vector / max(np.sqrt(np.sum(vector * vector)), 1e-12)
        return np.asarray(vector, "<f4")

"""/v1/embeddings: the request, and then its reply."""

import base64
import dataclasses
from collections.abc import Iterator
from typing import Annotated, ClassVar, Literal

import numpy as np
from msgspec import Meta, Struct
from numpy.typing import NDArray

from baton.errors import RequestError
from baton.frontend.admission import AdmittedRequest, ServedModel, read_prompt, scope
from baton.frontend.openai.common import LAZY_LIST, ResponseWriter, json_parts
from baton.frontend.output import Delta, OutputProcessor
from baton.frontend.requests import (
    Name,
    PromptRequest,
    Prompts,
    Task,
    Unsupported,
    each_prompt,
    prompt_param,
)
from baton.protocol.defaults import STANDARD_PROMPTS, Pooling, PoolingMode
from baton.protocol.sequence import Reduction, Sampling, Sequence

# Attention is causal, so `first` is computed as the last state of a prompt cut after that token.
_REDUCTIONS: dict[PoolingMode, Reduction] = {
    "last": "last",
    "first": "last",
    "mean": "sum",
    "mean_sqrt_length": "sum",
    "weighted_mean": "weighted_sum",
    "max": "max",
}


class EmbeddingRequest(PromptRequest, kw_only=True):
    prefix: ClassVar[str] = "embd-"
    task: ClassVar[Task] = "embed"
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
    prompt_name: Name | None = None  # a prompt that the model defines; "" means none
    input_type: Name | None = None  # vLLM's name for `prompt_name`

    def admit(self, model: ServedModel) -> AdmittedRequest:
        pooling = model.pooling
        if (self.dimensions or 0) > model.hidden:
            raise RequestError(f"dimensions may be {model.hidden} at most", param="dimensions")
        given = each_prompt(self.input, "input")
        prefixes = [self._prefix(pooling, each) for each in given]
        unpooled = {prefix: self._count_unpooled(model, prefix) for prefix in set(prefixes)}
        sampling = Sampling(1, model.text_vocab, reduction=_REDUCTIONS[pooling.mode])
        sequences, unread = [], 0
        for index, (prefix, each) in enumerate(zip(prefixes, given, strict=True)):
            param = prompt_param("input", index, len(given))
            ids = self._read(model, prefix + each if isinstance(each, str) else each, param)
            needed = ids[: unpooled[prefix] + 1] if pooling.mode == "first" else ids
            sequences.append([Sequence(needed, sampling, scope=scope(self))])
            unread += len(ids) - len(needed)
        return AdmittedRequest(sequences, drops_token=True, unread_tokens=unread)

    def _prefix(self, pooling: Pooling, given: str | list[int]) -> str:
        """The model's named prompt to put before an input. An input of token ids gets none."""
        param, name = "prompt_name", self.prompt_name
        # Clients of other servers send `input_type` whatever the model is.
        if name is None and any(pooling.prompts.values()):
            param, name = "input_type", self.input_type
        if name is None:
            return pooling.prompts.get(pooling.default_prompt, "") if isinstance(given, str) else ""
        prompts = STANDARD_PROMPTS | pooling.prompts
        if name and name not in prompts:
            raise RequestError(
                f"{param} is {name!r}; this model's prompts are {', '.join(prompts)}", param=param
            )
        if prompts.get(name) and not isinstance(given, str):
            raise RequestError(f"{param} needs input as text, not as token ids", param=param)
        return prompts.get(name, "")

    def _count_unpooled(self, model: ServedModel, prefix: str) -> int:
        """How many leading tokens the pooling skips, counted as sentence-transformers does."""
        if not prefix or model.pooling.include_prompt:
            return 0
        if _REDUCTIONS[model.pooling.mode] != "last":
            raise RequestError(
                "this model leaves its prompt out of the pooling (include_prompt is false), which "
                'is supported only for lasttoken and cls pooling; prompt_name "" adds no prompt',
                param="prompt_name",
            )
        tokenizer = model.tokenizer
        ids = tokenizer.encode(prefix, add_special_tokens=self.add_special_tokens is not False)
        return len(ids) - len(tokenizer.special_ids.intersection(ids[-1:]))

    def _read(self, model: ServedModel, given: str | list[int], param: str) -> tuple[int, ...]:
        limit = min(model.pooling.max_length or model.max_length, model.max_length)
        if self.truncate_prompt_tokens:
            model = dataclasses.replace(model, max_length=limit)
        ids = read_prompt(model, self, given, param, special=True)
        if len(ids) > limit:
            raise RequestError(
                f"{param} has {len(ids)} tokens, and this model's max_seq_length is {limit}; "
                "split it, or set truncate_prompt_tokens to -1 to have it cut",
                param=param,
                code="context_length_exceeded",
            )
        return ids

    def writer(self, model: ServedModel, output: OutputProcessor) -> "EmbeddingWriter":
        return EmbeddingWriter(model, output, self)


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


class EmbeddingWriter(ResponseWriter[EmbeddingRequest]):
    def parts(self, choices: list[list[Delta]]) -> Iterator[bytes]:
        output = self.output
        tokens = output.prompt_tokens + output.admitted.unread_tokens
        usage = EmbeddingUsage(tokens, tokens)
        reply = Embeddings(output.id, self._created, output.admitted.model_name, LAZY_LIST, usage)
        return json_parts(reply, self.embeddings())

    def embeddings(self) -> Iterator[Embedding]:
        count = len(self.output.admitted.prompts)
        as_text = self._request.encoding_format == "base64"
        if len(self.output.reduced) < count:
            raise RequestError("the request was aborted", status=409, code="aborted")
        return (
            Embedding(i, base64.b64encode(vector.data).decode() if as_text else vector.tolist())
            for i, vector in enumerate(map(self._vector, range(count)))
        )

    def _vector(self, index: int) -> NDArray[np.float32]:
        request, pooling = self._request, self._model.pooling
        count = len(self.output.prompt_of(index))
        divisors = {
            "mean": count,
            "mean_sqrt_length": count**0.5,
            "weighted_mean": count * (count + 1) / 2,
        }
        dimensions = request.dimensions or pooling.dimensions
        vector = np.frombuffer(self.output.reduced[index])[:dimensions]
        vector = vector / divisors.get(pooling.mode, 1)
        asked = [request.use_activation, request.normalize, pooling.normalize]
        if next(choice for choice in asked if choice is not None):
            vector = vector / max(np.sqrt(np.sum(vector * vector)), 1e-12)
        return np.asarray(vector, "<f4")

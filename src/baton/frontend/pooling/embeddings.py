"""/v1/embeddings: the request, and then its reply."""

import base64
from collections.abc import Iterator
from typing import Annotated, ClassVar, Literal

from msgspec import Meta, Struct

from baton.errors import RequestError
from baton.frontend.admission import AdmittedRequest, ServedModel
from baton.frontend.openai.common import LAZY_LIST, json_parts
from baton.frontend.output import Delta, OutputProcessor
from baton.frontend.pooling.request import PoolingRequest
from baton.frontend.pooling.results import PoolingUsage, PoolingWriter
from baton.frontend.requests import Name, Prompts, Task, Unsupported, each_prompt
from baton.protocol.defaults import Pooling


class EmbeddingRequest(PoolingRequest, kw_only=True):
    prefix: ClassVar[str] = "embd-"
    task: ClassVar[Task] = "embed"
    unsupported: ClassVar[Unsupported] = PoolingRequest.unsupported | {
        "embed_dtype": ["float32"],
        "endianness": ["native", "little"],
    }

    input: Prompts
    encoding_format: Literal["float", "base64"] | None = None
    dimensions: Annotated[int, Meta(ge=1)] | None = None
    normalize: bool | None = None  # vLLM's older name for `use_activation`
    input_type: Name | None = None  # vLLM's name for `prompt_name`

    def inputs(self) -> list[str | list[int]]:
        return each_prompt(self.input, "input")

    def named_prompt(self, pooling: Pooling) -> tuple[str, str | None]:
        # Clients of other servers send `input_type` whatever the model is.
        if self.prompt_name is None and any(pooling.prompts.values()):
            return "input_type", self.input_type
        return "prompt_name", self.prompt_name

    def admit(self, model: ServedModel) -> AdmittedRequest:
        if (self.dimensions or 0) > (width := model.pooling.width or model.hidden):
            raise RequestError(f"dimensions may be {width} at most", param="dimensions")
        prompt = self.prompt_text(model.pooling, given := self.inputs())
        return self.admit_inputs(model, self.reader(model).read(given, "input", prompt))

    def writer(self, model: ServedModel, output: OutputProcessor) -> "EmbeddingWriter":
        return EmbeddingWriter(model, output, self)


class Embedding(Struct):
    index: int
    embedding: list[float] | str
    object: Literal["embedding"] = "embedding"


class Embeddings(Struct):
    id: str
    created: int
    model: str
    data: list[Embedding]
    usage: PoolingUsage
    object: Literal["list"] = "list"


class EmbeddingWriter(PoolingWriter[EmbeddingRequest]):
    def parts(self, choices: list[list[Delta]]) -> Iterator[bytes]:
        reply = Embeddings(*self._head, LAZY_LIST, PoolingUsage(*self._tokens))
        return json_parts(reply, self.embeddings())

    def embeddings(self) -> Iterator[Embedding]:
        request, pooling = self._request, self._model.pooling
        asked = [request.use_activation, request.normalize, pooling.normalize]
        normalize = next(choice for choice in asked if choice is not None)
        vectors = self._vectors(request.dimensions or pooling.dimensions, normalize=normalize)
        as_text = request.encoding_format == "base64"
        return (
            Embedding(i, base64.b64encode(vector.data).decode() if as_text else vector.tolist())
            for i, vector in enumerate(row.astype("<f4") for row in vectors)
        )

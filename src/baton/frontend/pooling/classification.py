"""/classify, with vLLM's fields: the request, and then its reply."""

from collections.abc import Iterator
from typing import ClassVar, Literal

from msgspec import Struct

from baton.frontend.admission import AdmittedRequest, ServedModel
from baton.frontend.openai.common import LAZY_LIST, json_parts
from baton.frontend.output import Delta, OutputProcessor
from baton.frontend.pooling.request import PoolingRequest
from baton.frontend.pooling.results import CompletionUsage, PoolingWriter
from baton.frontend.requests import Prompts, Task, each_prompt


class ClassifyRequest(PoolingRequest, kw_only=True):
    prefix: ClassVar[str] = "classify-"
    task: ClassVar[Task] = "classify"

    input: Prompts

    def inputs(self) -> list[str | list[int]]:
        return each_prompt(self.input, "input")

    def admit(self, model: ServedModel) -> AdmittedRequest:
        prompt = self.prompt_text(model.pooling, given := self.inputs())
        return self.admit_inputs(model, self.reader(model).read(given, "input", prompt))

    def writer(self, model: ServedModel, output: OutputProcessor) -> "ClassifyWriter":
        return ClassifyWriter(model, output, self)


class Classification(Struct):
    index: int
    label: str  # the one with the highest score
    probs: list[float]
    num_classes: int


class Classifications(Struct):
    id: str
    created: int
    model: str
    data: list[Classification]
    usage: CompletionUsage
    object: Literal["list"] = "list"


class ClassifyWriter(PoolingWriter[ClassifyRequest]):
    def parts(self, choices: list[list[Delta]]) -> Iterator[bytes]:
        reply = Classifications(*self._head, LAZY_LIST, CompletionUsage(*self._tokens))
        return json_parts(reply, self.classifications())

    def classifications(self) -> list[Classification]:
        labels = self._model.pooling.labels
        return [
            Classification(index, labels[scores.index(max(scores))], scores, len(scores))
            for index, scores in enumerate(self._class_scores())
        ]

"""The state of one Python request, and how its deltas become vLLM-style outputs."""

import asyncio
from abc import ABC, abstractmethod
from dataclasses import replace
from typing import Generic, TypeVar

from baton.errors import RequestError
from baton.frontend.admission import AdmittedRequest, ServedModel
from baton.frontend.openai.chat import ChatRequest
from baton.frontend.openai.common import rank_logprobs
from baton.frontend.openai.completions import CompletionRequest
from baton.frontend.openai.responses import ResponsesRequest
from baton.frontend.output import Delta, OutputProcessor
from baton.frontend.pooling.classification import ClassifyRequest
from baton.frontend.pooling.embeddings import EmbeddingRequest
from baton.frontend.pooling.scoring import ScoreRequest
from baton.frontend.service import AnyRequest, Service
from baton.llm.outputs import (
    ClassificationOutput,
    ClassificationRequestOutput,
    CompletionOutput,
    EmbeddingOutput,
    EmbeddingRequestOutput,
    Logprob,
    RequestOutput,
    ScoringOutput,
    ScoringRequestOutput,
)
from baton.llm.params import LoRARequest, RequestOutputKind
from baton.protocol.adapters import Adapter
from baton.protocol.sequence import Logprobs

T = TypeVar("T")
TextRequest = CompletionRequest | ChatRequest


class BaseCall(ABC, Generic[T]):
    """Created on the caller's thread. After that, only the runtime's event loop touches it."""

    def __init__(self, id: str, request: AnyRequest, sequences: int) -> None:
        self.id = id
        self.request = request
        self.sequences = sequences
        self.lora: LoRARequest | None = None
        self.adapter: Adapter | None = None  # what `lora` names, once it has been read
        self.task: asyncio.Task[None] | None = None
        self.service: Service | None = None  # where it was admitted
        self.admitted: AdmittedRequest | None = None  # kept from its batch's check until it starts
        self.output: OutputProcessor | None = None
        self.aborted = False
        self.unread: list[Delta] = []
        self.changed = asyncio.Event()

    @property
    def has_media(self) -> bool:
        request = self.request
        return isinstance(request, ChatRequest | ResponsesRequest) and bool(request.attachments())

    def abort(self) -> None:
        self.aborted = True
        if self.output:
            self.output.abort()
        elif self.task:
            self.task.cancel()

    @abstractmethod
    def read(self) -> T:
        """Builds a result from the unread deltas. `output` is None only after an early abort."""


class PoolingCall(BaseCall[T]):
    """One input, or one pair."""

    def __init__(self, id: str, request: AnyRequest) -> None:
        super().__init__(id, request, 1)

    def read(self) -> T:
        if not (self.service and self.output):
            raise RequestError("the request was aborted", status=409, code="aborted")
        ids = [token for [sequence] in self.output.admitted.prompts for token in sequence.prompt]
        return self._result(self.service.model, self.output, ids)

    @abstractmethod
    def _result(self, model: ServedModel, output: OutputProcessor, ids: list[int]) -> T: ...


class EmbedCall(PoolingCall[EmbeddingRequestOutput]):
    request: EmbeddingRequest

    def _result(
        self, model: ServedModel, output: OutputProcessor, ids: list[int]
    ) -> EmbeddingRequestOutput:
        [data] = self.request.writer(model, output).embeddings()
        assert isinstance(data.embedding, list)
        return EmbeddingRequestOutput(self.id, EmbeddingOutput(data.embedding), ids)


class ScoreCall(PoolingCall[ScoringRequestOutput]):
    request: ScoreRequest

    def _result(
        self, model: ServedModel, output: OutputProcessor, ids: list[int]
    ) -> ScoringRequestOutput:
        [score] = self.request.writer(model, output).scores()
        return ScoringRequestOutput(self.id, ScoringOutput(score), ids)


class ClassifyCall(PoolingCall[ClassificationRequestOutput]):
    request: ClassifyRequest

    def _result(
        self, model: ServedModel, output: OutputProcessor, ids: list[int]
    ) -> ClassificationRequestOutput:
        [data] = self.request.writer(model, output).classifications()
        return ClassificationRequestOutput(self.id, ClassificationOutput(data.probs), ids)


class TextCall(BaseCall[RequestOutput]):
    request: TextRequest

    def __init__(
        self, id: str, request: TextRequest, kind: RequestOutputKind, *, detokenize: bool
    ) -> None:
        super().__init__(id, request, request.n or 1)
        self.kind = kind
        self._detokenize = detokenize
        count = request.top_logprobs if isinstance(request, ChatRequest) else request.logprobs
        self._scored = count is not None
        self._choices = [
            CompletionOutput(i, "", [], *((0.0, []) if self._scored else (None, None)))
            for i in range(self.sequences)
        ]
        self._prompt_logprobs: list[dict[int, Logprob] | None] | None = None

    def read(self) -> RequestOutput:
        service, output, request = self.service, self.output, self.request
        text = request.prompt if isinstance(request, CompletionRequest) else None
        prompt = text if isinstance(text, str) else None
        if not (service and output):
            for choice in self._choices:
                choice.finish_reason = "abort"
            return RequestOutput(self.id, prompt, [], None, self._choices, True)

        deltas, self.unread = self.unread, []
        for delta in deltas:
            self._add(service, delta)
        if self.kind is RequestOutputKind.DELTA:
            outputs = [self._take(index) for index in sorted({delta.choice for delta in deltas})]
        else:
            outputs = [_copy(choice) for choice in self._choices]
        ids = output.prompt_of(0)
        if self._prompt_logprobs is None and (scores := output.prompt_logprobs.get(0)) is not None:
            ranked = (self._ranked(service, *each) for each in zip(ids[1:], scores, strict=True))
            self._prompt_logprobs = [None, *ranked]
        status = service.tracker.recent.describe(output.id) if output.finished else None
        return RequestOutput(
            request_id=self.id,
            prompt=output.admitted.rendered.text if output.admitted.rendered else prompt,
            prompt_token_ids=list(ids),
            prompt_logprobs=self._prompt_logprobs,
            outputs=outputs,
            finished=output.finished,
            num_cached_tokens=output.cached_tokens,
            legs=status.legs if status else [],
            system_fingerprint=output.system_fingerprint,
        )

    def _add(self, service: Service, delta: Delta) -> None:
        choice, token = self._choices[delta.choice], delta.token
        choice.text += delta.text if self._detokenize else ""
        choice.finish_reason = delta.finish
        choice.stop_reason = delta.stop_reason(self.request.stop_token_ids or ())
        if token:
            choice.token_ids.append(token.id)
        if token and token.logprobs and choice.logprobs is not None:
            choice.logprobs.append(self._ranked(service, token.id, token.logprobs))
            choice.cumulative_logprob = (choice.cumulative_logprob or 0.0) + token.logprobs.chosen

    def _ranked(self, service: Service, token: int, score: Logprobs) -> dict[int, Logprob]:
        spell = service.model.tokenizer.spell
        return {
            each: Logprob(logprob, rank, spell(each) if self._detokenize else None)
            for each, logprob, rank in rank_logprobs(token, score)
        }

    def _take(self, index: int) -> CompletionOutput:
        taken = self._choices[index]
        logprobs: list[dict[int, Logprob]] | None = [] if self._scored else None
        self._choices[index] = CompletionOutput(index, "", [], taken.cumulative_logprob, logprobs)
        return taken


def _copy(choice: CompletionOutput) -> CompletionOutput:
    logprobs = None if choice.logprobs is None else choice.logprobs.copy()
    return replace(choice, token_ids=choice.token_ids.copy(), logprobs=logprobs)

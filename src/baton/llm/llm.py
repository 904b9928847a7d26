"""`LLM` and `AsyncLLM`: Baton without HTTP. docs/python.md describes them."""

import asyncio
import itertools
import operator
import os
import random
import weakref
from collections.abc import AsyncGenerator, Callable, Generator, Iterable, Sequence
from functools import partial
from typing import Any, Self, TypeVar

from baton.config.options import read_settings
from baton.frontend.service import AnyRequest
from baton.llm import inputs
from baton.llm.calls import (
    BaseCall,
    ClassifyCall,
    EmbedCall,
    PoolingCall,
    ScoreCall,
    TextCall,
    TextRequest,
)
from baton.llm.inputs import Loras, Messages, Params, Poolings, Prompt, Texts
from baton.llm.outputs import (
    ClassificationRequestOutput,
    EmbeddingRequestOutput,
    RequestOutput,
    ScoringRequestOutput,
)
from baton.llm.params import LoRARequest, RequestOutputKind, SamplingParams
from baton.llm.progress import progress
from baton.llm.runtime import Runtime, plan_without_http
from baton.llm.tokenizer import ModelTokenizer
from baton.protocol.workers import WorkerStatus

T = TypeVar("T")
C = TypeVar("C", bound=BaseCall[Any])


class _Base:
    def __init__(
        self, model: str | os.PathLike[str], *, seed: int | None = None, **settings: Any
    ) -> None:
        """Returns when every worker is ready. `settings` are the flags of `baton serve`."""
        self._seeds = None if seed is None else random.Random(operator.index(seed))
        self._numbers = itertools.count()
        plans = plan_without_http(read_settings({"model": model, **settings}))
        self._plan, self._runtime = plans[0], Runtime(plans)
        self._tokenizer: ModelTokenizer | None = None
        self._runner = self._runtime.runner
        weakref.finalize(self, self._runtime.stop)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Stops the workers. A request that is still running raises `RequestError`."""
        self._runtime.close()

    def get_tokenizer(self) -> ModelTokenizer:
        """The model's tokeniser and chat template, with transformers' common methods."""
        if self._tokenizer is None:
            settings, length = self._plan.settings, self._runner.services.first.model.max_length
            load = partial(
                ModelTokenizer, self._plan.folder, settings.model, settings.chat_template, length
            )
            # The runtime refuses work once it is closed, when the folder is gone too.
            self._tokenizer = self._runtime.run(asyncio.to_thread(load))
        return self._tokenizer

    def _name(self, request_id: str | None) -> str:
        return str(next(self._numbers)) if request_id is None else request_id

    def _text_call(
        self, request: TextRequest, params: SamplingParams | None, request_id: str | None
    ) -> TextCall:
        if self._seeds and request.seed is None:
            request.seed = self._seeds.getrandbits(64)
        kind = RequestOutputKind(params.output_kind) if params else RequestOutputKind.CUMULATIVE
        detokenize = params.detokenize if params else True
        return TextCall(self._name(request_id), request, kind, detokenize=detokenize)

    def _stream_call(
        self,
        request: TextRequest,
        params: SamplingParams | None,
        request_id: str | None,
        lora_request: LoRARequest | None,
    ) -> TextCall:
        [call] = _with_loras([self._text_call(request, params, request_id)], lora_request)
        self._runtime.soon(lambda: self._runner.register(call))
        return call

    def _pooling_calls(
        self,
        kind: type[PoolingCall[T]],
        make: Callable[..., AnyRequest],
        columns: Sequence[list[Any]],
        params: Poolings,
        lora_request: Loras,
        request_id: str | None = None,
    ) -> list[PoolingCall[T]]:
        """`columns` has the prompts, or the queries and the documents."""
        each: Sequence[Any] = inputs.one_for_each(params, len(columns[0]), "PoolingParams")
        requests = inputs.each_request(make, *columns, each)
        return _with_loras([kind(self._name(request_id), r) for r in requests], lora_request)


class LLM(_Base):
    """A model and its workers. Any thread may call it."""

    def generate(
        self,
        prompts: Prompt | Sequence[Prompt],
        sampling_params: Params = None,
        *,
        use_tqdm: bool = True,
        lora_request: Loras = None,
    ) -> list[RequestOutput]:
        """An output for each prompt, in order."""
        calls = self._text_calls(inputs.completion, inputs.each_prompt(prompts), sampling_params)
        return self._run_batch(_with_loras(calls, lora_request), use_tqdm)

    def chat(
        self,
        messages: Messages | Sequence[Messages],
        sampling_params: Params = None,
        use_tqdm: bool = True,
        lora_request: Loras = None,
        **options: Any,
    ) -> list[RequestOutput]:
        """An output for each conversation, in order."""
        make = partial(inputs.chat, options=options)
        calls = self._text_calls(make, inputs.each_conversation(messages), sampling_params)
        return self._run_batch(_with_loras(calls, lora_request), use_tqdm)

    def embed(
        self,
        prompts: Prompt | Sequence[Prompt],
        *,
        use_tqdm: bool = True,
        pooling_params: Poolings = None,
        lora_request: Loras = None,
        **options: Any,
    ) -> list[EmbeddingRequestOutput]:
        make, columns = partial(inputs.embedding, options=options), [inputs.each_prompt(prompts)]
        calls = self._pooling_calls(EmbedCall, make, columns, pooling_params, lora_request)
        return self._run_batch(calls, use_tqdm)

    def classify(
        self,
        prompts: Prompt | Sequence[Prompt],
        *,
        use_tqdm: bool = True,
        pooling_params: Poolings = None,
        lora_request: Loras = None,
        **options: Any,
    ) -> list[ClassificationRequestOutput]:
        make, columns = (
            partial(inputs.classification, options=options),
            [inputs.each_prompt(prompts)],
        )
        calls = self._pooling_calls(ClassifyCall, make, columns, pooling_params, lora_request)
        return self._run_batch(calls, use_tqdm)

    def score(
        self,
        queries: Texts,
        documents: Texts,
        /,
        *,
        use_tqdm: bool = True,
        pooling_params: Poolings = None,
        lora_request: Loras = None,
        **options: Any,
    ) -> list[ScoringRequestOutput]:
        """A score for each document, against one query or against its own."""
        make, columns = (
            partial(inputs.scoring, options=options),
            inputs.each_pair(queries, documents),
        )
        calls = self._pooling_calls(ScoreCall, make, columns, pooling_params, lora_request)
        return self._run_batch(calls, use_tqdm)

    def stream(
        self,
        prompt: Prompt,
        sampling_params: SamplingParams | None = None,
        request_id: str | None = None,
        *,
        lora_request: LoRARequest | None = None,
    ) -> Generator[RequestOutput, None, None]:
        """Outputs as tokens come. Dropping the iterator aborts the request."""
        request = inputs.completion(prompt, sampling_params)
        return self._stream(self._stream_call(request, sampling_params, request_id, lora_request))

    def stream_chat(
        self,
        messages: Messages,
        sampling_params: SamplingParams | None = None,
        request_id: str | None = None,
        *,
        lora_request: LoRARequest | None = None,
        **options: Any,
    ) -> Generator[RequestOutput, None, None]:
        request = inputs.chat(messages, sampling_params, options)
        return self._stream(self._stream_call(request, sampling_params, request_id, lora_request))

    def abort(self, request_id: str | Iterable[str] | None = None) -> None:
        """Ends these requests, or all, with the finish reason `abort`."""
        self._runtime.run(self._runner.abort(_ids(request_id)))

    def reset_prefix_cache(self) -> bool:
        """Makes every worker forget its cached prefixes. It returns True, as vLLM's does."""
        self._runtime.run(self._runtime.frontend.clear_caches())
        return True

    def workers(self) -> list[WorkerStatus]:
        return self._runtime.run(self._runtime.frontend.workers())

    def _text_calls(
        self, make: Callable[..., TextRequest], prompts: list[Any], params: Params
    ) -> list[TextCall]:
        each: Sequence[Any] = inputs.one_for_each(params, len(prompts), "SamplingParams")
        requests = inputs.each_request(make, prompts, each)
        return [self._text_call(*pair, None) for pair in zip(requests, each, strict=True)]

    def _run_batch(self, calls: Sequence[BaseCall[T]], use_tqdm: bool) -> list[T]:
        with progress(len(calls), use_tqdm) as advance:
            return self._runtime.run(self._runner.run_batch(calls, advance))

    def _stream(self, call: TextCall) -> Generator[RequestOutput, None, None]:
        try:
            while not (output := self._runtime.run(self._runner.next(call))).finished:
                yield output
            yield output
        finally:
            self._runtime.soon(call.abort)


class AsyncLLM(_Base):
    """A model and its workers. Any event loop may call it."""

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await asyncio.to_thread(self.close)

    def generate(
        self,
        prompt: Prompt,
        sampling_params: SamplingParams | None = None,
        request_id: str | None = None,
        *,
        lora_request: LoRARequest | None = None,
    ) -> AsyncGenerator[RequestOutput, None]:
        """Outputs as tokens come. Dropping the iterator or cancelling its task aborts it."""
        request = inputs.completion(prompt, sampling_params)
        return self._stream(self._stream_call(request, sampling_params, request_id, lora_request))

    def chat(
        self,
        messages: Messages,
        sampling_params: SamplingParams | None = None,
        request_id: str | None = None,
        *,
        lora_request: LoRARequest | None = None,
        **options: Any,
    ) -> AsyncGenerator[RequestOutput, None]:
        request = inputs.chat(messages, sampling_params, options)
        return self._stream(self._stream_call(request, sampling_params, request_id, lora_request))

    async def embed(
        self,
        prompts: Prompt | Sequence[Prompt],
        request_id: str | None = None,
        *,
        pooling_params: Poolings = None,
        lora_request: Loras = None,
        **options: Any,
    ) -> list[EmbeddingRequestOutput]:
        make, columns = partial(inputs.embedding, options=options), [inputs.each_prompt(prompts)]
        calls = self._pooling_calls(
            EmbedCall, make, columns, pooling_params, lora_request, request_id
        )
        return await self._run_batch(calls)

    async def classify(
        self,
        prompts: Prompt | Sequence[Prompt],
        request_id: str | None = None,
        *,
        pooling_params: Poolings = None,
        lora_request: Loras = None,
        **options: Any,
    ) -> list[ClassificationRequestOutput]:
        make, columns = (
            partial(inputs.classification, options=options),
            [inputs.each_prompt(prompts)],
        )
        calls = self._pooling_calls(
            ClassifyCall, make, columns, pooling_params, lora_request, request_id
        )
        return await self._run_batch(calls)

    async def score(
        self,
        queries: Texts,
        documents: Texts,
        /,
        request_id: str | None = None,
        *,
        pooling_params: Poolings = None,
        lora_request: Loras = None,
        **options: Any,
    ) -> list[ScoringRequestOutput]:
        make, columns = (
            partial(inputs.scoring, options=options),
            inputs.each_pair(queries, documents),
        )
        calls = self._pooling_calls(
            ScoreCall, make, columns, pooling_params, lora_request, request_id
        )
        return await self._run_batch(calls)

    async def abort(self, request_id: str | Iterable[str] | None = None) -> None:
        """Ends these requests, or all, with the finish reason `abort`."""
        await self._runtime.run_async(self._runner.abort(_ids(request_id)))

    async def reset_prefix_cache(self) -> bool:
        await self._runtime.run_async(self._runtime.frontend.clear_caches())
        return True

    async def workers(self) -> list[WorkerStatus]:
        return await self._runtime.run_async(self._runtime.frontend.workers())

    async def _run_batch(self, calls: Sequence[BaseCall[T]]) -> list[T]:
        return await self._runtime.run_async(self._runner.run_batch(calls, lambda: None))

    async def _stream(self, call: TextCall) -> AsyncGenerator[RequestOutput, None]:
        try:
            while not (output := await self._runtime.run_async(self._runner.next(call))).finished:
                yield output
            yield output
        finally:
            self._runtime.soon(call.abort)


def _with_loras(calls: list[C], lora_request: Loras) -> list[C]:
    for call, lora in zip(calls, inputs.each_lora(lora_request, len(calls)), strict=True):
        call.lora = lora
    return calls


def _ids(request_id: str | Iterable[str] | None) -> set[str] | None:
    if request_id is None:
        return None
    return {request_id} if isinstance(request_id, str) else set(request_id)

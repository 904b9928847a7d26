"""Admits, starts and ends one model's requests, for the HTTP routes and the Python classes."""

import asyncio
import contextlib
import secrets
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import TypeVar

import msgspec

from baton.errors import RequestError
from baton.frontend.admission import AdmittedRequest, ServedModel, scope
from baton.frontend.anthropic.request import CountTokensRequest, MessagesRequest
from baton.frontend.context import RequestContext
from baton.frontend.fingerprint import system_fingerprint
from baton.frontend.openai.chat import ChatRequest
from baton.frontend.openai.completions import CompletionRequest
from baton.frontend.openai.content import MediaItems
from baton.frontend.openai.responses import ResponsesRequest
from baton.frontend.openai.tokenize import DetokenizeRequest, TokenizeRequest
from baton.frontend.origin import Origin
from baton.frontend.output import OutputProcessor, computing_workers
from baton.frontend.pooling.classification import ClassifyRequest
from baton.frontend.pooling.embeddings import EmbeddingRequest
from baton.frontend.pooling.request import PoolingRequest
from baton.frontend.pooling.scoring import RerankRequest, ScoreRequest
from baton.frontend.requests import GenerationRequest, PromptRequest, unsupported
from baton.frontend.resume.attempt import Attempt
from baton.frontend.resume.known import KnownStream, KnownStreams
from baton.frontend.tracker import Record, RequestTracker
from baton.media.intake import Intake
from baton.protocol.adapters import Adapter
from baton.protocol.sequence import Sequence
from baton.protocol.workers import WorkerInfo
from baton.router.dispatcher import Dispatcher, Observer
from baton.router.handoff import RoutedSequence
from baton.text.template.sandbox import clock_at

AnyPoolingRequest = EmbeddingRequest | ScoreRequest | RerankRequest | ClassifyRequest
AnyRequest = (
    CompletionRequest | ChatRequest | ResponsesRequest | MessagesRequest | AnyPoolingRequest
)
# These are answered by the frontend alone.
TokenRequest = TokenizeRequest | DetokenizeRequest | CountTokensRequest
T = TypeVar("T")
A = TypeVar("A", bound=OutputProcessor)

# A prompt up to this long is admitted in less time than it takes to hand it to a thread.
_INLINE_LENGTH = 512


class Service(Observer):
    """Serves one set of weights. New weights get a new service; see services.py."""

    def __init__(
        self,
        model: ServedModel,
        dispatcher: Dispatcher,
        tracker: RequestTracker,
        intake: Intake | None = None,
        *,
        media_advice: str = "",
    ) -> None:
        """If there is a media `intake`, requests wait until `open_media` is called."""
        self.model = model
        self.name = model.names[0]
        self.adapters: dict[str, Adapter] = {}  # by the name that a request gives as its `model`
        self.tracker = tracker
        self.intake = intake
        self.known = KnownStreams()
        self._media_advice = media_advice
        self._model_known = asyncio.Event()
        self.metrics = tracker.metrics.watch(self.name, dispatcher, generates=model.generates)
        dispatcher.observers.append(self)
        tracker.watch(self.name, dispatcher)
        self._dispatcher = dispatcher
        self._users = 0  # blocks of `in_use`
        self._may_be_idle = asyncio.Event()

    @property
    def system_fingerprint(self) -> str | None:
        """What a reply would carry now, without an adapter. None if there is no worker."""
        return system_fingerprint(w.info for w in self._dispatcher.router.workers.values())

    @property
    def workers(self) -> list[WorkerInfo]:
        """Those that compute tokens."""
        return computing_workers(self._dispatcher)

    @property
    def allows_mixed(self) -> bool:
        return self._dispatcher.membership.allows_mixed

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        """Keeps the service from being idle, during work that the router does not know of."""
        self._users += 1
        try:
            yield
        finally:
            self._users -= 1
            self._may_be_idle.set()

    async def idle(self) -> None:
        """Returns when no request is being admitted or computed. Replies may still be unsent."""
        while self._users or self._dispatcher.router.seqs:
            self._may_be_idle.clear()
            await self._may_be_idle.wait()

    def ended(self, seq: RoutedSequence, now: float) -> None:
        self._may_be_idle.set()

    def record(self, name: str, context: RequestContext) -> Record:
        return Record(name, self.name, self.metrics, context)

    def open_media(self, model: ServedModel) -> None:
        """Lets requests in, once the media processor has added its placeholders to `model`."""
        self.model = model
        self._model_known.set()

    async def read_media(
        self, request: AnyRequest | TokenRequest, context: RequestContext
    ) -> MediaItems:
        """Fetches and processes the request's media. Await it before tokenising any prompt."""
        if isinstance(request, DetokenizeRequest):
            return {}
        if self.intake:
            await self._model_known.wait()
        if isinstance(request, CompletionRequest | PoolingRequest):
            return {}
        if not (attachments := request.attachments()):
            return {}
        if not self.intake:
            first = attachments[0]
            problem = f"this model takes only text, and no {first.modality}"
            raise first.error(problem + self._media_advice)
        if isinstance(request, GenerationRequest) and request.truncate_prompt_tokens:
            raise unsupported("truncate_prompt_tokens", "it would cut through the request's media")
        salted = context.salted(scope(request).salt if isinstance(request, PromptRequest) else b"")
        options = request.mm_processor_kwargs or {}
        return await self.intake.take(attachments, options, salted, user=context.user)

    async def start(
        self, request: AnyRequest, context: RequestContext | None = None
    ) -> OutputProcessor:
        """Admits a request and submits it to the router. The caller must `release` the result."""
        context = context or RequestContext()
        return await self._start(request, context, self.admit(request, context))

    async def start_stream(
        self, request: AnyRequest, context: RequestContext, attempt: Attempt
    ) -> tuple[OutputProcessor, KnownStream]:
        """Like `start`, for a stream whose events have ids. Add its deltas to `self.known`."""
        origin = attempt.origin
        known = self.known.find(context.user, origin.id, attempt.head.prompt_check)

        async def admit() -> AdmittedRequest:
            admitted = await self.admit(request, context)
            await self.tracker.executors.if_large(context, partial(attempt.check_prompt, admitted))
            if attempt.last and not known:
                attempt.check_workers(self.workers, mixed=self.allows_mixed)
            if attempt.last:
                self.tracker.supersede(origin.id)
            return admitted

        tokens = known.choices if known else ()
        context = replace(context, origin=origin, known_output=tokens, resumed=bool(attempt.last))
        output = await self._start(request, context, admit())
        return output, known or self.known.begin(output.admitted, attempt.head.prompt_check)

    async def _start(
        self, request: AnyRequest, context: RequestContext, admitting: Awaitable[AdmittedRequest]
    ) -> OutputProcessor:
        if request.request_id and not context.request_id:
            context = replace(context, request_id=request.request_id)
        origin = context.origin or Origin.new(new_id(request.prefix))
        with clock_at(origin.created):
            return await self.run(
                OutputProcessor, admitting, origin.id, replace(context, origin=origin)
            )

    async def admit(
        self, request: AnyRequest, context: RequestContext, adapter: Adapter | None = None
    ) -> AdmittedRequest:
        """Reads the request's media and runs admission.py on it. No work is started yet.

        A Python caller gives its `adapter` itself. An HTTP request names one as its `model`.
        """
        # Taken before any `await`, so that unloading the adapter cannot affect this request.
        named = self.adapters.get(name := request.model or "")
        admitted = await self._admit(request, context)
        return replace(admitted, model_name=name if named else self.name, adapter=adapter or named)

    async def _admit(self, request: AnyRequest, context: RequestContext) -> AdmittedRequest:
        items = await self.read_media(request, context)
        admit = partial(request.admit, self.model)
        if isinstance(request, ChatRequest | ResponsesRequest | MessagesRequest):
            admit = partial(request.admit, self.model, items)
        if isinstance(request, GenerationRequest) and request.needs_grammar():
            return await self.tracker.executors.run(context.user, "grammar", admit)
        if _is_short(request):
            return admit()
        return await self.in_thread(context, admit)

    async def run(
        self,
        kind: type[A],
        admitting: Awaitable[AdmittedRequest],
        name: str,
        context: RequestContext,
    ) -> A:
        """Like `start`, but the caller supplies the admission and the output's class."""
        record, origin = self.record(name, context), context.origin or Origin.new(name)
        # A resume that never starts must not replace the record of the stream that it names.
        unstarted = record._replace(id=new_id("resume-")) if context.resumed else record
        with self.in_use():
            try:
                admitted = _with_owner(await admitting, origin, context)
                tokens = sum(len(choices[0].prompt) for choices in admitted.prompts)
                self.tracker.admitted(record, tokens)
                output = kind(
                    origin, admitted, self.model.tokenizer, self._dispatcher, context.known_output
                )
            except RequestError as error:
                self.tracker.refused(unstarted, error)
                raise
            except asyncio.CancelledError:
                self.tracker.abandoned(unstarted)
                raise
        self.tracker.started(
            record, output, partial(self.model.tokenizer.decode, keep_special=True)
        )
        return output

    @contextlib.asynccontextmanager
    async def sending(self, output: OutputProcessor) -> AsyncIterator[None]:
        """Wraps the sending of an HTTP reply: bounds its memory, and then releases it."""
        try:
            async with self.tracker.holding(output):
                yield
        finally:
            self.release(output)

    def release(self, output: OutputProcessor) -> None:
        """Stops any remaining work, and records how the request ended."""
        output.abort()
        self.tracker.ended(output)

    def close(self) -> None:
        self._model_known.set()  # wake the waiting requests, so that they are refused

    async def clear_caches(self) -> None:
        self.known.clear()
        await self._dispatcher.clear_caches()

    async def clear_media(self) -> None:
        if self.intake:
            self.intake.clear()
        await self._dispatcher.clear_embeddings()

    async def in_thread(self, context: RequestContext, work: Callable[[], T]) -> T:
        """Runs work whose cost grows with the request's size, on one of the user's threads."""
        return await self.tracker.executors.run(context.user, context.size, work)


def _with_owner(
    admitted: AdmittedRequest, origin: Origin, context: RequestContext
) -> AdmittedRequest:
    """Stamps every sequence with its origin, the user, their cache salt and the adapter."""
    asked = admitted.prompts[0][0].scope
    salted = msgspec.structs.replace(asked, salt=context.salted(asked.salt))
    if admitted.adapter:
        salted = msgspec.structs.replace(salted, adapter=admitted.adapter.digest)

    def stamp(sequence: Sequence, prompt: int) -> Sequence:
        if not (sampling := sequence.sampling).seeded:
            sampling = msgspec.structs.replace(sampling, seed=origin.sampling_seed(prompt))
        return msgspec.structs.replace(
            sequence, sampling=sampling, request=origin.id, user=context.user, scope=salted
        )

    prompts = [[stamp(each, i) for each in group] for i, group in enumerate(admitted.prompts)]
    return replace(admitted, prompts=prompts)


def new_id(prefix: str) -> str:
    return prefix + secrets.token_hex(16)


def _is_short(request: AnyRequest) -> bool:
    if isinstance(request, PoolingRequest):
        inputs = request.inputs()
        return len(inputs) <= 2 and sum(map(len, inputs)) <= _INLINE_LENGTH
    if not isinstance(request, CompletionRequest):
        return False
    prompt = request.prompt
    is_one = isinstance(prompt, str) or not prompt or isinstance(prompt[0], int)
    return is_one and len(prompt) + len(request.suffix or "") <= _INLINE_LENGTH

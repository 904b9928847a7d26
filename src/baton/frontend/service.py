"""Admits, starts, tracks and ends requests, for both the HTTP routes and the Python classes."""

import asyncio
import contextlib
import logging
import secrets
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, TypeVar

import msgspec

from baton.errors import RequestError
from baton.frontend.admission import AdmittedRequest, ServedModel, scope
from baton.frontend.anthropic.request import CountTokensRequest, MessagesRequest
from baton.frontend.context import RequestContext
from baton.frontend.executors import Executors
from baton.frontend.openai.chat import ChatRequest
from baton.frontend.openai.completions import CompletionRequest
from baton.frontend.openai.content import MediaItems
from baton.frontend.openai.embeddings import EmbeddingRequest
from baton.frontend.openai.responses import ResponsesRequest
from baton.frontend.openai.tokenize import DetokenizeRequest, TokenizeRequest
from baton.frontend.output import OutputProcessor
from baton.frontend.reply_memory import ReplyMemory
from baton.frontend.requests import GenerationRequest, PromptRequest, unsupported
from baton.log import note
from baton.media.intake import Intake
from baton.protocol.sequence import OPERATOR
from baton.router.dispatcher import Dispatcher
from baton.router.handoff import RoutedSequence
from baton.telemetry.history import RecentDepartures, RecentFlows, RecentRequests
from baton.telemetry.metrics import Metrics, Outcome
from baton.telemetry.request_log import LegLogger

if TYPE_CHECKING:
    from baton.telemetry.tracing import Traces

log = logging.getLogger(__name__)

AnyRequest = CompletionRequest | ChatRequest | ResponsesRequest | MessagesRequest | EmbeddingRequest
# These are answered by the frontend alone.
TokenRequest = TokenizeRequest | DetokenizeRequest | CountTokensRequest
T = TypeVar("T")
A = TypeVar("A", bound=OutputProcessor)

# A prompt up to this long is admitted in less time than it takes to hand it to a thread.
_INLINE_LENGTH = 512
_LOGGED_CHARACTERS = 2000
_LOGGED_ID = 200


class Service:
    def __init__(
        self,
        model: ServedModel,
        dispatcher: Dispatcher,
        intake: Intake | None = None,
        *,
        media_advice: str = "",
        log_requests: bool = False,
        log_prompts: bool = False,
        traces: "Traces | None" = None,
    ) -> None:
        """If there is a media `intake`, requests wait until `open_media` is called."""
        self.model = model
        self.intake = intake
        self._media_advice = media_advice
        self._model_known = asyncio.Event()
        self.recent = RecentRequests()
        self.metrics = Metrics(model.names[0], dispatcher.router)
        self.hand_offs, self.departures = RecentFlows(), RecentDepartures()
        self.replies = ReplyMemory()
        dispatcher.observers += [self.metrics, self.hand_offs, self.departures, self.replies]
        if log_requests:
            dispatcher.observers.append(LegLogger())
        self._dispatcher = dispatcher
        self._log_requests = log_requests
        self._log_prompts = log_prompts
        self._traces = traces
        self._running: dict[OutputProcessor, RequestContext] = {}
        self._executors = Executors()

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
        if isinstance(request, CompletionRequest | EmbeddingRequest):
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
        if request.request_id and not context.request_id:
            context = replace(context, request_id=request.request_id)
        admitting = self.admit(request, context)
        return await self.run(OutputProcessor, admitting, new_id(request.prefix), context)

    async def admit(self, request: AnyRequest, context: RequestContext) -> AdmittedRequest:
        """Reads the request's media and runs admission.py on it. No work is started yet."""
        self.model.check_name(request.model)
        items = await self.read_media(request, context)
        admit = partial(request.admit, self.model)
        if isinstance(request, ChatRequest | ResponsesRequest | MessagesRequest):
            admit = partial(request.admit, self.model, items)
        if isinstance(request, GenerationRequest) and request.needs_grammar():
            return await self._executors.run(context.user, "grammar", admit)
        if isinstance(request, CompletionRequest) and _is_short(request):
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
        try:
            admitted = _with_owner(await admitting, name, context)
            tokens = sum(len(choices[0].prompt) for choices in admitted.prompts)
            self._log_event("request_admitted", name, context, prompt_tokens=tokens)
            output = kind(name, admitted, self.model.tokenizer, self._dispatcher)
        except RequestError as error:
            self.refused(error, name, context)
            raise
        except asyncio.CancelledError:
            self._end("aborted", name, context)
            raise
        self._running[output] = context
        self.recent.add(output.id, context.user, output.stream.seqs, tokens)
        if self._log_prompts:
            for choices in admitted.prompts:
                text = self.model.tokenizer.decode(choices[0].prompt, keep_special=True)
                log.info("%s: prompt %r", output.id, text[:_LOGGED_CHARACTERS])
        return output

    @contextlib.asynccontextmanager
    async def sending(self, output: OutputProcessor) -> AsyncIterator[None]:
        """Wraps the sending of an HTTP reply: bounds its memory, and then releases it."""
        try:
            async with self.replies.holding(output, self._running[output].user):
                yield
        finally:
            self.release(output)

    def release(self, output: OutputProcessor) -> None:
        """Stops any remaining work, and records how the request ended."""
        output.abort()
        if not (context := self._running.pop(output, None)):
            return
        seqs = output.stream.seqs
        error = next((seq.error for seq in seqs if seq.error), None)
        completed = output.finished and not output.cancelled
        if output.refusal:
            self.refused(output.refusal, output.id, context)
            return
        self._end(
            "failed" if error else "completed" if completed else "aborted",
            output.id,
            context,
            seqs,
            error,
            prompt_tokens=output.prompt_tokens,
            cached_tokens=output.cached_tokens,
            completion_tokens=output.completion_tokens,
            drafted_tokens=sum(leg.counts.drafted for seq in seqs for leg in seq.legs),
            accepted_tokens=sum(leg.counts.accepted for seq in seqs for leg in seq.legs),
            seconds=round(time.monotonic() - seqs[0].arrived, 4),
        )

    def refused(self, error: RequestError, name: str, context: RequestContext) -> None:
        """Records a refusal. The error's message is not logged, since it may quote the request."""
        outcome: Outcome = "invalid" if error.status < 500 else "failed"
        outcome = "overloaded" if error.status == 429 else outcome
        self._end(outcome, name, context, error=error)

    def close(self) -> None:
        self._model_known.set()  # wake the waiting requests, so that they are refused
        self._executors.close()
        if self._traces:
            self._traces.close()

    async def clear_caches(self) -> None:
        await self._dispatcher.clear_caches()

    async def clear_media(self) -> None:
        if self.intake:
            self.intake.clear()
        await self._dispatcher.clear_embeddings()

    async def in_thread(self, context: RequestContext, work: Callable[[], T]) -> T:
        """Runs work whose cost grows with the request's size, on one of the user's threads."""
        return await self._executors.run(context.user, context.size, work)

    def abort(self, name: str, user: str = OPERATOR) -> list[str]:
        """Aborts the user's running requests that have this id, and returns their response ids.

        `name` is a response id or a client's request id. The operator can also abort another user's
        request, but only by its response id.
        """

        def is_meant(output: OutputProcessor, context: RequestContext) -> bool:
            if name in (output.id, output.alias):
                return user in (context.user, OPERATOR)
            return name == context.request_id and user == context.user

        found = [o for o, context in self._running.items() if is_meant(o, context)]
        found = [output for output in found if not output.finished]
        for output in found:
            output.cancelled = True
            output.abort()
        return [output.id for output in found]

    def _end(
        self,
        outcome: Outcome,
        name: str,
        context: RequestContext,
        seqs: Sequence[RoutedSequence] = (),
        error: RequestError | None = None,
        **details: object,
    ) -> None:
        self.metrics.requests[outcome] += 1
        self.recent.end(name, context.user, outcome, error)
        details = {"status": error.status if error else None} | details
        self._log_event("request_ended", name, context, outcome=outcome, **details)
        if self._traces:
            details["outcome"] = outcome
            self._traces.write(name, context.trace, context.arrived, seqs, details)

    def _log_event(self, event: str, name: str, context: RequestContext, **details: object) -> None:
        if self._log_requests:
            given = context.request_id
            note(event, name, client_request_id=given and given[:_LOGGED_ID], **details)


def _with_owner(admitted: AdmittedRequest, name: str, context: RequestContext) -> AdmittedRequest:
    """Stamps every sequence with the response id, the user and that user's cache salt."""
    asked = admitted.prompts[0][0].scope
    salted = msgspec.structs.replace(asked, salt=context.salted(asked.salt))
    stamp = partial(msgspec.structs.replace, request=name, user=context.user, scope=salted)
    return replace(admitted, prompts=[list(map(stamp, group)) for group in admitted.prompts])


def new_id(prefix: str) -> str:
    return prefix + secrets.token_hex(16)


def _is_short(request: CompletionRequest) -> bool:
    prompt = request.prompt
    is_one = isinstance(prompt, str) or not prompt or isinstance(prompt[0], int)
    return is_one and len(prompt) + len(request.suffix or "") <= _INLINE_LENGTH

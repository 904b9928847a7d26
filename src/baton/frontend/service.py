"""Starts and tracks requests, for the HTTP routes and the Python classes alike."""

import asyncio
import logging
import secrets
import time
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, TypeVar

import msgspec

from baton.errors import RequestError
from baton.frontend.admission import Job, ServedModel, salt
from baton.frontend.context import Caller
from baton.frontend.lanes import Lanes
from baton.frontend.openai.chat import Chat
from baton.frontend.openai.completions import Completion
from baton.frontend.openai.content import Items
from baton.frontend.openai.embeddings import Embed
from baton.frontend.openai.responses import Respond
from baton.frontend.openai.tokenize import Tokenize
from baton.frontend.output import Answer
from baton.frontend.reply_memory import ReplyMemory
from baton.frontend.requests import Generation, Prompted, unsupported
from baton.log import note
from baton.media.intake import Intake
from baton.protocol.sequence import OPERATOR
from baton.router.dispatcher import Dispatcher
from baton.router.handoff import Relay
from baton.telemetry.history import RecentDepartures, RecentFlows, RecentRequests
from baton.telemetry.metrics import Metrics, Outcome
from baton.telemetry.request_log import Journal

if TYPE_CHECKING:
    from baton.telemetry.tracing import Traces

log = logging.getLogger(__name__)

Work = Completion | Chat | Respond | Embed
T = TypeVar("T")
A = TypeVar("A", bound=Answer)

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
        """With an `intake`, requests wait for `open_media`."""
        self.model = model
        self.intake = intake
        self._media_advice = media_advice
        self._model_known = asyncio.Event()
        self.recent = RecentRequests()
        self.metrics = Metrics(model.names[0], dispatcher.router)
        dispatcher.observers += [self.metrics, Journal()] if log_requests else [self.metrics]
        self.hand_offs, self.departures = RecentFlows(), RecentDepartures()
        dispatcher.observers += [self.hand_offs, self.departures]
        self.replies = ReplyMemory()
        dispatcher.observers.append(self.replies)
        self._dispatcher = dispatcher
        self._log_requests = log_requests
        self._log_prompts = log_prompts
        self._traces = traces
        self._running: dict[Answer, Caller] = {}
        self._aborted: set[Answer] = set()  # those of them that were ended by name
        self._lanes = Lanes()

    def open_media(self, model: ServedModel) -> None:
        """Takes the model as it is once its processor has said how media are written."""
        self.model = model
        self._model_known.set()

    async def read_media(self, request: Work | Tokenize, caller: Caller) -> Items:
        """To be awaited before any prompt is tokenised."""
        if self.intake:
            await self._model_known.wait()
        if isinstance(request, Completion | Embed) or not (attachments := request.attachments()):
            return {}
        if not self.intake:
            first = attachments[0]
            problem = f"this model takes only text, and no {first.modality}"
            raise first.error(problem + self._media_advice)
        if isinstance(request, Generation) and request.truncate_prompt_tokens:
            raise unsupported("truncate_prompt_tokens", "it would cut through the request's media")
        salted = caller.salted(salt(request) if isinstance(request, Prompted) else b"")
        options = request.mm_processor_kwargs or {}
        return await self.intake.take(attachments, options, salted, user=caller.user)

    async def start(self, request: Work, caller: Caller | None = None) -> Answer:
        """The caller must `release` the answer, however it ends."""
        caller = caller or Caller()
        if request.request_id and not caller.request_id:
            caller = replace(caller, request_id=request.request_id)
        return await self.run(Answer, self.admit(request, caller), new_id(request.prefix), caller)

    async def run(self, kind: type[A], admitting: Awaitable[Job], name: str, caller: Caller) -> A:
        """As `start`, for any job and any way to read its tokens."""
        try:
            job = _owned(await admitting, name, caller)
            tokens = sum(len(choices[0].prompt) for choices in job.prompts)
            self._note("request_admitted", name, caller, prompt_tokens=tokens)
            answer = kind(name, job, self.model.tokenizer, self._dispatcher)
        except RequestError as error:
            self.refused(error, name, caller)
            raise
        except asyncio.CancelledError:
            self._end("aborted", name, caller)
            raise
        self._running[answer] = caller
        self.recent.add(answer.id, caller.user, answer.stream.relays, tokens)
        if self._log_prompts:
            for choices in job.prompts:
                text = self.model.tokenizer.decode(choices[0].prompt, keep_special=True)
                log.info("%s: prompt %r", answer.id, text[:_LOGGED_CHARACTERS])
        return answer

    def release(self, answer: Answer) -> None:
        answer.abort()
        if answer not in self._running:
            return
        relays = answer.stream.relays
        error = next((relay.error for relay in relays if relay.error), None)
        completed = answer.finished and answer not in self._aborted
        self._aborted.discard(answer)
        if answer.refusal:
            self.refused(answer.refusal, answer.id, self._running.pop(answer))
            return
        self._end(
            "failed" if error else "completed" if completed else "aborted",
            answer.id,
            self._running.pop(answer),
            relays,
            error,
            prompt_tokens=answer.prompt_tokens,
            cached_tokens=answer.cached_tokens,
            completion_tokens=answer.completion_tokens,
            seconds=round(time.monotonic() - relays[0].arrived, 4),
        )

    def refused(self, error: RequestError, name: str, caller: Caller) -> None:
        """The error's message stays out of the log, since it may quote the request."""
        outcome: Outcome = "invalid" if error.status < 500 else "failed"
        outcome = "overloaded" if error.status == 429 else outcome
        self._end(outcome, name, caller, error=error)

    def close(self) -> None:
        self._model_known.set()  # those who wait go on to be refused
        self._lanes.close()
        if self._traces:
            self._traces.close()

    async def clear_caches(self) -> None:
        await self._dispatcher.clear_caches()

    async def clear_media(self) -> None:
        if self.intake:
            self.intake.clear()
        await self._dispatcher.clear_embeddings()

    async def in_thread(self, caller: Caller, work: Callable[[], T]) -> T:
        """For work whose cost follows the request's size."""
        return await self._lanes.run(caller.user, "large" if caller.is_large else "small", work)

    def abort(self, name: str, user: str = OPERATOR) -> list[str]:
        """Ends the user's running requests that have this name, and gives their response ids.

        The operator can also end another user's request, but only by its response id.
        """

        def is_meant(answer: Answer, caller: Caller) -> bool:
            if name in (answer.id, answer.alias):
                return user in (caller.user, OPERATOR)
            return name == caller.request_id and user == caller.user

        found = [a for a, caller in self._running.items() if is_meant(a, caller) and not a.finished]
        self._aborted.update(found)
        for answer in found:
            answer.abort()
        return [answer.id for answer in found]

    def _end(
        self,
        outcome: Outcome,
        name: str,
        caller: Caller,
        relays: Sequence[Relay] = (),
        error: RequestError | None = None,
        **details: object,
    ) -> None:
        self.metrics.requests[outcome] += 1
        self.recent.end(name, caller.user, outcome, error)
        details = {"status": error.status if error else None} | details
        self._note("request_ended", name, caller, outcome=outcome, **details)
        if self._traces:
            self._traces.write(
                name, caller.trace, caller.arrived, relays, details | {"outcome": outcome}
            )

    def _note(self, event: str, name: str, caller: Caller, **details: object) -> None:
        if self._log_requests:
            given = caller.request_id
            note(event, name, client_request_id=given and given[:_LOGGED_ID], **details)

    async def admit(self, request: Work, caller: Caller) -> Job:
        self.model.check_name(request.model)
        items = await self.read_media(request, caller)
        admit: Callable[[], Job] = partial(request.admit, self.model)
        if isinstance(request, Chat | Respond):
            admit = partial(request.admit, self.model, items)
        if isinstance(request, Generation) and request.needs_grammar():
            return await self._lanes.run(caller.user, "grammar", admit)
        if isinstance(request, Completion) and _is_short(request):
            return admit()
        return await self.in_thread(caller, admit)


def _owned(job: Job, name: str, caller: Caller) -> Job:
    """The same job, with its response's id, its user and that user's salt on every sequence."""
    salt = caller.salted(job.prompts[0][0].salt)
    prompts = [
        [msgspec.structs.replace(each, request=name, user=caller.user, salt=salt) for each in group]
        for group in job.prompts
    ]
    return replace(job, prompts=prompts)


def new_id(prefix: str) -> str:
    return prefix + secrets.token_hex(16)


def _is_short(request: Completion) -> bool:
    prompt = request.prompt
    is_one = isinstance(prompt, str) or not prompt or isinstance(prompt[0], int)
    return is_one and len(prompt) <= _INLINE_LENGTH

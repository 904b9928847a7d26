"""The HTTP side of streams that can be resumed: their headers, and their sending."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from baton.api.sse import EventStream, OutputResponse, error_response
from baton.errors import RequestError
from baton.frontend.anthropic.request import MessagesRequest
from baton.frontend.context import RequestContext
from baton.frontend.openai.chat import ChatRequest
from baton.frontend.openai.common import ResponseWriter, StreamWriter
from baton.frontend.openai.completions import CompletionRequest
from baton.frontend.resume.attempt import Attempt
from baton.frontend.resume.event_id import CANNOT_RESUME, HEADER
from baton.frontend.resume.events import NumberedEvents
from baton.frontend.resume.known import KnownStream
from baton.frontend.service import AnyRequest, Service
from baton.frontend.services import Services

# A stream with ids says `true`. A request's `false` turns them off.
RESUMABLE_HEADER = "baton-resumable"
RESUMED_HEADER = "baton-resumed-from"  # repeats the Last-Event-ID that a stream goes on from


async def read_attempt(
    services: Services,
    http: Request,
    request: AnyRequest,
    body: Mapping[str, Any],
    context: RequestContext,
) -> Attempt | None:
    """None if the reply has no event ids."""
    last_id = http.headers.get(HEADER, "").strip()
    has_ids = (
        isinstance(request, CompletionRequest | ChatRequest | MessagesRequest) and request.stream
    )
    if has_ids and http.headers.get(RESUMABLE_HEADER, "").lower() != "false":
        read = partial(Attempt, request.prefix, body, context.user, last_id)
        return await services.tracker.executors.if_large(context, read)
    if last_id:
        message = f"{HEADER} resumes only a stream of completions, chat or Messages that has ids"
        raise RequestError(message, param=HEADER)
    return None


async def start_stream(
    services: Services, request: AnyRequest, context: RequestContext, attempt: Attempt
) -> Response:
    service = await services.find_for(request, context)
    output, known = await service.start_stream(request, context, attempt)
    return _ResumableResponse(service, request.writer(service.model, output), attempt, known)


class _ResumableResponse(OutputResponse):
    def __init__(
        self, service: Service, writer: ResponseWriter[Any], attempt: Attempt, known: KnownStream
    ) -> None:
        super().__init__(service, writer, stream=True)
        self._attempt = attempt
        self._known = known

    async def _stream(
        self, writer: StreamWriter[Any], scope: Scope, receive: Receive, send: Send
    ) -> None:
        output, last_id = writer.output, self._attempt.last_id
        numbered, stream = NumberedEvents(writer, self._attempt), EventStream(send, has_ids=True)
        headers = {RESUMABLE_HEADER: "true"} | ({RESUMED_HEADER: last_id} if last_id else {})
        try:
            async with stream.open(headers=headers, late=bool(last_id)):
                while not output.finished:
                    self._service.known.add(self._known, deltas := await output.next())
                    await self._write(stream, numbered.events, numbered.release(deltas))
                events = numbered.closing()
        except RequestError as error:
            if error.code == CANNOT_RESUME:
                output.fail(error)
            if not stream.has_begun:
                await error_response(error, scope)(scope, receive, send)
                return
            events = writer.failure(error)
            if error.status == 503 and error.code != "cannot_continue":  # resuming may succeed
                events = events.replace(b"\n\n", b"\nretry: %d\n\n" % (1000 * error.retry_after), 1)
        await stream.write(events, more=False)

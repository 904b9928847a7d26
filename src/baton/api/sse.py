"""Sends a reply, whole or as server-sent events, and aborts the request if the client leaves."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator, Mapping
from typing import Any, TypeVar

from starlette.responses import Response
from starlette.types import Message, Receive, Scope, Send

from baton.errors import RequestError
from baton.frontend.anthropic import errors as anthropic
from baton.frontend.openai.common import ResponseWriter, StreamWriter, error_body, to_json
from baton.frontend.output import Delta
from baton.frontend.service import Service

T = TypeVar("T")

# Proxies and clients close a stream that stays silent, as it would during a long prefill.
KEEPALIVE_SECONDS = 5.0
# A reply of more tokens than this is serialised on a thread, so that other streams go on.
_INLINE_TOKENS = 256
# A large reply is serialised and sent in batches of about this size, as fast as its client reads.
_BATCH_BYTES = 1 << 20
_STREAM_HEADERS = {
    "content-type": "text/event-stream; charset=utf-8",
    "cache-control": "no-cache",
    "x-accel-buffering": "no",
}


class JsonResponse(Response):
    media_type: str = "application/json"

    def render(self, content: Any) -> bytes:
        return to_json(content)


def error_response(
    error: RequestError, scope: Scope, extra: Mapping[str, str] | None = None
) -> Response:
    """The error, in the shape of the API that the request's path belongs to."""
    body = anthropic.error_body if anthropic.is_messages_route(scope["path"]) else error_body
    headers = dict(extra or {})
    if error.status in (429, 503):
        headers["Retry-After"] = str(error.retry_after)
    if error.status == 401:
        headers["WWW-Authenticate"] = "Bearer"
    return JsonResponse(body(error), error.status, headers)


async def unless_disconnected(work: Coroutine[Any, Any, T], receive: Receive) -> T:
    """Awaits work that comes before the reply.

    If the client leaves, cancels it and raises a 408.
    """
    if not (ended := await _race_disconnect(work, receive)):
        raise RequestError("the client has left", status=408)
    return ended.result()


async def until_disconnected(sending: Coroutine[Any, Any, None], receive: Receive) -> None:
    """Awaits the sending of a reply. If the client leaves, cancels it and returns."""
    if (ended := await _race_disconnect(sending, receive)) and not ended.cancelled():
        ended.result()


async def _race_disconnect(
    work: Coroutine[Any, Any, T], receive: Receive
) -> asyncio.Task[T] | None:
    """Returns the work's finished task, or None if the client disconnects first.

    The body has been read already, so the next ASGI message can only be a disconnect.
    """
    working, leaving = asyncio.create_task(work), asyncio.ensure_future(receive())
    try:
        await asyncio.wait([working, leaving], return_when=asyncio.FIRST_COMPLETED)
        return working if working.done() else None
    finally:
        working.cancel()
        leaving.cancel()


class EventStream:
    def __init__(self, send: Send, *, has_ids: bool = False) -> None:
        self._send = send
        self._writes = 0
        self._unsent_headers: Message | None = None
        # After an `id`, the OpenAI SDK takes any blank line for an event, and fails to parse it.
        self._comment = b": keep-alive\n" if has_ids else b": keep-alive\n\n"

    @property
    def has_begun(self) -> bool:
        return not self._unsent_headers

    @contextlib.asynccontextmanager
    async def open(
        self, status: int = 200, headers: Mapping[str, str] = {}, *, late: bool = False
    ) -> AsyncIterator[None]:
        """Sends the headers, and then keep-alive comments while the block runs.

        With `late`, the headers wait for the first event or comment, so an error can replace them.
        """
        raw = [(k.encode(), v.encode()) for k, v in {**_STREAM_HEADERS, **headers}.items()]
        self._unsent_headers = {"type": "http.response.start", "status": status, "headers": raw}
        if not late:
            await self._send_headers()
        keeping_alive = asyncio.create_task(self._keep_alive())
        try:
            yield
        finally:
            keeping_alive.cancel()

    async def write(self, events: bytes, *, more: bool = True) -> None:
        if more and not events:
            return
        self._writes += 1
        if self._unsent_headers:
            await self._send_headers()
        try:
            await self._send({"type": "http.response.body", "body": events, "more_body": more})
        except RuntimeError as error:
            # The client has left. With pipelined requests, uvicorn tells only the last one so.
            raise asyncio.CancelledError from error

    async def _send_headers(self) -> None:
        headers, self._unsent_headers = self._unsent_headers, None
        assert headers
        await self._send(headers)

    async def _keep_alive(self) -> None:
        while True:
            seen = self._writes
            await asyncio.sleep(KEEPALIVE_SECONDS)
            if seen == self._writes:
                await self.write(self._comment)


class OutputResponse(Response):
    """Sends a request's output, and releases the request however the sending ends."""

    def __init__(self, service: Service, writer: ResponseWriter[Any], *, stream: bool) -> None:
        self._service = service
        self._writer = writer
        self._streamed = stream

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if self._streamed and isinstance(self._writer, StreamWriter):
            sending = self._stream(self._writer, scope, receive, send)
        else:
            sending = self._whole(scope, receive, send)
        async with self._service.sending(self._writer.output):
            await until_disconnected(sending, receive)

    async def _whole(self, scope: Scope, receive: Receive, send: Send) -> None:
        def parts(choices: list[list[Delta]]) -> Iterator[bytes]:
            # A generator, so all of the work runs in `_next_batch`.
            yield from self._writer.parts(choices)

        output = self._writer.output
        try:
            choices = await output.whole()
            tokens = len(choices) * output.prompt_tokens + output.completion_tokens
            body, has_more = await _next_batch(rest := parts(choices), tokens)
        except RequestError as error:
            await error_response(error, scope)(scope, receive, send)
            return
        if not has_more:
            await Response(body, media_type=JsonResponse.media_type)(scope, receive, send)
            return
        headers = [(b"content-type", JsonResponse.media_type.encode())]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        while has_more:
            await send({"type": "http.response.body", "body": body, "more_body": True})
            body, has_more = await _next_batch(rest, tokens)
        await send({"type": "http.response.body", "body": body})

    async def _stream(
        self, writer: StreamWriter[Any], scope: Scope, receive: Receive, send: Send
    ) -> None:
        async with (stream := EventStream(send)).open():
            try:
                await stream.write(writer.opening())
                while not writer.output.finished:
                    await self._write(stream, writer.events, await writer.output.next())
                events = writer.closing()
            except RequestError as error:
                events = writer.failure(error)
        await stream.write(events, more=False)

    async def _write(
        self, stream: EventStream, events_of: Callable[[Delta], bytes], deltas: list[Delta]
    ) -> None:
        writer, output, tokens = self._writer, self._writer.output, len(deltas)
        if output.admitted.repeats_prompt and (firsts := sum(d.first for d in deltas)):
            tokens += firsts * output.prompt_tokens
        rest, has_more = map(events_of, deltas), True
        while has_more:
            events, has_more = await _next_batch(rest, tokens)
            await stream.write(events)
        if isinstance(writer, StreamWriter) and not writer.keeps_tokens:
            self._service.tracker.replies.sent(output, (delta.token for delta in deltas))


async def _next_batch(parts: Iterator[bytes], tokens: int) -> tuple[bytes, bool]:
    """Joins the next parts of a reply, and says whether more may follow.

    `tokens` is the reply's size, which decides whether the work is done on a thread.
    """
    if tokens <= _INLINE_TOKENS:
        return b"".join(parts), False

    def join() -> tuple[bytes, bool]:
        batch, size = [], 0
        while size < _BATCH_BYTES and (part := next(parts, None)) is not None:
            batch.append(part)
            size += len(part)
        return b"".join(batch), size >= _BATCH_BYTES

    return await asyncio.to_thread(join)

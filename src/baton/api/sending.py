"""Sends an answer to its client, whole or as events, and stops the work if the client leaves."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable, Coroutine, Mapping
from typing import Any, TypeVar

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from baton.api.answer import Piece
from baton.api.replies import Shape, StreamShape, encode, error_body
from baton.protocol.errors import RequestError

T = TypeVar("T")

# Proxies and clients give up on a stream that is silent through a long prefill.
KEEPALIVE_SECONDS = 5.0
# A reply to more tokens than this is written on a thread, so that other streams go on meanwhile.
_INLINE_TOKENS = 256
_STREAM_HEADERS = {
    "content-type": "text/event-stream; charset=utf-8",
    "cache-control": "no-cache",
    "x-accel-buffering": "no",
}


class JsonResponse(Response):
    media_type = "application/json"

    def render(self, content: Any) -> bytes:
        return encode(content)


def error_response(error: RequestError) -> Response:
    headers = {"Retry-After": str(error.retry_after)} if error.status in (429, 503) else {}
    if error.status == 401:
        headers["WWW-Authenticate"] = "Bearer"
    return JsonResponse(error_body(error), error.status, headers)


async def unless_left(work: Coroutine[Any, Any, T], receive: Receive) -> T:
    """For work that comes before the reply."""
    if not (ended := await _race_client(work, receive)):
        raise RequestError("the client has left", status=408)
    return ended.result()


async def until_left(sending: Coroutine[Any, Any, None], receive: Receive) -> None:
    if (ended := await _race_client(sending, receive)) and not ended.cancelled():
        ended.result()


async def _race_client(work: Coroutine[Any, Any, T], receive: Receive) -> asyncio.Task[T] | None:
    """Gives the work's task once it has ended, or cancels it if the client leaves first.

    The body has been read, so the next message can only say that the client has left.
    """
    working, leaving = asyncio.create_task(work), asyncio.ensure_future(receive())
    try:
        await asyncio.wait([working, leaving], return_when=asyncio.FIRST_COMPLETED)
        return working if working.done() else None
    finally:
        working.cancel()
        leaving.cancel()


class EventStream:
    def __init__(self, send: Send) -> None:
        self._send = send
        self._writes = 0

    @contextlib.asynccontextmanager
    async def open(self, status: int = 200, headers: Mapping[str, str] = {}) -> AsyncIterator[None]:
        """Sends the headers, and keeps the stream alive until it is left."""
        raw = [(k.encode(), v.encode()) for k, v in {**_STREAM_HEADERS, **headers}.items()]
        await self._send({"type": "http.response.start", "status": status, "headers": raw})
        keeping_alive = asyncio.create_task(self._keep_alive())
        try:
            yield
        finally:
            keeping_alive.cancel()

    async def write(self, events: bytes, *, more: bool = True) -> None:
        if more and not events:
            return
        self._writes += 1
        try:
            await self._send({"type": "http.response.body", "body": events, "more_body": more})
        except RuntimeError as error:
            # With pipelined requests, uvicorn tells only the last that the client has left.
            raise asyncio.CancelledError from error

    async def _keep_alive(self) -> None:
        while True:
            seen = self._writes
            await asyncio.sleep(KEEPALIVE_SECONDS)
            if seen == self._writes:
                await self.write(b": keep-alive\n\n")


class AnswerResponse(Response):
    def __init__(self, shape: Shape, release: Callable[[], None], *, stream: bool) -> None:
        self._shape = shape
        self._answer = shape.answer
        self._release = release
        self._streamed = stream

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if self._streamed and isinstance(self._shape, StreamShape):
            sending = self._stream(self._shape, EventStream(send))
        else:
            sending = self._whole(scope, receive, send)
        try:
            await until_left(sending, receive)
        finally:
            self._release()

    async def _whole(self, scope: Scope, receive: Receive, send: Send) -> None:
        def write(choices: list[list[Piece]]) -> Response:
            return JsonResponse(self._shape.whole(choices))

        answer = self._answer
        try:
            choices = await answer.whole()
            is_small = (
                len(choices) * answer.prompt_tokens + answer.completion_tokens <= _INLINE_TOKENS
            )
            response = write(choices) if is_small else await asyncio.to_thread(write, choices)
        except RequestError as error:
            response = error_response(error)
        await response(scope, receive, send)

    async def _stream(self, shape: StreamShape, stream: EventStream) -> None:
        answer = self._answer

        def join(pieces: list[Piece]) -> bytes:
            return b"".join(map(shape.events, pieces))

        async with stream.open():
            events = shape.opening()
            try:
                while not answer.finished:
                    await stream.write(events)
                    pieces = await answer.next()
                    repeats = answer.job.repeats_prompt and sum(piece.first for piece in pieces)
                    is_small = repeats * answer.prompt_tokens + len(pieces) <= _INLINE_TOKENS
                    events = join(pieces) if is_small else await asyncio.to_thread(join, pieces)
                events += shape.closing()
            except RequestError as error:
                events = shape.failure(error)
        await stream.write(events, more=False)

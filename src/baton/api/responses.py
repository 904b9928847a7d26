"""Sends an answer to its client, whole or as events, and stops the work if the client leaves."""

import asyncio
from collections.abc import Callable
from typing import Any

import msgspec
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from baton.api.answer import Answer, Piece
from baton.api.replies import Json, Shape, error_body, usage
from baton.api.requests import Generation
from baton.protocol.errors import RequestError

# Proxies and clients give up on a stream that is silent through a long prefill.
KEEPALIVE_SECONDS = 5.0
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]
_encode = msgspec.json.Encoder().encode


class JsonResponse(Response):
    media_type = "application/json"

    def render(self, content: Any) -> bytes:
        return _encode(content)


def error_response(error: RequestError) -> Response:
    headers = {"Retry-After": "1"} if error.status in (429, 503) else None
    return JsonResponse(error_body(error), error.status, headers)


class AnswerResponse(Response):
    def __init__(
        self,
        request: Generation,
        answer: Answer,
        shape: Shape,
        prompt_tokens: int,
        release: Callable[[], None],
    ) -> None:
        self._request = request
        self._answer = answer
        self._shape = shape
        self._prompt_tokens = prompt_tokens
        self._release = release

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        work = self._stream(send) if self._request.stream else self._whole(scope, receive, send)
        sending = asyncio.create_task(work)
        # The body has been read, so the next message can only say that the client has left.
        leaving = asyncio.ensure_future(receive())
        try:
            await asyncio.wait([sending, leaving], return_when=asyncio.FIRST_COMPLETED)
            if sending.done() and not sending.cancelled():
                sending.result()
        finally:
            sending.cancel()
            leaving.cancel()
            self._release()

    async def _next(self) -> list[Piece]:
        pieces = await self._answer.next()
        if self._answer.finish:
            self._release()  # before the last bytes go out, so the legs are complete by then
        return pieces

    def _usage(self, piece: Piece) -> Json:
        return usage(self._prompt_tokens, piece.number, self._answer.cached_tokens)

    async def _whole(self, scope: Scope, receive: Receive, send: Send) -> None:
        pieces: list[Piece] = []
        try:
            while not self._answer.finish:
                pieces += await self._next()
        except RequestError as error:
            return await error_response(error)(scope, receive, send)
        body = self._shape.envelope(self._shape.whole_object, [self._shape.whole(pieces)])
        await JsonResponse(body | {"usage": self._usage(pieces[-1])})(scope, receive, send)

    async def _stream(self, send: Send) -> None:
        async def write(body: bytes, *, more: bool = True) -> None:
            try:
                await send({"type": "http.response.body", "body": body, "more_body": more})
            except RuntimeError as error:
                # With pipelined requests, uvicorn tells only the last that the client has left.
                raise asyncio.CancelledError from error

        async def keep_alive() -> None:
            while True:
                seen = len(self._answer.stream.relays[0].output)
                await asyncio.sleep(KEEPALIVE_SECONDS)
                if seen == len(self._answer.stream.relays[0].output):
                    await write(b": keep-alive\n\n")

        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        keeping_alive = asyncio.create_task(keep_alive())
        try:
            while True:
                events = b"".join(map(self._events, await self._next()))
                if self._answer.finish:
                    break
                await write(events)
        except RequestError as error:
            events = _event(error_body(error))
        finally:
            keeping_alive.cancel()
        await write(events + b"data: [DONE]\n\n", more=False)

    def _events(self, piece: Piece) -> bytes:
        shape, options = self._shape, self._request.stream_options
        chunk = shape.envelope(shape.chunk_object, [shape.chunk(piece)])
        if not (options and options.include_usage):
            return _event(chunk)
        chunk["usage"] = self._usage(piece) if options.continuous_usage_stats else None
        if not piece.finish:
            return _event(chunk)
        return _event(chunk) + _event(chunk | {"choices": [], "usage": self._usage(piece)})


def _event(body: Json) -> bytes:
    return b"data: %b\n\n" % _encode(body)

"""The routes of --passthrough, which send vLLM's replies to the client. forwarding.py admits."""

import re
from collections.abc import Sequence
from functools import partial
from typing import Any

from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from baton.api import sse
from baton.api.auth import ID_HEADER, context_of
from baton.api.body import read_body
from baton.api.openapi import Operation
from baton.api.passthrough import forwarding
from baton.api.passthrough.forwarding import FORWARDED_ROUTES, ForwardedRoute
from baton.errors import RequestError
from baton.frontend.admission import AdmittedRequest
from baton.frontend.output import OutputProcessor
from baton.frontend.resume import event_id
from baton.frontend.service import Service, new_id
from baton.protocol.messages import Token
from baton.protocol.sequence import Reply
from baton.telemetry.metrics import is_stream

MAX_BODY_BYTES = 64 << 20
# A body up to this long is admitted in less time than it takes to hand it to a thread.
_INLINE_BYTES = 512
_ID = re.compile(rb'"(?:request_)?id": ?"([!#-\[\]-~]{1,300})"')
_ID_BYTES = 512  # how far into a reply to look for its id, which is among the first fields
_COUNTS = re.compile(rb'"(prompt|input|cached|completion|output)_tokens": ?(\d{1,12})')
_SYNONYMS = {"input": "prompt", "output": "completion"}


def operations(service: Service) -> list[Operation]:
    summary, anything = "Passed through to vLLM", dict[str, Any]
    return [
        Operation(route.method, route.path, summary, partial(_forward, service, route), anything)
        for route in FORWARDED_ROUTES
    ]


async def _forward(service: Service, route: ForwardedRoute, http: Request) -> Response:
    name, context = new_id("baton-"), context_of(http)

    async def admit() -> AdmittedRequest:
        body = b"".join(await read_body(http, MAX_BODY_BYTES))
        if http.headers.get(event_id.HEADER):
            raise event_id.cannot_resume("this server passes requests through to vLLM")
        work = partial(forwarding.admit, service.model, route, http.headers, body, name, context)
        is_small = len(body) <= _INLINE_BYTES and not route.renders
        return work() if is_small else await service.in_thread(context, work)

    try:
        output = await service.run(ForwardedOutput, admit(), name, context)
    except RequestError as error:
        return sse.error_response(error, http.scope, {ID_HEADER: name})
    return _ForwardedResponse(service, route, output)


class ForwardedOutput(OutputProcessor):
    """The output of a forwarded request. Each `Token` carries bytes of vLLM's reply, not text.

    Token counts are read from the reply's `usage`.
    """

    usage_prompt = 0
    usage_cached = 0
    last_read: Sequence[Token | None] = ()
    _aborted = False

    @property
    def cached_tokens(self) -> int:
        return self.usage_cached

    async def replies(self) -> list[Reply]:
        """Waits for the next parts of vLLM's reply. The list may be empty."""
        replies = []
        self.last_read = [] if self._aborted else [token for _, token in await self.stream.next()]
        for token in self.last_read:
            if token is None:
                self._aborted = True
                break
            if token.reply:
                replies.append(token.reply)
                self._read_usage(token.reply.data)
            if token.finish:
                self._open = 0
                self.abort()  # close the legs before the client sees the end of the reply
                break
        if self._aborted and not replies:
            raise RequestError("this request was aborted", status=499, code="aborted")
        return replies

    def _read_usage(self, data: bytes) -> None:
        if (start := data.rfind(b'"usage":')) < 0:
            return
        counts: dict[str, int] = {}
        for kind, count in _COUNTS.findall(data, start):
            counts.setdefault(_SYNONYMS.get(kind.decode(), kind.decode()), int(count))
        self.usage_prompt = counts.get("prompt", self.usage_prompt)
        self.usage_cached = counts.get("cached", self.usage_cached)
        self.completion_tokens = counts.get("completion", self.completion_tokens)


class _ForwardedResponse(Response):
    def __init__(self, service: Service, route: ForwardedRoute, output: ForwardedOutput) -> None:
        self._service = service
        self._route = route
        self._output = output

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        output = self._output
        try:
            async with self._service.sending(output):
                await sse.until_disconnected(self._send(scope, receive, send), receive)
        finally:
            usage = output.usage_prompt, output.usage_cached, output.completion_tokens
            self._service.metrics.count_usage(*usage)

    async def _send(self, scope: Scope, receive: Receive, send: Send) -> None:
        output, replies = self._output, list[Reply]()
        try:
            # Nothing is written until vLLM has given the status.
            while not output.finished and not (replies and is_stream(replies[0])):
                replies += await output.replies()
            if not replies:
                raise RequestError("the worker gave no reply", status=502)
        except RequestError as error:
            await sse.error_response(error, scope, {ID_HEADER: output.id})(scope, receive, send)
            return
        first, data = replies[0], b"".join(reply.data for reply in replies)
        if first.status >= 400:
            output.refusal = RequestError("vLLM refused it", status=first.status)
        self._read_id(data)
        headers = {ID_HEADER: output.id}
        headers |= {"content-type": first.content_type} if first.content_type else {}
        if is_stream(first):
            await self._stream(sse.EventStream(send), first.status, headers, data)
        else:
            await Response(data, first.status, headers)(scope, receive, send)

    async def _stream(
        self, stream: sse.EventStream, status: int, headers: dict[str, str], data: bytes
    ) -> None:
        output, events = self._output, 0
        async with stream.open(status, headers):
            try:
                while not output.finished:
                    events += data.count(b"\n\n")
                    await stream.write(data)
                    self._service.tracker.replies.sent(output, output.last_read)
                    data = b"".join(reply.data for reply in await output.replies())
                    self._read_id(data)
            except RequestError as error:
                data = self._route.failure(error, events)
        await stream.write(data, more=False)

    def _read_id(self, data: bytes) -> None:
        """Records vLLM's id for the request, so that a client can look it up or abort it."""
        output = self._output
        if output.alias is None and data and self._route.method == "POST":
            found = _ID.search(data, 0, _ID_BYTES)
            output.alias = found[1].decode() if found else output.id
            self._service.tracker.recent.alias(output.id, output.alias)

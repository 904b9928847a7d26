"""The routes under /v1/responses."""

import re
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Literal

from msgspec import Struct
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from baton.api.auth import context_of
from baton.api.body import MAX_BODY_BYTES, read_body, read_fields
from baton.api.openapi import Operation
from baton.api.responses.items import list_input
from baton.api.responses.job import Job
from baton.api.responses.stored import StoredResponses
from baton.api.sse import (
    EventStream,
    JsonResponse,
    OutputResponse,
    unless_disconnected,
    until_disconnected,
)
from baton.errors import RequestError
from baton.frontend.openai.common import Json
from baton.frontend.openai.responses import StoredRequest
from baton.frontend.openai.responses_output import ResponsesResponse
from baton.frontend.service import new_id
from baton.store.base import Head

_MAX_PAGE = 100


class Deleted(Struct):
    id: str
    object: Literal["response.deleted"] = "response.deleted"
    deleted: bool = True


class ItemList(Struct):
    data: list[Json]
    first_id: str | None
    last_id: str | None
    has_more: bool
    object: Literal["list"] = "list"


class _Events(Response):
    def __init__(
        self, responses: StoredResponses, head: Head, after: int, job: Job | None = None
    ) -> None:
        self._follow = partial(responses.follow, head, after, job)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await until_disconnected(self._send(EventStream(send)), receive)

    async def _send(self, stream: EventStream) -> None:
        async with stream.open():
            await self._follow(stream.write)
        await stream.write(b"", more=False)


def operations(responses: StoredResponses) -> list[Operation]:
    def route(
        method: str,
        path: str,
        summary: str,
        handler: Callable[[StoredResponses, Request, Head], Awaitable[object]],
        reply: type,
        *query: str,
    ) -> Operation:
        async def handle(http: Request) -> object:
            head = await responses.find(http.path_params["id"], context_of(http))
            return await handler(responses, http, head)

        return Operation(method, "/v1/responses/{id}" + path, summary, handle, reply, query=query)

    create, reply = partial(_create, responses), ResponsesResponse
    return [
        Operation("POST", "/v1/responses", "Answer, and store that", create, reply, StoredRequest),
        route("GET", "", "A stored response", _retrieve, reply, "stream", "starting_after"),
        route("DELETE", "", "Delete a stored response", _delete, Deleted),
        route("POST", "/cancel", "Cancel a background response", _cancel, reply),
        route("GET", "/input_items", "Its input", _list, ItemList, "after", "limit", "order"),
    ]


async def _create(responses: StoredResponses, http: Request) -> object:
    services, context, fields = responses.services, context_of(http), {}
    file_bytes = max(each.intake.limits.bytes if each.intake else 0 for each in services)
    try:
        fields = await read_fields(http, services.max_length, file_bytes)
        prepared = await responses.prepare(fields, context)
    except RequestError as error:
        services.refused(error, str(fields.get("model")), new_id(StoredRequest.prefix), context)
        raise
    request = prepared.request
    if request.store is False:
        starting = services.start(request, prepared.context)
        service, output = await unless_disconnected(starting, http.receive)
        writer = request.writer(service.model, output)
        return OutputResponse(service, writer, stream=bool(request.stream))
    if not (request.stream or request.background):
        body = await unless_disconnected(responses.answer(prepared), http.receive)
        return Response(body, media_type=JsonResponse.media_type)
    head, job = await unless_disconnected(responses.begin(prepared), http.receive)
    if request.stream:
        return _Events(responses, head, -1, job)
    return await responses.records.response(head)


async def _retrieve(responses: StoredResponses, http: Request, head: Head) -> object:
    if _choice(http, "stream", "false", "true") == "false":
        return await responses.records.response(head)
    if not head.saves:
        message = "only a response that was made with stream or background can be streamed"
        raise RequestError(message, param="stream")
    await read_body(http, MAX_BODY_BYTES)  # or even an empty one would be taken for a disconnect
    return _Events(responses, head, _number(http, "starting_after", -1, range(-1, 1 << 31)))


async def _delete(responses: StoredResponses, _: Request, head: Head) -> Deleted:
    await responses.delete(head)
    return Deleted(head.id)


async def _cancel(responses: StoredResponses, _: Request, head: Head) -> object:
    return await responses.records.response(await responses.cancel(head))


async def _list(responses: StoredResponses, http: Request, head: Head) -> ItemList:
    limit = _number(http, "limit", 20, range(1, _MAX_PAGE + 1))
    order = _choice(http, "order", "desc", "asc")
    items = (await list_input(responses.records, head))[:: 1 if order == "asc" else -1]
    if after := http.query_params.get("after"):
        # An id may be there twice. Going by its last place means that paging always ends.
        places = {str(item["id"]): place for place, item in enumerate(items, 1)}
        if after not in places:
            raise RequestError(f"the input has no item {after[:100]!r}", param="after", status=404)
        items = items[places[after] :]
    ids = [str(item["id"]) for item in items[:limit]]
    first, last = (ids[0], ids[-1]) if ids else (None, None)
    return ItemList(items[:limit], first, last, has_more=len(items) > limit)


def _choice(http: Request, name: str, *allowed: str) -> str:
    """The first of `allowed` is the default."""
    if (value := http.query_params.get(name, allowed[0]).lower()) not in allowed:
        raise RequestError(f"{name} is {' or '.join(allowed)}", param=name)
    return value


def _number(http: Request, name: str, default: int, allowed: range) -> int:
    text = http.query_params.get(name) or str(default)
    if not re.fullmatch("-?[0-9]{1,10}", text) or int(text) not in allowed:
        message = f"{name} is a whole number from {allowed[0]} to {allowed[-1]}"
        raise RequestError(message, param=name)
    return int(text)

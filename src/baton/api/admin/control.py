"""The routes that change the workers. They answer at once, and /cluster shows the progress."""

from typing import Annotated, ClassVar

import msgspec
from msgspec import Meta
from starlette.requests import Request as HttpRequest
from starlette.responses import Response

from baton.api.body import read_body, read_fields
from baton.api.openapi import Operation
from baton.api.sse import JsonResponse
from baton.errors import RequestError
from baton.frontend import parsing
from baton.frontend.requests import Request
from baton.protocol.joining import JOIN_PATH, Invitation, JoinRequest
from baton.protocol.workers import Role
from baton.telemetry.status import Cluster, Workers

_MAX_JOIN_BYTES = 1024
_Size = Annotated[int, Meta(ge=0, le=65535)]


class SetRole(Request, kw_only=True):
    role: Role


class Scale(Request, kw_only=True):
    pools: ClassVar[dict[str, Role]] = {
        "encode": "encode",
        "prefill": "prefill",
        "decode": "decode",
        "both": "both",
        "workers": "both",
    }

    encode: _Size | None = None
    prefill: _Size | None = None
    decode: _Size | None = None
    both: _Size | None = None
    workers: _Size | None = None  # the flag's name for `both`


def operations(cluster: Cluster) -> list[Operation]:
    async def workers() -> Response:
        return JsonResponse(Workers(list(await cluster.workers())))

    async def drain(http: HttpRequest) -> Response:
        await cluster.drain(http.path_params["id"])
        return await workers()

    async def role(http: HttpRequest) -> Response:
        request = parsing.convert(await read_fields(http), SetRole)
        await cluster.set_role(http.path_params["id"], request.role)
        return await workers()

    async def scale(http: HttpRequest) -> Response:
        fields = await read_fields(http)
        request = parsing.convert(fields, Scale)
        # A pool that is misspelt must not pass for a change that was made.
        if unknown := fields.keys() - Scale.pools.keys():
            name = min(unknown)[:100]
            message = f"there is no pool {name!r}: only encode, prefill, decode, both"
            raise RequestError(message, param=name)
        given = [(pool, getattr(request, name)) for name, pool in Scale.pools.items()]
        sizes = [(pool, size) for pool, size in given if size is not None]
        if not sizes or len(dict(sizes)) < len(sizes):
            raise RequestError('give a size for one or more pools, once each: {"decode": 2}')
        await cluster.scale(dict(sizes))
        return await workers()

    async def join(http: HttpRequest) -> Response:
        # It needs no API key, so nobody may make it read much.
        if not 0 < int(http.headers.get("content-length", 0)) <= _MAX_JOIN_BYTES:
            raise RequestError(f"the body must have a length of 1 to {_MAX_JOIN_BYTES} bytes")
        body = b"".join(await read_body(http, _MAX_JOIN_BYTES))
        try:
            request = msgspec.json.decode(body, type=JoinRequest)
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            raise RequestError(f"this route is for `baton worker`: {error}") from None
        return JsonResponse(await cluster.invite(request))

    one = "/cluster/workers/{id}"
    return [
        Operation("POST", f"{one}/drain", "Move a worker's sequences, and end it", drain, Workers),
        Operation("POST", f"{one}/role", "Change a worker's role", role, Workers, SetRole),
        Operation("POST", "/cluster/scale", "Change the pools' sizes", scale, Workers, Scale),
        Operation("POST", JOIN_PATH, "Used by `baton worker`", join, Invitation),
    ]

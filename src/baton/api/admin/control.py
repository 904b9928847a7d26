"""The operator's routes that change the workers and their caches.

Drain, role and scale reply at once, and /cluster shows their progress. The profiler's routes, and
with --passthrough the adapters', run an admin action on every vLLM server, and reply when all have
finished.
"""

from functools import partial
from typing import Annotated, get_args

import msgspec
from msgspec import Meta, Struct
from starlette.requests import Request as HttpRequest

from baton.api.admin.weights import Adapter, NewAdapter
from baton.api.body import read_body, read_fields
from baton.api.openapi import Operation
from baton.errors import RequestError
from baton.frontend import parsing
from baton.frontend.requests import Request
from baton.frontend.services import Services
from baton.protocol.joining import JOIN_PATH, Invitation, JoinRequest
from baton.protocol.messages import AdminAction
from baton.protocol.workers import Role
from baton.telemetry.status import Cluster, Workers

_MAX_JOIN_BYTES = 1024
_MAX_ACTION_BYTES = 16 << 10
# The pool that each field of `Scale` sizes. `workers` is the flag's name for `both`.
_POOLS: dict[str, Role] = {role: role for role in get_args(Role)} | {"workers": "both"}
_Size = Annotated[int, Meta(ge=0, le=65535)]


class SetRole(Request, kw_only=True):
    role: Role


class Scale(Request, kw_only=True):
    encode: _Size | None = None
    prefill: _Size | None = None
    decode: _Size | None = None
    both: _Size | None = None
    workers: _Size | None = None


class Scaled(Workers):
    model: str


class Done(Struct):
    success: bool = True


def operations(services: Services, cluster: Cluster, *, passthrough: bool) -> list[Operation]:
    async def workers() -> Workers:
        return Workers(list(await cluster.workers()))

    async def drain(http: HttpRequest) -> Workers:
        await cluster.drain(http.path_params["id"])
        return await workers()

    async def role(http: HttpRequest) -> Workers:
        request = parsing.convert(await read_fields(http), SetRole)
        await cluster.set_role(http.path_params["id"], request.role)
        return await workers()

    async def scale(http: HttpRequest) -> Scaled:
        fields = await read_fields(http)
        request = parsing.convert(fields, Scale)
        # Refuse a misspelt pool, or the caller would believe that its size had changed.
        if unknown := fields.keys() - _POOLS.keys() - {"model"}:
            name = min(unknown)[:100]
            message = f"there is no pool {name!r}: only encode, prefill, decode, both"
            raise RequestError(message, param=name)
        given = [(pool, getattr(request, name)) for name, pool in _POOLS.items()]
        sizes = [(pool, size) for pool, size in given if size is not None]
        if not sizes or len(dict(sizes)) < len(sizes):
            raise RequestError('give a size for one or more pools, once each: {"decode": 2}')
        model = services.named(request.model).name
        await cluster.scale(dict(sizes), model)
        return Scaled(list(await cluster.workers()), model)

    async def join(http: HttpRequest) -> Invitation:
        # This route needs no API key, so the body that anyone can send it is kept small.
        if not 0 < int(http.headers.get("content-length", 0)) <= _MAX_JOIN_BYTES:
            raise RequestError(f"the body must have a length of 1 to {_MAX_JOIN_BYTES} bytes")
        body = b"".join(await read_body(http, _MAX_JOIN_BYTES))
        try:
            request = msgspec.json.decode(body, type=JoinRequest)
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            raise RequestError(f"this route is for `baton worker`: {error}") from None
        return await cluster.invite(request)

    async def reset_pages(_: HttpRequest) -> Done:
        await cluster.clear_caches()
        return Done()

    async def reset_media(_: HttpRequest) -> Done:
        await cluster.clear_media()
        return Done()

    async def run_action(name: AdminAction, kind: type[Request] | None, http: HttpRequest) -> Done:
        body = b"".join(await read_body(http, _MAX_ACTION_BYTES))
        if body or kind:  # only checked: vLLM gets the original, with fields that Baton lacks
            parsing.convert(parsing.decode(body), kind or Request)
        await cluster.run_admin_action(name, body)
        return Done()

    actions: list[tuple[str, AdminAction, str, type[Request] | None]] = [
        ("/", "start_profile", "Start every vLLM server's profiler", None),
        ("/", "stop_profile", "Stop every vLLM server's profiler", None),
    ]
    if passthrough:
        actions += [
            ("/v1/", "load_lora_adapter", "Load an adapter on every vLLM server", NewAdapter),
            ("/v1/", "unload_lora_adapter", "Unload an adapter from every vLLM server", Adapter),
        ]
    one = "/cluster/workers/{id}"
    return [
        Operation("POST", f"{one}/drain", "Move a worker's sequences, and end it", drain, Workers),
        Operation("POST", f"{one}/role", "Change a worker's role", role, Workers, SetRole),
        Operation("POST", "/cluster/scale", "Resize a model's pools", scale, Scaled, Scale),
        Operation("POST", JOIN_PATH, "Used by `baton worker`", join, Invitation),
        Operation("POST", "/reset_prefix_cache", "Forget every cached prefix", reset_pages, Done),
        Operation("POST", "/clear_kv_blocks", "Forget every cached prefix", reset_pages, Done),
        Operation("POST", "/reset_mm_cache", "Forget cached media", reset_media, Done),
        *(
            Operation("POST", prefix + name, summary, partial(run_action, name, kind), Done, kind)
            for prefix, name, summary, kind in actions
        ),
    ]

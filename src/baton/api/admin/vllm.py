"""The routes that have every worker's vLLM server do something. They answer once all have."""

from functools import partial

from msgspec import Struct
from starlette.requests import Request as HttpRequest
from starlette.responses import Response

from baton.api.body import read_body
from baton.api.openapi import Operation
from baton.api.sse import JsonResponse
from baton.frontend import parsing
from baton.frontend.requests import Request
from baton.protocol.messages import AdminAction
from baton.telemetry.status import Cluster

MAX_BODY_BYTES = 16 << 10


class Adapter(Request, kw_only=True):
    lora_name: str


class NewAdapter(Adapter, kw_only=True):
    lora_path: str  # on each server's own host


class Done(Struct):
    success: bool = True


def operations(cluster: Cluster, *, adapters: bool) -> list[Operation]:
    async def run(name: AdminAction, kind: type[Request] | None, http: HttpRequest) -> Response:
        body = b"".join(await read_body(http, MAX_BODY_BYTES))
        if body or kind:  # it goes on as it came, with the fields that only vLLM knows
            parsing.convert(parsing.decode(body), kind or Request)
        await cluster.run_admin_action(name, body)
        return JsonResponse(Done())

    errands: list[tuple[str, AdminAction, str, type[Request] | None]] = [
        ("/", "start_profile", "Start every vLLM server's profiler", None),
        ("/", "stop_profile", "Stop every vLLM server's profiler", None),
    ]
    if adapters:
        errands += [
            ("/v1/", "load_lora_adapter", "Load an adapter on every vLLM server", NewAdapter),
            ("/v1/", "unload_lora_adapter", "Unload an adapter from every vLLM server", Adapter),
        ]
    return [
        Operation("POST", prefix + name, summary, partial(run, name, kind), Done, kind)
        for prefix, name, summary, kind in errands
    ]

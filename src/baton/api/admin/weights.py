"""The operator's routes that change what a model computes: its adapters, and its weights.

The adapters' routes have vLLM's shapes, and the weights' route has SGLang's, so that trainers
written for those servers work. Each replies once new requests get the change.
"""

from functools import partial
from typing import Annotated, ClassVar

from msgspec import Meta, to_builtins
from starlette.requests import Request as HttpRequest
from starlette.responses import PlainTextResponse, Response

from baton.api.body import read_fields
from baton.api.openapi import Operation
from baton.api.sse import JsonResponse
from baton.errors import RequestError
from baton.frontend import parsing
from baton.frontend.openai.common import error_body
from baton.frontend.requests import Request, Unsupported
from baton.telemetry.status import Cluster, WeightsUpdate

# An empty path would mean the server's own folder, and no path can hold a NUL.
_Text = Annotated[str, Meta(min_length=1, max_length=4096, pattern=r"^[^\x00]*$")]


class Adapter(Request, kw_only=True):
    lora_name: _Text


class NewAdapter(Adapter, kw_only=True):
    lora_path: _Text
    load_inplace: bool | None = None  # replace any adapter of this name


class NewWeights(Request, kw_only=True):
    unsupported: ClassVar[Unsupported] = {
        "abort_all_requests": [False],
        "keep_pause": [False],
        "load_format": ["auto", "safetensors"],
    }

    model_path: _Text
    revision: _Text | None = None


def operations(cluster: Cluster, *, passthrough: bool) -> list[Operation]:
    async def load(http: HttpRequest) -> Response:
        request = parsing.convert(await read_fields(http), NewAdapter)
        name, replace = request.lora_name, bool(request.load_inplace)
        await cluster.load_adapter(name, request.lora_path, request.model or None, replace)
        return PlainTextResponse(f"Success: LoRA adapter '{name}' added successfully.")

    async def unload(http: HttpRequest) -> Response:
        name = parsing.convert(await read_fields(http), Adapter).lora_name
        await cluster.unload_adapter(name)
        return PlainTextResponse(f"Success: LoRA adapter '{name}' removed successfully.")

    async def update(http: HttpRequest) -> WeightsUpdate | Response:
        try:
            new = parsing.convert(await read_fields(http), NewWeights)
            return await cluster.update_weights(new.model_path, new.model or None, new.revision)
        except RequestError as error:
            # SGLang's clients read these fields whatever the status is.
            failure = {"success": False, "message": str(error), "num_paused_requests": 0}
            return JsonResponse(to_builtins(error_body(error)) | failure, error.status)

    text = partial(Operation, "POST", reply=str, media_type="text/plain")
    adapters = [
        text("/v1/load_lora_adapter", "Load an adapter", load, request=NewAdapter),
        text("/v1/unload_lora_adapter", "Unload an adapter", unload, request=Adapter),
    ]
    path, summary = "/update_weights_from_disk", "Serve new weights, with no outage"
    weights = Operation("POST", path, summary, update, WeightsUpdate, NewWeights)
    return [weights] if passthrough else [weights, *adapters]  # control.py forwards vLLM's

"""Runs an admin action, such as a cache reset, by calling the vLLM server's route for it."""

import msgspec

from baton.protocol.messages import AdminAction, AdminRequest, AdminResult
from baton.worker.vllm.client import Client, ServerError

_DEV_MODE = "VLLM_SERVER_DEV_MODE=1"
_LORA = "--enable-lora and VLLM_ALLOW_RUNTIME_LORA_UPDATING=1"
# Each action's route, and the settings that vLLM must be started with to have that route.
_ROUTES: dict[AdminAction, tuple[str, str]] = {
    "reset_prefix_cache": ("/reset_prefix_cache", _DEV_MODE),
    "reset_mm_cache": ("/reset_mm_cache", _DEV_MODE),
    "start_profile": ("/start_profile", "--profiler-config"),
    "stop_profile": ("/stop_profile", "--profiler-config"),
    "load_lora_adapter": ("/v1/load_lora_adapter", _LORA),
    "unload_lora_adapter": ("/v1/unload_lora_adapter", _LORA),
}


async def run_admin_action(client: Client, request: AdminRequest) -> AdminResult:
    path, needs = _ROUTES[request.name]
    try:
        reply = await client.call("POST", path, request.body)
    except ServerError as error:
        if error.status == 404 and str(error) == "Not Found":
            return AdminResult(request.number, 409, f"its vLLM was not started with {needs}")
        return AdminResult(request.number, error.status, str(error))
    if reply.startswith(b"{") and msgspec.json.decode(reply).get("success") is False:
        return AdminResult(request.number, 409, "its blocks are in use; try again when it is idle")
    return AdminResult(request.number)

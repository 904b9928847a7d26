"""Reads LoRA adapters for a deployment, and checks their names and the limits on them."""

from collections.abc import Iterable, Mapping

from baton.controller.plan.plan import LaunchPlan
from baton.errors import RequestError, SetupError
from baton.frontend.service import Service
from baton.models.lora import adapter_weights, read_adapter
from baton.protocol.adapters import Adapter
from baton.server.tasks import in_thread

# Every frontend process keeps each adapter's whole content in memory.
MAX_ADAPTERS = 1024
MAX_ADAPTER_BYTES = 8 << 30  # of all adapters together
MAX_NAME_LENGTH = 256


def check_name(name: str, services: Iterable[Service], target: Service, replace: bool) -> None:
    """Raises unless `target` may have an adapter of this name."""

    def refusal(problem: str) -> RequestError:
        return RequestError(problem, param="lora_name")

    if not (0 < len(name) <= MAX_NAME_LENGTH and name.isprintable() and name == name.strip()):
        raise refusal(
            f"an adapter's name must have 1 to {MAX_NAME_LENGTH} printable characters, "
            "with no space at either end"
        )
    for service in services:
        if name in service.model.names:
            raise refusal(f"{name!r} is the name of a model; give the adapter another")
        if name in service.adapters and service is not target:
            raise refusal(f"{name!r} is an adapter of {service.name!r}; unload it first")
    if name in target.adapters and not replace:
        raise refusal(f'the adapter {name!r} is already loaded; "load_inplace": true replaces it')


def check_limits(name: str, adapter: Adapter, services: Iterable[Service]) -> None:
    """Raises if there is no room for the adapter, in place of any other of its name."""
    others = [each for service in services for n, each in service.adapters.items() if n != name]
    if len(others) >= MAX_ADAPTERS:
        problem = f"{MAX_ADAPTERS} adapters are loaded, which is the limit"
    elif (size := sum(len(each.data) for each in [adapter, *others])) > MAX_ADAPTER_BYTES:
        limit = MAX_ADAPTER_BYTES / 2**30
        problem = f"the adapters would take {size / 2**30:.1f} GiB, and the limit is {limit:g} GiB"
    else:
        return
    raise RequestError(f"{problem}; unload one first", status=409)


async def read(path: str, plan: LaunchPlan) -> Adapter:
    if plan.settings.engine == "vllm":
        raise RequestError("with --engine vllm, adapters need --passthrough", status=409)
    try:
        with plan.naming_source():
            return await in_thread(lambda: read_adapter(path, plan.config, plan.folder))
    except (SetupError, OSError) as error:
        raise RequestError(str(error), param="lora_path") from error


async def misfits(adapters: Mapping[str, Adapter], plan: LaunchPlan) -> dict[str, str]:
    """By name, why an adapter cannot be used with the plan's model. The others can."""

    def check() -> dict[str, str]:
        reasons = {}
        for name, adapter in adapters.items():
            try:
                adapter_weights(adapter.data, plan.config, plan.folder)
            except SetupError as error:
                reasons[name] = str(error)
        return reasons

    return await in_thread(check)

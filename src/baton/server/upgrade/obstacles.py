"""Why a server could not run beside its successor."""

from baton.config.settings import Settings
from baton.controller.plan import sharing
from baton.errors import SetupError
from baton.server.frontend import Frontend
from baton.server.tasks import in_thread


async def check(frontend: Frontend) -> None:
    """Raises SetupError, with the setting that is in the way."""
    deployments = list(frontend.deployments.current.values())
    for deployment in deployments:
        if reason := _obstacle(deployment.plan.settings):
            raise SetupError(f"{reason}; restart the server instead")
    workers = [child.spec for each in deployments for child in each.controller.supervisor.children]
    plan = deployments[0].plan
    try:
        plan.host.check_data_ports(len(workers))
    except SetupError:
        raise SetupError("--data-ports has too few ports for a second set of workers") from None
    gpus = sorted({device for worker in workers for device in worker.placement.devices})
    share = plan.settings.gpu_memory_utilization
    if gpus and not await in_thread(lambda: sharing.gpus_hold_twice(gpus, share, 0)):
        raise SetupError("the GPUs have no room for a second set of workers; see --kv-tokens")


def _obstacle(settings: Settings) -> str | None:
    if settings.engine == "vllm":
        return "with --engine vllm, a second set of vLLM servers cannot be started"
    if settings.launcher == "ray":
        return "with --launcher ray, a second set of workers cannot be started"
    return None

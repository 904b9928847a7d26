"""All that is decided and checked before a worker starts."""

import contextlib
from collections.abc import Iterator

from baton.cluster.host import topology as host
from baton.config.network import choose_network
from baton.config.settings import Settings
from baton.config.slices import WorkerShape, initial_shapes
from baton.controller.plan.baton import BatonPlan
from baton.controller.plan.vllm import VllmPlan
from baton.errors import SetupError
from baton.extras import require_extra
from baton.protocol.workers import Role, VllmSpec, WorkerSpec


class LaunchPlan:
    """What depends on the engine is worked out by that engine's plan."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        if settings.broker:
            require_extra("nats", "a nats:// address")
        if settings.otlp_traces_endpoint:
            require_extra("otel", "--otlp-traces-endpoint")
        if settings.launcher == "ray":
            require_extra("ray", "--launcher ray")
        self.network = choose_network(settings)
        self.topology = host.read_topology(_cpus(settings))
        self.vllm = VllmPlan(settings) if settings.engine == "vllm" else None
        self._plan = plan = self.vllm or BatonPlan(settings, self.topology)
        # `source` is the model's own folder. `folder` is its snapshot, which every process reads.
        self.source, self.snapshot, self.download = plan.source, plan.snapshot, plan.download
        self.folder, self.config, self.defaults = plan.folder, plan.config, plan.defaults
        self.fingerprint, self.arithmetic = plan.fingerprint, plan.arithmetic
        self.backend_of, self.limits_of = plan.backend_of, plan.limits_of
        self.devices, self.uses_devices = plan.devices, plan.uses_devices
        self.initial_shapes = initial_shapes(settings, self.default_ranks)
        self.limits, self.max_length = plan.limits, plan.max_length

    def pages_for_more(self, held: list[WorkerSpec], added: list[WorkerShape]) -> int:
        """For each of the added workers whose pool is in the host's memory."""
        return self._plan.pages_for_more(held, added)

    def label(self, spec: WorkerSpec) -> tuple[str, str]:
        """A worker's back end and instruction set, until it has said them itself."""
        if isinstance(self._plan, VllmPlan):
            return "vllm", ""
        return spec.backend, self._plan.isa if spec.backend == "native" else spec.placement.platform

    def default_ranks(self, role: Role) -> int:
        """The size of a worker that is given no slice."""
        return self.vllm.default_ranks(role) if self.vllm else 1

    def vllm_spec(self, role: Role, ranks: int) -> VllmSpec | None:
        return self.vllm.spec(role, ranks) if self.vllm else None

    @contextlib.contextmanager
    def naming_source(self) -> Iterator[None]:
        """Makes an error in a file of the snapshot name the file that the user can change."""
        try:
            yield
        except SetupError as error:
            raise SetupError(str(error).replace(str(self.folder), str(self.source))) from error

    def close(self) -> None:
        """Once its workers have ended."""
        self.snapshot.close()
        if self.vllm:
            self.vllm.close()


def _cpus(settings: Settings) -> set[int]:
    allowed = host.allowed_cpus()
    if settings.cpus is None:
        return allowed
    try:
        cpus = host.parse_cpus(settings.cpus)
    except ValueError as error:
        raise SetupError(f"--cpus takes a list such as 0-3,8, not {settings.cpus!r}") from error
    if outside := cpus - allowed:
        raise SetupError(f"--cpus names CPU {min(outside)}, which this process may not use")
    return cpus

"""`LaunchPlan`: everything that is decided and checked before any worker starts."""

import contextlib
from collections.abc import Iterator

from baton.cluster.host import topology as host
from baton.config.network import choose_network
from baton.config.settings import Settings
from baton.controller.plan.backends import with_default_backend
from baton.controller.plan.baton import BatonPlan
from baton.controller.plan.engine import EnginePlan
from baton.controller.plan.vllm import VllmPlan
from baton.errors import SetupError
from baton.extras import require_extra


class LaunchPlan:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings = with_default_backend(settings)
        if settings.broker:
            require_extra("nats", "a nats:// address")
        if settings.otlp_traces_endpoint:
            require_extra("otel", "--otlp-traces-endpoint")
        if settings.launcher == "ray":
            require_extra("ray", "--launcher ray")
        self.network = choose_network(settings)
        self.topology = host.read_topology(_cpus(settings))
        engine = (
            VllmPlan(settings) if settings.engine == "vllm" else BatonPlan(settings, self.topology)
        )
        self.engine: EnginePlan = engine
        self.folder, self.config = engine.snapshot.folder, engine.config
        self.defaults, self.limits = engine.defaults, engine.limits
        self.max_length = engine.max_length
        self.initial_shapes = settings.initial_shapes(engine.default_ranks)

    @contextlib.contextmanager
    def naming_source(self) -> Iterator[None]:
        """Rewrites errors to name a file in the model's folder, not its copy in the snapshot."""
        try:
            yield
        except SetupError as error:
            message = str(error).replace(str(self.folder), str(self.engine.source))
            raise SetupError(message) from error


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

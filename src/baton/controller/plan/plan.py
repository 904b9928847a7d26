"""`LaunchPlan`: everything that is decided and checked before any of a model's workers starts."""

import contextlib
import dataclasses
import os
from collections import Counter
from collections.abc import Iterator
from typing import Any

from baton.cluster.host import topology as machine
from baton.config.network import Network
from baton.config.settings import POOL_SIZES, Settings
from baton.config.slices import WorkerShape
from baton.controller.host import Host
from baton.controller.plan import bidirectional, sharing
from baton.controller.plan.backends import with_default_backend
from baton.controller.plan.baton import BatonPlan
from baton.controller.plan.engine import EnginePlan
from baton.controller.plan.vllm import VllmPlan
from baton.errors import SetupError
from baton.extras import require_extra
from baton.models.pooling import read_pooling
from baton.protocol.workers import Limits


class LaunchPlan:
    def __init__(
        self, settings: Settings, host: Host | None = None, replaces: BatonPlan | None = None
    ) -> None:
        """Plans one model: by default on a host of its own, with all the free memory."""
        settings = with_default_backend(settings)
        if settings.broker:
            require_extra("nats", "a nats:// address")
        if settings.otlp_traces_endpoint:
            require_extra("otel", "--otlp-traces-endpoint")
        if settings.launcher == "ray":
            require_extra("ray", "--launcher ray")
        self.host = host = host or Host(settings)
        self.engine: EnginePlan = (
            VllmPlan(settings)
            if settings.engine == "vllm"
            else BatonPlan(settings, host.topology, replaces)
        )
        self.folder, self.config = self.engine.snapshot.folder, self.engine.config
        self.defaults = self.engine.defaults
        self.settings = (
            settings if self.config.causal else bidirectional.without_splitting(settings)
        )
        self.initial_shapes = settings.initial_shapes(self.engine.default_ranks)
        # Whether its workers can start while those of the plan that it replaces still run.
        self.fits_beside = False

    @property
    def network(self) -> Network:
        return self.host.network

    @property
    def limits(self) -> Limits:
        return self.engine.limits

    @property
    def max_length(self) -> int:
        return self.engine.max_length

    def with_weights(
        self, path: str, revision: str | None = None, shapes: list[WorkerShape] | None = None
    ) -> "LaunchPlan":
        """Plans the same model with other weights, in this plan's room. It blocks.

        `shapes` are the pools as they are now, if they have changed since the start.
        """
        old, shapes = self.engine, self.initial_shapes if shapes is None else shapes
        if not isinstance(old, BatonPlan) or self.settings.launcher == "ray":
            flag = "--launcher ray" if isinstance(old, BatonPlan) else "--engine vllm"
            raise SetupError(f"the weights cannot be replaced with {flag}; start another server")
        if os.path.expanduser(path).startswith("~"):  # noqa: PTH111 (Path's method would raise)
            raise SetupError(f"there is no folder {path}")
        settings = dataclasses.replace(
            _with_pools(self.settings, shapes),
            model=path,
            revision=revision,
            served_model_name=self.settings.model_names,
            min_workers=0,
        )
        plan = LaunchPlan(settings, self.host, old)
        new = plan.engine
        assert isinstance(new, BatonPlan)
        if plan._kind != self._kind:
            new.close()
            raise SetupError(f"{path} is another kind of model than {settings.model_names[0]}")
        plan.fits_beside = self._has_ports_for(shapes) and self._has_memory_for(new, old)
        return plan

    @property
    def _kind(self) -> tuple[object, ...]:
        """What decides the routes that a model serves, which new weights must not change."""
        config = self.config
        return config.causal, config.generates or read_pooling(self.folder).task

    def _has_ports_for(self, shapes: list[WorkerShape]) -> bool:
        with contextlib.suppress(SetupError):
            self.host.check_data_ports(len(shapes))
            return True
        return False

    def _has_memory_for(self, new: BatonPlan, old: BatonPlan) -> bool:
        needs, tenants = new.needs(), list(self.host.tenants)
        # The kernel counts mapped files as free, but the running workers read them at every step.
        free = machine.free_memory() - sum(each.mapped_bytes for each in tenants)
        if needs.host_bytes + needs.context_bytes > free:
            return False
        if not (needs.kv_gpus or needs.other_gpus):
            return True
        used = {name for t in tenants for c in t.workers() for name in c.spec.placement.devices}
        if len(new.devices.names) - len(used) >= needs.kv_gpus + needs.other_gpus:
            return True
        growth = max(0, needs.gpu_weight_bytes - old.needs().gpu_weight_bytes)
        return sharing.gpus_hold_twice(sorted(used), self.settings.gpu_memory_utilization, growth)

    @contextlib.contextmanager
    def naming_source(self) -> Iterator[None]:
        """Rewrites errors to name a file in the model's folder, not its copy in the snapshot."""
        try:
            yield
        except SetupError as error:
            message = str(error).replace(str(self.folder), str(self.engine.source))
            raise SetupError(message) from error


def plan_models(settings: Settings, host: Host | None = None) -> list[LaunchPlan]:
    """Plans each of a server's models, on one host."""
    host, models = host or Host(settings), settings.each_model()
    if len(models) == 1:
        return [LaunchPlan(settings, host)]
    plans: list[LaunchPlan] = []
    with contextlib.ExitStack() as on_failure:
        for model in models:
            with _naming(model):
                plans.append(LaunchPlan(model, host))
            on_failure.callback(plans[-1].engine.close)
        engines = [plan.engine for plan in plans if isinstance(plan.engine, BatonPlan)]
        needs = {m.model_names[0]: e.needs() for m, e in zip(models, engines, strict=True)}
        rooms = sharing.divide(machine.free_memory(), needs)
        for model, engine, room in zip(models, engines, rooms, strict=True):
            with _naming(model):
                engine.fit_in(room)
        on_failure.pop_all()
    return plans


@contextlib.contextmanager
def _naming(settings: Settings) -> Iterator[None]:
    """Says which model an error is about, unless it does already."""
    try:
        yield
    except SetupError as error:
        if settings.model in str(error):
            raise
        raise SetupError(f"{settings.model_names[0]}: {error}") from error


def _with_pools(settings: Settings, shapes: list[WorkerShape]) -> Settings:
    counts = Counter(shape.role for shape in shapes)
    pools: dict[str, Any] = {name: counts[role] for role, name in POOL_SIZES.items()}
    for role in ("prefill", "decode"):
        sizes = [shape.ranks for shape in shapes if shape.role == role]
        is_sliced = max(sizes, default=1) > 1
        pools[f"{role}_slices"] = ",".join(map(str, sizes)) if is_sliced else None
    return dataclasses.replace(settings, **pools)

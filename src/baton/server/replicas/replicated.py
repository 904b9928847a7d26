"""`ReplicatedDeployments`: the primary's deployments, of which every replica keeps a copy.

A replica starts with no model. The primary enrolls it, with the steps that a change would use.
A change and an enrollment never overlap, so a replica misses no change and sees none by halves.
"""

import asyncio
import contextlib
import dataclasses
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any, Concatenate

from baton.config.settings import Settings
from baton.controller.plan.plan import LaunchPlan
from baton.errors import SetupError
from baton.ipc import P, Payload
from baton.router.dispatcher import Observer
from baton.server.deployment import Deployment
from baton.server.deployments import Deployments
from baton.server.replicas.calls import ReplicaCalls
from baton.server.replicas.process import ReplicaProcess
from baton.server.tasks import each_to_its_end, together

_CONNECT_SECONDS = 60.0  # for workers that are ready to reach a replica that is


class _ExitReporter(Observer):
    """Tells the replicas that one of our workers is gone. They would wait out its silence."""

    def __init__(self, deployment: Deployment, replicas: list[ReplicaProcess]) -> None:
        self._controller, self._replicas = deployment.controller, replicas

    def left(self, worker_id: str) -> None:
        if self._controller.supervisor.find(worker_id):
            for replica in self._replicas:
                replica.tell(ReplicaCalls.remove_worker, worker_id)


class ReplicatedDeployments(Deployments):
    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self.replicas: list[ReplicaProcess] = []

    def add(self, plan: LaunchPlan, number: int | None = None) -> Deployment:
        deployment = super().add(plan, number)
        deployment.takes_requests = False
        deployment.dispatcher.observers.append(_ExitReporter(deployment, self.replicas))
        return deployment

    @contextlib.asynccontextmanager
    async def changing(self) -> AsyncIterator[None]:
        async with super().changing(), contextlib.AsyncExitStack() as locks:
            for replica in self.replicas:
                await locks.enter_async_context(replica.changing)
            yield

    async def everywhere(
        self, step: Callable[Concatenate[Any, P], Awaitable[None]], *args: P.args, **kw: P.kwargs
    ) -> None:
        await step(self, *args, **kw)
        if self.is_closing:  # a frozen replica must not delay the exit
            for replica in self._enrolled:
                replica.tell(step, *args, **kw)
        else:
            await together(*(replica.take_step(step, *args, **kw) for replica in self._enrolled))

    async def open_on_replicas(self, deployment: Deployment) -> None:
        # A replica that is still opening the deployment could not be told to discard it.
        await each_to_its_end(*(self._open_on(replica, deployment) for replica in self._enrolled))

    async def connect_replicas(self, deployment: Deployment) -> None:
        deadline = time.monotonic() + _CONNECT_SECONDS
        for replica in self._enrolled:
            while (connected := await replica.call(ReplicaCalls.connected_workers)) is not None:
                if not (missing := deployment.staying_workers - connected):
                    break
                if time.monotonic() > deadline:
                    raise SetupError(f"{min(missing)} cannot reach {replica.name}")
                await asyncio.sleep(0.02)

    async def discard(self, number: int) -> None:
        await super().discard(number)
        for replica in self.replicas:
            replica.addresses.pop(number, None)

    async def enroll(self, replica: ReplicaProcess) -> None:
        """Gives a new replica the current models and adapters. The caller holds its lock."""
        await together(*(self._open_on(replica, each) for each in self.current.values()))
        for model, deployment in self.current.items():
            await replica.call(Deployments.activate, deployment.number, [])
            for name, adapter in deployment.service.adapters.items():
                content = adapter.digest, adapter.rank, Payload(adapter.data)
                await replica.call(Deployments.set_adapter, model, name, *content)

    def introduce_replicas(self) -> None:
        """Tells each deployment's workers where the replicas wait for them."""
        for deployment in self:
            addresses = (replica.addresses.get(deployment.number) for replica in self.replicas)
            deployment.introduce_replicas(list(filter(None, addresses)))

    @property
    def _enrolled(self) -> list[ReplicaProcess]:
        return [replica for replica in self.replicas if replica.is_enrolled]

    async def _open_on(self, replica: ReplicaProcess, deployment: Deployment) -> None:
        number, settings = deployment.number, settings_for(replica.number, deployment.plan)
        if address := await replica.call(ReplicaCalls.open_deployment, number, settings):
            replica.addresses[number] = address
            self.introduce_replicas()
            await replica.call(ReplicaCalls.open_media, number)


def settings_for(replica: int, plan: LaunchPlan) -> Settings:
    """A model's settings for the replica with this number, which starts no workers."""
    settings = plan.settings
    return dataclasses.replace(
        settings,
        # The primary has resolved these, and a replica must not resolve them differently.
        model=str(plan.folder),
        revision=None,
        served_model_name=settings.model_names,
        max_model_len=plan.engine.replica_max_model_len,
        cluster_token=plan.network.token,
        cluster_port=settings.cluster_port and settings.cluster_port + replica,
        draft_model=None,
        draft_revision=None,
        lora_modules=(),
        workers=0,
        encode=0,
        prefill=0,
        decode=0,
        prefill_slices=None,
        decode_slices=None,
        min_workers=0,
        launcher="process",
        autoscale=None,
        kv_events=None,
        kv_events_replay=None,
        kv_events_topic="",
    )

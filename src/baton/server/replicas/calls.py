"""What the primary and a replica call on each other.

They also call the methods of `Cluster`, which the primary answers for the whole server and a
replica only for itself. The primary calls the steps of a replica's `Deployments`.
"""

from typing import Protocol

from msgspec import Struct

from baton.config.network import Network
from baton.config.settings import Settings
from baton.protocol.joining import FrontendAddress
from baton.telemetry.metrics import Totals

HEARTBEAT_SECONDS = 1.0


class ReplicaConfig(Struct, frozen=True):
    name: str
    settings: Settings  # the first model's, which include those of the server as a whole
    network: Network
    created: int  # the time that /v1/models shows
    listeners: list[int]  # descriptors, which the replica inherits
    index: int  # among the replicas, from 0


class PrimaryCalls(Protocol):
    async def get_config(self) -> ReplicaConfig: ...
    async def enroll(self) -> None:
        """Returns when the replica has every model and adapter, and is told of all changes."""

    async def expected_workers(self) -> set[str]: ...
    async def can_listen(self, has_workers: bool) -> None:
        """Called when the replica has an HTTP server, and again when it has reached the workers."""

    async def heartbeat(self, totals: Totals) -> None: ...


class ReplicaCalls(Protocol):
    async def open_deployment(self, number: int, settings: Settings) -> FrontendAddress:
        """Reads a model, and returns the address that its workers are to dial."""

    async def open_media(self, number: int) -> None: ...
    async def connected_workers(self) -> set[str]: ...
    async def remove_worker(self, worker: str) -> None: ...
    async def totals(self) -> Totals: ...
    async def listen(self) -> None: ...
    async def retire(self) -> None: ...
    async def finish(self) -> None: ...

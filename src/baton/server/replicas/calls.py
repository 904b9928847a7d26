"""What the primary frontend and a replica call on each other, besides the methods of `Cluster`.

The primary answers a `Cluster` method for the whole server. A replica answers only for itself.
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
    settings: Settings
    network: Network
    created: int  # the time that /v1/models shows


class PrimaryCalls(Protocol):
    async def get_config(self) -> ReplicaConfig: ...
    async def started(self, address: FrontendAddress) -> None: ...
    async def expected_workers(self) -> set[str]: ...
    async def listening(self) -> None: ...
    async def heartbeat(self, totals: Totals) -> None: ...


class ReplicaCalls(Protocol):
    async def totals(self) -> Totals: ...
    async def finish(self) -> None: ...

"""`Host`: what all the models of a process share, and the allocator of its cores and devices.

A tenant is one controller's pools. A model has one tenant, and a second while its weights are
replaced. Nothing is recorded about who has what: it is read from the tenants' workers, so whatever
a worker held is free once it has gone.
"""

import itertools
import secrets
import socket
from collections.abc import Collection
from typing import NamedTuple, Protocol

from msgspec.structs import replace

from baton.cluster.control_port import ControlPort
from baton.cluster.host import topology as machine
from baton.cluster.host.cores import CoreTable
from baton.cluster.host.devices import Devices
from baton.cluster.host.models import Claim, divide_among_models
from baton.cluster.host.placement import choose_nodes, lend, share_by_rank
from baton.cluster.launch.supervisor import SupervisedWorker
from baton.config.groups import MAX_WORKERS
from baton.config.network import Network, choose_network
from baton.config.settings import Settings
from baton.errors import SetupError
from baton.protocol.model import ModelConfig
from baton.protocol.workers import Placement, WorkerSpec


class Tenant(Protocol):
    model: str
    config: ModelConfig
    mapped_bytes: int  # of weights in mapped files

    def workers(self) -> Collection[SupervisedWorker]:
        """Every worker that holds a data port and its devices, even if it is draining."""

    def on_cores(self) -> list[SupervisedWorker]:
        """The workers that get a share of the cores."""

    def place(self, child: SupervisedWorker) -> None:
        """Tells a worker the placement in its spec."""


class _Seat(NamedTuple):
    tenant: Tenant
    spec: WorkerSpec
    node: int
    child: SupervisedWorker | None  # None if it is about to start


class Host:
    def __init__(self, settings: Settings, network: Network | None = None) -> None:
        self._settings = settings
        self.network = network or choose_network(settings)
        self.topology = machine.read_topology(_cpus(settings))
        self.control_port: ControlPort | None = None  # opened by the first controller
        # Workers that may serve other frontends need ids that are unique across hosts.
        is_shared = settings.join or settings.cluster
        prefix = f"{socket.gethostname()[:32]}-{secrets.token_hex(2)}" if is_shared else "worker"
        self.worker_ids = (f"{prefix}-{number}" for number in itertools.count())
        self.tenants: list[Tenant] = []
        self._core_table: CoreTable | None = None

    def enter(self, tenant: Tenant) -> None:
        self._core_table = self._core_table or CoreTable(machine.allowed_cpus())
        self.tenants.append(tenant)

    def leave(self, tenant: Tenant) -> None:
        """Call this once the tenant's workers have ended."""
        if tenant in self.tenants:
            self.tenants.remove(tenant)
            self.share_cores(tenant, [])
        if self._core_table and not self.tenants:
            self._core_table.close()
            self._core_table = None

    def check_data_ports(self, more: int) -> None:
        self._settings.check_data_ports(sum(len(each.workers()) for each in self.tenants) + more)

    def allot_devices(
        self, tenant: Tenant, devices: Devices, slices: list[int], *, fits_beside: bool
    ) -> list[tuple[str, ...]]:
        """Prefers devices with a place free. Failing that, a place may be taken twice.

        A model with no KV needs no place, since the others' pools leave room for it. Nor do new
        weights need one beside the old, if `fits_beside` says that the memory is there.
        """
        try:
            return devices.allot(slices, _devices_of(self.tenants))
        except SetupError:
            if not tenant.config.causal:
                roomy = devices._replace(workers_each=MAX_WORKERS)
                return roomy.allot(slices, _devices_of(self.tenants))
        rivals = [
            each
            for each in self.tenants
            if each.config.causal
            and (each is tenant or not (fits_beside and each.model == tenant.model))
        ]
        return devices.allot(slices, _devices_of(rivals))

    def share_cores(self, tenant: Tenant, coming: list[WorkerSpec]) -> list[Placement]:
        """Divides the cores anew: among the models, and then among each one's CPU workers.

        Returns the placements of the workers that `tenant` is about to start.
        """
        seats = [
            _Seat(each, child.spec, child.spec.placement.node, child)
            for each in self.tenants
            for child in each.on_cores()
        ]
        held = [seat.node for seat in seats if seat.tenant is tenant]
        others = [seat.node for seat in seats if seat.tenant is not tenant]
        emptiest = sorted(self.topology.nodes.items(), key=lambda item: others.count(item[0]))
        nodes = choose_nodes(self.topology._replace(nodes=dict(emptiest)), held, len(coming))
        seats += [_Seat(tenant, spec, node, None) for spec, node in zip(coming, nodes, strict=True)]

        placements = self._own_cores(seats)
        table = self._core_table.path if self._core_table and self._settings.lend_cores else None
        # Only native workers lend cores: no others mark theirs as busy, or return borrowed ones.
        natives = [n for n, seat in enumerate(seats) if seat.spec.backend == "native"]
        is_mixed = any(seat.tenant is not seats[0].tenant for seat in seats)
        lent = lend([placements[n] for n in natives], table, even_if_shared=is_mixed)
        placements |= zip(natives, lent, strict=True)
        for number, seat in enumerate(seats):
            if seat.child:
                seat.child.spec = replace(seat.spec, placement=placements[number])
                seat.tenant.place(seat.child)
        return [placements[number] for number, seat in enumerate(seats) if not seat.child]

    def _own_cores(self, seats: list[_Seat]) -> dict[int, Placement]:
        """Each seat's placement by its number, before any lending."""
        models: dict[str, list[int]] = {}
        for number, seat in enumerate(seats):
            models.setdefault(seat.tenant.model, []).append(number)
        claims = []
        for numbers in models.values():
            config = seats[numbers[0]].tenant.config
            nodes = {seats[n].node for n in numbers}
            claims.append(Claim(nodes, config.layer_parameters, config.generates))
        placements: dict[int, Placement] = {}
        parts = divide_among_models(self.topology, claims)
        for numbers, part in zip(models.values(), parts, strict=True):
            homes, ranks = [seats[n].node for n in numbers], [seats[n].spec.ranks for n in numbers]
            placements |= zip(numbers, share_by_rank(part, homes, ranks), strict=True)
        return placements


def _devices_of(tenants: list[Tenant]) -> list[str]:
    workers = [child for tenant in tenants for child in tenant.workers()]
    return [device for child in workers for device in child.spec.placement.devices]


def _cpus(settings: Settings) -> set[int]:
    allowed = machine.allowed_cpus()
    if settings.cpus is None:
        return allowed
    try:
        cpus = machine.parse_cpus(settings.cpus)
    except ValueError as error:
        raise SetupError(f"--cpus takes a list such as 0-3,8, not {settings.cpus!r}") from error
    if outside := cpus - allowed:
        raise SetupError(f"--cpus names CPU {min(outside)}, which this process may not use")
    return cpus

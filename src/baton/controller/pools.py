"""The workers that this process starts: their number, roles, cores, devices and memory."""

import asyncio
import logging
from collections import Counter
from collections.abc import Mapping
from functools import partial
from typing import NamedTuple

from msgspec.structs import replace

from baton.cluster.host import topology as host
from baton.cluster.host.cores import Board
from baton.cluster.host.placement import choose_nodes, lend, share_by_rank, share_for_good
from baton.cluster.launch.supervisor import Seat, Supervisor
from baton.config.settings import MAX_WORKERS
from baton.config.slices import Opening
from baton.controller.plan.plan import Blueprint
from baton.errors import RequestError, SetupError
from baton.models.loading import check_can_start
from baton.protocol.messages import Place
from baton.protocol.workers import BackendName, Placement, Role, WorkerSpec
from baton.router.dispatcher import Dispatcher, Observer

log = logging.getLogger(__name__)


class _Need(NamedTuple):
    """All that decides where a worker is placed."""

    ranks: int
    backend: BackendName
    has_devices: bool

    @classmethod
    def of(cls, spec: WorkerSpec) -> "_Need":
        return cls(spec.ranks, spec.backend, bool(spec.placement.devices))


class Pools(Observer):
    def __init__(
        self, blueprint: Blueprint, dispatcher: Dispatcher, supervisor: Supervisor
    ) -> None:
        self.closing = False  # a worker that leaves now is not worth replacing
        self._blueprint = blueprint
        self._dispatcher = dispatcher
        self._members = dispatcher.members
        self._supervisor = supervisor
        settings = blueprint.settings
        self._is_local = settings.launcher != "ray"
        # A server sizes its own KV pool, and cannot be moved to other cores.
        self._has_servers = settings.engine == "vllm"
        self._devices = blueprint.devices
        self._awaited: list[Seat] = []  # retired seats, whose successors wait for their devices
        self._board = Board(host.allowed_cpus())
        self._changing = asyncio.Lock()
        self._tasks: set[asyncio.Task[None]] = set()

    def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        self._board.close()

    async def start(self) -> None:
        await self._add(self._blueprint.first_openings, self._blueprint.limits.pages)

    @property
    def sizes(self) -> Counter[Role]:
        return Counter(seat.spec.role for seat in [*self._staying(), *self._awaited])

    @property
    def is_empty(self) -> bool:
        return not (self._supervisor.seats or self._tasks)

    def became(self, worker: str, role: Role) -> None:
        if seat := self._supervisor.find(worker):
            seat.spec = replace(seat.spec, role=role)

    def retire_all(self) -> None:
        for seat in self._staying():
            self.retire(seat)

    async def scale(self, sizes: Mapping[Role, int]) -> None:
        """Pools that are not named keep their size. It does not wait for workers to come or go."""
        async with self._changing:
            if self.closing:
                raise RequestError("the server is shutting down", status=503)
            current = self.sizes
            wanted = Counter({**current, **sizes})
            members = self._dispatcher.router.members
            joined = any(m.capacity and not self._supervisor.find(n) for n, m in members.items())
            if not wanted["encode"] < wanted.total() + joined or wanted.total() > MAX_WORKERS:
                message = f"the pools must add up to 1 to {MAX_WORKERS} workers, not all encoders"
                raise RequestError(message)
            if wanted["encode"] and not self._blueprint.config.media_depth:
                raise RequestError("this model reads only text", param="encode")
            try:
                await self._resize(current - wanted, list((wanted - current).elements()))
            except SetupError as error:
                raise RequestError(str(error), status=409) from error

    async def _resize(self, fewer: Counter[Role], more: list[Role]) -> None:
        """If it raises, nothing has changed."""
        seats = [*self._awaited, *sorted(self._staying(), key=self._worth)]
        surplus = [
            seat
            for role, count in fewer.items()
            for seat in [each for each in seats if each.spec.role == role][:count]
        ]
        added = [self._next_in(role) for role in more]
        blueprint = self._blueprint
        kinds = {o: (o.ranks, blueprint.vllm_spec(*o), blueprint.backend_of(o.role)) for o in added}
        # A worker that one pool has too many of fills a place in another, with no reload.
        changed: dict[Seat, Role] = {}
        for seat in surplus:
            kind = seat.spec.ranks, seat.spec.vllm, seat.spec.backend
            suited = [o for o in added if o.role != "encode" and kinds[o] == kind]
            if suited and seat.spec.role != "encode":
                added.remove(suited[0])
                changed[seat] = suited[0].role
        pages = self._pages_for(added)
        if added:
            for opening in set(added) if self._is_local else ():
                check_can_start(self._spec(opening, pages, Placement(1), encodes=False))
            self._allot(list(map(self._need, added)))
            await self._supervisor.reserve([opening.ranks for opening in added])
        for seat in surplus:
            if role := changed.get(seat):
                seat.spec = replace(seat.spec, role=role)
                self._dispatcher.set_role(seat.spec.id, role)
            elif seat in self._awaited:
                self._awaited.remove(seat)
            else:
                self.retire(seat)
        await self._add(added, pages)

    def _next_in(self, role: Role) -> Opening:
        given = self._blueprint.settings.slices(role)
        return Opening(role, given[-1] if given else self._blueprint.default_ranks(role))

    def joined(self, worker: str) -> None:
        """What it was started with may have changed while it loaded."""
        if seat := self._supervisor.find(worker):
            self._dispatcher.set_role(worker, seat.spec.role)
            self._place(seat)
            if seat.retired:
                self._dispatcher.drain(worker)

    def leaving(self, worker: str, for_good: bool) -> None:
        """Its successor starts at once, so that its sequences have somewhere to go."""
        if (seat := self._supervisor.find(worker)) and not seat.retired:
            seat.retired = True
            log.info("%s was asked to stop, and is draining", worker)
            if not (self.closing or for_good):
                self._tasks.add(task := asyncio.create_task(self._succeed(seat)))
                task.add_done_callback(partial(self._succession_ended, worker))

    def _succession_ended(self, worker: str, task: asyncio.Task[None]) -> None:
        self._tasks.discard(task)
        if not task.cancelled() and (error := task.exception()):
            failure = SetupError(f"the successor of {worker} could not start: {error!r}")
            self._supervisor.give_up(failure)

    def left(self, worker: str) -> None:
        if (seat := self._supervisor.find(worker)) and seat.retired:
            self._share_cores([])

    async def _succeed(self, seat: Seat) -> None:
        """Its cores may have gone to the others by now, so they are shared out again."""
        async with self._changing:
            spec = seat.spec
            try:
                [placement] = self._placements([_Need.of(spec)])
                await self._supervisor.start(replace(spec, placement=placement))
                return
            except SetupError:
                log.info("the successor of %s waits for its devices or port", seat.spec.id)
                self._awaited.append(seat)
        await self._supervisor.outlast(seat)
        async with self._changing:
            if seat in self._awaited:
                self._awaited.remove(seat)
                if not self.closing:
                    await self._supervisor.start(seat.spec)

    def _staying(self, role: Role | None = None) -> list[Seat]:
        seats = self._supervisor.seats
        return [seat for seat in seats if not seat.retired and role in (None, seat.spec.role)]

    def _worth(self, seat: Seat) -> int:
        member = self._dispatcher.router.members.get(seat.spec.id)
        return len(member.legs) if member else -1

    def retire(self, seat: Seat) -> None:
        if not seat.retired:
            seat.retired = True
            log.info("%s is draining", seat.spec.id)
            if seat.spec.id in self._members.ready:
                self._dispatcher.drain(seat.spec.id)
            else:
                seat.handle.end()
                self._share_cores([])

    def _pages_for(self, openings: list[Opening]) -> int:
        if not self._is_local:
            return self._blueprint.limits.pages
        held = [seat.spec for seat in self._staying() if seat.spec.role != "encode"]
        return self._blueprint.pages_for_more(held, openings)

    def _need(self, opening: Opening) -> _Need:
        role, ranks = opening
        return _Need(ranks, self._blueprint.backend_of(role), self._blueprint.uses_devices(role))

    def _allot(self, needs: list[_Need]) -> list[tuple[str, ...]]:
        """A worker that is draining has its devices and its data port until it has exited."""
        seats = [*self._supervisor.seats, *self._awaited]
        self._blueprint.settings.check_data_ports(len(seats) + len(needs))
        taken = {device for seat in seats for device in seat.spec.placement.devices}
        return self._devices.allot([need.ranks for need in needs if need.has_devices], taken)

    def _placements(self, needs: list[_Need]) -> list[Placement]:
        topology, settings = self._blueprint.topology, self._blueprint.settings
        devices = iter(self._allot(needs))
        # A core that was chosen here might be far from the device, so the kernel chooses.
        cpus = tuple(sorted(host.parse_cpus(settings.cpus))) if settings.cpus else ()

        def unpinned(threads: int) -> Placement:
            return Placement(
                threads, cpus, platform=self._devices.platform, devices=next(devices, ())
            )

        if not self._has_servers:
            shared = iter(self._share_cores([need for need in needs if not need.has_devices]))
            return [unpinned(need.ranks) if need.has_devices else next(shared) for need in needs]
        held = [seat.spec for seat in self._staying()]
        slices = [need.ranks for need in needs]
        ranks = sum(slices) + sum(spec.ranks for spec in held)
        cores = share_for_good(topology, [spec.placement for spec in held], slices, ranks)
        if self._devices.platform == "cpu" and not settings.url:
            return cores
        return [unpinned(own.threads) for own in cores]

    async def _add(self, openings: list[Opening], pages: int) -> None:
        if not openings:
            return
        has_encoders = any(o.role == "encode" for o in openings) or bool(self._staying("encode"))
        others_encode = has_encoders or bool(self._blueprint.settings.join)
        placements = self._placements(list(map(self._need, openings)))
        specs = []
        for opening, placement in zip(openings, placements, strict=True):
            encodes = opening.role == "encode" or not (others_encode or opening.role == "decode")
            specs.append(self._spec(opening, pages, placement, encodes=encodes))
        for spec in specs:
            await self._supervisor.start(spec)

    def _spec(
        self, opening: Opening, pages: int, placement: Placement, *, encodes: bool
    ) -> WorkerSpec:
        blueprint, settings = self._blueprint, self._blueprint.settings
        role, ranks = opening
        return WorkerSpec(
            id="",
            role=role,
            folder=str(blueprint.folder),
            cache_dir=str(settings.cache_dir),
            frontends=(self._members.address,),
            token=blueprint.network.token,
            transfer=settings.transfer,
            limits=blueprint.limits_of(role, pages),
            placement=placement,
            quantization=settings.quantization,
            log_format=settings.log_format,
            log_requests=settings.log_requests,
            encodes=encodes,
            bind_host=blueprint.network.bind,
            advertise_host=blueprint.network.advertise,
            data_ports=settings.data_port_range,
            ranks=ranks,
            vllm=blueprint.vllm_spec(role, ranks),
            backend=blueprint.backend_of(role),
            gpu_memory_utilization=settings.gpu_memory_utilization,
            exact_pages=settings.kv_tokens is not None,
            download=blueprint.download,
        )

    def _share_cores(self, coming: list[_Need]) -> list[Placement]:
        """Places the CPU's workers that stay afresh, and returns what is left for those to come."""
        if self._has_servers:
            return []
        topology = self._blueprint.topology
        seats = [seat for seat in self._staying() if not seat.spec.placement.devices]
        needs = [_Need.of(seat.spec) for seat in seats] + coming
        nodes = [seat.spec.placement.node for seat in seats]
        nodes += choose_nodes(topology, nodes, len(coming))
        own = share_by_rank(topology, nodes, [need.ranks for need in needs])
        board = self._board.path if self._blueprint.settings.lend_cores else None
        # Only the native back end marks its cores as busy, or leaves another's in time.
        natives = [n for n, need in enumerate(needs) if need.backend == "native"]
        lent = dict(zip(natives, lend([own[n] for n in natives], board), strict=True))
        placements = [lent.get(n, placement) for n, placement in enumerate(own)]
        for seat, placement in zip(seats, placements, strict=False):
            seat.spec = replace(seat.spec, placement=placement)
            self._place(seat)
        return placements[len(seats) :]

    def _place(self, seat: Seat) -> None:
        if self._is_local and not self._has_servers:
            self._members.send(seat.spec.id, [Place(seat.spec.placement)])

"""The workers that this process starts: their number, roles, cores, devices and memory."""

import asyncio
import logging
from collections import Counter
from collections.abc import Mapping
from functools import partial
from typing import NamedTuple

from msgspec.structs import replace

from baton.cluster.host import topology as host
from baton.cluster.host.cores import CoreTable
from baton.cluster.host.placement import choose_nodes, lend, share_by_rank, share_for_good
from baton.cluster.launch.supervisor import SupervisedWorker, Supervisor
from baton.config.settings import MAX_WORKERS
from baton.config.slices import WorkerShape
from baton.controller.plan.plan import LaunchPlan
from baton.errors import RequestError, SetupError
from baton.models.loading import check_can_start
from baton.protocol.messages import SetPlacement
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
    def __init__(self, plan: LaunchPlan, dispatcher: Dispatcher, supervisor: Supervisor) -> None:
        self.closing = False  # a worker that leaves now is not worth replacing
        self._plan = plan
        self._dispatcher = dispatcher
        self._membership = dispatcher.membership
        self._supervisor = supervisor
        settings = plan.settings
        self._is_local = settings.launcher != "ray"
        # A server sizes its own KV pool, and cannot be moved to other cores.
        self._has_servers = settings.engine == "vllm"
        self._devices = plan.devices
        self._awaited: list[
            SupervisedWorker
        ] = []  # retired seats, whose successors wait for their devices
        self._board = CoreTable(host.allowed_cpus())
        self._changing = asyncio.Lock()
        self._tasks: set[asyncio.Task[None]] = set()

    def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        self._board.close()

    async def start(self) -> None:
        await self._add(self._plan.initial_shapes, self._plan.limits.pages)

    @property
    def sizes(self) -> Counter[Role]:
        return Counter(child.spec.role for child in [*self._staying(), *self._awaited])

    @property
    def is_empty(self) -> bool:
        return not (self._supervisor.children or self._tasks)

    def role_changed(self, worker: str, role: Role) -> None:
        if child := self._supervisor.find(worker):
            child.spec = replace(child.spec, role=role)

    def retire_all(self) -> None:
        for child in self._staying():
            self.retire(child)

    async def scale(self, sizes: Mapping[Role, int]) -> None:
        """Pools that are not named keep their size. It does not wait for workers to come or go."""
        async with self._changing:
            if self.closing:
                raise RequestError("the server is shutting down", status=503)
            current = self.sizes
            wanted = Counter({**current, **sizes})
            workers = self._dispatcher.router.workers
            joined = any(m.capacity and not self._supervisor.find(n) for n, m in workers.items())
            if not wanted["encode"] < wanted.total() + joined or wanted.total() > MAX_WORKERS:
                message = f"the pools must add up to 1 to {MAX_WORKERS} workers, not all encoders"
                raise RequestError(message)
            if wanted["encode"] and not self._plan.config.media_depth:
                raise RequestError("this model reads only text", param="encode")
            try:
                await self._resize(current - wanted, list((wanted - current).elements()))
            except SetupError as error:
                raise RequestError(str(error), status=409) from error

    async def _resize(self, fewer: Counter[Role], more: list[Role]) -> None:
        """If it raises, nothing has changed."""
        children = [*self._awaited, *sorted(self._staying(), key=self._worth)]
        surplus = [
            child
            for role, count in fewer.items()
            for child in [each for each in children if each.spec.role == role][:count]
        ]
        added = [self._next_in(role) for role in more]
        plan = self._plan
        kinds = {o: (o.ranks, plan.vllm_spec(*o), plan.backend_of(o.role)) for o in added}
        # A worker that one pool has too many of fills a place in another, with no reload.
        changed: dict[SupervisedWorker, Role] = {}
        for child in surplus:
            kind = child.spec.ranks, child.spec.vllm, child.spec.backend
            suited = [o for o in added if o.role != "encode" and kinds[o] == kind]
            if suited and child.spec.role != "encode":
                added.remove(suited[0])
                changed[child] = suited[0].role
        pages = self._pages_for(added)
        if added:
            for shape in set(added) if self._is_local else ():
                check_can_start(self._spec(shape, pages, Placement(1), encodes=False))
            self._allot(list(map(self._need, added)))
            await self._supervisor.reserve([shape.ranks for shape in added])
        for child in surplus:
            if role := changed.get(child):
                child.spec = replace(child.spec, role=role)
                self._dispatcher.set_role(child.spec.id, role)
            elif child in self._awaited:
                self._awaited.remove(child)
            else:
                self.retire(child)
        await self._add(added, pages)

    def _next_in(self, role: Role) -> WorkerShape:
        given = self._plan.settings.slices(role)
        return WorkerShape(role, given[-1] if given else self._plan.default_ranks(role))

    def joined(self, worker: str) -> None:
        """What it was started with may have changed while it loaded."""
        if child := self._supervisor.find(worker):
            self._dispatcher.set_role(worker, child.spec.role)
            self._place(child)
            if child.retired:
                self._dispatcher.drain(worker)

    def leaving(self, worker: str, for_good: bool) -> None:
        """Its successor starts at once, so that its sequences have somewhere to go."""
        if (child := self._supervisor.find(worker)) and not child.retired:
            child.retired = True
            log.info("%s was asked to stop, and is draining", worker)
            if not (self.closing or for_good):
                self._tasks.add(task := asyncio.create_task(self._succeed(child)))
                task.add_done_callback(partial(self._succession_ended, worker))

    def _succession_ended(self, worker: str, task: asyncio.Task[None]) -> None:
        self._tasks.discard(task)
        if not task.cancelled() and (error := task.exception()):
            failure = SetupError(f"the successor of {worker} could not start: {error!r}")
            self._supervisor.give_up(failure)

    def left(self, worker: str) -> None:
        if (child := self._supervisor.find(worker)) and child.retired:
            self._share_cores([])

    async def _succeed(self, child: SupervisedWorker) -> None:
        """Its cores may have gone to the others by now, so they are shared out again."""
        async with self._changing:
            spec = child.spec
            try:
                [placement] = self._placements([_Need.of(spec)])
                await self._supervisor.start(replace(spec, placement=placement))
                return
            except SetupError:
                log.info("the successor of %s waits for its devices or port", child.spec.id)
                self._awaited.append(child)
        await self._supervisor.outlast(child)
        async with self._changing:
            if child in self._awaited:
                self._awaited.remove(child)
                if not self.closing:
                    await self._supervisor.start(child.spec)

    def _staying(self, role: Role | None = None) -> list[SupervisedWorker]:
        children = self._supervisor.children
        return [
            child for child in children if not child.retired and role in (None, child.spec.role)
        ]

    def _worth(self, child: SupervisedWorker) -> int:
        worker = self._dispatcher.router.workers.get(child.spec.id)
        return len(worker.legs) if worker else -1

    def retire(self, child: SupervisedWorker) -> None:
        if not child.retired:
            child.retired = True
            log.info("%s is draining", child.spec.id)
            if child.spec.id in self._membership.ready:
                self._dispatcher.drain(child.spec.id)
            else:
                child.handle.end()
                self._share_cores([])

    def _pages_for(self, shapes: list[WorkerShape]) -> int:
        if not self._is_local:
            return self._plan.limits.pages
        held = [child.spec for child in self._staying() if child.spec.role != "encode"]
        return self._plan.pages_for_more(held, shapes)

    def _need(self, shape: WorkerShape) -> _Need:
        role, ranks = shape
        return _Need(ranks, self._plan.backend_of(role), self._plan.uses_devices(role))

    def _allot(self, needs: list[_Need]) -> list[tuple[str, ...]]:
        """A worker that is draining has its devices and its data port until it has exited."""
        children = [*self._supervisor.children, *self._awaited]
        self._plan.settings.check_data_ports(len(children) + len(needs))
        taken = {device for child in children for device in child.spec.placement.devices}
        return self._devices.allot([need.ranks for need in needs if need.has_devices], taken)

    def _placements(self, needs: list[_Need]) -> list[Placement]:
        topology, settings = self._plan.topology, self._plan.settings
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
        held = [child.spec for child in self._staying()]
        slices = [need.ranks for need in needs]
        ranks = sum(slices) + sum(spec.ranks for spec in held)
        cores = share_for_good(topology, [spec.placement for spec in held], slices, ranks)
        if self._devices.platform == "cpu" and not settings.url:
            return cores
        return [unpinned(own.threads) for own in cores]

    async def _add(self, shapes: list[WorkerShape], pages: int) -> None:
        if not shapes:
            return
        has_encoders = any(o.role == "encode" for o in shapes) or bool(self._staying("encode"))
        others_encode = has_encoders or bool(self._plan.settings.join)
        placements = self._placements(list(map(self._need, shapes)))
        specs = []
        for shape, placement in zip(shapes, placements, strict=True):
            encodes = shape.role == "encode" or not (others_encode or shape.role == "decode")
            specs.append(self._spec(shape, pages, placement, encodes=encodes))
        for spec in specs:
            await self._supervisor.start(spec)

    def _spec(
        self, shape: WorkerShape, pages: int, placement: Placement, *, encodes: bool
    ) -> WorkerSpec:
        plan, settings = self._plan, self._plan.settings
        role, ranks = shape
        return WorkerSpec(
            id="",
            role=role,
            folder=str(plan.folder),
            cache_dir=str(settings.cache_dir),
            frontends=(self._membership.address,),
            token=plan.network.token,
            transfer=settings.transfer,
            limits=plan.limits_of(role, pages),
            placement=placement,
            quantization=settings.quantization,
            log_format=settings.log_format,
            log_requests=settings.log_requests,
            encodes=encodes,
            bind_host=plan.network.bind,
            advertise_host=plan.network.advertise,
            data_ports=settings.data_port_range,
            ranks=ranks,
            vllm=plan.vllm_spec(role, ranks),
            backend=plan.backend_of(role),
            gpu_memory_utilization=settings.gpu_memory_utilization,
            exact_pages=settings.kv_tokens is not None,
            download=plan.download,
        )

    def _share_cores(self, coming: list[_Need]) -> list[Placement]:
        """Places the CPU's workers that stay afresh, and returns what is left for those to come."""
        if self._has_servers:
            return []
        topology = self._plan.topology
        children = [child for child in self._staying() if not child.spec.placement.devices]
        needs = [_Need.of(child.spec) for child in children] + coming
        nodes = [child.spec.placement.node for child in children]
        nodes += choose_nodes(topology, nodes, len(coming))
        own = share_by_rank(topology, nodes, [need.ranks for need in needs])
        board = self._board.path if self._plan.settings.lend_cores else None
        # Only the native back end marks its cores as busy, or leaves another's in time.
        natives = [n for n, need in enumerate(needs) if need.backend == "native"]
        lent = dict(zip(natives, lend([own[n] for n in natives], board), strict=True))
        placements = [lent.get(n, placement) for n, placement in enumerate(own)]
        for child, placement in zip(children, placements, strict=False):
            child.spec = replace(child.spec, placement=placement)
            self._place(child)
        return placements[len(children) :]

    def _place(self, child: SupervisedWorker) -> None:
        if self._is_local and not self._has_servers:
            self._membership.send(child.spec.id, [SetPlacement(child.spec.placement)])

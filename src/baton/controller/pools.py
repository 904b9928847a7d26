"""Sizes the pools of workers that this process starts, and gives them cores, devices and KV."""

import asyncio
import logging
from collections import Counter
from collections.abc import Mapping
from functools import partial

from msgspec.structs import replace

from baton.cluster.host import topology as host
from baton.cluster.host.placement import share_for_good
from baton.cluster.launch.supervisor import SupervisedWorker, Supervisor
from baton.config.groups import MAX_WORKERS
from baton.config.slices import WorkerShape
from baton.controller.plan.plan import LaunchPlan
from baton.errors import RequestError, SetupError
from baton.protocol.messages import SetPlacement
from baton.protocol.workers import Placement, Role, WorkerSpec
from baton.router.dispatcher import Dispatcher, Observer

log = logging.getLogger(__name__)


class Pools(Observer):
    def __init__(self, plan: LaunchPlan, dispatcher: Dispatcher, supervisor: Supervisor) -> None:
        self.closing = False  # a worker that leaves now is not worth replacing
        self._plan, self._engine = plan, plan.engine
        self._dispatcher = dispatcher
        self._membership = dispatcher.membership
        self._supervisor = supervisor
        self._is_local = plan.settings.launcher != "ray"
        self._devices = plan.engine.devices
        # Retired workers whose replacements are waiting for their devices or data port.
        self._awaited: list[SupervisedWorker] = []
        self._changing = asyncio.Lock()
        self._tasks: set[asyncio.Task[None]] = set()
        self.model, self.config = plan.settings.model_names[0], plan.config
        self.mapped_bytes = plan.engine.mapped_bytes
        plan.host.enter(self)

    def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        self._plan.host.leave(self)

    async def start(self) -> None:
        await self._add(self._drafts(self._plan.initial_shapes, self._plan.limits.pages))

    @property
    def sizes(self) -> Counter[Role]:
        return Counter(child.spec.role for child in [*self._staying(), *self._awaited])

    @property
    def is_empty(self) -> bool:
        return not (self._supervisor.children or self._tasks)

    def workers(self) -> set[SupervisedWorker]:
        return {*self._supervisor.children, *self._awaited}

    def on_cores(self) -> list[SupervisedWorker]:
        staying = self._staying() if self._engine.can_repin else []
        return [child for child in staying if not child.spec.placement.devices]

    def check_role(self, role: Role, param: str) -> None:
        if role != "both" and not self.config.causal:
            message = f"{self.model} has no KV to hand off, so its workers have only the role both"
            raise RequestError(message, param=param)

    def role_changed(self, worker: str, role: Role) -> None:
        if child := self._supervisor.find(worker):
            child.spec = replace(child.spec, role=role)

    def retire_all(self) -> None:
        for child in self._staying():
            self.retire(child)

    async def scale(self, sizes: Mapping[Role, int]) -> None:
        """Resizes the named pools. Returns without waiting for workers to start or drain."""
        async with self._changing:
            if self.closing:
                raise RequestError("the server is shutting down", status=503)
            for role in filter(sizes.get, sizes):
                self.check_role(role, param=role)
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
        """Checks everything first, so that nothing has changed if it raises."""
        children = [*self._awaited, *sorted(self._staying(), key=self._busyness)]
        surplus = [
            child
            for role, count in fewer.items()
            for child in [each for each in children if each.spec.role == role][:count]
        ]
        added = [self._next_shape(role) for role in more]
        kind = self._engine.worker_kind
        kinds = {shape: (shape.ranks, kind(self._draft(shape, 0))) for shape in added}
        # A surplus worker moves to a pool that is growing, if it can do so without a restart.
        changed: dict[SupervisedWorker, Role] = {}
        for child in surplus:
            own = child.spec.ranks, kind(child.spec)
            suited = [shape for shape in added if shape.role != "encode" and kinds[shape] == own]
            if suited and child.spec.role != "encode":
                added.remove(suited[0])
                changed[child] = suited[0].role
        pages = self._pages_for(added)
        if drafts := self._drafts(added, pages):
            for draft in {d.role: d for d in drafts}.values() if self._is_local else ():
                self._engine.check_can_start(draft)
            self._allot(drafts)
            await self._supervisor.reserve([draft.ranks for draft in drafts])
        for child in surplus:
            if role := changed.get(child):
                child.spec = replace(child.spec, role=role)
                self._dispatcher.set_role(child.spec.id, role)
            elif child in self._awaited:
                self._awaited.remove(child)
            else:
                self.retire(child)
        await self._add(self._drafts(added, pages))  # anew, as encoders may have been retired

    def _next_shape(self, role: Role) -> WorkerShape:
        given = self._plan.settings.slices(role)
        return WorkerShape(role, given[-1] if given else self._engine.default_ranks(role))

    def joined(self, worker: str) -> None:
        """Sends the worker its role and cores, which may have changed while it was loading."""
        if child := self._supervisor.find(worker):
            self._dispatcher.set_role(worker, child.spec.role)
            self.place(child)
            if child.retired:
                self._dispatcher.drain(worker)

    def leaving(self, worker: str, for_good: bool) -> None:
        """Starts a replacement at once, so that the worker's sequences have somewhere to go."""
        if (child := self._supervisor.find(worker)) and not child.retired:
            child.retired = True
            log.info("%s was asked to stop, and is draining", worker)
            if not (self.closing or for_good):
                self._tasks.add(task := asyncio.create_task(self._replace(child)))
                task.add_done_callback(partial(self._replacement_ended, worker))

    def _replacement_ended(self, worker: str, task: asyncio.Task[None]) -> None:
        self._tasks.discard(task)
        if not task.cancelled() and (error := task.exception()):
            failure = SetupError(f"the successor of {worker} could not start: {error!r}")
            self._supervisor.give_up(failure)

    def left(self, worker: str) -> None:
        if (child := self._supervisor.find(worker)) and child.retired:
            self._share_cores([])

    async def _replace(self, child: SupervisedWorker) -> None:
        """Starts a replacement. Other workers may have the old cores by now, so it reshares."""
        async with self._changing:
            try:
                return await self._add([child.spec])
            except SetupError:
                log.info("the successor of %s waits for its devices or port", child.spec.id)
                self._awaited.append(child)
        await self._supervisor.wait_for_exit(child)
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

    def _busyness(self, child: SupervisedWorker) -> int:
        """The least busy worker is retired first. One that is still starting comes before all."""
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
        return self._engine.pages_for_more(held, shapes)

    def _needs_devices(self, spec: WorkerSpec) -> bool:
        """A replacement (its spec has an id) runs where its predecessor did, whatever its role."""
        return bool(spec.placement.devices) if spec.id else self._engine.uses_devices(spec.role)

    def _allot(self, specs: list[WorkerSpec]) -> list[tuple[str, ...]]:
        """Chooses devices. A draining worker keeps its devices and data port until it exits."""
        plan, slices = self._plan, [spec.ranks for spec in specs if self._needs_devices(spec)]
        plan.host.check_data_ports(len(specs))
        return plan.host.allot_devices(self, self._devices, slices, fits_beside=plan.fits_beside)

    def _placements(self, specs: list[WorkerSpec]) -> list[Placement]:
        topology, settings = self._plan.host.topology, self._plan.settings
        devices, platform = iter(self._allot(specs)), self._devices.platform
        # A worker with devices is not pinned: a core chosen here might be far from its device.
        cpus = tuple(sorted(host.parse_cpus(settings.cpus))) if settings.cpus else ()

        def unpinned(threads: int) -> Placement:
            return Placement(
                threads,
                cpus,
                platform=platform,
                devices=next(devices, ()),
                workers_per_device=self._devices.workers_each,
                reserved_bytes=self._devices.reserved_bytes,
            )

        if self._engine.can_repin:
            shared = iter(self._share_cores([s for s in specs if not self._needs_devices(s)]))
            return [unpinned(s.ranks) if self._needs_devices(s) else next(shared) for s in specs]
        held = [child.spec for child in self._staying()]
        slices, ranks = [s.ranks for s in specs], sum(s.ranks for s in held + specs)
        cores = share_for_good(topology, [spec.placement for spec in held], slices, ranks)
        if platform == "cpu" and not settings.url:
            return cores
        return [unpinned(own.threads) for own in cores]

    async def _add(self, specs: list[WorkerSpec]) -> None:
        """Places the workers, and starts them."""
        if specs:
            for spec, placement in zip(specs, self._placements(specs), strict=True):
                await self._supervisor.start(replace(spec, placement=placement))

    def _drafts(self, shapes: list[WorkerShape], pages: int) -> list[WorkerSpec]:
        """Without encode workers, the workers that read prompts load the encoder at once."""
        has_encoders = any(s.role == "encode" for s in shapes) or self._staying("encode")
        encoding = ["encode"]
        if not (has_encoders or self._plan.settings.join):
            encoding += ["prefill", "both"]
        return [self._draft(shape, pages, encodes=shape.role in encoding) for shape in shapes]

    def _draft(self, shape: WorkerShape, pages: int, *, encodes: bool = False) -> WorkerSpec:
        """A new worker's spec, before it has an id or a placement."""
        plan, settings = self._plan, self._plan.settings
        spec = WorkerSpec(
            id="",
            model=self.model,
            role=shape.role,
            folder=str(plan.folder),
            cache_dir=str(settings.cache_dir),
            frontends=(self._membership.address,),
            token=plan.network.token,
            transfer=settings.transfer,
            limits=replace(plan.limits, pages=0 if shape.role == "encode" else pages),
            placement=Placement(1),
            quantization=settings.quantization,
            kv_type=settings.kv_type,
            log_format=settings.log_format,
            log_requests=settings.log_requests,
            encodes=encodes,
            bind_host=plan.network.bind,
            advertise_host=plan.network.advertise,
            data_ports=settings.data_port_range,
            ranks=shape.ranks,
            gpu_memory_utilization=settings.gpu_memory_utilization,
            exact_pages=settings.kv_tokens is not None,
        )
        return self._engine.complete(spec)

    def _share_cores(self, coming: list[WorkerSpec]) -> list[Placement]:
        return self._plan.host.share_cores(self, coming) if self._engine.can_repin else []

    def place(self, child: SupervisedWorker) -> None:
        if self._is_local and self._engine.can_repin:
            self._membership.send(child.spec.id, [SetPlacement(child.spec.placement)])

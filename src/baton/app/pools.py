"""The workers that this process starts: their number, roles, cores and memory."""

import asyncio
import logging
from collections import Counter
from collections.abc import Mapping

from msgspec.structs import replace

from baton.app.blueprint import Blueprint
from baton.app.settings import MAX_WORKERS
from baton.cluster import host
from baton.cluster.board import Board
from baton.cluster.placement import choose_nodes, lend, share
from baton.cluster.supervisor import Seat, Supervisor
from baton.protocol.errors import RequestError, SetupError
from baton.protocol.messages import Place
from baton.protocol.workers import Placement, Role, WorkerSpec
from baton.router.dispatcher import Dispatcher, Observer

log = logging.getLogger(__name__)


class Pools(Observer):
    def __init__(
        self, blueprint: Blueprint, dispatcher: Dispatcher, supervisor: Supervisor
    ) -> None:
        self.closing = False  # a worker that leaves now is not worth replacing
        self._blueprint = blueprint
        self._dispatcher = dispatcher
        self._members = dispatcher.members
        self._supervisor = supervisor
        self._is_local = blueprint.settings.launcher != "ray"
        self._board = Board(host.allowed_cpus())
        self._changing = asyncio.Lock()
        self._tasks: set[asyncio.Task[None]] = set()

    def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        self._board.close()

    async def start(self) -> None:
        await self._add(self._blueprint.settings.roles, self._blueprint.limits.pages)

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
            current = Counter(seat.spec.role for seat in self._staying())
            wanted = Counter({**current, **sizes})
            members = self._dispatcher.router.members
            joined = any(m.capacity and not self._supervisor.find(n) for n, m in members.items())
            if not wanted["encode"] < wanted.total() + joined or wanted.total() > MAX_WORKERS:
                message = f"the pools must add up to 1 to {MAX_WORKERS} workers, not all encoders"
                raise RequestError(message)
            if wanted["encode"] and not self._blueprint.config.media_depth:
                raise RequestError("this model reads only text", param="encode")
            surplus = [
                seat
                for role, count in (current - wanted).items()
                for seat in sorted(self._staying(role), key=self._worth)[:count]
            ]
            # A worker that one pool has too many of fills a place in another, with no reload.
            added = list((wanted - current).elements())
            fillers = [seat for seat in surplus if seat.spec.role != "encode"]
            changed = dict(zip(fillers, [r for r in added if r != "encode"], strict=False))
            added = list((Counter(added) - Counter(changed.values())).elements())
            count = len(added) - added.count("encode")
            pages = (
                self._pages_for(count) if count and self._is_local else self._blueprint.limits.pages
            )
            if added:
                try:
                    await self._supervisor.reserve(len(added))
                except SetupError as error:
                    raise RequestError(str(error), status=409) from error
            for seat in surplus:
                if role := changed.get(seat):
                    seat.spec = replace(seat.spec, role=role)
                    self._dispatcher.set_role(seat.spec.id, role)
                else:
                    self.retire(seat)
            await self._add(added, pages)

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
                self._tasks.add(task := asyncio.create_task(self._succeed(seat.spec)))
                task.add_done_callback(self._tasks.discard)

    def left(self, worker: str) -> None:
        if (seat := self._supervisor.find(worker)) and seat.retired:
            self._share_cores([])

    async def _succeed(self, spec: WorkerSpec) -> None:
        """Its cores may have gone to the others by now, so they are shared out again."""
        async with self._changing:
            await self._add([spec.role], spec.limits.pages)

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

    def _pages_for(self, count: int) -> int:
        held = [seat.spec for seat in self._staying()]
        nodes = [spec.placement.node for spec in held]
        nodes += choose_nodes(self._blueprint.topology, nodes, count)
        try:
            return self._blueprint.pages_for_more([spec.limits.pages for spec in held], nodes)
        except SetupError as error:
            raise RequestError(str(error), status=409) from error

    async def _add(self, roles: list[Role], pages: int) -> None:
        blueprint, settings = self._blueprint, self._blueprint.settings
        taken = [seat.spec.placement.node for seat in self._staying()]
        nodes = choose_nodes(blueprint.topology, taken, len(roles))
        has_encoders = "encode" in roles or bool(self._staying("encode"))
        for role, placement in zip(roles, self._share_cores(nodes) if roles else [], strict=True):
            spec = WorkerSpec(
                id="",
                role=role,
                folder=str(blueprint.folder),
                cache_dir=str(settings.cache_dir),
                frontends=(self._members.address,),
                token=blueprint.network.token,
                transfer=settings.transfer,
                limits=replace(blueprint.limits, pages=0 if role == "encode" else pages),
                placement=placement,
                quantization=settings.quantization,
                log_format=settings.log_format,
                log_requests=settings.log_requests,
                encodes=role == "encode"
                or not (has_encoders or role == "decode" or bool(settings.join)),
                bind_host=blueprint.network.bind,
                advertise_host=blueprint.network.advertise,
            )
            await self._supervisor.start(spec)

    def _share_cores(self, new_nodes: list[int]) -> list[Placement]:
        """Places the workers that stay afresh, and returns what is left for those to come."""
        seats = self._staying()
        nodes = [seat.spec.placement.node for seat in seats] + new_nodes
        board = self._board.path if self._blueprint.settings.lend_cores else None
        placements = lend(share(self._blueprint.topology, nodes), board)
        for seat, placement in zip(seats, placements, strict=False):
            seat.spec = replace(seat.spec, placement=placement)
            self._place(seat)
        return placements[len(seats) :]

    def _place(self, seat: Seat) -> None:
        if self._is_local:
            self._members.send(seat.spec.id, [Place(seat.spec.placement)])

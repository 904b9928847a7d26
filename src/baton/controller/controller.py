"""The workers that one process knows: those that it starts and keeps, and those that join it.

`baton serve` and `baton worker` each have one. Its router is a frontend to every worker. In
`baton worker` that gets no requests, and serves to watch over the workers and to drain them.
"""

import asyncio
import contextlib
import hmac
import logging
import secrets
import socket
from collections import Counter
from collections.abc import Callable, Coroutine, Mapping
from functools import partial
from typing import Any

from baton.addresses import ANY_IPV4, ANY_IPV6, split_address, zmq_endpoint
from baton.cluster.discovery import Polling
from baton.cluster.launch.launcher import Launcher
from baton.cluster.launch.processes import WORKER_COMMAND, ProcessLauncher
from baton.cluster.launch.supervisor import Supervisor
from baton.cluster.launch.threads import ThreadLauncher
from baton.config.vllm_settings import MEDIA_DOMAINS_ADVICE
from baton.controller import status as roster
from baton.controller.plan.plan import Blueprint
from baton.controller.pools import Pools
from baton.errors import RequestError, SetupError
from baton.protocol.joining import Frontend, Invitation, JoinRequest, join_request
from baton.protocol.messages import Introduce
from baton.protocol.workers import Load, Role, WorkerStatus
from baton.router.dispatcher import Dispatcher, Observer
from baton.router.policy.choice import Policy

log = logging.getLogger(__name__)

_REMINDER_SECONDS = 10.0


class Crew(Observer):
    def __init__(self, blueprint: Blueprint) -> None:
        self.blueprint = blueprint
        settings = blueprint.settings
        policy = Policy(
            split=settings.split,
            router=settings.router,
            ttft_target=settings.ttft_seconds,
            max_queued=settings.max_num_queued_reqs,
            max_queued_tokens=settings.max_num_queued_tokens,
            max_queue_seconds=settings.max_queue_seconds,
        )
        self.dispatcher = Dispatcher(blueprint.network.token, policy, settings.worker_timeout)
        self.members = self.dispatcher.members
        self.members.expected = blueprint.fingerprint
        self.members.arithmetic = blueprint.arithmetic
        self.members.allows_mixed = settings.allow_mixed
        # Workers that other frontends may meet need ids that no other host's have.
        is_shared = settings.join or settings.cluster
        prefix = f"{socket.gethostname()[:32]}-{secrets.token_hex(2)}" if is_shared else "worker"
        self._refusers: set[str] = set()  # their addresses
        self._tasks: list[asyncio.Task[None]] = []
        self._launcher = self._choose_launcher()
        self.supervisor = Supervisor(self._launcher, self.members, prefix)
        self.pools = Pools(blueprint, self.dispatcher, self.supervisor)
        self.dispatcher.observers += [self.pools, self]
        self.came_up = False
        self._frontends: dict[str, list[Frontend]] = {}  # by who told of them
        self._failure: BaseException | None = None

    async def start(self) -> None:
        settings = self.blueprint.settings
        self.keep_running(self.dispatcher.watch())
        if settings.cluster_port:
            self.offer()  # a port that is taken is an error now, and not when somebody joins
        if settings.broker:
            from baton.controller.nats.broker import Broker

            self.keep_running(Broker(self).run())
        elif settings.join:
            polling = Polling(settings.join, self.blueprint.network.token)
            self.keep_running(polling.run(partial(self.introduce, "join")))
        if settings.autoscale:
            from baton.controller.autoscale import Autoscaler

            self.keep_running(Autoscaler(self).run())
        await self.pools.start()

    async def close(self) -> None:
        self.pools.closing = True
        for task in self._tasks:
            task.cancel()
        self.dispatcher.close()
        await asyncio.gather(self.supervisor.close(), *self._tasks, return_exceptions=True)
        self.pools.close()
        await self._launcher.close()
        self.blueprint.close()

    def keep_running(self, work: Coroutine[Any, Any, None]) -> None:
        """Until `close`. If it raises, so do `come_up` and `watch`."""
        self._tasks.append(task := asyncio.create_task(work))
        task.add_done_callback(self._ended)

    def offer(self) -> Frontend:
        """Opens the control port for workers of other processes, if it is not open yet."""
        network, settings = self.blueprint.network, self.blueprint.settings
        port = self.members.listen(network.bind, settings.cluster_port)
        address = zmq_endpoint(network.advertise, port, ipv6=network.ipv6)
        return Frontend(self.members.incarnation, address)

    def invite(self, request: JoinRequest, siblings: list[Frontend]) -> Invitation:
        """Checks a joining host's token, and lists the frontends that its workers are to serve."""
        network, settings = self.blueprint.network, self.blueprint.settings
        own = join_request(network.token)
        if request.protocol_version != own.protocol_version:
            raise RequestError(
                f"protocol_version is {request.protocol_version}, where the frontend has "
                f"{own.protocol_version}; install the same release of Baton on every host",
                status=409,
            )
        if not hmac.compare_digest(request.proof.encode(), own.proof.encode()):
            advice = "" if settings.cluster_token else "; start the frontend with --cluster-token"
            raise RequestError(f"the cluster token is wrong{advice}", status=401)
        if settings.passthrough and settings.allowed_media_domains:
            raise RequestError(MEDIA_DOMAINS_ADVICE, status=409)
        frontends = [self.offer(), *siblings]
        if network.bind in (ANY_IPV4, ANY_IPV6) and not settings.advertise_host:
            ports = {each.name: split_address(each.address)[1] for each in frontends}
            frontends = [Frontend(n, zmq_endpoint(network.bind, port)) for n, port in ports.items()]
        return Invitation(frontends)

    def introduce(self, source: str, frontends: list[Frontend]) -> None:
        """Has its own workers serve these too, in place of those that `source` gave before."""
        others = [each for each in frontends if each.name != self.members.incarnation]
        if self._frontends.get(source, []) != others:
            self._frontends[source] = others
            for seat in self.supervisor.seats:
                self.joined(seat.spec.id)

    def joined(self, worker: str) -> None:
        if any(seat.spec.id == worker for seat in self.supervisor.seats):
            frontends = [each for told in self._frontends.values() for each in told]
            self.members.send(worker, [Introduce(frontends)])
        else:
            info = self.members.ready[worker]
            log.info("%r (%s) has joined from %r", worker, info.role, info.host)

    def left(self, worker: str) -> None:
        if all(seat.spec.id != worker for seat in self.supervisor.seats):
            log.info("%r has left", worker)

    def turned_away(self, worker: str, address: str, reason: str) -> None:
        message = f"the frontend at {address} refused {worker}: {reason}"
        listed = {each.address for told in self._frontends.values() for each in told}
        self._refusers = self._refusers & listed | {address}
        is_needed = any(member.guests for member in self.dispatcher.router.members.values())
        if self.blueprint.settings.join and listed <= self._refusers and not is_needed:
            self._fail(SetupError(message))
        else:
            log.warning("%s", message)

    @property
    def serves(self) -> bool:
        members = self.dispatcher.router.members.values()
        return any(member.capacity and not member.draining for member in members)

    async def come_up(self, waiting: Callable[[str], None] = lambda _: None) -> None:
        """Returns when every worker is ready, and raises if one cannot be.

        `waiting` is told now and then who has yet to join.
        """
        told, loop = ("", 0.0), asyncio.get_running_loop()
        while not self.supervisor.failures:
            awaited = self.awaited()
            if not awaited and all(s.spec.id in self.members.ready for s in self.supervisor.seats):
                self.came_up = True
                return
            if awaited and (awaited != told[0] or loop.time() - told[1] >= _REMINDER_SECONDS):
                told = awaited, loop.time()
                waiting(awaited)
            await self._next_change(_REMINDER_SECONDS)
        raise self.supervisor.failures[-1]

    def awaited(self) -> str:
        """Who is missing besides its own workers, in words."""
        settings, members = self.blueprint.settings, self.dispatcher.router.members
        roles = {seat.spec.id: seat.spec.role for seat in self.supervisor.seats}
        roles |= {name: member.role for name, member in members.items()}
        present = Counter[str](roles.values()) + Counter(any=len(roles))
        missing = Counter(settings.fewest_workers) - present
        if not (missing or settings.join) and present["encode"] == len(roles):
            missing = Counter(any=1)
        words = {"any": "of any role", "both": "that do both"}
        return ", ".join(f"{count} {words.get(role, role)}" for role, count in missing.items())

    async def watch(self) -> None:
        """Raises when no worker is left and none is starting.

        In `baton worker` it returns once all have been drained.
        """
        while self.supervisor.seats or self.members.ready or not self.supervisor.failures:
            if self.blueprint.settings.join and self.pools.is_empty:
                return
            await self._next_change()
        raise self.supervisor.failures[-1]

    async def finish(self) -> None:
        """Takes no more requests, and returns when its own and its guests' are out of its hands."""
        self.pools.closing = True
        self.dispatcher.refuse_more()
        router = self.dispatcher.router
        while router.relays:  # noqa: ASYNC110 (too rare to be worth an event)
            await asyncio.sleep(0.02)
        if any(member.guests for member in router.members.values()):
            self.pools.retire_all()
            while self.supervisor.seats:  # noqa: ASYNC110
                await asyncio.sleep(0.02)

    async def workers(self) -> list[WorkerStatus]:
        loads, members = await self.members.loads(), self.dispatcher.router.members
        seats = {seat.spec.id: seat for seat in self.supervisor.seats if not seat.vacant}
        names = dict.fromkeys([*seats, *(name for name in loads if name in members)])
        status = partial(roster.status_of, self.blueprint, is_local=self._launcher.is_local)
        return [status(n, seats.get(n), members.get(n), loads.get(n, Load())) for n in names]

    async def log_workers(self) -> None:
        for worker in await self.workers():
            log.info("%s", roster.in_words(worker))

    def drain(self, worker: str) -> None:
        roles = self._staying(worker)
        if [name for name, role in roles.items() if role != "encode"] == [worker]:
            raise RequestError(f"{worker} is the last worker; add another first", status=409)
        if seat := self.supervisor.find(worker):
            self.pools.retire(seat)
        else:
            self.dispatcher.drain(worker)

    def set_role(self, worker: str, role: Role) -> None:
        if (former := self._staying(worker).get(worker)) is None:
            raise RequestError(f"{worker} is draining", status=409)
        if (role == "encode") != (former == "encode"):
            message = "an encode worker holds other weights than the rest; use /cluster/scale"
            raise RequestError(message, status=409, param="role")
        self.pools.became(worker, role)
        self.dispatcher.set_role(worker, role)
        log.info("%s now has the role %s", worker, role)

    async def scale(self, sizes: Mapping[Role, int]) -> None:
        if sizes.get("encode") and (vllm := self.blueprint.vllm) and not vllm.has_encoder_cache:
            message = "the servers have no encoder cache; start with --encoder-cache-dir"
            raise RequestError(message, status=409, param="encode")
        await self.pools.scale(sizes)

    def _staying(self, known: str) -> dict[str, Role]:
        """The role of each worker that is not draining. Raises if there is none called `known`."""
        members, seats = self.dispatcher.router.members, self.supervisor.seats
        if known not in members and not self.supervisor.find(known):
            raise RequestError("no worker has this id", status=404, param="id")
        roles = {name: member.role for name, member in members.items() if not member.draining}
        return roles | {seat.spec.id: seat.spec.role for seat in seats if not seat.retired}

    def _choose_launcher(self) -> Launcher:
        match self.blueprint.settings.launcher:
            case "process":
                return ProcessLauncher(WORKER_COMMAND)
            case "thread":
                from baton.worker.worker import Worker  # which no other frontend needs

                return ThreadLauncher(Worker)
            case "ray":
                from baton.controller.ray import ray_launcher

                return ray_launcher(self)

    def _ended(self, task: asyncio.Task[None]) -> None:
        if not task.cancelled():
            self._fail(task.exception())

    def _fail(self, error: BaseException | None) -> None:
        self._failure = self._failure or error
        self.members.changed.set()

    async def _next_change(self, seconds: float | None = None) -> None:
        if not self._failure:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self.members.changed.wait(), seconds)
        self.members.changed.clear()
        if self._failure:
            raise self._failure

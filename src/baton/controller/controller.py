"""`Controller`: tracks the workers that this process starts (and so owns), and those that join it.

`baton serve` and `baton worker` each have one, with a router that is connected to every worker.
In `baton worker` that router gets no requests, and only monitors and drains the workers.
"""

import asyncio
import contextlib
import hmac
import logging
from collections import Counter
from collections.abc import Callable, Coroutine, Mapping
from typing import Any

from msgspec.structs import replace

from baton.addresses import ANY_IPV4, ANY_IPV6, split_address, zmq_endpoint
from baton.cluster.control_port import ControlPort, port_name
from baton.cluster.launch.launcher import Launcher
from baton.cluster.launch.processes import WORKER_COMMAND, ProcessLauncher
from baton.cluster.launch.supervisor import Supervisor
from baton.cluster.launch.threads import ThreadLauncher
from baton.config.vllm_settings import MEDIA_DOMAINS_ADVICE
from baton.controller.plan.plan import LaunchPlan
from baton.controller.pools import Pools
from baton.controller.status import log_line, status_of
from baton.errors import RequestError, SetupError
from baton.protocol.joining import FrontendAddress, Invitation, JoinRequest, join_request
from baton.protocol.messages import AttachFrontends
from baton.protocol.workers import Load, Role, WorkerStatus
from baton.router.dispatcher import Dispatcher, Observer
from baton.router.policy.choice import RoutingOptions

log = logging.getLogger(__name__)

_REMINDER_SECONDS = 10.0


class Controller(Observer):
    def __init__(self, plan: LaunchPlan) -> None:
        self.plan = plan
        settings = plan.settings
        policy = RoutingOptions(
            split=settings.split,
            router=settings.router,
            ttft_target=settings.ttft_seconds,
            max_queued=settings.max_num_queued_reqs,
            max_queued_tokens=settings.max_num_queued_tokens,
            max_queue_seconds=settings.max_queue_seconds,
        )
        token, port = plan.network.token, plan.host.control_port
        if not (port and port.receivers):
            port = plan.host.control_port = ControlPort(token)
        self.dispatcher = Dispatcher(token, policy, settings.worker_timeout, port)
        self.dispatcher.has_disk = bool(settings.kv_cache_dir) and plan.engine.config.causal
        self.membership = self.dispatcher.membership
        self.membership.names = settings.model_names
        self.membership.expected = plan.engine.fingerprint
        if any(role != "encode" for role in settings.roles):
            self.membership.keep_to_own_class(plan.engine.arithmetic)
        self.membership.allows_mixed = settings.allow_mixed
        self._refusers: set[str] = set()  # addresses of frontends that have refused our workers
        self._tasks: list[asyncio.Task[None]] = []
        self._launcher = self._choose_launcher()
        self.supervisor = Supervisor(self._launcher, self.membership, plan.host.worker_ids)
        self.pools = Pools(plan, self.dispatcher, self.supervisor)
        self.dispatcher.observers += [self.pools, self]
        self.came_up = False
        self._frontends: dict[str, list[FrontendAddress]] = {}  # by the source that listed them
        self._failure: BaseException | None = None

    async def start(self) -> None:
        self.keep_running(self.dispatcher.watch())
        if self.plan.settings.cluster_port:
            self.offer()  # if the port is taken, fail now and not when a worker joins
        await self.pools.start()

    async def close(self) -> None:
        self.pools.closing = True
        for task in self._tasks:
            task.cancel()
        self.dispatcher.close()
        await asyncio.gather(self.supervisor.close(), *self._tasks, return_exceptions=True)
        self.pools.close()
        await self._launcher.close()
        self.plan.engine.close()

    def keep_running(self, work: Coroutine[Any, Any, None]) -> None:
        """Runs `work` until `close`. If it raises, `come_up` and `watch` raise its error."""
        self._tasks.append(task := asyncio.create_task(work))
        task.add_done_callback(self._ended)

    def offer(self) -> FrontendAddress:
        """Opens the control port for workers of other processes, if it is not open yet."""
        network, settings = self.plan.network, self.plan.settings
        port = self.membership.listen(network.bind, settings.cluster_port)
        address = zmq_endpoint(network.advertise, port, ipv6=network.ipv6)
        return FrontendAddress(self.membership.incarnation, address)

    def invite(self, request: JoinRequest, replicas: list[FrontendAddress]) -> Invitation:
        """Checks a joining host's token, and lists the frontends that its workers are to serve."""
        network, settings = self.plan.network, self.plan.settings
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
        # A port serves all the models, and its name outlasts a change of weights.
        frontends = [
            FrontendAddress(port_name(f.name), f.address) for f in [self.offer(), *replicas]
        ]
        if network.bind in (ANY_IPV4, ANY_IPV6) and not settings.advertise_host:
            ports = {each.name: split_address(each.address)[1] for each in frontends}
            frontends = [
                FrontendAddress(n, zmq_endpoint(network.bind, port)) for n, port in ports.items()
            ]
        return Invitation(frontends)

    def introduce(self, source: str, frontends: list[FrontendAddress]) -> None:
        """Tells our workers to serve these frontends too. Replaces the last list from `source`."""
        others = [each for each in frontends if each.name != self.membership.incarnation]
        if self._frontends.get(source, []) != others:
            self._frontends[source] = others
            for child in self.supervisor.children:
                self.joined(child.spec.id)

    def joined(self, worker: str) -> None:
        if any(child.spec.id == worker for child in self.supervisor.children):
            self.plan.engine.worker_loaded()
            frontends = [each for told in self._frontends.values() for each in told]
            self.membership.send(worker, [AttachFrontends(frontends)])
        else:
            info = self.membership.ready[worker]
            log.info("%r (%s) has joined from %r", worker, info.role, info.host)

    def left(self, worker: str) -> None:
        if all(child.spec.id != worker for child in self.supervisor.children):
            log.info("%r has left", worker)

    def attach_refused(self, worker_id: str, address: str, reason: str) -> None:
        message = f"the frontend at {address} refused {worker_id}: {reason}"
        listed = {each.address for told in self._frontends.values() for each in told}
        self._refusers = self._refusers & listed | {address}
        is_needed = any(worker.num_attached for worker in self.dispatcher.router.workers.values())
        if self.plan.settings.join and listed <= self._refusers and not is_needed:
            self._fail(SetupError(message))
        elif not self.pools.closing:
            log.warning("%s", message)

    @property
    def serves(self) -> bool:
        workers = self.dispatcher.router.workers.values()
        return any(worker.capacity and not worker.draining for worker in workers)

    async def come_up(self, waiting: Callable[[str], None] = lambda _: None) -> None:
        """Returns when every worker is ready, and raises if one cannot be.

        `waiting` is called now and then with a description of the workers that have yet to join.
        """
        told, loop = ("", 0.0), asyncio.get_running_loop()
        while not self.supervisor.failures:
            awaited = self.awaited()
            if not awaited and not self.starting_roles():
                self.came_up = True
                return
            if awaited and (awaited != told[0] or loop.time() - told[1] >= _REMINDER_SECONDS):
                told = awaited, loop.time()
                waiting(awaited)
            await self._next_change(_REMINDER_SECONDS)
        raise self.supervisor.failures[-1]

    def starting_roles(self) -> list[Role]:
        """The role of each of our own workers that is not ready yet."""
        specs = [child.spec for child in self.supervisor.children]
        return [spec.role for spec in specs if spec.id not in self.membership.ready]

    def awaited(self) -> str:
        """Describes the workers that must still join from elsewhere. Empty if there are none."""
        settings, workers = self.plan.settings, self.dispatcher.router.workers
        roles = {child.spec.id: child.spec.role for child in self.supervisor.children}
        roles |= {name: worker.role for name, worker in workers.items()}
        present = Counter[str](roles.values()) + Counter(any=len(roles))
        missing = Counter(settings.fewest_workers) - present
        if not (missing or settings.join) and present["encode"] == len(roles):
            missing = Counter(any=1)
        words = {"any": "of any role", "both": "that do both"}
        return ", ".join(f"{count} {words.get(role, role)}" for role, count in missing.items())

    async def watch(self) -> None:
        """Raises when no worker is left and none is starting.

        In `baton worker`, returns once all workers have been drained.
        """
        while self.supervisor.children or self.membership.ready or not self.supervisor.failures:
            if self.plan.settings.join and self.pools.is_empty:
                return
            await self._next_change()
        raise self.supervisor.failures[-1]

    async def finish(self) -> None:
        """Stops accepting requests, and waits for the running ones.

        If other frontends use our workers, drains those workers too.
        """
        self.pools.closing = True
        self.dispatcher.refuse_more()
        router = self.dispatcher.router
        while router.seqs:  # noqa: ASYNC110 (too rare to be worth an event)
            await asyncio.sleep(0.02)
        if any(worker.num_attached for worker in router.workers.values()):
            self.pools.retire_all()
            while self.supervisor.children:  # noqa: ASYNC110
                await asyncio.sleep(0.02)

    async def workers(self) -> list[WorkerStatus]:
        loads, workers = await self.membership.loads(), self.dispatcher.router.workers
        children = {child.spec.id: child for child in self.supervisor.children if not child.vacant}
        names = dict.fromkeys([*children, *(name for name in loads if name in workers)])
        engine, is_local = self.plan.engine, self._launcher.is_local
        statuses = [
            status_of(engine, children.get(n), workers.get(n), loads.get(n, Load()), is_local)
            for n in names
        ]
        return [replace(each, model=self.plan.settings.model_names[0]) for each in statuses]

    async def log_workers(self) -> None:
        has_several = len({tenant.model for tenant in self.plan.host.tenants}) > 1
        for worker in await self.workers():
            log.info("%s%s", log_line(worker), f", for {worker.model}" * has_several)

    def drain(self, worker: str) -> None:
        roles = self._staying(worker)
        if [name for name, role in roles.items() if role != "encode"] == [worker]:
            raise RequestError(f"{worker} is the last worker; add another first", status=409)
        if child := self.supervisor.find(worker):
            self.pools.retire(child)
        else:
            self.dispatcher.drain(worker)

    def set_role(self, worker: str, role: Role) -> None:
        if (former := self._staying(worker).get(worker)) is None:
            raise RequestError(f"{worker} is draining", status=409)
        self.pools.check_role(role, param="role")
        if (role == "encode") != (former == "encode"):
            message = "an encode worker holds other weights than the rest; use /cluster/scale"
            raise RequestError(message, status=409, param="role")
        self.pools.role_changed(worker, role)
        self.dispatcher.set_role(worker, role)
        log.info("%s now has the role %s", worker, role)

    async def scale(self, sizes: Mapping[Role, int]) -> None:
        if sizes.get("encode") and (refusal := self.plan.engine.encoder_refusal):
            raise RequestError(refusal, status=409, param="encode")
        await self.pools.scale(sizes)

    def _staying(self, known: str) -> dict[str, Role]:
        """The role of each worker that is not draining. Raises if there is none called `known`."""
        workers, children = self.dispatcher.router.workers, self.supervisor.children
        if known not in workers and not self.supervisor.find(known):
            raise RequestError("no worker has this id", status=404, param="id")
        roles = {name: worker.role for name, worker in workers.items() if not worker.draining}
        return roles | {child.spec.id: child.spec.role for child in children if not child.retired}

    def _choose_launcher(self) -> Launcher:
        match self.plan.settings.launcher:
            case "process":
                return ProcessLauncher(WORKER_COMMAND)
            case "thread":
                from baton.worker.worker import Worker  # no other launcher needs the engine

                return ThreadLauncher(Worker)
            case "ray":
                from baton.controller.ray import ray_launcher

                launcher = ray_launcher(self.plan, self.membership, self.offer)
                self.keep_running(launcher.run())
                return launcher

    def _ended(self, task: asyncio.Task[None]) -> None:
        if not task.cancelled():
            self._fail(task.exception())

    def _fail(self, error: BaseException | None) -> None:
        self._failure = self._failure or error
        self.membership.changed.set()

    async def _next_change(self, seconds: float | None = None) -> None:
        if not self._failure:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self.membership.changed.wait(), seconds)
        self.membership.changed.clear()
        if self._failure:
            raise self._failure

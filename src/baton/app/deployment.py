"""Wires a model, its workers and the router together."""

import asyncio
import dataclasses
import secrets
import socket
import sys
from collections.abc import Mapping

from msgspec.structs import asdict

from baton.api.admission import ServedModel
from baton.api.service import Service
from baton.app.blueprint import Blueprint
from baton.app.kv_events import KvEvents
from baton.app.pools import Pools
from baton.app.settings import LauncherName
from baton.cluster.launcher import Launcher
from baton.cluster.processes import ProcessLauncher
from baton.cluster.supervisor import Supervisor
from baton.cluster.threads import ThreadLauncher
from baton.media.intake import Intake
from baton.models.pooling import read_pooling
from baton.protocol.workers import Load, Role, WorkerStatus
from baton.router.choice import Policy
from baton.router.dispatcher import Dispatcher
from baton.text.dialect import Dialect
from baton.text.placeholders import Placeholders
from baton.text.template import ChatTemplate
from baton.text.tokenizer import Tokenizer

# -P keeps the working directory, where any file might shadow a module, off the child's path.
_WORKER_COMMAND = [sys.executable, "-P", "-m", "baton.app.child"]


def _launcher(name: LauncherName) -> Launcher:
    if name == "process":
        return ProcessLauncher(_WORKER_COMMAND)
    from baton.worker.worker import Worker  # a frontend of processes never needs the engine

    return ThreadLauncher(Worker)


class Deployment:
    def __init__(self, blueprint: Blueprint) -> None:
        self._blueprint = blueprint
        token = secrets.token_hex(16)
        settings = blueprint.settings
        policy = Policy(
            split=settings.split,
            router=settings.router,
            ttft_target=settings.ttft_target and settings.ttft_target / 1000,
            max_queued=settings.max_num_queued_reqs,
            max_queued_tokens=settings.max_num_queued_tokens,
            max_queue_seconds=settings.max_queue_seconds,
        )
        self._kv_events = (
            KvEvents(settings.kv_events, settings.kv_events_replay, settings.kv_events_topic)
            if settings.kv_events
            else None
        )
        self.dispatcher = Dispatcher(token, policy, settings.worker_timeout)
        if self._kv_events:
            self.dispatcher.observers.append(self._kv_events)
        self._members = self.dispatcher.members
        self._supervisor = Supervisor(_launcher(settings.launcher), self._members)
        self._pools = Pools(blueprint, self.dispatcher, self._supervisor, token)
        self.dispatcher.observers.append(self._pools)
        self._service: Service | None = None
        self._intake: Intake | None = None
        self._came_up = False

    async def start(self) -> None:
        if self._blueprint.config.media_depth:
            from baton.app.intake import open_intake

            self._intake = open_intake(self._blueprint.settings, self._blueprint.folder)
        await self._pools.start()

    def open_service(self) -> Service:
        """Reads the tokeniser, which is best done while the workers are loading."""
        blueprint, settings = self._blueprint, self._blueprint.settings
        tokenizer = Tokenizer(blueprint.folder)
        model = ServedModel(
            names=settings.served_model_name or (settings.model,),
            tokenizer=tokenizer,
            dialect=self._dialect(tokenizer),
            defaults=blueprint.defaults,
            pooling=read_pooling(blueprint.folder),
            vocab=blueprint.config.vocab,
            hidden=blueprint.config.hidden,
            max_length=blueprint.max_length,
            generates=blueprint.config.generates,
            template_kwargs=settings.default_chat_template_kwargs,
        )
        self._service = Service(
            model,
            self.dispatcher,
            self._intake,
            log_requests=settings.log_requests,
            log_prompts=settings.enable_log_requests,
        )
        return self._service

    def _dialect(self, tokenizer: Tokenizer, placeholders: Placeholders | None = None) -> Dialect:
        folder, settings = self._blueprint.folder, self._blueprint.settings
        template = ChatTemplate(folder, tokenizer, settings.chat_template, placeholders)
        return Dialect(tokenizer, template, settings.tool_call_parser, settings.reasoning_parser)

    async def _open_media(self, intake: Intake, service: Service) -> None:
        ready = await intake.start()
        placeholders = Placeholders(service.model.tokenizer, ready.placeholders, ready.reserved)
        tokenizer = placeholders.tokenizer
        dialect = self._dialect(tokenizer, placeholders)
        service.open_media(dataclasses.replace(service.model, tokenizer=tokenizer, dialect=dialect))

    async def close(self) -> None:
        self._pools.closing = True
        self.dispatcher.close()
        await self._supervisor.close()
        self._pools.close()
        if self._intake:
            await self._intake.close()
        if self._service:
            self._service.close()
        if self._kv_events:
            self._kv_events.close()

    async def finish(self) -> None:
        """Takes no more requests, and returns when those that it has are answered."""
        self._pools.closing = True
        self.dispatcher.refuse_more()
        while self.dispatcher.router.relays:  # noqa: ASYNC110 (too rare to be worth an event)
            await asyncio.sleep(0.02)

    @property
    def unready(self) -> str | None:
        if self._pools.closing:
            return "the server is shutting down"
        members = self.dispatcher.router.members.values()
        serves = self._came_up and not all(member.draining for member in members)
        return None if serves else "workers are still starting"

    async def come_up(self) -> None:
        """Returns when every worker is ready, and raises if one cannot be."""
        if self._intake and self._service:
            await self._open_media(self._intake, self._service)
        seats = self._supervisor.seats
        while not self._supervisor.failures:
            if all(seat.spec.id in self._members.ready for seat in seats):
                self._came_up = True
                return
            await self._next_change()
        raise self._supervisor.failures[-1]

    async def watch(self) -> None:
        """Raises when no worker is left and none is starting."""
        while self._supervisor.seats or not self._supervisor.failures:
            await self._next_change()
        raise self._supervisor.failures[-1]

    async def workers(self) -> list[WorkerStatus]:
        loads = await self._members.loads()
        return [
            WorkerStatus(
                id=seat.spec.id,
                role=seat.spec.role,
                state="draining"
                if seat.retired
                else "ready"
                if seat.spec.id in loads
                else "starting",
                pid=seat.handle.pid,
                host=socket.gethostname(),
                backend="native",
                isa=self._blueprint.isa,
                cpus=seat.spec.placement.cpus,
                threads=seat.spec.placement.threads,
                **asdict(loads.get(seat.spec.id, Load())),
            )
            for seat in self._supervisor.seats
            if not seat.vacant
        ]

    def drain(self, worker: str) -> None:
        self._pools.drain(worker)

    def set_role(self, worker: str, role: Role) -> None:
        self._pools.set_role(worker, role)

    async def scale(self, sizes: Mapping[Role, int]) -> None:
        await self._pools.scale(sizes)

    async def _next_change(self) -> None:
        await self._members.changed.wait()
        self._members.changed.clear()

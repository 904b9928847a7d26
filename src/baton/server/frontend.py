"""A frontend: a crew of workers, and the service that gives them requests."""

import dataclasses
import logging
import time
from collections.abc import Callable, Mapping

from baton.controller.controller import Crew
from baton.controller.plan.plan import Blueprint
from baton.errors import SHUTTING_DOWN
from baton.frontend.service import Service
from baton.media.files import PASS_THROUGH
from baton.media.intake import Intake
from baton.protocol.joining import Frontend, Invitation, JoinRequest
from baton.protocol.messages import ErrandName
from baton.protocol.workers import Role, WorkerStatus
from baton.router.dispatcher import Observer
from baton.server.model import read_model, with_media
from baton.telemetry.kv_events import KvEvents
from baton.telemetry.status import RequestStatus, RequestSummary, Vitals

log = logging.getLogger(__name__)


class Deployment(Observer):
    def __init__(self, blueprint: Blueprint) -> None:
        self._blueprint = blueprint
        settings = blueprint.settings
        self._kv_events = (
            KvEvents(settings.kv_events, settings.kv_events_replay, settings.kv_events_topic)
            if settings.kv_events
            else None
        )
        self.crew = crew = Crew(blueprint)
        self.dispatcher = crew.dispatcher
        self.watch = crew.watch
        self.dispatcher.observers.append(self)
        self.dispatcher.starting = self._starting_roles
        if self._kv_events:
            self.dispatcher.observers.append(self._kv_events)
        self.siblings: list[Frontend] = []  # the other frontends on its HTTP port
        self.created = int(time.time())
        self._service: Service | None = None
        self._intake: Intake | None = None

    async def start(self) -> None:
        if self._blueprint.config.media_depth and not self._blueprint.vllm:
            from baton.server.media import open_intake

            self._intake = open_intake(self._blueprint.settings, self._blueprint.folder)
        await self.crew.start()

    def open_service(self) -> Service:
        """Reads the tokeniser, which is best done while the workers are loading."""
        blueprint, settings = self._blueprint, self._blueprint.settings
        with blueprint.naming_source():
            model = read_model(blueprint)
        if blueprint.config.media_depth and blueprint.vllm:
            from baton.server.media import open_file_intake

            with blueprint.naming_source():
                self._intake = open_file_intake(settings, blueprint.folder, model.tokenizer)
        traces = None
        if settings.otlp_traces_endpoint:
            from baton.telemetry.tracing import Traces

            traces = Traces(settings.otlp_traces_endpoint, model.names[0])
        self._service = Service(
            model,
            self.dispatcher,
            self._intake,
            media_advice=PASS_THROUGH if blueprint.vllm else "",
            log_requests=settings.log_requests,
            log_prompts=settings.enable_log_requests,
            traces=traces,
        )
        self._follow_length()
        return self._service

    def joined(self, worker: str) -> None:
        self._follow_length()

    def left(self, worker: str) -> None:
        self._follow_length()

    def _starting_roles(self) -> list[Role]:
        crew = self.crew
        own = [s.spec.role for s in crew.supervisor.seats if s.spec.id not in crew.members.ready]
        return own if crew.came_up else ["both"]  # any kind may be about to join

    def _follow_length(self) -> None:
        """Workers with limits of their own know better than config.json what will fit."""
        members = [each for each in self.dispatcher.router.members.values() if each.capacity]
        if self._blueprint.vllm:
            lengths = [min(n, m.capacity) for m in members if (n := m.info.limits.max_length)]
        else:  # a worker on a GPU sizes its own pool
            on_gpus = [m.capacity for m in members if m.info.arithmetic == "torch-cuda"]
            largest = self.dispatcher.router.largest_capacity
            lengths = [self._blueprint.max_length, largest, *on_gpus] if members else []
        if self._service and lengths:
            length = min(*lengths, self._blueprint.settings.max_model_len or lengths[0])
            if length != self._service.model.max_length:
                log.info("the context is %d tokens, which is what the workers can hold", length)
                self._service.model = dataclasses.replace(self._service.model, max_length=length)

    async def close(self) -> None:
        await self.crew.close()
        if self._intake:
            await self._intake.close()
        if self._service:
            self._service.close()
        if self._kv_events:
            self._kv_events.close()

    @property
    def service(self) -> Service:
        assert self._service
        return self._service

    async def unready(self) -> str | None:
        crew = self.crew
        if crew.pools.closing:
            return SHUTTING_DOWN
        if crew.came_up and crew.serves:
            return None
        awaited = crew.awaited()
        return (
            f"waiting for workers to join: {awaited}" if awaited else "workers are still starting"
        )

    async def come_up(self, waiting: Callable[[str], None] = lambda _: None) -> None:
        """As `Crew.come_up`."""
        if self._intake and self._service:
            with self._blueprint.naming_source():
                ready = await self._intake.start()
                self._service.open_media(with_media(self._service.model, self._blueprint, ready))
        await self.crew.come_up(waiting)

    async def finish(self) -> None:
        await self.crew.finish()

    async def workers(self) -> list[WorkerStatus]:
        return await self.crew.workers()

    async def drain(self, worker: str) -> None:
        self.crew.drain(worker)

    async def set_role(self, worker: str, role: Role) -> None:
        self.crew.set_role(worker, role)

    async def scale(self, sizes: Mapping[Role, int]) -> None:
        await self.crew.scale(sizes)

    async def describe(self, response_id: str, user: str) -> RequestStatus | None:
        return self.service.recent.describe(response_id, user)

    async def search(self, text: str) -> list[RequestSummary]:
        return self.service.recent.search(text)

    async def vitals(self) -> Vitals:
        service = self.service
        return Vitals(
            service.metrics.totals(), service.hand_offs.flows(), dict(self.crew.pools.sizes)
        )

    async def abort(self, name: str, user: str) -> list[str]:
        return self.service.abort(name, user)

    async def clear_caches(self) -> None:
        await self.service.clear_caches()

    async def clear_media(self) -> None:
        await self.service.clear_media()

    async def run_errand(self, name: ErrandName, body: bytes) -> None:
        await self.dispatcher.run_errand(name, body)

    async def scrape(self) -> bytes:
        return self.service.metrics.scrape()

    async def invite(self, request: JoinRequest) -> Invitation:
        return self.crew.invite(request, self.siblings)

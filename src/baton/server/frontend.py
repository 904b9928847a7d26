"""`Frontend`: joins a controller, which has the workers, to the service that takes requests."""

import dataclasses
import logging
import time
from collections.abc import Callable, Mapping

from baton.controller.controller import Controller
from baton.controller.plan.plan import LaunchPlan
from baton.errors import SHUTTING_DOWN
from baton.frontend.service import Service
from baton.frontend.services import Services
from baton.media.files import PASS_THROUGH
from baton.media.intake import Intake
from baton.models.gguf.checkpoint import is_gguf
from baton.models.multimodal import optional_tower, read_fields
from baton.protocol.joining import FrontendAddress, Invitation, JoinRequest
from baton.protocol.messages import AdminAction
from baton.protocol.workers import Role, WorkerStatus
from baton.router.dispatcher import Observer
from baton.server.background import start_background_tasks
from baton.server.model import read_model, with_media
from baton.telemetry.kv_events import KvEvents
from baton.telemetry.status import ModelStatus, RequestStatus, RequestSummary, Stats, Targets

log = logging.getLogger(__name__)


def _media_advice(plan: LaunchPlan) -> str:
    """Ends the error that media gets if the model is served as text."""
    if not plan.engine.decodes_media:
        return PASS_THROUGH
    if refusal := plan.engine.encoder_refusal:
        return f"; {refusal}"
    if is_gguf(plan.folder):
        return "; a GGUF has no tower, so if the original model has one, serve its safetensors"
    has_tower = "vision_config" in read_fields(plan.folder)
    return "; Baton does not use its vision tower, so try --engine vllm" if has_tower else ""


class Frontend(Observer):
    def __init__(self, plan: LaunchPlan) -> None:
        self._plan = plan
        settings = plan.settings
        self._kv_events = (
            KvEvents(settings.kv_events, settings.kv_events_replay, settings.kv_events_topic)
            if settings.kv_events
            else None
        )
        self.controller = controller = Controller(plan)
        self.dispatcher = controller.dispatcher
        self.watch = controller.watch
        self.dispatcher.observers.append(self)
        self.dispatcher.starting = self._starting_roles
        if self._kv_events:
            self.dispatcher.observers.append(self._kv_events)
        self.replicas: list[FrontendAddress] = []  # the other frontends on this HTTP port
        self.created = int(time.time())
        self._service: Service | None = None
        self._services: Services | None = None
        self._intake: Intake | None = None

    async def start(self) -> None:
        plan, engine = self._plan, self._plan.engine
        if plan.config.media_depth and engine.decodes_media and not engine.encoder_refusal:
            from baton.server.media import open_intake

            self._intake = open_intake(plan.settings, plan.folder, optional_tower(plan.config))
        start_background_tasks(self.controller)
        await self.controller.start()

    def open_services(self) -> Services:
        """Reads the tokeniser and template. Call it after `start`, while the workers load."""
        plan, settings = self._plan, self._plan.settings
        with plan.naming_source():
            model = read_model(plan)
        if plan.config.media_depth and not plan.engine.decodes_media:
            from baton.server.media import open_file_intake

            with plan.naming_source():
                self._intake = open_file_intake(settings, plan.folder, model.tokenizer)
        traces = None
        if settings.otlp_traces_endpoint:
            from baton.telemetry.tracing import Traces

            traces = Traces(settings.otlp_traces_endpoint)
        self._services = services = Services(
            log_requests=settings.log_requests,
            log_prompts=settings.enable_log_requests,
            traces=traces,
        )
        self._service = Service(
            model, self.dispatcher, services.tracker, self._intake, media_advice=_media_advice(plan)
        )
        services.add(self._service)
        self._update_max_length()
        return services

    def joined(self, worker: str) -> None:
        self._update_max_length()

    def left(self, worker: str) -> None:
        self._update_max_length()

    def _starting_roles(self) -> list[Role]:
        """Until the first workers are ready, a worker of any role may be about to join."""
        return self.controller.starting_roles() if self.controller.came_up else ["both"]

    def _update_max_length(self) -> None:
        """Limits the context to what the workers can hold, which may differ from config.json."""
        lengths = self._plan.engine.length_limits(self.dispatcher.router)
        if self._service and lengths:
            length = min(*lengths, self._plan.settings.max_model_len or lengths[0])
            if length != self._service.model.max_length:
                log.info("the context is %d tokens, which is what the workers can hold", length)
                self._service.model = dataclasses.replace(self._service.model, max_length=length)

    async def close(self) -> None:
        await self.controller.close()
        if self._intake:
            await self._intake.close()
        if self._service:
            self._service.close()
        if self._services:
            self._services.close()
        if self._kv_events:
            self._kv_events.close()

    @property
    def service(self) -> Service:
        assert self._service
        return self._service

    async def unready(self) -> str | None:
        controller = self.controller
        if controller.pools.closing:
            return SHUTTING_DOWN
        if controller.came_up and controller.serves:
            return None
        awaited = controller.awaited()
        return (
            f"waiting for workers to join: {awaited}" if awaited else "workers are still starting"
        )

    async def come_up(self, waiting: Callable[[str], None] = lambda _: None) -> None:
        """Returns when the media processor and every worker are ready. See `Controller.come_up`."""
        if self._intake and self._service:
            with self._plan.naming_source():
                ready = await self._intake.start()
                self._service.open_media(with_media(self._service.model, self._plan, ready))
        await self.controller.come_up(waiting)

    async def finish(self) -> None:
        await self.controller.finish()

    async def workers(self) -> list[WorkerStatus]:
        return await self.controller.workers()

    async def drain(self, worker: str) -> None:
        self.controller.drain(worker)

    async def set_role(self, worker: str, role: Role) -> None:
        self.controller.set_role(worker, role)

    async def scale(self, sizes: Mapping[Role, int], model: str | None = None) -> None:
        await self.controller.scale(sizes)

    async def describe(self, response_id: str, user: str) -> RequestStatus | None:
        return self.service.tracker.recent.describe(response_id, user)

    async def search(self, text: str) -> list[RequestSummary]:
        return self.service.tracker.recent.search(text)

    async def stats(self) -> Stats:
        tracker, settings = self.service.tracker, self._plan.settings
        targets = Targets(settings.ttft_target, settings.gap_target)
        model = ModelStatus(self.service.name, dict(self.controller.pools.sizes), targets)
        return Stats(tracker.metrics.totals(), tracker.hand_offs.flows(), [model])

    async def abort(self, name: str, user: str) -> list[str]:
        return self.service.tracker.abort(name, user)

    async def clear_caches(self) -> None:
        await self.service.clear_caches()

    async def clear_media(self) -> None:
        await self.service.clear_media()

    async def run_admin_action(self, name: AdminAction, body: bytes) -> None:
        await self.dispatcher.run_admin_action(name, body)

    async def scrape(self) -> bytes:
        return self.service.tracker.metrics.scrape()

    async def invite(self, request: JoinRequest) -> Invitation:
        return self.controller.invite(request, self.replicas)

"""`Deployment`: one set of weights, with its workers and the service that takes its requests."""

import asyncio
import contextlib
import dataclasses
import logging
from collections.abc import Callable, Mapping

from baton.config.slices import WorkerShape
from baton.controller.controller import Controller
from baton.controller.plan.plan import LaunchPlan
from baton.errors import SHUTTING_DOWN
from baton.frontend.service import Service
from baton.frontend.tracker import RequestTracker
from baton.media.files import PASS_THROUGH
from baton.media.intake import Intake
from baton.models.gguf.checkpoint import is_gguf
from baton.models.multimodal import optional_tower, read_fields
from baton.protocol.joining import FrontendAddress
from baton.protocol.workers import Role
from baton.router.dispatcher import Observer
from baton.server.background import start_autoscaler, start_discovery
from baton.server.model import read_model, with_media
from baton.server.tasks import in_thread, until
from baton.text.tokenizer.tokenizer import Tokenizer

log = logging.getLogger(__name__)


class Deployment(Observer):
    service: Service  # from `open_service` on

    def __init__(self, plan: LaunchPlan, tracker: RequestTracker, number: int = 0) -> None:
        """`number` names these weights in every frontend process of the server."""
        self.plan, self.number = plan, number
        self.name = plan.settings.model_names[0]
        self.controller = Controller(plan)
        self.dispatcher = self.controller.dispatcher
        self.dispatcher.observers.append(self)
        self.dispatcher.starting = self._starting_roles
        self.replicas: list[FrontendAddress] = []  # the frontends that this process has started
        self.failed = asyncio.Event()  # no worker is left, and none can be started
        self.until_closed = contextlib.AsyncExitStack()  # unwound once the workers have ended
        self.takes_requests = True  # in a primary it does not, and so needs no media processor
        self._tracker = tracker
        self._is_open = False
        self._autoscaler: asyncio.Task[None] | None = None
        self._closing: asyncio.Task[None] | None = None

    async def start(self) -> None:
        """Starts the workers, and does not wait for them."""
        start_discovery(self.controller)
        await self.controller.start()

    async def open_service(self) -> None:
        """Reads the tokeniser and template, which can be done while the workers load."""
        plan = self.plan
        with plan.naming_source():
            model = await in_thread(lambda: read_model(plan))
            intake = _open_intake(plan, model.tokenizer) if self.takes_requests else None
            if intake:
                self.until_closed.push_async_callback(intake.close)
        self.service = Service(
            model, self.dispatcher, self._tracker, intake, media_advice=_media_advice(plan)
        )
        self.until_closed.callback(self.service.close)
        self.until_closed.callback(self.service.adapters.clear)  # they are large
        self.until_closed.callback(self._tracker.metrics.forget, self.dispatcher)
        self._is_open = True
        self._update_max_length()

    async def open_media(self) -> None:
        """Returns when the media processor is ready, if there is one."""
        if self._is_open and (intake := self.service.intake):
            with self.plan.naming_source():
                ready = await intake.start()
                self.service.open_media(with_media(self.service.model, self.plan, ready))

    async def come_up(self, waiting: Callable[[str], None] = lambda _: None) -> None:
        """Returns when the media processor and every worker are ready. See `Controller.come_up`."""
        await self.open_media()
        await self.controller.come_up(waiting)

    async def wait_for_own_workers(self) -> None:
        """Like `come_up`, but waits for no worker to join from elsewhere."""
        controller, failures = self.controller, self.controller.supervisor.failures
        await until(lambda: failures or not controller.starting_roles())
        if failures:
            raise failures[-1]
        controller.came_up = True

    async def close(self) -> None:
        """Any number of tasks may call this. Cancelling one does not interrupt the closing."""
        self._closing = self._closing or asyncio.create_task(self._close())
        await asyncio.shield(self._closing)

    def unready(self) -> str | None:
        controller = self.controller
        if controller.pools.closing:
            return SHUTTING_DOWN
        if controller.came_up and controller.serves:
            return None
        awaited = controller.awaited()
        return (
            f"waiting for workers to join: {awaited}" if awaited else "workers are still starting"
        )

    @property
    def worker_ids(self) -> set[str]:
        """Of the workers that have joined, and of our own that are starting."""
        own = {child.spec.id for child in self.controller.supervisor.children}
        return own | self.dispatcher.router.workers.keys()

    @property
    def staying_workers(self) -> set[str]:
        """The ids of the ready workers that are not draining."""
        return {name for name, each in self.dispatcher.router.workers.items() if not each.draining}

    @property
    def shapes(self) -> list[WorkerShape]:
        """The pools of our own workers, as they are now."""
        specs = [child.spec for child in self.controller.supervisor.children if not child.retired]
        return [WorkerShape(spec.role, spec.ranks) for spec in specs]

    def introduce_replicas(self, replicas: list[FrontendAddress]) -> None:
        self.replicas = replicas
        self.controller.introduce("replicas", replicas)

    def start_autoscaling(self) -> None:
        self._autoscaler = self._autoscaler or start_autoscaler(self.controller)

    def stop_autoscaling(self) -> None:
        if self._autoscaler:
            self._autoscaler.cancel()
        self._autoscaler = None

    async def stop_workers(self) -> None:
        """Frees the workers' memory, and keeps all that `restart_workers` needs."""
        supervisor = self.controller.supervisor
        supervisor.failures.clear()  # or empty pools would look like the last worker's failure
        self.controller.pools.retire_all()
        await until(lambda: not supervisor.children)

    async def restart_workers(self, sizes: Mapping[Role, int]) -> None:
        await self.controller.scale(sizes)
        await self.wait_for_own_workers()

    def joined(self, worker: str) -> None:
        self._update_max_length()

    def left(self, worker: str) -> None:
        self._update_max_length()

    async def _close(self) -> None:
        async with self.until_closed:
            await self.controller.close()

    def _starting_roles(self) -> list[Role]:
        """Until the first workers are ready, a worker of any role may be about to join."""
        return self.controller.starting_roles() if self.controller.came_up else ["both"]

    def _update_max_length(self) -> None:
        """Limits the context to what the workers can hold, which may differ from config.json."""
        lengths = self.plan.engine.length_limits(self.dispatcher.router)
        if self._is_open and lengths:
            length = min(*lengths, self.plan.settings.max_model_len or lengths[0])
            if length != self.service.model.max_length:
                log.info("the context is %d tokens, which is what the workers can hold", length)
                self.service.model = dataclasses.replace(self.service.model, max_length=length)


def _open_intake(plan: LaunchPlan, tokenizer: Tokenizer) -> Intake | None:
    if not plan.config.media_depth or (plan.engine.decodes_media and plan.engine.encoder_refusal):
        return None
    from baton.server import media

    if plan.engine.decodes_media:
        return media.open_intake(plan.settings, plan.folder, optional_tower(plan.config))
    return media.open_file_intake(plan.settings, plan.folder, tokenizer)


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

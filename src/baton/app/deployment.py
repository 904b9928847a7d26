"""Wires a model, its workers and the router together."""

import logging
import secrets
import socket
import sys

from msgspec.structs import asdict

from baton.api.admission import ServedModel
from baton.api.service import Service
from baton.app.defaults import choose_defaults
from baton.app.kv_events import KvEvents
from baton.app.settings import LauncherName, Settings
from baton.app.sizing import kv_pages
from baton.backends.native.backend import check_shapes, choose_isa
from baton.backends.native.packing import WEIGHT_BYTES
from baton.cluster import host
from baton.cluster.board import Board
from baton.cluster.launcher import Launcher
from baton.cluster.placement import lend, place
from baton.cluster.processes import ProcessLauncher
from baton.cluster.supervisor import Supervisor
from baton.cluster.threads import ThreadLauncher
from baton.models.checkpoint import Safetensors
from baton.models.config import parameter_count, read_config
from baton.models.folder import find_folder
from baton.models.pooling import read_pooling
from baton.protocol.errors import SetupError
from baton.protocol.model import PAGE_TOKENS, ModelConfig
from baton.protocol.workers import Limits, Load, WorkerSpec, WorkerStatus
from baton.router.choice import Policy
from baton.router.dispatcher import Dispatcher
from baton.text.dialect import Dialect
from baton.text.template import ChatTemplate
from baton.text.tokenizer import Tokenizer

log = logging.getLogger(__name__)

# -P keeps the working directory, where any file might shadow a module, off the child's path.
_WORKER_COMMAND = [sys.executable, "-P", "-m", "baton.app.child"]


class Blueprint:
    """All that is decided and checked before a worker starts."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.isa = choose_isa()
        topology = host.read_topology(_cpus(settings))
        self.placements = place(topology, len(settings.roles))
        self._nodes = len({placement.node for placement in self.placements})
        self.folder = find_folder(settings.model, settings.revision, check=self._check)
        self.config = read_config(self.folder)
        self.defaults = choose_defaults(settings, self.folder)
        check_shapes(self.config)

        self.max_length = settings.max_model_len or self.config.max_positions
        if self.max_length > self.config.max_positions:
            raise SetupError(
                f"--max-model-len is {self.max_length}, "
                f"but the model has {self.config.max_positions} positions"
            )
        if self._nodes < len(topology.nodes):
            log.info("a worker uses one NUMA node; start %d to use all", len(topology.nodes))
        pages = self._pages(self.config, Safetensors(self.folder).parameters)
        self.limits = Limits(
            pages, settings.step_tokens, settings.max_num_seqs, _seconds(settings.gap_target)
        )
        if pages * PAGE_TOKENS < self.max_length:
            self.max_length = pages * PAGE_TOKENS
            log.warning("the KV pool limits the context to %d tokens", self.max_length)

    def _check(self, config: ModelConfig) -> None:
        """Refuses a model that could not be served here, before its weights are downloaded."""
        check_shapes(config)
        self._pages(config, parameter_count(config))

    def _pages(self, config: ModelConfig, parameters: int) -> int:
        weight_bytes = int(self._nodes * WEIGHT_BYTES[self.settings.quantization] * parameters)
        return kv_pages(self.settings, config, weight_bytes, host.free_memory())


def _seconds(milliseconds: float | None) -> float | None:
    return None if milliseconds is None else milliseconds / 1000


def _launcher(name: LauncherName) -> Launcher:
    if name == "process":
        return ProcessLauncher(_WORKER_COMMAND)
    from baton.worker.worker import Worker  # a frontend of processes never needs the engine

    return ThreadLauncher(Worker)


def _cpus(settings: Settings) -> set[int]:
    allowed = host.allowed_cpus()
    if settings.cpus is None:
        return allowed
    try:
        cpus = host.parse_cpus(settings.cpus)
    except ValueError as error:
        raise SetupError(f"--cpus takes a list such as 0-3,8, not {settings.cpus!r}") from error
    if outside := cpus - allowed:
        raise SetupError(f"--cpus names CPU {min(outside)}, which this process may not use")
    return cpus


class Deployment:
    def __init__(self, blueprint: Blueprint) -> None:
        self._blueprint = blueprint
        self._token = secrets.token_hex(16)
        settings = blueprint.settings
        policy = Policy(
            split=settings.split,
            router=settings.router,
            ttft_target=_seconds(settings.ttft_target),
            max_queued=settings.max_num_queued_reqs,
            max_queued_tokens=settings.max_num_queued_tokens,
            max_queue_seconds=settings.max_queue_seconds,
        )
        self._kv_events = (
            KvEvents(settings.kv_events, settings.kv_events_replay, settings.kv_events_topic)
            if settings.kv_events
            else None
        )
        self.dispatcher = Dispatcher(self._token, policy)
        if self._kv_events:
            self.dispatcher.observers.append(self._kv_events)
        self._board = Board(host.allowed_cpus())
        self._members = self.dispatcher.members
        self._supervisor = Supervisor(_launcher(settings.launcher), self._members)
        self._came_up = False

    async def start(self) -> None:
        blueprint, settings = self._blueprint, self._blueprint.settings
        placements = lend(blueprint.placements, self._board.path if settings.lend_cores else None)
        for role, placement in zip(settings.roles, placements, strict=True):
            spec = WorkerSpec(
                id="",
                role=role,
                folder=str(blueprint.folder),
                cache_dir=str(settings.cache_dir),
                frontends=(self._members.address,),
                token=self._token,
                transfer=settings.transfer,
                limits=blueprint.limits,
                placement=placement,
                quantization=settings.quantization,
                log_format=settings.log_format,
                log_requests=settings.log_requests,
            )
            await self._supervisor.start(spec)

    def open_service(self) -> Service:
        """Reads the tokeniser, which is best done while the workers are loading."""
        blueprint, settings = self._blueprint, self._blueprint.settings
        tokenizer = Tokenizer(blueprint.folder)
        template = ChatTemplate(blueprint.folder, tokenizer, settings.chat_template)
        model = ServedModel(
            names=settings.served_model_name or (settings.model,),
            tokenizer=tokenizer,
            dialect=Dialect(
                tokenizer, template, settings.tool_call_parser, settings.reasoning_parser
            ),
            defaults=blueprint.defaults,
            pooling=read_pooling(blueprint.folder),
            vocab=blueprint.config.vocab,
            hidden=blueprint.config.hidden,
            max_length=blueprint.max_length,
            generates=blueprint.config.generates,
            template_kwargs=settings.default_chat_template_kwargs,
        )
        return Service(
            model,
            self.dispatcher,
            log_requests=settings.log_requests,
            log_prompts=settings.enable_log_requests,
        )

    async def close(self) -> None:
        self.dispatcher.close()
        await self._supervisor.close()
        self._board.close()
        if self._kv_events:
            self._kv_events.close()

    @property
    def ready(self) -> bool:
        return self._came_up and bool(self._members.ready)

    async def come_up(self) -> None:
        """Returns when every worker is ready, and raises if one cannot be."""
        while len(self._members.ready) < len(self._blueprint.placements):
            if self._supervisor.failures:
                raise self._supervisor.failures[-1]
            await self._next_change()
        self._came_up = True

    async def watch(self) -> None:
        """Raises when no worker is left and none is starting."""
        while len(self._supervisor.failures) < len(self._blueprint.placements):
            await self._next_change()
        raise self._supervisor.failures[-1]

    async def workers(self) -> list[WorkerStatus]:
        loads = await self._members.loads()
        return [
            WorkerStatus(
                id=worker,
                role=child.spec.role,
                state="ready" if worker in loads else "starting",
                pid=child.handle.pid,
                host=socket.gethostname(),
                backend="native",
                isa=self._blueprint.isa,
                cpus=child.spec.placement.cpus,
                threads=child.spec.placement.threads,
                **asdict(loads.get(worker, Load())),
            )
            for worker, child in self._supervisor.children.items()
        ]

    async def _next_change(self) -> None:
        await self._members.changed.wait()
        self._members.changed.clear()

"""A worker process: a control loop, a step thread (steps.py), and threads that pull and encode.

They share one engine. One lock guards it and the outgoing sockets. The lock is never held while the
back end computes or a transfer copies, so a worker answers at once in the middle of a long step.
"""

import os
import secrets
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

from msgspec.structs import replace

from baton.cluster.host import topology as host
from baton.cluster.host.cores import CoreMark
from baton.engine.adapters import LoadAdapter
from baton.engine.cache.pulls import Abandon, Fetch
from baton.engine.cache.tier_actions import ClearTier, TierRead, TierWrite
from baton.engine.costs import guess_costs
from baton.engine.engine import Engine
from baton.engine.grammar import ComputeDraftMasks, ComputeMask, DropGrammar
from baton.engine.media.cache import Encoding
from baton.engine.media.inputs import AbandonEmbeddings, EmbeddingFetch
from baton.engine.scheduler import Work
from baton.models.pooling_head import read_head
from baton.protocol.lease import Extent, Selection
from baton.protocol.messages import (
    AdminRequest,
    AdminResult,
    AskCache,
    AskLoad,
    ClearCache,
    ClearMedia,
    Count,
    Heartbeat,
    LendCores,
    LoadReport,
    SetPlacement,
    Status,
    ToWorker,
)
from baton.protocol.sequence import LegId
from baton.protocol.workers import Ability, Role, WorkerInfo, WorkerSpec
from baton.transfer.arena import Arena
from baton.transfer.holder import Holder
from baton.transfer.selection import Transports
from baton.transfer.threads import ThreadGroup
from baton.worker.adapters import AdapterLoader
from baton.worker.drafting.drafter import ModelDrafter
from baton.worker.drafting.head import HeadDrafter
from baton.worker.encoder import Encoder
from baton.worker.frontends import Peer
from baton.worker.grammar import Masks
from baton.worker.load import (
    bytes_per_weight,
    check_can_start,
    load,
    loads_tower_at_start,
    tower_loader,
    weights_folder,
)
from baton.worker.session import News, SessionMessage, Sessions
from baton.worker.steps import StepLoop
from baton.worker.tiers import Tiers, tier_names
from baton.worker.transfers import Transfers

_TICK_MILLISECONDS = 500
_STOP_SECONDS = 0.1
_PROGRESS_SECONDS = 0.02


class Worker:
    def __init__(self, spec: WorkerSpec, pin: Callable[[tuple[int, ...]], None] = host.pin) -> None:
        """Loads the model. The step thread calls `pin` if it is given other cores."""
        self._spec = spec
        self._pin = pin
        self._host = socket.gethostname()
        self.placement = spec.placement  # the latest that was set
        shared = spec.transfer in (None, "shm") and sys.platform == "linux"
        load_tower = tower_loader(spec)
        self._loaded = loaded = load(spec, shared=shared)
        self.backend = loaded.backend
        fingerprint, config = loaded.fingerprint, loaded.fingerprint.config
        self._limits = replace(spec.limits, pages=loaded.pages)
        gpus = spec.ranks if loaded.isa == "cuda" else 0
        costs = guess_costs(config, spec.placement.threads, gpus, bytes_per_weight(spec, config))
        self.engine = Engine(fingerprint, self._limits, costs, tier_names(spec, loaded))
        self._drafter: ModelDrafter | None = None
        if draft := loaded.draft:
            kind = HeadDrafter if draft.is_head else ModelDrafter
            self._drafter = kind(draft, spec, on_gpu=gpus > 0)
        self._lock = threading.RLock()
        self._work = threading.Condition(self._lock)  # a step may have something to do
        self._pages = threading.Condition(self._lock)  # a lease may have changed
        self._sessions = Sessions(spec, self)
        self._frontends = self._sessions.frontends
        self._stores = {fingerprint.digest(): loaded.store}
        self._encoder: Encoder | None = None
        self._mark: CoreMark | None = None  # an encode worker marks its own cores as busy
        if blocks := spec.limits.embedding_blocks:
            arena = Arena(blocks, config.embedding_block_bytes, shared=shared)
            self._stores[fingerprint.media_digest()] = arena
            self._encoder = Encoder(
                load_tower, arena, spec.placement, self._lock, self._changing, self._start_thread
            )
            if loads_tower_at_start(spec, config):
                self._encoder.load()
        self._masks = Masks(spec.folder, self._changing, self._start_thread)
        folder = weights_folder(spec)
        self._adapters = AdapterLoader(config, folder, self._changing, self._start_thread)
        self._steps: StepLoop | None = None
        if self.backend:
            self._steps = StepLoop(
                self,
                self.backend,
                self._work,
                pin,
                masks=self._masks,
                adapters=self._adapters,
                drafter=self._drafter,
                head=read_head(folder),
            )
        self._tiers = Tiers(spec, loaded, self._changing, self._guard)
        self._threads = ThreadGroup()
        self._status: Status | None = None  # as last sent
        self.is_stopping = False
        self._failure: BaseException | None = None
        self._transports = Transports(
            spec.transfer,
            self._stores,
            token=spec.token,
            incarnation=secrets.token_hex(8),
            bind_host=spec.bind_host,
            data_ports=spec.data_ports,
        )
        self._transfers = Transfers(
            loaded.store, fingerprint, self._transports, self._changing, self._start_thread
        )
        self._holder = Holder(self._transports, self, spec.advertise_host, self._guard)

    @property
    def role(self) -> Role:
        return self._sessions.role

    def run(self) -> None:
        """Serves until `stop`. A failure on any of its threads is raised here."""
        for address in self._spec.frontends:
            self._frontends.dial(address, time.monotonic())
        if self._steps:
            self._start_thread("baton-step", self._steps.run)
        self._tiers.run()
        try:
            self._control_loop()
        finally:
            with self._lock:
                self.stop()
                self.engine.save_sequences()
                self.act()
                self._frontends.close()
                self._transfers.close()
                if self._encoder:
                    self._encoder.close()
                self._masks.close()
            self._tiers.close()
            self._holder.close()
            self._transports.close()
            for store in self._stores.values():
                store.close()
        if self._failure:
            raise self._failure

    def stop(self) -> None:
        self.is_stopping = True
        if self._lock.acquire(timeout=_STOP_SECONDS):  # a stuck thread may have it
            self._work.notify()
            self._pages.notify_all()
            self._lock.release()

    def leave(self) -> None:
        self._sessions.leave()

    def drop_frontend(self, frontend: str, now: float) -> None:
        self.engine.drop_frontend(frontend, now)

    def forget_frontend(self, frontend: str, now: float) -> None:
        self.engine.forget_frontend(frontend, now)

    def join(self) -> None:
        """After `run`, waits for a step or copy in progress. Only a thread worker needs this."""
        self._threads.join()
        self._holder.join()
        # These refer back to the worker, whose memory would then wait for a collection.
        del (
            self._holder,
            self._masks,
            self._adapters,
            self._steps,
            self._transfers,
            self._tiers,
            self._encoder,
            self._frontends,
            self._sessions,
        )

    def wait_for_blocks(
        self, lease: LegId, selection: Selection | None, first: int, timeout: float
    ) -> Extent | None:
        def read() -> Extent | None:
            return self.engine.read_lease(lease, selection, first, time.monotonic())

        def has_news() -> bool:
            extent = read()
            return self.is_stopping or extent is None or bool(extent.blocks) or extent.final

        with self._lock:
            self._pages.wait_for(has_news, timeout)
            return None if self.is_stopping else read()

    def has_lease(self, lease: LegId) -> bool:
        with self._lock:
            # Once the arena is closed, its descriptor may have come to name another file.
            return not self.is_stopping and self.engine.has_lease(lease)

    def check_replaceable(self) -> None:
        check_can_start(self._spec)

    def describe(self) -> WorkerInfo:
        computing: list[Ability] = ["share"]
        if self._loaded.fingerprint.config.causal:
            computing += ["reserve", "stream_pages", "recall", "adapters"]
        if self._tiers.has_disk:
            computing.append("disk")
        abilities = computing if self.backend else []
        return WorkerInfo(
            id=self._spec.id,
            role=self.role,
            pid=os.getpid(),
            host=self._host,
            backend=self._spec.backend,
            arithmetic=(self.backend or self._loaded).arithmetic,
            abilities=frozenset([*abilities, "encode"] if self._encoder else abilities),
            fingerprint=(self.backend or self._loaded).fingerprint,
            limits=self._limits,
            endpoint=self._holder.endpoint,
            costs=self.engine.costs,
            isa=self._loaded.isa,
            cpus=self.placement.cpus,
            ranks=self._spec.ranks,
            devices=self.placement.devices,
            model=self._spec.model,
        )

    def _current_status(self) -> Status:
        placement, status = self.placement, self.engine.status()
        return replace(
            status,
            load=self._tiers.with_sizes(status.load),
            progress=self._progress(),
            threads=placement.threads,
            neighbourhood=placement.board and f"{self._host}:{placement.board}:{placement.node}",
            num_attached=self._frontends.num_attached,
        )

    def _status_for(self, peer: Peer, status: Status) -> Status:
        streams, tokens = self.engine.others(peer.name or "")
        num_attached = 0 if peer.attached else status.num_attached
        return replace(
            status, num_attached=num_attached, others_streams=streams, others_tokens=tokens
        )

    def _progress(self) -> int | None:
        if self._steps:
            return self._steps.progress()
        # A tower's layer may take seconds, so an encode worker reports its CPU time instead.
        is_busy = self._encoder and self._encoder.is_busy
        return int(time.process_time() / _PROGRESS_SECONDS) if is_busy else None

    def _mark_cores(self) -> None:
        """Keeps other workers off an encode worker's cores for as long as it is busy."""
        if self._mark and self._mark.placement != self.placement:
            self._mark.set(False)
            self._mark = None
        if self._mark is None:
            self._pin(self.placement.cpus)
            self._mark = CoreMark(self.placement)
        self._mark.set(self._encoder is not None and self._encoder.is_busy)

    def send_status(self) -> None:
        if (status := self._current_status()) != self._status and not self.is_stopping:
            self._status = status
            for peer in self._frontends.welcomed.values():
                peer.client.send([self._status_for(peer, status)])

    def _control_loop(self) -> None:
        frontends = self._frontends
        while not self.is_stopping:
            readable, now = frontends.poll(_TICK_MILLISECONDS), time.monotonic()
            with self._lock:
                has_work = self.engine.has_sequences  # if not, heartbeats let the step thread sleep
                for peer in readable:
                    for message in frontends.receive(peer, now):
                        has_work |= not isinstance(message, Heartbeat | Count)
                        self._handle(peer, message, now)
                self._sessions.tick(now)
                self.engine.expire(now)
                self._tiers.tick(now)
                self.act()
                if has_work:
                    self._work.notify()
                if not self.backend:
                    self._mark_cores()
                    self.send_status()

    def _handle(self, peer: Peer, message: ToWorker, now: float) -> None:
        if isinstance(message, SessionMessage):
            self._sessions.handle(peer, message, now)
            return
        match message:
            case AskLoad():
                self.act()
                load = self._tiers.with_sizes(self.engine.load())
                peer.client.send([LoadReport(message.number, load)])
            case Heartbeat():
                self.act()
                self._sessions.answer_heartbeat(
                    peer, self._status_for(peer, self._current_status())
                )
            case AskCache() | ClearCache() | ClearMedia() | Count() | LendCores():
                self.engine.direct(message, now)
                if self._drafter and isinstance(message, ClearCache):
                    self._drafter.forget()
            case SetPlacement():
                self.placement = message.placement
                if self._encoder:
                    self._encoder.arrange(message.placement)
            case AdminRequest(name="reset_prefix_cache") if self._tiers.has_disk:
                self.act()
                self._tiers.after_clearing(partial(self._confirm_reset, peer, message), now)
            case AdminRequest():
                peer.client.send([AdminResult(message.number, 409, "it is not a vLLM worker")])
            case _:
                self._sessions.request_log.received(message)
                self.engine.handle(message, now)

    def _confirm_reset(self, peer: Peer, request: AdminRequest, problem: str) -> None:
        if not self.is_stopping and peer in self._frontends.welcomed.values():
            peer.client.send([AdminResult(request.number, 503 if problem else 200, problem)])

    @contextmanager
    def _changing(self) -> Iterator[Engine]:
        with self._lock:
            yield self.engine
            self.act()
            self._work.notify()

    def act(self) -> None:
        """Carries out the engine's actions. The caller holds the lock."""
        if self.is_stopping:
            for action in self.engine.take_actions():
                if isinstance(action, TierWrite):  # for the worker that comes after this one
                    self._tiers.start(action)
            return
        news: list[News] = []
        for action in self.engine.take_actions():
            if isinstance(action, News):
                news.append(action)
            else:
                self._start(action)
        self._sessions.send(news)
        self._pages.notify_all()

    def _start(self, work: Work) -> None:
        match work:
            case Fetch():
                self._transfers.fetch(work)
            case Abandon():
                self._transfers.abandon(work.fetch)
            case TierRead() | TierWrite() | ClearTier():
                self._tiers.start(work)
            case EmbeddingFetch():
                self._transfers.fetch_embeddings(work)
            case AbandonEmbeddings():
                self._transfers.abandon(work.fetch)
            case ComputeMask():
                # Guesses must leave the grammar process time for the step's masks.
                has_rows = self.engine.has_rows_for_drafts
                self._masks.ask(work.seq, self.engine.costs.step / 2 if has_rows else 0)
            case ComputeDraftMasks():
                self._masks.ask_for_drafts(work.seq, work.drafts)
            case DropGrammar():
                self._masks.forget(work.seq)
            case LoadAdapter():
                self._adapters.begin(work)
            case Encoding():
                assert self._encoder
                self._encoder.begin(work)

    @contextmanager
    def _guard(self) -> Iterator[None]:
        """An exception on any of the worker's threads ends the worker."""
        try:
            yield
        except BaseException as error:
            self._failure = self._failure or error
            self.stop()

    def _start_thread(self, name: str, work: Callable[..., None], *arguments: object) -> None:
        def guarded() -> None:
            with self._guard():
                work(*arguments)

        self._threads.start(name, guarded)

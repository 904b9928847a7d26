"""A worker: a control loop, a step thread and transfer threads around one engine.

One lock guards the engine and the outgoing sockets. It is never held while the back end computes
or a transfer copies, so a worker answers at once in the middle of a long step.
"""

import itertools
import logging
import os
import secrets
import socket
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import zmq
from msgspec.structs import replace

from baton.cluster import host
from baton.cluster.control import Link
from baton.engine.engine import Engine
from baton.engine.grammar import Constrain, Unconstrain
from baton.engine.meter import guess_costs
from baton.engine.pulls import Abandon, Fetch
from baton.engine.scheduler import Plan
from baton.models.config import read_config
from baton.models.loading import load_model
from baton.protocol.errors import SetupError
from baton.protocol.lease import Extent
from baton.protocol.messages import (
    HEARTBEAT_SECONDS,
    AskCache,
    AskLoad,
    CacheEvents,
    ClearCache,
    Count,
    Counted,
    Dismissed,
    Heartbeat,
    Hello,
    Leaving,
    LoadReport,
    Place,
    Ready,
    Rejected,
    Status,
    ToFrontend,
    ToWorker,
    Welcome,
)
from baton.protocol.sequence import LegId
from baton.protocol.workers import WorkerInfo, WorkerSpec
from baton.transfer.arena import Arena
from baton.transfer.holder import Holder
from baton.transfer.taker import Taker
from baton.transfer.wire import Denial, TransferError
from baton.worker.journal import Journal
from baton.worker.masks import Masks

log = logging.getLogger(__name__)

# A frontend that has been silent for this long loses its legs and leases.
FRONTEND_SILENCE_SECONDS = 10 * HEARTBEAT_SECONDS
_TICK_MILLISECONDS = 500
# How often a busy worker sends its status.
_STATUS_SECONDS = 0.1
# How long a step waits, once it has its logits, for the masks of grammars that are usually quick.
_MASK_SECONDS = 0.005


class Worker:
    def __init__(self, spec: WorkerSpec, pin: Callable[[tuple[int, ...]], None] = host.pin) -> None:
        """Loads the model. The step thread calls `pin` if it is given other cores."""
        self._spec = spec
        self._pin = pin
        self._placement = spec.placement  # as last ordered
        folder = Path(spec.folder)
        config = read_config(folder)
        self.arena = Arena(spec.limits.pages, config.page_bytes, shared=spec.transfer == "shm")
        self.backend = load_model(
            folder,
            config,
            pages=self.arena.memory,
            placement=spec.placement,
            cache_dir=Path(spec.cache_dir),
            quantization=spec.quantization,
        )
        costs = guess_costs(config, spec.placement.threads)
        self.engine = Engine(self.backend.fingerprint, spec.limits, costs)
        self._fingerprint = self.backend.fingerprint.digest()
        self._lock = threading.RLock()
        self._work = threading.Condition(self._lock)  # a step may have something to do
        self._pages = threading.Condition(self._lock)  # a lease may have changed
        self._frontends: dict[str, Link] = {}
        self._takers: dict[Fetch, Taker] = {}
        self._masks = Masks(spec.folder, self._changing, self._start_thread)
        self._journal = Journal(spec)
        self._threads: set[threading.Thread] = set()
        self._status: Status | None = None  # as last told
        self._step: int | None = None  # the number of the one under way
        self._leaving = False
        self._stopping = False
        self._failure: BaseException | None = None
        self._holder = Holder(
            spec.transfer,
            self.arena,
            self,
            token=spec.token,
            incarnation=secrets.token_hex(8),
            fingerprint=self._fingerprint,
        )

    def run(self) -> None:
        """Serves until `stop`. A failure on any of its threads is raised here."""
        hello = Hello(self._spec.token, self._describe())
        links = [Link(address, hello) for address in self._spec.frontends]
        self._start_thread("baton-step", self._step_loop)
        try:
            self._control_loop(links)
        finally:
            with self._lock:
                self.stop()
                self._frontends.clear()
                for link in links:
                    link.close()
                for taker in self._takers.values():
                    taker.abandon()
                self._masks.close()
            self._holder.close()
            self.arena.close()
        if self._failure:
            raise self._failure

    def stop(self) -> None:
        self._stopping = True
        if self._lock.acquire(timeout=_TICK_MILLISECONDS / 5000):  # a stuck thread may have it
            self._work.notify()
            self._pages.notify_all()
            self._lock.release()

    def leave(self) -> None:
        """Asks to be drained, and stops when it has been. A signal handler may call this."""
        self._leaving = True

    def join(self) -> None:
        """After `run`, waits for a step or a copy that is under way. A process need not."""
        for thread in self._threads.copy():
            thread.join()
        # These refer back to the worker, whose memory would then wait for a collection.
        del self._holder, self._masks

    def wait_for_blocks(self, lease: LegId, first: int, timeout: float) -> Extent | None:
        def has_news() -> bool:
            extent = self.engine.read_lease(lease, first, time.monotonic())
            return self._stopping or extent is None or bool(extent.blocks) or extent.final

        with self._lock:
            self._pages.wait_for(has_news, timeout)
            return (
                None if self._stopping else self.engine.read_lease(lease, first, time.monotonic())
            )

    def has_lease(self, lease: LegId) -> bool:
        with self._lock:
            # Once the arena is closed, its descriptor may have come to name another file.
            return not self._stopping and self.engine.has_lease(lease)

    def _describe(self) -> WorkerInfo:
        return WorkerInfo(
            id=self._spec.id,
            role=self._spec.role,
            pid=os.getpid(),
            host=socket.gethostname(),
            backend=self.backend.name,
            arithmetic=self.backend.arithmetic,
            abilities=frozenset(["reserve", "stream_pages"]),
            fingerprint=self.backend.fingerprint,
            limits=self._spec.limits,
            endpoint=self._holder.endpoint,
            costs=self.engine.costs,
        )

    def _step_loop(self) -> None:
        told, placed, steps = 0.0, self._spec.placement, itertools.count()
        while not self._stopping:
            if placed != self._placement:
                placed = self._placement
                self._pin(placed.cpus)
                self.backend.arrange(placed)
            with self._lock:
                plan = self.engine.plan()
                self._act()
                if (start := time.monotonic()) - told > _STATUS_SECONDS or not plan:
                    told = start
                    self._tell_status()
                if not plan:
                    self.backend.rest()
                    self._work.wait(_TICK_MILLISECONDS / 1000)
                    continue
                self._step = next(steps)
            outcomes = self.backend.run(list(plan.values()), partial(self._ready_masks, plan))
            with self._lock:
                now, self._step = time.monotonic(), None
                self.engine.timed(plan, now - start, self.backend.own_share())
                self.engine.record(plan, outcomes, now)
                self._act()

    def _current_status(self) -> Status:
        placement = self._placement
        return replace(
            self.engine.status(),
            progress=None if self._step is None else self._step + self.backend.progress(),
            threads=placement.threads,
            neighbourhood=placement.board and f"{placement.board}:{placement.node}",
        )

    def _tell_status(self) -> None:
        if (status := self._current_status()) != self._status and not self._stopping:
            self._status = status
            for link in self._frontends.values():
                link.send([status])

    def _ready_masks(self, plan: Plan) -> dict[int, bytes]:
        slots = {n: s for n, (s, c) in enumerate(plan.items()) if s.sampling.grammar and c.draw}
        if not slots:
            return {}
        with self._lock:
            due = self._masks.is_due
            self._work.wait_for(lambda: not any(map(due, slots.values())), _MASK_SECONDS)
            return {number: slot.mask for number, slot in slots.items() if slot.mask}

    def _control_loop(self, links: Sequence[Link]) -> None:
        poller = zmq.Poller()
        for link in links:
            poller.register(link.inbox, zmq.POLLIN)
        heard: dict[Link, float] = {}
        while not self._stopping:
            readable = dict(poller.poll(_TICK_MILLISECONDS))
            now = time.monotonic()
            with self._changing() as engine:
                for link in links:
                    if link.inbox in readable:
                        heard[link] = now
                        for message in link.receive():
                            self._handle(link, message, now)
                for frontend, link in self._frontends.items():
                    if now - heard[link] > FRONTEND_SILENCE_SECONDS:
                        engine.drop_frontend(frontend, now)
                        self._journal.drop_frontend(frontend)
                if self._leaving and not self._frontends:
                    self.stop()
                engine.expire(now)

    def _handle(self, link: Link, message: ToWorker, now: float) -> None:
        match message:
            case Welcome():
                self._frontends[message.frontend] = link
                link.send([Ready()])
            case Rejected():
                raise SetupError(f"the frontend refused it: {message.reason}")
            case AskLoad():
                self._act()
                link.send([LoadReport(message.number, self.engine.load())])
            case Heartbeat():
                self._act()
                link.send([self._current_status(), *[Leaving()] * self._leaving])
            case AskCache() | ClearCache() | Count():
                self.engine.direct(message, now)
            case Place():
                self._placement = message.placement
            case Dismissed():
                self._part_with(link, now)
            case _:
                self._journal.heard(message)
                self.engine.handle(message, now)

    def _part_with(self, link: Link, now: float) -> None:
        for frontend in [name for name, other in self._frontends.items() if other is link]:
            del self._frontends[frontend]
            self.engine.drop_frontend(frontend, now)
            self._journal.drop_frontend(frontend)
        if not self._frontends:
            self.stop()

    def _fetch(self, fetch: Fetch, taker: Taker) -> None:
        try:
            for tokens in taker.pull(fetch.first, fetch.pages):
                with self._lock:
                    self.engine.fetched(fetch, tokens, taker.seconds)
        except TransferError as error:
            if fetch in self._takers and not self._stopping:
                # A lease ends in the ordinary way when a sequence's first token is its last.
                level = logging.DEBUG if isinstance(error, Denial) else logging.INFO
                log.log(level, "a pull stopped, and what it lacks will be recomputed: %s", error)
        with self._changing() as engine:
            self._takers.pop(fetch, None)
            engine.fetch_ended(fetch)

    @contextmanager
    def _changing(self) -> Iterator[Engine]:
        with self._lock:
            yield self.engine
            self._act()
            self._work.notify()

    def _act(self) -> None:
        """Does what the engine has asked for. The lock is held."""
        if self._stopping:
            return
        reports: dict[str, list[ToFrontend]] = {}
        for action in self.engine.take_actions():
            if isinstance(action, Fetch):
                taker = self._takers[action] = Taker(
                    action.source, self.arena, token=self._spec.token, fingerprint=self._fingerprint
                )
                self._start_thread("baton-pull", self._fetch, action, taker)
            elif isinstance(action, Abandon):
                if abandoned := self._takers.pop(action.fetch, None):
                    abandoned.abandon()
            elif isinstance(action, Constrain):
                self._masks.ask(action.slot)
            elif isinstance(action, Unconstrain):
                self._masks.forget(action.slot)
            elif isinstance(action, Counted):
                reports.setdefault(action.frontend, []).append(action)
            elif isinstance(action, CacheEvents):
                for frontend in self._frontends:
                    reports.setdefault(frontend, []).append(action)
            else:
                self._journal.said(action)
                reports.setdefault(action.leg.frontend, []).append(action)
        for frontend, batch in reports.items():
            if link := self._frontends.get(frontend):
                link.send(batch)
        self._pages.notify_all()

    def _start_thread(self, name: str, work: Callable[..., None], *arguments: object) -> None:
        def guarded() -> None:
            try:
                work(*arguments)
            except BaseException as error:
                self._failure = error
                self.stop()
            finally:
                self._threads.discard(thread)

        thread = threading.Thread(target=guarded, name=name, daemon=True)
        self._threads.add(thread)
        thread.start()

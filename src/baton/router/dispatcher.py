"""Runs the router on an event loop.

Requests and workers' messages go into the router. Its actions come out as commands to workers,
tokens for requests, and calls to observers.
"""

import asyncio
import time
from collections.abc import Callable, Iterable, Mapping

from baton.cluster.control_port import ControlPort
from baton.cluster.membership import WORKER_SECONDS, Membership
from baton.errors import SHUTTING_DOWN, RequestError
from baton.protocol import messages as m
from baton.protocol.adapters import Adapter
from baton.protocol.sequence import LegId, Sequence
from baton.protocol.workers import Ability, Role, WorkerInfo
from baton.router.handoff import Began, Drained, Ended, Fail, Publish, RoutedSequence
from baton.router.legs import Send
from baton.router.policy.choice import RoutingOptions
from baton.router.router import Router
from baton.router.worker_state import Leg, Reason, WorkerState


class Stream:
    """Buffers one request's tokens for its reader. It holds at most the whole of the answers."""

    def __init__(self, seqs: list[RoutedSequence]) -> None:
        self.seqs = seqs
        self._tokens: list[tuple[int, m.Token | None]] = []
        self._error: RequestError | None = None
        self._news = asyncio.Event()

    async def next(self) -> list[tuple[int, m.Token | None]]:
        """Waits for tokens, and returns each with its sequence's index. None marks an abort."""
        await self._news.wait()
        if not self._tokens and self._error:
            raise self._error
        tokens, self._tokens = self._tokens, []
        if not self._error:
            self._news.clear()
        return tokens

    def add(self, number: int, token: m.Token | None) -> None:
        self._tokens.append((number - self.seqs[0].number, token))
        self._news.set()

    def discard(self, error: RequestError) -> None:
        """Fails at once, and drops the tokens that have not been read."""
        self._tokens = []
        self.fail(error)

    def fail(self, error: RequestError) -> None:
        self._error = error
        self._news.set()


class Observer:
    """Hooks for metrics, logs and the controller. They run on the loop, and must not block."""

    def began(self, seq: RoutedSequence, leg: Leg) -> None: ...
    def token(self, seq: RoutedSequence, token: m.Token, now: float) -> None: ...
    def ended(self, seq: RoutedSequence, now: float) -> None: ...
    def cached(self, worker_id: str, batch: m.CacheEvents) -> None: ...
    def status(self, worker_id: str, status: m.Status) -> None: ...
    def ticketed(self, ticket: LegId) -> None: ...
    def joined(self, worker_id: str) -> None: ...
    def role_changed(self, worker_id: str, role: Role) -> None: ...
    def attach_refused(self, worker_id: str, address: str, reason: str) -> None: ...
    def leaving(self, worker_id: str, for_good: bool) -> None: ...
    def left(self, worker_id: str) -> None: ...
    def departed(self, worker: WorkerState, now: float) -> None: ...


class Dispatcher:
    def __init__(
        self,
        token: str,
        options: RoutingOptions,
        worker_timeout: float = WORKER_SECONDS,
        port: ControlPort | None = None,
    ) -> None:
        self.membership = Membership(self, token, worker_timeout, port)
        self.router = Router(self.membership.incarnation, options)
        self.observers: list[Observer] = []
        self._streams: dict[int, Stream] = {}
        self._closed = False
        self.has_disk = False  # whether its workers have a disk tier, even while none is ready
        self.starting: Callable[[], list[Role]] = list  # returns the roles of starting workers
        self._ticking = asyncio.create_task(self._tick())

    async def watch(self) -> None:
        """Raises if the deadline or heartbeat task fails, since requests could then hang."""
        tasks = [self._ticking, self.membership.heartbeats]
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        for task in done:
            task.result()

    def refuse_more(self) -> None:
        self._closed = True

    def close(self) -> None:
        self._closed = True
        self._ticking.cancel()
        self.router.fail_all(SHUTTING_DOWN, time.monotonic())
        self._act()
        self.membership.close()

    def submit(
        self,
        prompts: Iterable[Iterable[Sequence]],
        payloads: Mapping[bytes, bytes] = {},
        adapter: Adapter | None = None,
    ) -> Stream:
        """Submits one request: for each prompt, a sequence for each of its choices.

        `adapter` is the one that the sequences' scope names.

        The caller must `abort` the stream when it is done with it, however it ends.
        """
        if self._closed:
            raise RequestError(SHUTTING_DOWN, status=503)
        stream = Stream(self.router.submit(prompts, time.monotonic(), payloads, adapter))
        self._streams |= {seq.number: stream for seq in stream.seqs}
        self._act()
        return stream

    def abort(self, stream: Stream, index: int | None = None) -> None:
        """Ends one of the stream's sequences, or all, unless they have ended already."""
        # Last first, or aborting a prompt's first choice would start the choices that wait for it.
        for seq in reversed(stream.seqs) if index is None else [stream.seqs[index]]:
            if self._streams.pop(seq.number, None):
                self.router.abort(seq.number, time.monotonic())
                stream.add(seq.number, None)
        self._act()

    def move(self, seq: RoutedSequence, worker_id: str, reason: Reason) -> bool:
        moving = self.router.move(seq.number, worker_id, reason, time.monotonic())
        self._act()
        return moving

    def claim(self, ticket: LegId, worker_id: str) -> bool:
        granted = self.router.claim(ticket, worker_id, time.monotonic())
        self._act()
        return granted

    def set_pullers(self, workers: frozenset[str]) -> None:
        self.router.set_pullers(workers, time.monotonic())
        self._act()

    def drain(self, worker_id: str) -> None:
        self.membership.send(worker_id, [m.Leave()])
        self.router.drain(worker_id, time.monotonic())
        self._act()

    def set_role(self, worker_id: str, role: Role) -> None:
        self.membership.send(worker_id, [m.SetRole(role)])
        self.router.set_role(worker_id, role, time.monotonic())
        self._act()

    async def clear_caches(self) -> None:
        """Raises unless every disk tier is known to be empty, since it outlives its workers."""
        disks = self._workers_that_can("disk")
        await self._broadcast(m.ClearCache(), "reset_prefix_cache")
        await self._ask_each(disks, "reset_prefix_cache")
        if self.has_disk and not disks:
            raise RequestError("no worker is ready to empty the disk tier; try again", status=503)

    async def clear_embeddings(self) -> None:
        await self._broadcast(m.ClearMedia(), "reset_mm_cache")

    async def run_admin_action(self, name: m.AdminAction, body: bytes = b"") -> None:
        """Runs the action on every worker that takes admin actions, even if some of them fail."""
        if not (ids := self._workers_that_can("admin")):
            raise RequestError(f"no worker that can {name} is ready", status=409)
        await self._ask_each(ids, name, body)

    async def _ask_each(self, ids: list[str], name: m.AdminAction, body: bytes = b"") -> None:
        ask = self.membership.ask_admin_action
        results = await asyncio.gather(*(ask(worker_id, name, body) for worker_id in ids))
        if failed := [(w, r) for w, r in zip(ids, results, strict=True) if r.problem]:
            problems = "; ".join(f"{worker_id}: {result.problem}" for worker_id, result in failed)
            raise RequestError(f"{name} failed on {problems}", status=failed[0][1].status)

    def _workers_that_can(self, ability: Ability) -> list[str]:
        return [name for name, worker in self.router.workers.items() if worker.can(ability)]

    async def _broadcast(self, directive: m.Directive, admin_action: m.AdminAction) -> None:
        """Sends every worker the directive, or its admin action, and waits until that is done."""
        await self._ask_each(self._workers_that_can("admin"), admin_action)
        for worker_id in self.membership.ready:
            self.membership.send(worker_id, [directive])
        await self.membership.loads()  # workers answer in order; a slow one gets a second

    def joined(self, info: WorkerInfo) -> None:
        self.has_disk |= "disk" in info.abilities
        self.router.join(info, time.monotonic(), is_mixed=self.membership.allows_mixed)
        self._act()
        for observer in self.observers:
            observer.joined(info.id)

    def left(self, worker_id: str) -> None:
        worker, now = self.router.workers[worker_id], time.monotonic()
        self.router.lose(worker_id, now)
        for observer in self.observers:
            observer.departed(worker, now)
            observer.left(worker_id)
        self._act()

    def reported(self, worker_id: str, reports: list[m.Report | m.Notice]) -> None:
        now = time.monotonic()
        for report in reports:
            if isinstance(report, m.Leaving) and self._closed:
                continue  # nothing would replace the worker, which ends with this frontend anyway
            self.router.receive(worker_id, report, now)
            if not isinstance(report, m.Token):  # tokens reach the observers once they are accepted
                for observer in self.observers:
                    _notify(observer, worker_id, report)
        self._act()

    async def _tick(self) -> None:
        while True:
            await asyncio.sleep(1)
            self.router.tick(time.monotonic(), self.starting())
            self._act()

    def _act(self) -> None:
        """Carries out the router's pending actions. Each worker gets its commands in one batch."""
        commands: dict[str, list[m.Command | m.Directive]] = {}
        drained, now = [], time.monotonic()
        for action in self.router.take_actions():
            match action:
                case m.Token():
                    stream = self._streams[number := action.leg.sequence]
                    stream.add(number, action)
                    for observer in self.observers:
                        observer.token(stream.seqs[number - stream.seqs[0].number], action, now)
                case Send():
                    commands.setdefault(action.worker_id, []).append(action.command)
                case Fail():
                    self._streams[action.sequence].fail(action.error)
                case Drained():
                    drained.append(action.worker_id)
                case Publish():
                    for observer in self.observers:
                        observer.ticketed(action.ticket)
                case Began():
                    for observer in self.observers:
                        observer.began(action.seq, action.leg)
                case Ended():
                    for observer in self.observers:
                        observer.ended(action.seq, now)
        for worker_id, batch in commands.items():
            self.membership.send(worker_id, batch)
        for worker_id in drained:
            self.membership.remove(worker_id, "it has been drained")


def _notify(observer: Observer, worker_id: str, report: m.Report | m.Notice) -> None:
    if isinstance(report, m.CacheEvents):
        observer.cached(worker_id, report)
    elif isinstance(report, m.Status):
        observer.status(worker_id, report)
    elif isinstance(report, m.Leaving):
        observer.leaving(worker_id, report.for_good)
    elif isinstance(report, m.RoleChanged):
        observer.role_changed(worker_id, report.role)
    elif isinstance(report, m.AttachRefused):
        observer.attach_refused(worker_id, report.address, report.reason)

"""Runs the router on an event loop, between requests and the control channel."""

import asyncio
import time
from collections.abc import Callable, Iterable, Mapping

from baton.cluster.membership import WORKER_SECONDS, Membership
from baton.errors import SHUTTING_DOWN, RequestError
from baton.protocol.messages import (
    AdminAction,
    AttachRefused,
    CacheEvents,
    ClearCache,
    ClearMedia,
    Command,
    Directive,
    Leave,
    Leaving,
    Notice,
    Report,
    RoleChanged,
    SetRole,
    Status,
    Token,
)
from baton.protocol.sequence import LegId, Sequence
from baton.protocol.workers import Role, WorkerInfo
from baton.router.handoff import Began, Drained, Ended, Fail, Publish, RoutedSequence
from baton.router.legs import Send
from baton.router.policy.choice import RoutingOptions
from baton.router.router import Router
from baton.router.worker_state import Leg, Reason, WorkerState


class Stream:
    """A request's tokens. A reader that falls behind costs at most the answers' own length."""

    def __init__(self, seqs: list[RoutedSequence]) -> None:
        self.seqs = seqs
        self._tokens: list[tuple[int, Token | None]] = []
        self._error: RequestError | None = None
        self._news = asyncio.Event()

    async def next(self) -> list[tuple[int, Token | None]]:
        """At least one token, each with its sequence's index. None says that one was aborted."""
        await self._news.wait()
        if not self._tokens and self._error:
            raise self._error
        tokens, self._tokens = self._tokens, []
        if not self._error:
            self._news.clear()
        return tokens

    def add(self, number: int, token: Token | None) -> None:
        self._tokens.append((number - self.seqs[0].number, token))
        self._news.set()

    def discard(self, error: RequestError) -> None:
        """Fails at once, without the tokens that have not been read."""
        self._tokens = []
        self.fail(error)

    def fail(self, error: RequestError) -> None:
        self._error = error
        self._news.set()


class Observer:
    """Is told what happens, for metrics, logs and the like. It must not hold the loop up."""

    def began(self, seq: RoutedSequence, leg: Leg) -> None: ...
    def token(self, seq: RoutedSequence, token: Token, now: float) -> None: ...
    def ended(self, seq: RoutedSequence, now: float) -> None: ...
    def cached(self, worker: str, batch: CacheEvents) -> None: ...
    def status(self, worker: str, status: Status) -> None: ...
    def ticketed(self, ticket: LegId) -> None: ...
    def joined(self, worker: str) -> None: ...
    def role_changed(self, worker: str, role: Role) -> None: ...
    def attach_refused(self, worker: str, address: str, reason: str) -> None: ...
    def leaving(self, worker: str, for_good: bool) -> None: ...
    def left(self, worker: str) -> None: ...
    def departed(self, worker: WorkerState, now: float) -> None: ...


class Dispatcher:
    def __init__(
        self, token: str, policy: RoutingOptions, worker_timeout: float = WORKER_SECONDS
    ) -> None:
        self.membership = Membership(self, token, worker_timeout)
        self.router = Router(self.membership.incarnation, policy)
        self.observers: list[Observer] = []
        self._streams: dict[int, Stream] = {}
        self._closed = False
        self.starting: Callable[[], list[Role]] = list  # the roles of workers that are on their way
        self._ticking = asyncio.create_task(self._tick())

    async def watch(self) -> None:
        """Raises what ends the deadline or heartbeat task. Without them, waits would be endless."""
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
        self, prompts: Iterable[Iterable[Sequence]], payloads: Mapping[bytes, bytes] = {}
    ) -> Stream:
        """Takes each prompt's choices. The caller must `abort` the stream, however it ends."""
        if self._closed:
            raise RequestError(SHUTTING_DOWN, status=503)
        stream = Stream(self.router.submit(prompts, time.monotonic(), payloads))
        self._streams |= {seq.number: stream for seq in stream.seqs}
        self._act()
        return stream

    def abort(self, stream: Stream, index: int | None = None) -> None:
        """Ends one of the stream's sequences, or all, unless they have ended already."""
        # Last first, so that no choice is started by the end of the one that it follows.
        for seq in reversed(stream.seqs) if index is None else [stream.seqs[index]]:
            if self._streams.pop(seq.number, None):
                self.router.abort(seq.number, time.monotonic())
                stream.add(seq.number, None)
        self._act()

    def move(self, seq: RoutedSequence, worker: str, reason: Reason) -> bool:
        moving = self.router.move(seq.number, worker, reason, time.monotonic())
        self._act()
        return moving

    def claim(self, ticket: LegId, worker: str) -> bool:
        granted = self.router.claim(ticket, worker, time.monotonic())
        self._act()
        return granted

    def set_pullers(self, workers: frozenset[str]) -> None:
        self.router.set_pullers(workers, time.monotonic())
        self._act()

    def drain(self, worker: str) -> None:
        self.membership.send(worker, [Leave()])
        self.router.drain(worker, time.monotonic())
        self._act()

    def set_role(self, worker: str, role: Role) -> None:
        self.membership.send(worker, [SetRole(role)])
        self.router.set_role(worker, role, time.monotonic())
        self._act()

    async def clear_caches(self) -> None:
        await self._direct_all(ClearCache(), "reset_prefix_cache")

    async def clear_embeddings(self) -> None:
        await self._direct_all(ClearMedia(), "reset_mm_cache")

    async def run_admin_action(self, name: AdminAction, body: bytes = b"") -> None:
        """On every worker that runs errands. One that fails does not hold the others back."""
        if not (workers := self._admin_workers()):
            raise RequestError(f"no worker that can {name} is ready", status=409)
        runs = await asyncio.gather(
            *(self.membership.ask_admin_action(w, name, body) for w in workers)
        )
        if failed := [(w, run) for w, run in zip(workers, runs, strict=True) if run.problem]:
            problems = "; ".join(f"{worker}: {run.problem}" for worker, run in failed)
            raise RequestError(f"{name} failed on {problems}", status=failed[0][1].status)

    def _admin_workers(self) -> list[str]:
        return [name for name, worker in self.router.workers.items() if worker.can("errands")]

    async def _direct_all(self, directive: Directive, errand: AdminAction) -> None:
        """Returns once every worker has, or has had a second to."""
        if self._admin_workers():
            await self.run_admin_action(errand)
        for worker in self.membership.ready:
            self.membership.send(worker, [directive])
        await self.membership.loads()

    def joined(self, info: WorkerInfo) -> None:
        self.router.join(info, time.monotonic())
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

    def reported(self, worker: str, reports: list[Report | Notice]) -> None:
        now = time.monotonic()
        for report in reports:
            if isinstance(report, Leaving) and self._closed:
                continue  # no successor would come, and it ends with this frontend anyway
            self.router.receive(worker, report, now)
            if isinstance(report, CacheEvents):
                for observer in self.observers:
                    observer.cached(worker, report)
            elif isinstance(report, Status):
                for observer in self.observers:
                    observer.status(worker, report)
            elif isinstance(report, Leaving):
                for observer in self.observers:
                    observer.leaving(worker, report.for_good)
            elif isinstance(report, RoleChanged):
                for observer in self.observers:
                    observer.role_changed(worker, report.role)
            elif isinstance(report, AttachRefused):
                for observer in self.observers:
                    observer.attach_refused(worker, report.address, report.reason)
        self._act()

    async def _tick(self) -> None:
        while True:
            await asyncio.sleep(1)
            self.router.tick(time.monotonic(), self.starting())
            self._act()

    def _act(self) -> None:
        commands: dict[str, list[Command | Directive]] = {}
        drained, now = [], time.monotonic()
        for action in self.router.take_actions():
            match action:
                case Token():
                    stream = self._streams[number := action.leg.sequence]
                    stream.add(number, action)
                    for observer in self.observers:
                        observer.token(stream.seqs[number - stream.seqs[0].number], action, now)
                case Send():
                    commands.setdefault(action.worker, []).append(action.command)
                case Fail():
                    self._streams[action.sequence].fail(action.error)
                case Drained():
                    drained.append(action.worker)
                case Publish():
                    for observer in self.observers:
                        observer.ticketed(action.ticket)
                case Began():
                    for observer in self.observers:
                        observer.began(action.seq, action.leg)
                case Ended():
                    for observer in self.observers:
                        observer.ended(action.seq, now)
        for worker, batch in commands.items():
            self.membership.send(worker, batch)
        for worker in drained:
            self.membership.remove(worker, "it has been drained")

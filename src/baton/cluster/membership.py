"""The workers that a frontend knows: their handshake, their heartbeat and their load."""

import asyncio
import hmac
import itertools
import logging
import secrets
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import zmq
from msgspec.structs import replace

from baton.cluster.channel import ControlServer
from baton.protocol.messages import (
    HEARTBEAT_SECONDS,
    AdminAction,
    AdminRequest,
    AdminResult,
    Answer,
    AskLoad,
    Command,
    Directive,
    Dismissed,
    Heartbeat,
    Hello,
    LoadReport,
    Notice,
    Question,
    Ready,
    Rejected,
    Report,
    Status,
    ToFrontend,
    ToWorker,
    Welcome,
    WorkerCommand,
)
from baton.protocol.model import Fingerprint
from baton.protocol.workers import Load, WorkerInfo

log = logging.getLogger(__name__)

_LOAD_SECONDS = 1.0
_ADMIN_SECONDS = 600.0  # a profile takes minutes to write
# A worker that is frozen or stuck is noticed within this long, which is at least so many beats.
WORKER_SECONDS = 5.0
_BEATS = 10


class Lifecycle(NamedTuple):
    ready: asyncio.Future[None]
    removed: asyncio.Future[str]  # why


@dataclass
class _Liveness:
    missed: int = 0  # beats since it was last seen idle or getting on with a step
    progress: int | None = None
    answers: bool = False

    def feel(self, status: Status) -> None:
        if status.progress is None or status.progress != self.progress:
            self.missed = 0
        self.progress, self.answers = status.progress, True


class Listener(Protocol):
    def joined(self, info: WorkerInfo) -> None: ...
    def left(self, worker: str) -> None: ...
    def reported(self, worker: str, reports: list[Report | Notice]) -> None: ...


class Membership:
    def __init__(self, listener: Listener, token: str, timeout: float) -> None:
        self.incarnation = secrets.token_hex(8)
        self.ready: dict[str, WorkerInfo] = {}  # by id
        self.changed = asyncio.Event()
        self.expected: Fingerprint | None = None  # as much as is known with no worker there
        self.arithmetic: str | None = None  # of its own workers, if that is known
        self.allows_mixed = False
        self._links: dict[str, str] = {}  # by id
        self._listener = listener
        self._token = token
        self._welcomed: dict[str, WorkerInfo] = {}  # by link
        self._timeout = timeout
        self._liveness: dict[str, _Liveness] = {}  # of those that are welcome
        self._lifecycles: dict[str, Lifecycle] = {}
        self._loads: dict[str, Load] = {}
        self._questions: dict[tuple[str, int], asyncio.Future[Answer | None]] = {}
        self._numbers = itertools.count()
        self._port = ControlServer(self._receive, token)
        self.address, self.listen = self._port.address, self._port.listen
        # It ends only on a fault of the frontend's own, after which no worker would be watched.
        self.heartbeats = asyncio.create_task(self._beat())

    def close(self) -> None:
        self.heartbeats.cancel()
        for worker, link in self._links.items():
            if worker not in self._lifecycles:  # its own workers end with it anyway
                self._send(link, [Dismissed("the frontend has stopped")])
        self._port.close()

    def send(self, worker: str, commands: Sequence[Command | Directive | WorkerCommand]) -> None:
        if info := self.ready.get(worker):
            self._send(self._links[info.id], commands)

    def follow(self, worker: str) -> Lifecycle:
        """To be asked before the worker says hello."""
        loop = asyncio.get_running_loop()
        self._lifecycles[worker] = Lifecycle(loop.create_future(), loop.create_future())
        return self._lifecycles[worker]

    def remove(self, worker: str, reason: str) -> None:
        """Fences the worker: nothing more is heard from it, even if it is still there."""
        self._forget(worker, reason)
        if lifecycle := self._lifecycles.pop(worker, None):
            lifecycle.removed.set_result(reason)

    async def loads(self) -> dict[str, Load]:
        """Asks every ready worker. One that is slow to answer keeps its last answer."""
        await asyncio.gather(*map(self._ask_load, list(self.ready)))
        self._loads = {worker: self._loads.get(worker, Load()) for worker in self.ready}
        return self._loads

    async def ask_admin_action(self, worker: str, name: AdminAction, body: bytes) -> AdminResult:
        answer = await self._ask(
            worker, AdminRequest(next(self._numbers), name, body), _ADMIN_SECONDS
        )
        return (
            answer if isinstance(answer, AdminResult) else AdminResult(0, 503, "it did not answer")
        )

    async def _ask_load(self, worker: str) -> None:
        answer = await self._ask(worker, AskLoad(next(self._numbers)), _LOAD_SECONDS)
        if isinstance(answer, LoadReport):
            self._loads[worker] = answer.load

    async def _ask(self, worker: str, question: Question, seconds: float) -> Answer | None:
        if worker not in self.ready:
            return None
        key = worker, question.number
        self._questions[key] = asyncio.get_running_loop().create_future()
        self._send(self._links[worker], [question])
        try:
            return await asyncio.wait_for(self._questions[key], seconds)
        except TimeoutError:
            return None
        finally:
            del self._questions[key]

    def _send(self, link: str, messages: Sequence[ToWorker]) -> None:
        """A worker that cannot be reached misses its heartbeats, and is given up for that."""
        try:
            self._port.send(link, messages)
        except zmq.ZMQError as error:
            log.warning("a message to a worker could not be sent: %s", error)

    def _forget(self, worker: str, reason: str) -> None:
        if link := self._links.pop(worker, None):
            del self._welcomed[link], self._liveness[worker]
            self._send(link, [Dismissed(reason)])
        for (asked, _), answer in self._questions.items():
            if asked == worker and not answer.done():
                answer.set_result(None)
        if self.ready.pop(worker, None):
            self._listener.left(worker)
            self.changed.set()

    async def _beat(self) -> None:
        """Counts beats and not time, so that a pause of the frontend's own condemns nobody."""
        interval = min(HEARTBEAT_SECONDS, self._timeout / _BEATS)
        while True:
            await asyncio.sleep(interval)
            for worker, liveness in list(self._liveness.items()):
                liveness.missed += 1
                # The beat that it answered last may have been up to two before it stopped.
                if (liveness.missed + 2) * interval > self._timeout * 1.001:
                    fault = "its step made no progress" if liveness.answers else "it was silent"
                    fault += f" for {liveness.missed * interval:.1f} s"
                    if worker not in self._lifecycles:  # or its supervisor says so
                        log.warning("giving %r up: %s", worker, fault)
                    self.remove(worker, fault)
                liveness.answers = False
            for link in self._welcomed:
                self._send(link, [Heartbeat()])

    def _receive(self, link: str, messages: list[ToFrontend]) -> None:
        info = self._welcomed.get(link)
        reports: list[Report | Notice] = []
        for message in messages:
            if isinstance(message, Hello):
                self._greet(link, message)
            elif info is None:
                continue
            elif isinstance(message, Ready):
                self.ready[info.id] = info
                if (lifecycle := self._lifecycles.get(info.id)) and not lifecycle.ready.done():
                    lifecycle.ready.set_result(None)
                self._listener.joined(info)
                self.changed.set()
            elif isinstance(message, Answer):
                if (answer := self._questions.get((info.id, message.number))) and not answer.done():
                    answer.set_result(message)
            else:
                if isinstance(message, Status) and info.id in self._liveness:
                    self._liveness[info.id].feel(message)
                reports.append(message)
        if info and reports:
            self._listener.reported(info.id, reports)

    def _greet(self, link: str, hello: Hello) -> None:
        if reason := self._objection(hello):
            log.warning("refused %r: %s", hello.info.id, reason)
            self._send(link, [Rejected(reason)])
            return
        if (former := self._welcomed.get(link)) and former.id != hello.info.id:
            self.remove(former.id, "another worker has taken its link")
        self._forget(hello.info.id, "another incarnation has taken its place")
        name, fingerprint = hello.info.id, hello.info.fingerprint
        if self.expected and not self.expected.checkpoint and fingerprint.checkpoint:
            # A frontend without weights keeps to those of its first worker.
            self.expected = replace(fingerprint, weights="")
        self._welcomed[link], self._links[name], self._liveness[name] = (
            hello.info,
            link,
            _Liveness(),
        )
        self._send(link, [Welcome(self.incarnation)])

    def _objection(self, hello: Hello) -> str | None:
        if not hmac.compare_digest(hello.token.encode(), self._token.encode()):
            return "the cluster token is wrong"
        if self.expected and (reason := hello.info.fingerprint.mismatch(self.expected)):
            return reason
        if reason := self._mixing(hello.info):
            return reason
        # One that has packed weights, if there is one.
        peer = max(self._welcomed.values(), key=lambda info: info.fingerprint.weights, default=None)
        return hello.info.fingerprint.mismatch(peer.fingerprint) if peer else None

    def _mixing(self, info: WorkerInfo) -> str | None:
        """An encoder computes no pages, so it is of no class."""
        peers = (peer.arithmetic for peer in self._welcomed.values() if peer.role != "encode")
        ours = self.arithmetic or next(peers, info.arithmetic)
        if self.allows_mixed or info.role == "encode" or info.arithmetic == ours:
            return None
        return (
            f"arithmetic is {info.arithmetic}, where the cluster has {ours}; start the frontend "
            "with --allow-mixed to accept answers that differ a little"
        )

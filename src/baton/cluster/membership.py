"""The workers that are connected to a frontend: their handshake, heartbeats and questions.

A worker says Hello, is welcomed or rejected, and says Ready. From then on its messages go to the
listener, until it is removed for missing heartbeats, or by the frontend.
"""

import asyncio
import hmac
import itertools
import logging
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

import zmq
from msgspec.structs import asdict, replace

from baton.cluster.control_port import ControlPort
from baton.protocol import messages as m
from baton.protocol.model import Fingerprint
from baton.protocol.workers import Load, WorkerInfo

log = logging.getLogger(__name__)

_LOAD_SECONDS = 1.0
_ADMIN_SECONDS = 600.0  # a profile takes minutes to write
# A frozen or stuck worker is noticed within this long, which spans at least _BEATS heartbeats.
WORKER_SECONDS = 5.0
_BEATS = 10


class Lifecycle(NamedTuple):
    ready: asyncio.Future[None]
    removed: asyncio.Future[str]  # gives the reason


@dataclass
class _Connection:
    """A worker that has been welcomed."""

    info: WorkerInfo
    link: str
    load: Load = field(default_factory=Load)  # its last answer to AskLoad
    missed: int = 0  # heartbeats since it was last seen idle or making progress in a step
    progress: int | None = None
    answers: bool = False  # it has answered the last heartbeat

    def saw(self, status: m.Status) -> None:
        if status.progress is None or status.progress != self.progress:
            self.missed = 0
        self.progress, self.answers = status.progress, True


class Listener(Protocol):
    def joined(self, info: WorkerInfo) -> None: ...
    def left(self, worker_id: str) -> None: ...
    def reported(self, worker_id: str, reports: list[m.Report | m.Notice]) -> None: ...


class Membership:
    def __init__(
        self, listener: Listener, token: str, timeout: float, port: ControlPort | None = None
    ) -> None:
        self.names: tuple[str, ...] = ()  # of its model
        self.ready: dict[str, WorkerInfo] = {}  # by id
        self.changed = asyncio.Event()
        self.expected: Fingerprint | None = None  # what is known of it before any worker joins
        self.allows_mixed = False
        self._arithmetic: str | None = None  # the class of the frontend's own workers, if known
        self._awaits_class = False  # the first of its own workers will tell it
        self._held: dict[str, tuple[str, m.Hello]] = {}  # by id: greetings that wait for that
        self._listener = listener
        self._token = token
        self._timeout = timeout
        self._by_id: dict[str, _Connection] = {}
        self._by_link: dict[str, _Connection] = {}
        self._lifecycles: dict[str, Lifecycle] = {}  # of the workers that this frontend owns
        self._questions: dict[tuple[str, int], asyncio.Future[m.Answer | None]] = {}
        self._numbers = itertools.count()
        self._port = port = port or ControlPort(token)
        self._server, self.incarnation = port.server, port.add(self)
        self.address, self.listen = port.server.address, port.server.listen
        # This task ends only on a bug in the frontend, which `Dispatcher.watch` then raises.
        self.heartbeats = asyncio.create_task(self._send_heartbeats())

    def close(self) -> None:
        self.heartbeats.cancel()
        for link, connection in self._by_link.items():
            if connection.info.id not in self._lifecycles:  # owned workers end with it anyway
                self._send(link, [m.Dismissed("the frontend has stopped")])
        self._port.remove(self)

    def keep_to_own_class(self, arithmetic: str | None) -> None:
        """Accepts only the arithmetic class of this frontend's own workers.

        If that is None, the first of them tells it. Workers that join get no answer until then.
        """
        self._arithmetic, self._awaits_class = arithmetic, arithmetic is None

    def send(self, worker_id: str, commands: Sequence[m.ToWorker]) -> None:
        if worker_id in self.ready:
            self._send(self._by_id[worker_id].link, commands)

    def follow(self, worker_id: str) -> Lifecycle:
        """Returns futures for an owned worker's start and end. Call it before its Hello."""
        loop = asyncio.get_running_loop()
        self._lifecycles[worker_id] = Lifecycle(loop.create_future(), loop.create_future())
        return self._lifecycles[worker_id]

    def remove(self, worker_id: str, reason: str) -> None:
        """Dismisses the worker, and ignores it from now on even if it is still alive."""
        self._forget(worker_id, reason)
        if lifecycle := self._lifecycles.pop(worker_id, None):
            lifecycle.removed.set_result(reason)

    async def loads(self) -> dict[str, Load]:
        """Asks every ready worker for its load. For a slow one, returns its previous answer."""
        await asyncio.gather(*map(self._ask_load, list(self.ready)))
        return {worker_id: self._by_id[worker_id].load for worker_id in self.ready}

    async def ask_admin_action(
        self, worker_id: str, name: m.AdminAction, body: bytes
    ) -> m.AdminResult:
        request = m.AdminRequest(next(self._numbers), name, body)
        if isinstance(answer := await self._ask(worker_id, request, _ADMIN_SECONDS), m.AdminResult):
            return answer
        return m.AdminResult(0, 503, "it did not answer")

    async def _ask_load(self, worker_id: str) -> None:
        answer = await self._ask(worker_id, m.AskLoad(next(self._numbers)), _LOAD_SECONDS)
        if isinstance(answer, m.LoadReport) and worker_id in self.ready:
            self._by_id[worker_id].load = answer.load

    async def _ask(self, worker_id: str, question: m.Question, seconds: float) -> m.Answer | None:
        if worker_id not in self.ready:
            return None
        key = worker_id, question.number
        self._questions[key] = asyncio.get_running_loop().create_future()
        self.send(worker_id, [question])
        try:
            return await asyncio.wait_for(self._questions[key], seconds)
        except TimeoutError:
            return None
        finally:
            del self._questions[key]

    def _send(self, link: str, messages: Sequence[m.ToWorker]) -> None:
        """Only logs a failure: an unreachable worker will be removed for missing heartbeats."""
        try:
            self._server.send(link, messages)
        except zmq.ZMQError as error:
            log.warning("a message to a worker could not be sent: %s", error)

    def _forget(self, worker_id: str, reason: str) -> None:
        if connection := self._by_id.pop(worker_id, None):
            del self._by_link[connection.link]
            self._send(connection.link, [m.Dismissed(reason)])
            self._server.forget(connection.link)
        for (asked, _), answer in self._questions.items():
            if asked == worker_id and not answer.done():
                answer.set_result(None)
        if self.ready.pop(worker_id, None):
            self._listener.left(worker_id)
            self.changed.set()

    async def _send_heartbeats(self) -> None:
        """Counts heartbeats and not time, so that a pause in the frontend removes no worker."""
        interval = min(m.HEARTBEAT_SECONDS, self._timeout / _BEATS)
        while True:
            await asyncio.sleep(interval)
            for worker_id, connection in list(self._by_id.items()):
                connection.missed += 1
                # The worker's last answer may have come up to two heartbeats before it stopped.
                if (connection.missed + 2) * interval > self._timeout * 1.001:
                    fault = "its step made no progress" if connection.answers else "it was silent"
                    fault += f" for {connection.missed * interval:.1f} s"
                    if worker_id not in self._lifecycles:  # otherwise its supervisor logs this
                        log.warning("giving %r up: %s", worker_id, fault)
                    self.remove(worker_id, fault)
                connection.answers = False
            for link in self._by_link:
                self._send(link, [m.Heartbeat()])

    def affinity(self, hello: m.Hello) -> tuple[int, ...]:
        """Its own workers first, and then those that it would accept, and then the nearest."""
        info = hello.info
        return (
            info.id in self._lifecycles,
            self._rejection(hello) is None,
            info.model in self.names,
            -_differences(info.fingerprint, self.expected or info.fingerprint),
            hello.frontend == self.incarnation,
        )

    def has_link(self, link: str) -> bool:
        return link in self._by_link

    def receive(self, link: str, messages: list[m.ToFrontend]) -> None:
        connection = self._by_link.get(link)
        info = connection.info if connection else None
        reports: list[m.Report | m.Notice] = []
        for message in messages:
            if isinstance(message, m.Hello):
                self._greet(link, message)
            elif info is None:
                continue
            elif isinstance(message, m.Ready):
                self.ready[info.id] = info
                if (lifecycle := self._lifecycles.get(info.id)) and not lifecycle.ready.done():
                    lifecycle.ready.set_result(None)
                self._listener.joined(info)
                self.changed.set()
            elif isinstance(message, m.Answer):
                if (answer := self._questions.get((info.id, message.number))) and not answer.done():
                    answer.set_result(message)
            else:
                if connection and isinstance(message, m.Status):
                    connection.saw(message)
                reports.append(message)
        if info and reports:
            self._listener.reported(info.id, reports)

    def _greet(self, link: str, hello: m.Hello) -> None:
        info = hello.info
        if reason := self._rejection(hello):
            if len(self._port.receivers) > 1 and self.names and self._has_token(hello):
                reason += f" (for {self.names[0]}, the nearest of its models)"
            log.warning("refused %r: %s", info.id, reason)
            self._send(link, [m.Rejected(reason)])
        elif not self._awaits_class or self.allows_mixed or info.role == "encode":
            self._welcome(link, hello)
        elif info.id not in self._lifecycles:
            self._held[info.id] = link, hello
        else:
            self.keep_to_own_class(info.arithmetic)
            self._welcome(link, hello)
            while self._held:
                self._greet(*self._held.popitem()[1])

    def _welcome(self, link: str, hello: m.Hello) -> None:
        if (former := self._by_link.get(link)) and former.info.id != hello.info.id:
            self.remove(former.info.id, "another worker has taken its link")
        self._forget(hello.info.id, "another incarnation has taken its place")
        fingerprint = hello.info.fingerprint
        if self.expected and not self.expected.checkpoint and fingerprint.checkpoint:
            # A frontend that has no weights adopts the checkpoint of its first worker.
            self.expected = replace(fingerprint, weights="")
        self._by_link[link] = self._by_id[hello.info.id] = _Connection(hello.info, link)
        self._server.keep_order(link)
        self._send(link, [m.Welcome(self.incarnation)])

    def _has_token(self, hello: m.Hello) -> bool:
        return hmac.compare_digest(hello.token.encode(), self._token.encode())

    def _rejection(self, hello: m.Hello) -> str | None:
        if not self._has_token(hello):
            return "the cluster token is wrong"
        if self.expected and (reason := hello.info.fingerprint.mismatch(self.expected)):
            return reason
        peers = [connection.info for connection in self._by_link.values()]
        if reason := self._arithmetic_mismatch(hello.info, peers):
            return reason
        # Compare with a worker that has packed weights, if there is one.
        peer = max(peers, key=lambda info: info.fingerprint.weights, default=None)
        return hello.info.fingerprint.mismatch(peer.fingerprint) if peer else None

    def _arithmetic_mismatch(self, info: WorkerInfo, peers: list[WorkerInfo]) -> str | None:
        """An encode worker computes no pages, so its arithmetic class does not matter."""
        classes = (peer.arithmetic for peer in peers if peer.role != "encode")
        ours = self._arithmetic or next(classes, info.arithmetic)
        if self.allows_mixed or info.role == "encode" or info.arithmetic == ours:
            return None
        return (
            f"arithmetic is {info.arithmetic}, where the cluster has {ours}; start the frontend "
            "with --allow-mixed to accept answers that differ a little"
        )


def _differences(one: Fingerprint, other: Fingerprint) -> int:
    """How many fields differ, counting those of the model's config."""
    ours, theirs = (asdict(each) | asdict(each.config) for each in (one, other))
    return sum(ours[name] != theirs[name] for name in ours if name != "weights")

"""What Baton and vLLM workers share in dealing with frontends: handshake, role and shutdown."""

import logging
from collections.abc import Iterable
from typing import Protocol

from baton.errors import SetupError
from baton.protocol import messages as m
from baton.protocol.workers import WorkerInfo, WorkerSpec
from baton.worker.frontends import Frontends, Peer
from baton.worker.request_log import RequestLogger

log = logging.getLogger(__name__)

SessionMessage = m.Welcome | m.Rejected | m.AttachFrontends | m.SetRole | m.Leave | m.Dismissed
News = m.Report | m.Counted | m.CacheEvents | m.CachedMedia


class WorkerHooks(Protocol):
    """What `Sessions` needs from its worker."""

    def describe(self) -> WorkerInfo: ...
    def send_status(self) -> None: ...
    def stop(self) -> None: ...

    def check_replaceable(self) -> None:
        """Raises a `SetupError` if a new worker could not load the same model."""

    def drop_frontend(self, frontend: str, now: float) -> None:
        """Ends the frontend's legs, and reports each as Dropped."""

    def forget_frontend(self, frontend: str, now: float) -> None:
        """Ends the frontend's legs without a report, and forgets all about that frontend."""


class Sessions:
    def __init__(self, spec: WorkerSpec, hooks: WorkerHooks) -> None:
        self.frontends = Frontends(lambda: m.Hello(spec.token, hooks.describe()))
        self.request_log = RequestLogger(spec)
        self.role = spec.role
        self._hooks = hooks
        self._signalled = False
        self._leaving: m.Leaving | None = None

    def leave(self) -> None:
        """Asks the frontends to drain this worker, which then stops. Safe in a signal handler."""
        self._signalled = True

    def _handle_signal(self) -> None:
        """Acts on `leave`, unless no replacement could start. The owner can still stop it."""
        if not self._signalled:
            return
        self._signalled = False
        try:
            self._hooks.check_replaceable()
        except SetupError as error:
            log.error("not stopping, since no other worker could take over: %s", error)
        else:
            self._leaving = self._leaving or m.Leaving()

    def answer_heartbeat(self, peer: Peer, status: m.Status) -> None:
        self._handle_signal()
        peer.client.send([status, self._leaving] if self._leaving else [status])

    def send(self, news: Iterable[News]) -> None:
        """Sends each frontend the news that concerns it, in one batch."""
        batches: dict[str, list[m.ToFrontend]] = {}
        for each in news:
            if isinstance(each, m.Report):
                self.request_log.sent(each)
                batches.setdefault(each.leg.frontend, []).append(each)
            elif isinstance(each, m.Counted):
                batches.setdefault(each.frontend, []).append(each)
            else:
                for frontend in self.frontends.welcomed:
                    batches.setdefault(frontend, []).append(each)
        for frontend, batch in batches.items():
            self.frontends.send(frontend, batch)

    def tick(self, now: float) -> None:
        """Drops silent frontends and dials new ones. Call it at least twice a second."""
        self._handle_signal()
        for peer in self.frontends.silent(now):
            if peer.attached:
                self._disconnect(peer, "it does not answer", now)
            elif peer.name:
                self._hooks.drop_frontend(peer.name, now)
                self.request_log.drop_frontend(peer.name)
        if not self._leaving:
            self.frontends.dial_listed(now)
        elif not self.frontends.welcomed:
            self._hooks.stop()

    def handle(self, peer: Peer, message: SessionMessage, now: float) -> None:
        match message:
            case m.Welcome():
                self._hooks.forget_frontend(message.frontend, now)
                self.frontends.welcome(peer, message.frontend)
                peer.client.send([m.Ready(), *[m.RoleChanged(self.role)] * bool(peer.attached)])
            case m.Rejected() if peer.attached:
                self.frontends.disconnect(peer, for_good=True)
                for owner in self.frontends.owners:
                    owner.client.send([m.AttachRefused(peer.attached.address, message.reason)])
            case m.Rejected():
                raise SetupError(f"the frontend refused it: {message.reason}")
            case m.AttachFrontends():
                self.frontends.set_listed(message.frontends)
            case m.SetRole():
                self.role = message.role
                self.frontends.broadcast(m.RoleChanged(message.role))
            case m.Leave():
                self._leaving = self._leaving or m.Leaving(for_good=True)
                self._hooks.send_status()
                self.frontends.broadcast(self._leaving)
            case m.Dismissed():
                self._disconnect(peer, message.reason, now)

    def _disconnect(self, peer: Peer, reason: str, now: float) -> None:
        self.frontends.disconnect(peer)
        if peer.attached:
            log.info("no link to the frontend at %s: %s", peer.attached.address, reason)
        if peer.name:
            self._hooks.forget_frontend(peer.name, now)
            self.request_log.drop_frontend(peer.name)
        self._hooks.send_status()
        if not self.frontends.owners:
            self._hooks.stop()

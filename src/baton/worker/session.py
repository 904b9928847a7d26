"""What every kind of worker does alike: greeting frontends, keeping a role, and leaving."""

import logging
from collections.abc import Iterable
from typing import Protocol

from baton.errors import SetupError
from baton.models.loading import check_can_start
from baton.protocol.messages import (
    AttachFrontends,
    AttachRefused,
    CachedMedia,
    CacheEvents,
    Counted,
    Dismissed,
    Hello,
    Leave,
    Leaving,
    Ready,
    Rejected,
    Report,
    RoleChanged,
    SetRole,
    Status,
    ToFrontend,
    Welcome,
)
from baton.protocol.workers import WorkerInfo, WorkerSpec
from baton.worker.frontends import Frontends, Peer
from baton.worker.request_log import RequestLogger

log = logging.getLogger(__name__)

SessionMessage = Welcome | Rejected | AttachFrontends | SetRole | Leave | Dismissed
News = Report | Counted | CacheEvents | CachedMedia


class WorkerHooks(Protocol):
    def describe(self) -> WorkerInfo: ...
    def tell_status(self) -> None: ...
    def stop(self) -> None: ...

    def drop_frontend(self, frontend: str, now: float) -> None:
        """Gives up its legs, and says so."""

    def forget_frontend(self, frontend: str, now: float) -> None:
        """Gives up its legs, and keeps nothing of it."""


class Sessions:
    def __init__(self, spec: WorkerSpec, servant: WorkerHooks) -> None:
        self.frontends = Frontends(lambda: Hello(spec.token, servant.describe()))
        self.journal = RequestLogger(spec)
        self.role = spec.role
        self._spec = spec
        self._servant = servant
        self._signalled = False
        self._leaving: Leaving | None = None

    def leave(self) -> None:
        """Asks to be drained, and stops when it has been. A signal handler may call this."""
        self._signalled = True

    def _heed_signal(self) -> None:
        """A worker that nothing could replace stays. Its keeper can still drain or end it."""
        if not self._signalled:
            return
        self._signalled = False
        try:
            check_can_start(self._spec)
        except SetupError as error:
            log.error("not stopping, since no other worker could take over: %s", error)
        else:
            self._leaving = self._leaving or Leaving()

    def answer_heartbeat(self, peer: Peer, status: Status) -> None:
        self._heed_signal()
        peer.link.send([status, self._leaving] if self._leaving else [status])

    def tell(self, news: Iterable[News]) -> None:
        """In one batch for each frontend that it concerns."""
        batches: dict[str, list[ToFrontend]] = {}
        for each in news:
            if isinstance(each, Report):
                self.journal.said(each)
                batches.setdefault(each.leg.frontend, []).append(each)
            elif isinstance(each, Counted):
                batches.setdefault(each.frontend, []).append(each)
            else:
                for frontend in self.frontends.welcomed:
                    batches.setdefault(frontend, []).append(each)
        for frontend, batch in batches.items():
            self.frontends.send(frontend, batch)

    def patrol(self, now: float) -> None:
        """To be called about twice a second, or more often."""
        self._heed_signal()
        for peer in self.frontends.silent(now):
            if peer.guest:
                self._part_with(peer, "it does not answer", now)
            elif peer.name:
                self._servant.drop_frontend(peer.name, now)
                self.journal.drop_frontend(peer.name)
        if not self._leaving:
            self.frontends.dial_listed(now)
        elif not self.frontends.welcomed:
            self._servant.stop()

    def handle(self, peer: Peer, message: SessionMessage, now: float) -> None:
        match message:
            case Welcome():
                self._servant.forget_frontend(message.frontend, now)
                self.frontends.welcome(peer, message.frontend)
                peer.link.send([Ready(), *[RoleChanged(self.role)] * bool(peer.guest)])
            case Rejected() if peer.guest:
                self.frontends.hang_up(peer, for_good=True)
                for keeper in self.frontends.keepers:
                    keeper.link.send([AttachRefused(peer.guest.address, message.reason)])
            case Rejected():
                raise SetupError(f"the frontend refused it: {message.reason}")
            case AttachFrontends():
                self.frontends.introduce(message.frontends)
            case SetRole():
                self.role = message.role
                self.frontends.broadcast(RoleChanged(message.role))
            case Leave():
                self._leaving = self._leaving or Leaving(for_good=True)
                self._servant.tell_status()
                self.frontends.broadcast(self._leaving)
            case Dismissed():
                self._part_with(peer, message.reason, now)

    def _part_with(self, peer: Peer, reason: str, now: float) -> None:
        self.frontends.hang_up(peer)
        if peer.guest:
            log.info("no link to the frontend at %s: %s", peer.guest.address, reason)
        if peer.name:
            self._servant.forget_frontend(peer.name, now)
            self.journal.drop_frontend(peer.name)
        self._servant.tell_status()
        if not self.frontends.keepers:
            self._servant.stop()

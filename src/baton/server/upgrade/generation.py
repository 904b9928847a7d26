"""A generation's side of an upgrade: how a successor begins, and how each obeys the keeper."""

import asyncio
import logging
import os
import signal
import socket
from collections.abc import Awaitable, Callable
from typing import NamedTuple

from baton.config.settings import Settings
from baton.errors import SetupError
from baton.protocol.joining import FrontendAddress
from baton.server.frontend import Frontend
from baton.server.listeners import inherit
from baton.server.signals import Signals
from baton.server.store import Responses
from baton.server.tasks import in_thread, race, together
from baton.server.upgrade import link as m
from baton.server.upgrade import obstacles, state
from baton.server.upgrade.link import Link

log = logging.getLogger(__name__)


class Server(NamedTuple):
    """One frontend with its HTTP server, or the primary of several."""

    frontend: Frontend
    responses: Responses
    listen: Callable[[], None]
    retire: Callable[[], Awaitable[None]]  # returns when its connections have ended
    finish: Callable[[], Awaitable[None]]  # refuses new requests, and waits for the running ones


class Handover(NamedTuple):
    link: Link
    listeners: list[socket.socket]
    inheritance: state.Inheritance | None  # None in the first generation


def take_over(settings: Settings) -> Handover | None:
    """Returns None unless a keeper has started this process as a successor."""
    if not (descriptor := os.environ.pop(m.VARIABLE, None)):
        return None
    connection = socket.socket(fileno=int(descriptor))
    connection.set_inheritable(False)
    link = Link(connection)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # see `end_with_keeper`
    if not isinstance(start := link.receive(), m.Start):
        raise SetupError("the running server has sent nothing that this release can read")
    state.check_version(start.version, m.VERSION)
    inheritance = state.Inheritance(start.state, settings)
    os.environ.update(inheritance.variables)
    return Handover(link, inherit(start.listeners), inheritance)


class Generation:
    def __init__(
        self, server: Server, handover: Handover, settings: Settings, signals: Signals
    ) -> None:
        """`settings` are those that the server was started with."""
        self._server, self._link, self._settings = server, handover.link, settings
        self._signals = signals
        self._is_ready = False
        self._listening, self._retiring = asyncio.Event(), asyncio.Event()

    async def announce(self) -> None:
        """Tells the keeper that this generation is ready, and returns once it listens."""
        self._is_ready = True
        if not self._listening.is_set():
            self._link.send(m.Ready())
            await self._listening.wait()

    async def run(self) -> None:
        """Returns when this generation should close."""
        ending = self._signals.wind_down(self._server.finish, self._settings.shutdown_timeout)
        await race(self._obey(), self._serve_until_retired(), ending)

    async def _obey(self) -> None:
        frontend = self._server.frontend
        while order := await in_thread(self._link.receive):
            match order:
                case m.Listen():
                    self._server.listen()
                    self._listening.set()
                case m.Prepare():
                    frontend.changes.is_upgrading, frontend.successor = True, []
                    self._link.send(await self._prepare())
                case m.Offer(addresses):
                    frontend.successor = [FrontendAddress(*each) for each in addresses.items()]
                case m.Resume():
                    frontend.changes.is_upgrading, frontend.successor = False, []
                case m.Retire():
                    self._retiring.set()
                case m.Finish():
                    self._signals.received.set()
                case _:
                    log.warning("ignoring an unexpected message from the keeper: %r", order)

    async def _prepare(self) -> m.Prepared | m.Refused:
        frontend = self._server.frontend
        if not self._is_ready:
            return m.Refused("the server is still starting; try again when it is ready")
        if frontend.changes.is_busy:
            return m.Refused("weights or adapters are being loaded; try again when that has ended")
        try:
            await obstacles.check(frontend)
            await self._server.responses.share()
        except SetupError as error:
            return m.Refused(str(error))
        return m.Prepared(state.describe(frontend, self._settings))

    async def _serve_until_retired(self) -> None:
        deployments = self._server.frontend.deployments
        await self._listening.wait()
        taking_over = deployments.keep_running(deployments.publishers.take_over())
        await self._retiring.wait()
        taking_over.cancel()
        for deployment in deployments:
            deployment.stop_autoscaling()
        await together(self._server.retire(), deployments.publishers.hand_over())
        # On NATS, other frontends may still have sequences on these workers.
        await race(self._server.finish(), asyncio.sleep(self._settings.shutdown_timeout))

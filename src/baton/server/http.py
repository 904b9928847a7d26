"""The HTTP server of one frontend process."""

import asyncio
import contextlib
import logging
import os
import select
import socket
import ssl
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Sequence
from typing import Any

import uvicorn

from baton.api.auth import guard, users_by_key
from baton.api.connection import Connection
from baton.api.routes import build_app
from baton.config.settings import Settings
from baton.server.frontend import Frontend
from baton.server.listeners import BACKLOG
from baton.server.store import Responses, open_responses
from baton.server.tasks import race, together, until
from baton.telemetry.status import Cluster
from baton.tls import server_context

log = logging.getLogger(__name__)

_TLS_CLOSE_SECONDS = 0.5
_POLL_SECONDS = 0.1
# These three are for a server that is retiring.
_HANDSHAKE_SECONDS = 1.0  # a connection is not listed until its TLS handshake has ended
_IDLE_SECONDS = 6.0  # the official SDKs reuse a connection only within 5 s
_STALLED_SECONDS = 300.0  # for clients that stop sending or reading, once nothing is computed


def tls_context(settings: Settings) -> ssl.SSLContext | None:
    if not settings.ssl_certfile:
        return None
    return server_context(settings.ssl_certfile, settings.ssl_keyfile, settings.ssl_ciphers)


class HttpServer(uvicorn.Server):
    serving: asyncio.Task[None] | None = None

    def __init__(
        self, frontend: Frontend, cluster: Cluster, settings: Settings, responses: Responses
    ) -> None:
        self.responses, self._frontend = responses, frontend
        self._covering: asyncio.Task[None] | None = None
        app = build_app(
            frontend.services,
            cluster,
            frontend.created,
            passthrough=settings.passthrough,
            extra=responses.operations(frontend.services),
        )
        users = users_by_key(settings.api_key)
        own_names = [socket.gethostname(), settings.host, settings.advertise_host or "localhost"]
        hosts = [*own_names, *settings.allowed_hosts]
        super().__init__(
            uvicorn.Config(
                guard(app, users, settings.allowed_origins, hosts),
                http=Connection,
                ws="none",
                backlog=BACKLOG,
                lifespan="off",
                log_config=None,
                access_log=False,
                proxy_headers=False,
                timeout_keep_alive=75,  # longer than clients and load balancers keep one idle
                timeout_graceful_shutdown=2,
            )
        )
        self.config.load()
        self.config.ssl = tls_context(settings)

    def start(self, own: Sequence[socket.socket], others: Sequence[socket.socket] = ()) -> None:
        """Accepts the connections of its `own` listeners, and those left waiting at `others`."""
        self.serving = asyncio.create_task(self.serve([listener.dup() for listener in own]))
        if others:
            self._covering = asyncio.create_task(self._cover(others))

    async def finish(self) -> None:
        """Refuses new requests, and waits for the running ones."""
        await together(self._frontend.finish(), self.responses.finish())

    async def retire(self) -> None:
        """Leaves new connections to other processes, and returns when its own have ended.

        No request is refused. Every further reply tells its client to close the connection.
        """
        if not self.serving:
            return
        await until(lambda: self.started)
        if self._covering:
            self._covering.cancel()
        for server in self.servers:
            server.close()
        for headers in (self.config.encoded_headers, self.server_state.default_headers):
            headers.append((b"connection", b"close"))
        log.info("pid %d accepts no more connections", os.getpid())
        await asyncio.sleep(_HANDSHAKE_SECONDS)
        await race(self._close_connections(), _wait_until_stalled(self._frontend.is_computing))

    async def _cover(self, listeners: Sequence[socket.socket]) -> None:
        """Takes the connections that wait for a frontend which is dead, frozen or starting."""
        by_descriptor = {listener.fileno(): listener for listener in listeners}
        poller, opening = select.poll(), set()
        for descriptor in by_descriptor:
            poller.register(descriptor, select.POLLIN)
        while not self.should_exit:
            for descriptor, _ in poller.poll(0):
                with contextlib.suppress(OSError):  # the queue is empty
                    for _ in range(BACKLOG):
                        connection = by_descriptor[descriptor].accept()[0]
                        opening.add(task := asyncio.create_task(self._open(connection)))
                        task.add_done_callback(opening.discard)
            await asyncio.sleep(_POLL_SECONDS)

    async def _open(self, accepted: socket.socket) -> None:
        def protocol() -> Connection:
            return Connection(self.config, self.server_state, app_state={})

        with contextlib.suppress(OSError):  # the client has gone, or has failed its TLS handshake
            loop = asyncio.get_running_loop()
            await loop.connect_accepted_socket(protocol, accepted, ssl=self.config.ssl)

    async def _close_connections(self) -> None:
        """Closes only those that stay idle, since a client may be about to reuse one."""
        idle_since: dict[object, float] = {}  # by a connection's last request
        while connections := self._open_connections():
            now = time.monotonic()
            for connection in connections:
                is_idle = connection.cycle and connection.cycle.response_complete
                if is_idle and now - idle_since.setdefault(connection.cycle, now) > _IDLE_SECONDS:
                    connection.transport.close()
            await asyncio.sleep(_POLL_SECONDS)

    def _open_connections(self) -> list[Any]:
        return [
            each
            for each in self.server_state.connections
            if not each.transport.is_closing() or each.transport.get_write_buffer_size()
        ]

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """Closing TLS waits for the client to agree, which an idle client never does."""

        def drop_idle() -> None:
            for connection in list(self.server_state.connections):
                transport = connection.transport
                if transport.is_closing() and not transport.get_write_buffer_size():
                    transport.abort()

        if self.config.ssl:
            asyncio.get_running_loop().call_later(_TLS_CLOSE_SECONDS, drop_idle)
        await super().shutdown(sockets)

    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Leaves signals to signals.py, since uvicorn would wait for every stream to finish."""
        yield


async def _wait_until_stalled(is_computing: Callable[[], bool]) -> None:
    last_busy = time.monotonic()
    while time.monotonic() - last_busy < _STALLED_SECONDS:
        await asyncio.sleep(_POLL_SECONDS)
        if is_computing():
            last_busy = time.monotonic()


@contextlib.asynccontextmanager
async def open_server(
    frontend: Frontend, start: Callable[[], Awaitable[None]], cluster: Cluster, settings: Settings
) -> AsyncIterator[HttpServer]:
    """Gives the frontend's server after `start`. It does not listen yet. Closes both after."""
    server = None
    async with open_responses(settings) as responses:
        try:
            await start()
            yield (server := HttpServer(frontend, cluster, settings, responses))
        finally:
            if server:
                server.should_exit = True
            await frontend.close()  # which sends every open stream its error
            if server and server.serving:
                await server.serving

"""The HTTP server of one frontend process."""

import asyncio
import contextlib
import socket
import ssl
from collections.abc import AsyncIterator, Awaitable, Iterator

import uvicorn

from baton.api.auth import guard, users_by_key
from baton.api.connection import Connection
from baton.api.routes import build_app
from baton.config.settings import Settings
from baton.frontend.services import Services
from baton.server.frontend import Frontend
from baton.telemetry.status import Cluster
from baton.tls import server_context

_TLS_CLOSE_SECONDS = 0.5


def tls_context(settings: Settings) -> ssl.SSLContext | None:
    if not settings.ssl_certfile:
        return None
    return server_context(settings.ssl_certfile, settings.ssl_keyfile, settings.ssl_ciphers)


class HttpServer(uvicorn.Server):
    serving: asyncio.Task[None] | None = None

    def __init__(
        self, services: Services, cluster: Cluster, settings: Settings, created: int
    ) -> None:
        app = build_app(services, cluster, created, passthrough=settings.passthrough)
        assert settings.cluster_token  # the one in use, whether or not it was given
        users = users_by_key(settings.api_key, settings.cluster_token)
        own_names = [socket.gethostname(), settings.host, settings.advertise_host or "localhost"]
        hosts = [*own_names, *settings.allowed_hosts]
        super().__init__(
            uvicorn.Config(
                guard(app, users, settings.allowed_origins, hosts),
                http=Connection,
                ws="none",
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

    def start(self, listener: socket.socket) -> asyncio.Task[None]:
        self.serving = asyncio.create_task(self.serve([listener]))
        return self.serving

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


@contextlib.asynccontextmanager
async def open_server(
    frontend: Frontend, starting: Awaitable[None], cluster: Cluster, settings: Settings
) -> AsyncIterator[HttpServer]:
    """Gives the frontend's server after `starting`. It does not listen yet. Closes both after."""
    server = None
    try:
        await starting
        yield (server := HttpServer(frontend.services, cluster, settings, frontend.created))
    finally:
        if server:
            server.should_exit = True
        await frontend.close()  # which sends every open stream its error
        if server and server.serving:
            await server.serving

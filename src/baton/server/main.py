"""`baton serve`: a deployment behind an HTTP server, until a signal ends it."""

import asyncio
import contextlib
import dataclasses
import gc
import ipaddress
import logging
import os
import socket
from collections.abc import Iterator

import uvicorn
import uvloop

from baton.api.admin.overview import Targets
from baton.api.auth import guard, users_by_key
from baton.api.connection import Connection
from baton.api.routes import build_app
from baton.config.network import listen
from baton.config.settings import Settings
from baton.controller.plan.plan import LaunchPlan
from baton.errors import SetupError
from baton.frontend.service import Service
from baton.server.frontend import Frontend
from baton.server.signals import Signals
from baton.telemetry.status import Cluster

log = logging.getLogger(__name__)


class HttpServer(uvicorn.Server):
    def __init__(
        self, service: Service, cluster: Cluster, settings: Settings, created: int
    ) -> None:
        targets = Targets(settings.ttft_target, settings.gap_target)
        app = build_app(service, cluster, created, targets, passthrough=settings.passthrough)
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

    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        """uvicorn would wait for every stream to finish, so the signals are handled here."""
        yield


def serve(settings: Settings) -> None:
    if settings.api_server_count > 1:
        _check_replicas(settings)
    with listen(settings.host, settings.port) as listener:  # before any download
        warn_if_open(listener.getsockname()[0], settings)
    plan = LaunchPlan(settings)
    listener = listen(settings.host, settings.port)
    if settings.api_server_count > 1:
        with listener:  # it has shown that no other server would share the port
            port = listener.getsockname()[1]
        listener = listen(settings.host, port, shared=True)
    with listener:
        uvloop.run(_serve(plan, listener))


def _check_replicas(settings: Settings) -> None:
    if settings.cluster_port + settings.api_server_count > 65536:
        raise SetupError("the frontends' control ports count up from --cluster-port; lower it")
    has_nodes = settings.launcher == "ray" and os.environ.get("RAY_ADDRESS", "") not in (
        "",
        "local",
    )
    if has_nodes and not settings.advertise_host:
        raise SetupError(
            "on a Ray cluster, --api-server-count needs --advertise-host: this node's address"
        )


def warn_if_open(address: str, settings: Settings) -> None:
    if not settings.api_key and not ipaddress.ip_address(address).is_loopback:
        log.warning("anyone who can reach %s can use this server; set --api-key", address)


async def _serve(plan: LaunchPlan, listener: socket.socket) -> None:
    signals = Signals()
    settings = dataclasses.replace(plan.settings, cluster_token=plan.network.token)
    async with contextlib.AsyncExitStack() as stack:
        if settings.api_server_count > 1:
            from baton.server.replicas.primary import PrimaryFrontend

            frontend: Frontend = PrimaryFrontend(plan, *listener.getsockname()[:2])
        else:
            frontend = Frontend(plan)
        stack.push_async_callback(frontend.close)
        await frontend.start()
        server = HttpServer(frontend.open_service(), frontend, settings, frontend.created)
        serving = asyncio.create_task(server.serve([listener]))
        watching = asyncio.create_task(_watch(frontend, plan, listener))
        waiting = asyncio.create_task(signals.wind_down(frontend.finish, settings.shutdown_timeout))
        done, _ = await asyncio.wait(
            [serving, watching, waiting], return_when=asyncio.FIRST_COMPLETED
        )
        watching.cancel()
        waiting.cancel()
        server.should_exit = True
    await serving  # every stream has had its error by now
    for task in done:
        task.result()


async def _watch(frontend: Frontend, plan: LaunchPlan, listener: socket.socket) -> None:
    host, port = listener.getsockname()[:2]
    url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
    await frontend.come_up(lambda who: log.info("waiting for workers to join %s: %s", url, who))
    gc.freeze()  # a full collection over all that start-up made would stall every stream
    await frontend.controller.log_workers()
    log.info("serving %s at %s", plan.settings.model, url)
    await frontend.watch()

"""`baton serve`: runs a frontend behind an HTTP server, until a signal ends it."""

import asyncio
import dataclasses
import gc
import ipaddress
import logging
import os
import socket

import uvloop

from baton.addresses import join_address
from baton.config.network import listen
from baton.config.settings import Settings
from baton.controller.plan.plan import LaunchPlan, plan_models
from baton.errors import SetupError
from baton.server.deployments import Deployments
from baton.server.frontend import Frontend
from baton.server.http import open_server, tls_context
from baton.server.replicas.primary import PrimaryFrontend
from baton.server.signals import Signals
from baton.server.tasks import race

log = logging.getLogger(__name__)


def serve(settings: Settings) -> None:
    if settings.api_server_count > 1:
        _check_replicas(settings)
    tls_context(settings)  # a bad file fails before a download
    with listen(settings.host, settings.port) as listener:  # a taken port fails before a download
        warn_if_open(listener.getsockname()[0], settings)
    plans = plan_models(settings)
    listener = listen(settings.host, settings.port)
    if settings.api_server_count > 1:
        with listener:  # binding without SO_REUSEPORT proved that no other server has the port
            port = listener.getsockname()[1]
        listener = listen(settings.host, port, shared=True)
    with listener:
        uvloop.run(_serve(plans, listener))


def _check_replicas(settings: Settings) -> None:
    if settings.cluster_port + settings.api_server_count > 65536:
        raise SetupError("the frontends' control ports count up from --cluster-port; lower it")
    has_cluster = os.environ.get("RAY_ADDRESS", "") not in ("", "local")
    if settings.launcher == "ray" and has_cluster and not settings.advertise_host:
        raise SetupError(
            "on a Ray cluster, --api-server-count needs --advertise-host: this node's address"
        )


def warn_if_open(address: str, settings: Settings) -> None:
    if not settings.api_key and not ipaddress.ip_address(address).is_loopback:
        log.warning("anyone who can reach %s can use this server; set --api-key", address)


async def _serve(plans: list[LaunchPlan], listener: socket.socket) -> None:
    signals, first = Signals(), plans[0]
    settings = dataclasses.replace(first.settings, cluster_token=first.network.token)
    host, port = listener.getsockname()[:2]
    scheme = "https" if settings.ssl_certfile else "http"
    if settings.api_server_count > 1:
        frontend: Frontend = PrimaryFrontend(first, host, port)
    else:
        frontend = Frontend(Deployments(settings))
    models = ", ".join(plan.settings.model for plan in plans)
    async with open_server(frontend, frontend.start(plans), frontend, settings) as server:
        await race(
            asyncio.shield(server.start(listener)),
            _watch(frontend, models, f"{scheme}://{join_address(host, port)}"),
            signals.wind_down(frontend.finish, settings.shutdown_timeout),
        )


async def _watch(frontend: Frontend, models: str, url: str) -> None:
    await frontend.come_up(lambda who: log.info("waiting for workers to join %s: %s", url, who))
    gc.freeze()  # a full collection over all the objects of start-up would stall every stream
    await frontend.log_workers()
    log.info("serving %s at %s", models, url)
    await frontend.watch()

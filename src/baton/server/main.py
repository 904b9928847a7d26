"""`baton serve`: runs a frontend behind an HTTP server, until a signal ends it."""

import contextlib
import dataclasses
import gc
import ipaddress
import logging
import os
import socket
from collections.abc import AsyncIterator, Awaitable, Callable
from functools import partial
from typing import NamedTuple

import uvloop

from baton.addresses import join_address
from baton.config.network import listen
from baton.config.settings import Settings
from baton.controller.plan.plan import LaunchPlan, plan_models
from baton.errors import SetupError
from baton.server.deployments import Deployments
from baton.server.frontend import Frontend
from baton.server.http import open_server, tls_context
from baton.server.listeners import open_listeners
from baton.server.replicas.primary import Primary
from baton.server.signals import Signals
from baton.server.tasks import race

log = logging.getLogger(__name__)


class _Server(NamedTuple):
    """One frontend with its HTTP server, or the primary of several."""

    frontend: Frontend
    listen: Callable[[], None]
    retire: Callable[[], Awaitable[None]]


def serve(settings: Settings) -> None:
    if settings.api_server_count > 1:
        _check_replicas(settings)
    tls_context(settings)  # a bad file fails before a download
    with listen(settings.host, settings.port) as listener:  # a taken port fails before a download
        warn_if_open(listener.getsockname()[0], settings)
    plans = plan_models(settings)
    uvloop.run(_serve(plans, open_listeners(settings)))


def _check_replicas(settings: Settings) -> None:
    if settings.cluster_port + settings.api_server_count > 65535:
        raise SetupError("the frontends' control ports count up from --cluster-port; lower it")
    has_cluster = os.environ.get("RAY_ADDRESS", "") not in ("", "local")
    if settings.launcher == "ray" and has_cluster and not settings.advertise_host:
        raise SetupError(
            "on a Ray cluster, --api-server-count needs --advertise-host: this node's address"
        )


def warn_if_open(address: str, settings: Settings) -> None:
    if not settings.api_key and not ipaddress.ip_address(address).is_loopback:
        log.warning("anyone who can reach %s can use this server; set --api-key", address)


@contextlib.asynccontextmanager
async def _open(plans: list[LaunchPlan], listeners: list[socket.socket]) -> AsyncIterator[_Server]:
    first = plans[0]
    settings = dataclasses.replace(first.settings, cluster_token=first.network.token)
    if settings.api_server_count > 1:
        primary = Primary(first, listeners)
        try:
            await primary.start(plans)
            yield _Server(primary, primary.listen, primary.retire)
        finally:
            await primary.close()
    else:
        frontend = Frontend(Deployments(settings))
        async with open_server(frontend, frontend.start(plans), frontend, settings) as http:
            yield _Server(
                frontend,
                partial(http.start, listeners),
                partial(http.retire, frontend.is_computing),
            )


async def _serve(plans: list[LaunchPlan], listeners: list[socket.socket]) -> None:
    signals, settings = Signals(), plans[0].settings
    scheme = "https" if settings.ssl_certfile else "http"
    url = f"{scheme}://{join_address(*listeners[0].getsockname()[:2])}"
    models = ", ".join(plan.settings.model for plan in plans)
    async with _open(plans, listeners) as server:
        server.listen()
        await race(
            _watch(server.frontend, models, url),
            signals.wind_down(server.frontend.finish, settings.shutdown_timeout),
        )


async def _watch(frontend: Frontend, models: str, url: str) -> None:
    await frontend.come_up(lambda who: log.info("waiting for workers to join %s: %s", url, who))
    gc.freeze()  # a full collection over all the objects of start-up would stall every stream
    await frontend.log_workers()
    log.info("serving %s at %s", models, url)
    await frontend.watch()

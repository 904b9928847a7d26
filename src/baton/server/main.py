"""`baton serve`: runs a frontend behind an HTTP server, until a signal ends or upgrades it."""

import contextlib
import dataclasses
import gc
import ipaddress
import logging
import os
import socket
from collections.abc import AsyncIterator, Sequence
from functools import partial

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
from baton.server.store import open_responses
from baton.server.tasks import race
from baton.server.upgrade import joiners, link
from baton.server.upgrade.generation import Generation, Handover, Server, take_over
from baton.server.upgrade.hangups import Hangups
from baton.server.upgrade.keeper import Keeper

log = logging.getLogger(__name__)


def serve(settings: Settings) -> None:
    handover = take_over(settings)
    if settings.api_server_count > 1:
        _check_replicas(settings)
    tls_context(settings)  # a bad file fails before a download
    if handover and (inheritance := handover.inheritance):
        warn_if_open(handover.listeners[0].getsockname()[0], settings)
        settings = joiners.with_free_control_ports(settings)
        plans = list(map(inheritance.keep_weights, plan_models(settings)))
        return uvloop.run(_serve_as_successor(settings, plans, handover))
    hangups = Hangups()
    with listen(settings.host, settings.port) as listener:  # a taken port fails before a download
        warn_if_open(listener.getsockname()[0], settings)
    plans = plan_models(settings)
    uvloop.run(_serve_first(settings, plans, open_listeners(settings), hangups))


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


async def _serve_first(
    settings: Settings, plans: list[LaunchPlan], listeners: list[socket.socket], hangups: Hangups
) -> None:
    signals = Signals()

    async def serve_until_replaced(to_keeper: link.Link) -> None:
        await _serve(settings, plans, Handover(to_keeper, listeners, None), signals)
        if not signals.received.is_set():  # this process stays, as the keeper
            plans.clear()
            gc.unfreeze()
            gc.collect()

    await Keeper(listeners, hangups).run(serve_until_replaced, signals)


async def _serve_as_successor(
    settings: Settings, plans: list[LaunchPlan], handover: Handover
) -> None:
    await _serve(settings, plans, handover, Signals())


async def _serve(
    settings: Settings, plans: Sequence[LaunchPlan], handover: Handover, signals: Signals
) -> None:
    scheme = "https" if settings.ssl_certfile else "http"
    url = f"{scheme}://{join_address(*handover.listeners[0].getsockname()[:2])}"

    def waiting(who: str) -> None:
        log.info("waiting for workers to join %s: %s", url, who)

    async def watch(frontend: Frontend) -> None:
        if inheritance := handover.inheritance:
            await joiners.come_up_with(inheritance.joined, frontend, handover.link, waiting)
            await inheritance.restore(frontend)
        else:
            await frontend.come_up(waiting)
        gc.freeze()  # a full collection over all the objects of start-up would stall every stream
        await frontend.log_workers()
        await generation.announce()
        if settings.api_server_count == 1:  # or each replica does this
            server.responses.start()
        log.info("serving %s at %s", ", ".join(plan.settings.model for plan in plans), url)
        await frontend.watch()

    async with _open(plans, handover) as server:
        generation = Generation(server, handover, settings, signals)
        await race(watch(server.frontend), generation.run())


@contextlib.asynccontextmanager
async def _open(plans: Sequence[LaunchPlan], handover: Handover) -> AsyncIterator[Server]:
    first, listeners = plans[0], handover.listeners
    inherited = handover.inheritance.kv_endpoints if handover.inheritance else ()
    settings = dataclasses.replace(first.settings, cluster_token=first.network.token)
    if settings.api_server_count > 1:
        async with open_responses(settings) as responses:
            await responses.share()
            primary = Primary(first, listeners)
            primary.deployments.publishers.inherited = inherited
            try:
                await primary.start(plans)
                yield Server(primary, responses, primary.listen, primary.retire, primary.finish)
            finally:
                await primary.close()
    else:
        frontend = Frontend(Deployments(settings))
        frontend.deployments.publishers.inherited = inherited
        start = partial(frontend.start, plans)
        async with open_server(frontend, start, frontend, settings) as http:
            accept = partial(http.start, listeners)
            yield Server(frontend, http.responses, accept, http.retire, http.finish)

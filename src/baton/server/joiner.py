"""`baton worker`: a controller with no HTTP server, whose workers serve frontends elsewhere."""

import logging

import uvloop

from baton.config.settings import Settings
from baton.controller.controller import Controller
from baton.controller.plan.plan import LaunchPlan
from baton.server.background import start_autoscaler, start_discovery
from baton.server.signals import Signals
from baton.server.tasks import race
from baton.tls import client_context

log = logging.getLogger(__name__)


def work(settings: Settings) -> None:
    if settings.ca_file:
        client_context(settings.ca_file)  # a bad file fails before a download
    uvloop.run(_work(LaunchPlan(settings)))


async def _work(plan: LaunchPlan) -> None:
    signals, controller = Signals(), Controller(plan)
    try:
        ending = signals.wind_down(controller.finish, plan.settings.shutdown_timeout)
        await race(_watch(controller), ending)
    finally:
        await controller.close()


async def _watch(controller: Controller) -> None:
    start_discovery(controller)
    start_autoscaler(controller)
    await controller.start()
    await controller.come_up()
    await controller.log_workers()
    log.info("other workers reach this host at %s", controller.plan.network.advertise)
    await controller.watch()
    log.info("every worker has been drained")

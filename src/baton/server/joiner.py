"""`baton worker`: a controller with no HTTP server, whose workers serve frontends elsewhere."""

import asyncio
import contextlib
import logging

import uvloop

from baton.config.settings import Settings
from baton.controller.controller import Controller
from baton.controller.plan.plan import LaunchPlan
from baton.server.background import start_background_tasks
from baton.server.signals import Signals

log = logging.getLogger(__name__)


def work(settings: Settings) -> None:
    uvloop.run(_work(LaunchPlan(settings)))


async def _work(plan: LaunchPlan) -> None:
    signals = Signals()
    async with contextlib.AsyncExitStack() as stack:
        controller = Controller(plan)
        stack.push_async_callback(controller.close)
        ending = signals.wind_down(controller.finish, plan.settings.shutdown_timeout)
        tasks = [asyncio.create_task(_watch(controller)), asyncio.create_task(ending)]
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        for task in tasks:
            task.cancel()
    for task in done:
        task.result()


async def _watch(controller: Controller) -> None:
    start_background_tasks(controller)
    await controller.start()
    await controller.come_up()
    await controller.log_workers()
    log.info("other workers reach this host at %s", controller.plan.network.advertise)
    await controller.watch()
    log.info("every worker has been drained")

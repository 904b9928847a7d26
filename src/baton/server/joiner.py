"""`baton worker`: a crew with no HTTP server, whose workers serve other processes' frontends."""

import asyncio
import contextlib
import logging

import uvloop

from baton.config.settings import Settings
from baton.controller.controller import Crew
from baton.controller.plan.plan import Blueprint
from baton.server.signals import Signals

log = logging.getLogger(__name__)


def work(settings: Settings) -> None:
    uvloop.run(_work(Blueprint(settings)))


async def _work(blueprint: Blueprint) -> None:
    signals = Signals()
    async with contextlib.AsyncExitStack() as stack:
        crew = Crew(blueprint)
        stack.push_async_callback(crew.close)
        ending = signals.wind_down(crew.finish, blueprint.settings.shutdown_timeout)
        tasks = [asyncio.create_task(_watch(crew)), asyncio.create_task(ending)]
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        for task in tasks:
            task.cancel()
    for task in done:
        task.result()


async def _watch(crew: Crew) -> None:
    await crew.start()
    await crew.come_up()
    await crew.log_workers()
    log.info("other workers reach this host at %s", crew.blueprint.network.advertise)
    await crew.watch()
    log.info("every worker has been drained")

"""Starts the optional tasks that act on a controller: discovery and autoscaling."""

import asyncio
from functools import partial

from baton.cluster.discovery import Polling
from baton.controller.autoscale import Autoscaler
from baton.controller.controller import Controller


def start_discovery(controller: Controller) -> None:
    """Call this before `controller.start`, so that the task sees every worker join."""
    settings = controller.plan.settings
    if settings.broker:
        from baton.controller.nats.broker import Broker  # needs the nats extra

        controller.keep_running(Broker(controller).run())
    elif settings.join:
        polling = Polling(settings.join, controller.plan.network.token, settings.ca_file)
        controller.keep_running(polling.run(partial(controller.introduce, "join")))


def start_autoscaler(controller: Controller) -> asyncio.Task[None] | None:
    """With --autoscale, returns the task. It ends if cancelled, or with the controller."""
    if not controller.plan.settings.autoscale:
        return None
    task = asyncio.create_task(Autoscaler(controller).run())
    controller.keep_running(asyncio.wait_for(task, None))
    return task

"""Starts the optional tasks that act on a controller: discovery and autoscaling."""

from functools import partial

from baton.cluster.discovery import Polling
from baton.controller.autoscale import Autoscaler
from baton.controller.controller import Controller


def start_background_tasks(controller: Controller) -> None:
    """Call this before `controller.start`, so that the tasks see every worker join."""
    settings = controller.plan.settings
    if settings.broker:
        from baton.controller.nats.broker import Broker  # needs the nats extra

        controller.keep_running(Broker(controller).run())
    elif settings.join:
        polling = Polling(settings.join, controller.plan.network.token, settings.ca_file)
        controller.keep_running(polling.run(partial(controller.introduce, "join")))
    if settings.autoscale:
        controller.keep_running(Autoscaler(controller).run())

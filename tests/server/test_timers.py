"""A frontend whose deadlines or heartbeats have stopped must not go on saying that it is well."""

import pytest

from baton.config.settings import Settings
from baton.controller.plan.plan import LaunchPlan
from baton.server.deployments import Deployments
from baton.server.frontend import Frontend


@pytest.mark.parametrize("broken", ["deadlines", "heartbeats"])
async def test_a_fault_in_a_timer_ends_the_server(tiny, broken):
    plan = LaunchPlan(Settings(str(tiny), launcher="thread", kv_tokens=1024))
    frontend = Frontend(Deployments(plan.settings))
    try:
        await frontend.start([plan])
        await frontend.come_up()
        [deployment] = frontend.deployments
        if broken == "deadlines":
            deployment.dispatcher.starting = None
        else:
            deployment.controller.membership._by_id["nobody"] = None
        with pytest.raises((TypeError, AttributeError), match="NoneType"):
            await frontend.watch()
    finally:
        await frontend.close()

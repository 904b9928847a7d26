"""A frontend whose deadlines or heartbeats have stopped must not go on saying that it is well."""

import pytest

from baton.config.settings import Settings
from baton.controller.plan.plan import Blueprint
from baton.server.frontend import Deployment


@pytest.mark.parametrize("broken", ["deadlines", "heartbeats"])
async def test_a_fault_in_a_timer_ends_the_server(tiny, broken):
    deployment = Deployment(Blueprint(Settings(str(tiny), launcher="thread", kv_tokens=1024)))
    try:
        await deployment.start()
        await deployment.come_up()
        if broken == "deadlines":
            deployment.dispatcher.starting = None
        else:
            deployment.crew.members._pulses["nobody"] = None
        with pytest.raises((TypeError, AttributeError), match="NoneType"):
            await deployment.watch()
    finally:
        await deployment.close()

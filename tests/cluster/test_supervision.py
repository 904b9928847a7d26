"""No fault of one worker, or of its launcher, silently ends the tasks that watch the workers."""

import asyncio
import sys

from msgspec.structs import replace

from baton.cluster.channel import ControlClient
from baton.cluster.launch.processes import ProcessLauncher
from baton.cluster.launch.supervisor import Supervisor
from baton.engine.costs import guess_costs
from baton.protocol.messages import Hello, Rejected, Welcome
from baton.protocol.workers import Endpoint, Limits, Placement, WorkerInfo, WorkerSpec
from baton.router.dispatcher import Dispatcher
from baton.router.policy.choice import RoutingOptions
from tests.support.rig import until
from tests.support.simulation import FINGERPRINT

LIMITS = Limits(8, 8, 8)
INFO = WorkerInfo(
    *("a", "both", 1, "host", "native", "native-1", frozenset(), FINGERPRINT, LIMITS),
    Endpoint("tcp", "", ""),
    guess_costs(FINGERPRINT.config, 1, 0),
)


def test_a_link_that_greets_under_two_names_does_not_end_the_heartbeats():
    async def scenario():
        dispatcher = Dispatcher("token", RoutingOptions(), 0.5)
        members = dispatcher.membership
        removals = [members.follow(name).removed for name in "ab"]
        link = ControlClient(members.address, Hello("token", INFO))
        await asyncio.to_thread(link.receive)
        link.send([Hello("token", replace(INFO, id="b"))])
        await asyncio.wait_for(asyncio.gather(*removals), 20)
        assert not members.heartbeats.done()
        link.close()
        dispatcher.close()

    asyncio.run(scenario())


async def test_a_worker_that_joins_first_does_not_decide_the_arithmetic_class():
    dispatcher = Dispatcher("token", RoutingOptions())
    members, links = dispatcher.membership, {}
    members.keep_to_own_class(None)
    members.follow("own")

    def greet(name, arithmetic, role="both"):
        info = replace(INFO, id=name, arithmetic=arithmetic, role=role)
        links[name] = ControlClient(members.address, Hello("token", info))

    async def answer_to(name):
        return (await asyncio.to_thread(links[name].receive))[0]

    greet("unlike", "cuda-sm80")
    greet("like", "cuda-sm90")
    greet("encoder", "", "encode")
    assert isinstance(await answer_to("encoder"), Welcome)
    await until(lambda: len(members._held) == 2)
    greet("own", "cuda-sm90")
    assert isinstance(await answer_to("own"), Welcome)
    assert isinstance(await answer_to("like"), Welcome)
    assert isinstance(refusal := await answer_to("unlike"), Rejected)
    assert "arithmetic is cuda-sm80, where the cluster has cuda-sm90" in refusal.reason
    for link in links.values():
        link.close()
    dispatcher.close()


def test_a_launcher_that_breaks_is_a_failure_and_leaves_no_seat():
    async def scenario():
        dispatcher = Dispatcher("token", RoutingOptions())
        dispatcher.membership.ready["other"] = INFO  # so that a replacement is tried
        command = [sys.executable, "-c", ""]
        supervisor = Supervisor(ProcessLauncher(command), dispatcher.membership)
        await supervisor.start(WorkerSpec("", "both", "", "", (), "", None, LIMITS, Placement(1)))
        command.append("\0")  # which Popen refuses with a ValueError
        await asyncio.wait_for(supervisor.wait_for_exit(supervisor.children[0]), 20)
        assert not supervisor.children
        assert "null byte" in str(supervisor.failures[0])
        dispatcher.close()

    asyncio.run(scenario())

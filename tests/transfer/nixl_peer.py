"""A holder and taker on the host whose address it is given, which obeys test_nixl.py's lines."""

import sys

import msgspec

from baton.protocol.workers import Endpoint
from baton.transfer import agent, wire
from tests.support.lender import Rig


def say(line):
    print(line, flush=True)


def pull(rig, endpoint, pause):
    post = agent.Agent.post

    def paused(*arguments):
        agent.Agent.post = post
        say("about to read")
        input()
        return post(*arguments)

    agent.Agent.post = paused if pause else post
    rig.target.clear(range(8))
    try:
        list(rig.taker(of=endpoint).pull(0, [0, 1, 2]))
    except wire.TransferError as error:
        return error
    assert [rig.target.block(i) for i in range(3)] == [rig.source.block(i) for i in rig.blocks]
    return rig.taking._noted[endpoint.incarnation]


if __name__ == "__main__":
    wire.SILENCE_SECONDS, agent._AVOID_SECONDS = 1.5, 0
    with Rig("nixl", own="nixl", incarnation=sys.argv[1], host=sys.argv[1]) as rig:
        say(msgspec.json.encode(rig.holder.endpoint).decode())
        mine = rig.taking.by_name["nixl"].agent
        for line in sys.stdin:
            match line.split():
                case [("pull" | "pause") as verb, endpoint]:
                    say(pull(rig, msgspec.json.decode(endpoint, type=Endpoint), verb == "pause"))
                case ["reads"]:
                    mine.reaches("")  # which looks for those that have ended
                    say(agent._SLOTS - len(mine._free))
                case ["written"]:
                    say(any(rig.target.memory))

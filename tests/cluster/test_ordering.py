"""A batch that has been overtaken on a real control connection is dropped."""

import asyncio

from baton.cluster.channel import ControlClient, ControlServer
from baton.protocol.messages import AskLoad, CachedMedia, Hello
from tests.support.simulation import FakeWorker


async def test_an_overtaken_batch_is_dropped_in_each_direction():
    received = asyncio.Queue()
    server = ControlServer(lambda *batch: received.put_nowait(batch), "token")
    client = ControlClient(server.address, Hello("token", FakeWorker("a", "both").info))
    link, _ = await received.get()
    server.keep_order(link)
    numbers = 1, 3, 2, 4
    client._numbers, server._numbers = iter(numbers), iter(numbers)
    for number in numbers:
        client.send([CachedMedia([number])])
        server.send(link, [AskLoad(number)])
    assert [(await received.get())[1][0].keys for _ in range(3)] == [[1], [3], [4]]
    commands = [await asyncio.to_thread(client.receive) for _ in numbers]
    assert commands == [[AskLoad(1)], [AskLoad(3)], [], [AskLoad(4)]]
    client.close()
    server.close()

"""KV events, read as a subscriber to vLLM would read them."""

import asyncio
import re
from contextlib import closing

import msgspec
import pytest
import zmq

from baton.errors import SetupError
from baton.protocol.cache_events import Removed, Stored
from baton.protocol.messages import CacheEvents
from baton.protocol.sequence import Scope
from baton.telemetry.kv_events import KEPT_BATCHES, KvEvents
from tests.support.server import SPLIT, Server
from tests.support.tools import eventually


class Event(msgspec.Struct, tag=True, forbid_unknown_fields=True):
    pass


class BlockStored(Event):
    block_hashes: list[int]
    parent_block_hash: int | None
    token_ids: list[int]
    block_size: int
    lora_id: int | None
    medium: str | None
    lora_name: str | None
    extra_keys: list[tuple[str, ...] | None] | None = None
    group_idx: int | None = None


class BlockRemoved(Event):
    block_hashes: list[int]
    medium: str | None


class AllBlocksCleared(Event):
    pass


class Batch(msgspec.Struct, array_like=True):
    timestamp: float
    events: list[BlockStored | BlockRemoved | AllBlocksCleared]
    rank: int


def read(frames):
    number = int.from_bytes(frames[-2], "big", signed=True)
    return None if number == -1 else (number, msgspec.msgpack.decode(frames[-1], type=Batch))


def connect(kind, address):
    socket = zmq.Context.instance().socket(kind)
    socket.linger, socket.rcvtimeo = 0, 10_000
    socket.connect(address)
    return socket


def replay(address, first):
    with connect(zmq.DEALER, address) as socket:
        socket.send(b"not a number")
        socket.send_multipart([b"", first.to_bytes(8, "big")])
        return dict(iter(lambda: read(socket.recv_multipart()), None))


def test_a_subscriber_and_a_replay_see_each_worker_s_pages(tiny):
    with Server(tiny, *SPLIT, "--kv-events", 0, "--kv-events-topic", "kv") as server:
        live, kept = re.search(r"KV events at (\S+), replay at (\S+)", server.log).groups()
        assert live.startswith("tcp://127.0.0.1:")
        assert kept.startswith("tcp://127.0.0.1:")
        with connect(zmq.SUB, live) as socket:
            socket.subscribe("kv")
            eventually(lambda: server.call("/reset_prefix_cache", b"") and socket.poll(50))
            server.complete(prompt := list(range(10, 106)), max_tokens=3, cache_salt="pepper")
            server.call("/reset_prefix_cache", b"")
            replayed, heard = replay(kept, 0), {}
            while max(replayed) not in heard:
                heard.update([read(socket.recv_multipart())])
    assert list(replayed) == list(range(len(replayed)))
    assert heard == {number: batch for number, batch in replayed.items() if number >= min(heard)}
    for rank in (0, 1):
        told = [event for batch in heard.values() if batch.rank == rank for event in batch.events]
        stored = [event for event in told if isinstance(event, BlockStored)]
        assert [token for event in stored for token in event.token_ids] == prompt
        assert all(len(e.token_ids) == e.block_size * len(e.block_hashes) for e in stored)
        parents = [None, *(event.block_hashes[-1] for event in stored[:-1])]
        assert [event.parent_block_hash for event in stored] == parents
        assert [keys for event in stored for keys in event.extra_keys] == [("pepper",), None, None]
        assert told[-1] == AllBlocksCleared()


async def test_a_gap_or_a_departure_clears_the_rank():
    with closing(KvEvents("0")) as events:
        events.cached("a", CacheEvents(0, [], everything=[]))
        events.cached("b", CacheEvents(0, [Removed(1), Removed(2**64 - 1)]))
        events.cached("a", CacheEvents(2, [], everything=[5]))
        events.left("b")
        events.cached("c", CacheEvents(0, [Removed(3)]))
        batches = await asyncio.to_thread(replay, events.replay_address, 0)
    assert [(batch.rank, batch.events) for batch in batches.values()] == [
        (1, [BlockRemoved([1, 2**64 - 1], "CPU")]),
        (0, [AllBlocksCleared()]),
        (1, [AllBlocksCleared()]),
        (1, [BlockRemoved([3], "CPU")]),
    ]


async def test_the_last_batches_are_replayed_whole():
    with closing(KvEvents("0")) as events:
        for number in range(end := KEPT_BATCHES + 5):
            events.cached("a", CacheEvents(number, [Removed(number)]))
        for asked, first in [(0, 5), (end - 2, end - 2), (end, end)]:
            batches = await asyncio.to_thread(replay, events.replay_address, asked)
            assert list(batches) == list(range(first, end))


async def test_it_connects_to_a_subscriber_that_binds():
    with zmq.Context.instance().socket(zmq.SUB) as socket:
        socket.subscribe("")
        with closing(KvEvents(f">{socket.bind_to_random_port('tcp://127.0.0.1')}")) as events:
            eventually(lambda: events.cached("a", CacheEvents(0, [Removed(1)])) or socket.poll(50))
        assert read(socket.recv_multipart())[1].events[-1] == BlockRemoved([1], "CPU")


async def test_an_endpoint_that_cannot_be_used_is_named():
    with closing(KvEvents("0")) as taken:
        for endpoint in ["nonsense", "70000", taken.address]:
            with pytest.raises(SetupError, match=endpoint):
                KvEvents(endpoint)


async def test_every_page_of_an_adapter_has_its_name_though_only_the_first_says_it():
    def page(key, parent=None, scope=None):
        return Stored(key, parent, (key,) * 32, scope)

    batches = [
        [page(1, scope=Scope(adapter="d1")), page(2, scope=Scope())],
        [page(3, 1), page(4, 2), page(5, scope=Scope(adapter="unloaded"))],
    ]
    with closing(KvEvents("0")) as events:
        events.adapter_name = {"d1": "sql"}.get
        for number, batch in enumerate(batches):
            events.cached("a", CacheEvents(number, batch))
        heard = await asyncio.to_thread(replay, events.replay_address, 0)
    stored = [event for batch in heard.values() for event in batch.events]
    assert [event.lora_name for event in stored] == ["sql", None, "sql", None, "unloaded"]
    assert [event.extra_keys for event in stored[2:4]] == [[("sql",)], [None]]

"""vLLM's KV events, as Baton's pages."""

import asyncio

import msgspec
import pytest
import zmq
import zmq.asyncio

from baton.protocol.cache_events import Removed, Stored
from baton.protocol.media import FILE_ROWS, Span, Stretch
from baton.protocol.pages import short_keys
from baton.protocol.sequence import Sampling, Scope, Sequence
from baton.worker.vllm import bodies
from baton.worker.vllm.cache_index import CacheIndex
from baton.worker.vllm.subscriber import (
    AllBlocksCleared,
    BlockRemoved,
    BlockStored,
    Subscriber,
    read_batch,
)
from tests.support.rig import until

ROOT, TOKENS = b"fingerprint", tuple(range(1000, 1481))


def asking(tokens=TOKENS, **fields):
    return Sequence(tokens, Sampling(1, 9), **fields)


def blocks(size, first=0, last=None, **fields):
    names = list(range(first, last or len(TOKENS) // size))
    tokens = list(TOKENS[first * size : (first + len(names)) * size])
    return BlockStored(names, first - 1 if first else None, tokens, size, **fields)


@pytest.mark.parametrize("size", [1, 16, 32, 48, 160])
def test_blocks_of_any_size_give_the_routers_own_keys(size):
    index = CacheIndex(ROOT)
    index.apply(0, [blocks(size, 0, 1), blocks(size, 1)])
    keys = short_keys(ROOT, Scope(), TOKENS)
    assert [(e.key, e.parent) for e in index.events] == list(zip(keys, [None, *keys], strict=False))
    assert index.find(asking()) == (480, 0)
    index.apply(0, [BlockRemoved([479 // size])])
    assert index.find(asking())[0] == 479 // size * size // 32 * 32


def test_a_page_stays_until_no_rank_has_it():
    index = CacheIndex(ROOT)
    index.apply(0, [blocks(32, 0, 2)])
    index.apply(1, [blocks(32, 0, 3)])
    assert index.find(asking()) == (96, 1)
    index.apply(1, [AllBlocksCleared()])
    assert index.find(asking()) == (64, 0)
    assert [type(event) for event in index.events] == [Stored] * 3 + [Removed]


def test_salts_adapters_offloaded_blocks_and_orphans_are_kept_apart():
    index = CacheIndex(ROOT)
    for others in ({"lora_name": "a"}, {"medium": "CPU"}, {"first": 1}):
        index.apply(0, [blocks(32, **others)])
    index.apply(0, [blocks(32, group_idx=1, kv_cache_spec_kind="sliding_window")])
    assert not index.pages
    index.apply(0, [blocks(32, 0, 2, extra_keys=[["pepper"], None], group_idx=0)])
    index.apply(0, [BlockRemoved([0], group_idx=1), BlockRemoved([0], "CPU", 0)])
    assert index.find(asking()) == (0, None)
    assert index.find(asking(scope=Scope(salt=b"pepper"))) == (64, 0)


def test_a_salt_is_known_by_the_spelling_that_vllm_was_given():
    index, salted = CacheIndex(ROOT), asking(scope=Scope(salt=b"ann@example.com/1"))
    index.expect(salted)
    sent = bodies.to_prefill(salted, {}).fields["cache_salt"]
    assert sent.isalnum()
    index.apply(0, [blocks(32, 0, 1, extra_keys=[[sent]])])
    assert index.find(salted) == (32, 0)


def test_a_prompts_pictures_are_cached_for_as_long_as_their_blocks():
    def showing(key):
        return asking(media=(Span(40, Stretch(FILE_ROWS), key, 0, FILE_ROWS),))

    index, key = CacheIndex(ROOT), b"k" * 32
    index.expect(showing(key))
    index.apply(0, [blocks(32, 0, 4, extra_keys=[None, *[[[key.hex(), 0]]] * 2, None])])
    assert index.find(showing(key))[0] == 96
    assert index.find(showing(b"another"))[0] == index.find(asking())[0] == 32
    index.apply(0, [BlockRemoved([2])])
    assert index.find(showing(key))[0] == 32


def test_older_releases_arrays_and_unknown_events_are_read():
    events = [
        ["BlockStored", [7], None, [1, 2], 2, None],
        ["BlockRemoved", [b"x"]],
        {"type": "New"},
    ]
    assert read_batch(msgspec.msgpack.encode([0.0, events])) == [
        BlockStored([7], None, [1, 2], 2),
        BlockRemoved([b"x"]),
    ]


@pytest.mark.parametrize("kept", [[0, 1, 2], [2]])
async def test_a_gap_is_replayed_or_else_clears_the_rank(tmp_path, kept):
    def batch(number):
        return [b"", number.to_bytes(8), msgspec.msgpack.encode([0.0, [BlockRemoved([number])]])]

    told, context = [], zmq.asyncio.Context.instance()
    with context.socket(zmq.XPUB) as publisher, context.socket(zmq.ROUTER) as replayer:
        publisher.bind(events := f"ipc://{tmp_path}/e")
        replayer.bind(replay := f"ipc://{tmp_path}/r")
        following = asyncio.create_task(Subscriber(events, replay, binds=False).follow(told.extend))
        await publisher.recv()
        for numbers in ([], kept):
            client, *_ = await replayer.recv_multipart()
            for frames in [*map(batch, numbers), [b"", b"\xff" * 8, b""]]:
                await replayer.send_multipart([client, b"", *frames])
            await publisher.send_multipart(batch(2 + bool(numbers)))
        await until(lambda: BlockRemoved([3]) in told)
        following.cancel()
    assert told == [AllBlocksCleared()] * (kept == [2]) + [BlockRemoved([n]) for n in [*kept, 3]]

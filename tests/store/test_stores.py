"""The three stores keep one contract. The NATS one runs on a real broker with small messages."""

import asyncio
import contextlib
import os
import random
import shutil
import sqlite3
import stat
import subprocess
import sys
from pathlib import Path

import pytest
from msgspec.structs import replace

from baton.cluster.nats import responses as on_nats
from baton.cluster.nats.connection import NatsConnection, NatsOptions
from baton.errors import SetupError
from baton.store.base import Head, Limits, StoreError
from baton.store.memory import MemoryStore
from baton.store.sqlite import FILE_NAME, SqliteStore
from tests.support.broker import NatsServer, Spy

LIMITS = Limits(bytes=1000, seconds=100)


@pytest.fixture(scope="module")
def broker():
    with NatsServer("max_payload: 16384") as broker:
        yield broker


def nats_store(broker, namespace, token="a token of the cluster"):
    return on_nats.NatsStore(NatsConnection(broker.url, NatsOptions()), token, namespace, LIMITS)


@contextlib.asynccontextmanager
async def opened(folder, limits=LIMITS):
    store = SqliteStore(folder, limits)
    try:
        await store.open()
        yield store
    finally:
        await store.close()


@pytest.fixture(params=["memory", "sqlite", "nats"])
async def store(request, tmp_path):
    if request.param == "sqlite":
        async with opened(tmp_path) as store:
            yield store
    elif request.param == "nats":
        yield (store := nats_store(request.getfixturevalue("broker"), os.urandom(4).hex()))
        await store.close()
    else:
        yield MemoryStore(LIMITS)


def head(id, used=0, owner="ann", size=100, **fields):
    return Head(id=id, owner=owner, used=used, size=size, **fields)


async def kept(store, ids):
    return "".join([id for id in ids if await store.get(id)])


async def test_parts_come_back_whole_until_they_are_deleted(store):
    large = random.Random(0).randbytes(100_000)
    written = await store.write(head("a"), {"large": large, "empty": b""})
    assert await store.get("a") == written
    assert await store.read([("a", "large"), ("a", "empty"), ("a", "none")]) == [large, b"", None]
    await store.delete("a")
    assert (await store.get("a"), await store.read([("a", "large")])) == (None, [None])
    assert await store.write(written) is None  # its holder cannot bring it back


async def test_one_of_many_gets_a_lapsed_lease(store):
    await store.write(head("a", lease=5))
    await store.write(head("b", lease=50))
    [lapsed] = await store.lapsed(10)
    claims = await asyncio.gather(*(store.write(replace(lapsed, lease=n)) for n in range(20, 30)))
    assert [claim for claim in claims if claim] == [await store.get("a")]
    assert await store.lapsed(10) == []


async def test_the_user_with_the_most_loses_their_oldest(store):
    await store.write(head("a", 0))
    for used, id in enumerate("bcdefghijklm", 1):
        await store.write(head(id, used, "bob"))
    assert await kept(store, "abcdefghijklm") == "aefghijklm"
    for used, id in enumerate("nopqrs", 20):
        await store.write(head(id, used))
    assert await kept(store, "aefghijklmnopqrs") == "ijklmopqrs"


async def test_a_full_store_says_so_and_evicts_no_running_work(store):
    await store.write(head("a", size=600, lease=5))
    await store.write(head("b", owner="bob"))
    for size in (400, 2000):
        with pytest.raises(StoreError, match=r"is full.*--response-store-gb") as refused:
            await store.write(head("c", size=size))
        assert refused.value.status == 507
    await store.write(head("d", owner="bob", size=400))  # which is within Bob's share
    assert await kept(store, "abcd") == "abd"


async def test_a_chain_stays_whole_while_its_end_is_in_use(store):
    await store.write(head("a", 0))
    await store.write(head("b", 1, previous="a"))
    await store.write(head("x", 2, previous="a"))
    await store.write(head("c", 90, previous="b"))
    await store.expire(150)
    assert [each.id for each in await store.chain("c")] == ["c", "b", "a"]
    assert await kept(store, "x") == ""
    await store.expire(200)
    assert await kept(store, "abc") == ""


async def test_a_chain_that_fills_the_store_does_not_evict_its_own_start(store):
    await store.write(head("a", size=500))
    await store.write(head("b", 1, size=500, previous="a"))
    with pytest.raises(StoreError, match="is full"):
        await store.write(head("c", 2, previous="b"))
    assert await kept(store, "abc") == "ab"


WRITER = """
import asyncio, itertools, pathlib, sys
from baton.store.base import Head, Limits
from baton.store.sqlite import SqliteStore

async def main():
    await (store := SqliteStore(pathlib.Path(sys.argv[1]), Limits(1 << 30, 1e9))).open()
    for id in (f"{sys.argv[2]}-{number}" for number in itertools.count()):
        await store.write(Head(id=id, owner="ann", used=0, size=1), {"part": id.encode() * 9999})
        print(id, flush=True)

asyncio.run(main())
"""


async def test_writers_that_are_killed_lose_nothing_that_was_acknowledged(tmp_path):
    def write_and_kill():
        commands = [[sys.executable, "-c", WRITER, tmp_path, name] for name in "abc"]
        writers = [subprocess.Popen(each, stdout=subprocess.PIPE, text=True) for each in commands]
        lines = [writer.stdout.readline() for writer in writers for _ in range(10)]
        for writer in writers:
            writer.kill()
            with writer:
                lines += writer.stdout.readlines()
        return [line.strip() for line in lines]

    ids = await asyncio.to_thread(write_and_kill)
    async with opened(tmp_path) as store:
        assert await store.read([(id, "part") for id in ids]) == [id.encode() * 9999 for id in ids]


async def test_its_files_are_private_and_forget_what_is_deleted(tmp_path):
    async with opened(folder := tmp_path / "state") as store:
        await store.write(head("a"), {"part": b"a secret" * 2000})
        modes = {stat.S_IMODE(path.stat().st_mode) for path in folder.iterdir()}
        assert (modes, stat.S_IMODE(folder.stat().st_mode)) == ({0o600}, 0o700)
        await store.delete("a")
    assert not any(b"a secret" in path.read_bytes() for path in folder.iterdir())


def with_pragma(pragma):
    def edit(path):
        with contextlib.closing(sqlite3.connect(path)) as db:
            db.execute(f"PRAGMA {pragma}")

    return edit


@pytest.mark.parametrize(
    ("spoil", "said"),
    [
        (with_pragma("user_version = 2"), "has format version 2"),
        (with_pragma("application_id = 7"), "is not a store of Baton's"),
        (lambda path: path.write_bytes(b"junk" * 2000), "it is damaged"),
        (lambda path: os.truncate(path, 6000), "it is damaged"),
    ],
)
async def test_a_file_that_it_cannot_use_is_refused_and_left_alone(tmp_path, spoil, said):
    shutil.copy(Path(__file__).with_name("version-1") / FILE_NAME, path := tmp_path / FILE_NAME)
    spoil(path)
    before = path.read_bytes()
    with pytest.raises(SetupError, match=said):
        async with opened(tmp_path):
            pass
    assert path.read_bytes() == before


async def test_a_full_disk_is_an_error_that_loses_nothing(tmp_path):
    async with opened(tmp_path) as store:
        await store.write(head("a"), {"part": b"first"})
        await store._run(lambda: store._db.execute("PRAGMA max_page_count = 30").fetchall())
        with pytest.raises(StoreError, match="has a full disk"):
            await store.write(head("b"), {"part": bytes(1 << 20)})
        assert (await kept(store, "ab"), await store.read([("a", "part")])) == ("a", [b"first"])


async def test_the_broker_holds_no_text_and_nothing_of_what_is_deleted(broker):
    first, second = nats_store(broker, "shared"), nats_store(broker, "shared")
    stranger = nats_store(broker, "shared", "another cluster's token")
    with Spy(broker) as spy:
        heard = spy.listen("baton.shared.responses.>")
        written = await first.write(head("a", lease=1), {"part": b"a secret"})
        assert await second.lapsed(2) == [written]
        with pytest.raises(StoreError, match="another cluster token"):
            await stranger.get("a")
        await second.delete("a")
        await second.expire(1e12)
        assert spy.run(spy.js.stream_info("baton_shared_responses")).state.messages == 0
        assert heard
        assert not any(b"a secret" in each.data or b'"ann"' in each.data for each in heard)
    await asyncio.gather(first.close(), second.close(), stranger.close())


async def test_a_newer_stream_is_refused_by_name(broker, monkeypatch):
    monkeypatch.setattr(on_nats, "REPLY_SECONDS", 1.0)
    with Spy(broker) as spy:
        name, description = "baton_new_responses", "Baton's stored responses, format 2"
        spy.run(spy.js.add_stream(name=name, description=description))
    store = nats_store(broker, "new")
    with pytest.raises(StoreError, match="baton_new_responses has format version 2"):
        await store.write(head("a"))
    await store.close()

"""The intake, with a processor that crashes, stalls or refuses on cue."""

import asyncio
import itertools
import sys

import psutil
import pytest
from aiohttp import web

from baton.errors import RequestError, SetupError
from baton.media import intake as module
from baton.media.fetch import Fetcher
from baton.media.intake import Attachment, Intake
from baton.media.limits import Limits
from baton.media.processor.client import ProcessorClient
from baton.media.processor.messages import Setup
from tests.support import scripted_processor
from tests.support.media_files import data_url


@pytest.fixture
async def start():
    opened = []

    async def start(folder="", seconds=30.0, cache_bytes=1 << 26):
        command, limits = [sys.executable, scripted_processor.__file__], Limits()
        processor = ProcessorClient(Setup(folder, limits, "{}"), seconds, command)
        fetcher = Fetcher(limits, ["127.0.0.1"], None)
        opened.append(Intake(fetcher, processor, limits, {}, b"", cache_bytes))
        await opened[-1].start()
        return opened[-1]

    children = set(psutil.Process().children())
    yield start
    for intake in opened:
        assert (intake._items.by_user, intake._bytes.by_user, intake._flights) == ({}, {}, {})
        await intake.close()
    assert set(psutil.Process().children()) <= children


@pytest.fixture
async def stalling():
    """Gives URLs that send so many bytes, and then wait for ever."""

    async def answer(request):
        await (response := web.StreamResponse()).prepare(request)
        await response.write(bytes(int(request.query["size"])))
        await asyncio.Event().wait()

    server, numbers = web.Server(answer, handler_cancellation=True), itertools.count()
    async with await asyncio.get_running_loop().create_server(server, "127.0.0.1") as listener:
        port = listener.sockets[0].getsockname()[1]
        yield lambda size: f"http://127.0.0.1:{port}/{next(numbers)}?size={size}"
        await server.shutdown(0.1)


async def take(intake, *files, detail=None, salt=b"", user="", **options):
    """Each file is its bytes, or a URL."""
    urls = [file if isinstance(file, str) else data_url(file) for file in files]
    parts = [Attachment("image", url, detail, f"part[{i}]") for i, url in enumerate(urls)]
    return list((await intake.take(parts, options, salt, user=user)).values())


async def refusal(taking):
    with pytest.raises(RequestError) as caught:
        await taking
    return caught.value.status


async def until(condition):
    async with asyncio.timeout(30):
        while not condition():  # noqa: ASYNC110 (nothing signals it)
            await asyncio.sleep(0.005)


async def abandon(tasks):
    """They must all be running still."""
    for task in tasks:
        assert task.cancel()
    await asyncio.wait(tasks)


async def test_an_item_is_prepared_once_for_each_content_and_options(start):
    intake, file = await start(), b"sleep 0.1".ljust(3 << 20)
    [a, b], [c] = await asyncio.gather(take(intake, file, file), take(intake, file))
    assert [a] == [b] == [c] == await take(intake, file, size=None)
    assert a.payload == file
    [sized] = await take(intake, b"x", a=1, b=2)
    assert [sized] == await take(intake, b"x", b=2, a=1)
    others = [*await take(intake, b"x", b"y"), *await take(intake, b"x", detail="low")]
    assert len({item.key for item in (sized, *others)}) == 4
    intake.clear()
    [again] = await take(intake, file)
    assert (again.key, again.text.split()[1]) == (a.key, "5")


async def test_the_cache_drops_what_was_used_least_recently(start):
    intake = await start(cache_bytes=25_000)
    a, b, c = (letter * 10_000 for letter in (b"a", b"b", b"c"))
    first = {file: await take(intake, file) for file in (a, b)}
    for file in (a, c, b"too large".ljust(30_000)):
        await take(intake, file)
    assert await take(intake, a) == first[a]
    assert await take(intake, b) != first[b]


@pytest.mark.parametrize(
    ("file", "message"),
    [
        (b"crash", "crashes"),
        (b"sleep 60", "within 1.5 seconds"),
        (b"refuse", "not a picture"),
        (b"raise", "KeyError"),
    ],
)
async def test_only_the_guilty_item_fails(start, file, message):
    intake = await start(seconds=1.5)

    async def neighbour():
        await asyncio.sleep(1.3 * (file == b"sleep 60"))
        return await take(intake, b"sleep 0.4")

    [item], error = await asyncio.gather(
        neighbour(), take(intake, b"fine", file), return_exceptions=True
    )
    assert item.payload == b"sleep 0.4"
    assert (error.status, error.param) == (400, "part[1]")
    assert str(error).startswith("part[1]: ")
    assert message in str(error)


async def test_one_request_s_slow_items_hold_up_no_other(start):
    intake = await start()
    slow = asyncio.create_task(take(intake, *(b"sleep 20 %d" % n for n in range(8))))
    await asyncio.sleep(0.1)
    [item] = await asyncio.wait_for(take(intake, b"quick"), 10)
    assert item.payload == b"quick"
    slow.cancel()
    await asyncio.sleep(0.05)


async def test_an_item_outlives_one_of_those_who_wait_for_it(start):
    intake = await start()
    leaving, staying = (asyncio.create_task(take(intake, b"sleep 0.3")) for _ in range(2))
    await asyncio.sleep(0.1)
    leaving.cancel()
    assert (await staying)[0].text.endswith(" 0")


async def test_requests_with_different_salts_share_nothing(start):
    intake, file = await start(), b"sleep 0.1"
    [a], [b] = await asyncio.gather(take(intake, file, salt=b"a"), take(intake, file, salt=b"b"))
    [c] = await take(intake, file)
    assert len({item.key for item in (a, b, c)}) == len({item.text for item in (a, b, c)}) == 3
    assert await take(intake, file, salt=b"a") == [a]


async def test_unfinished_downloads_count_and_leave_room_for_others(start, stalling, monkeypatch):
    monkeypatch.setattr(module, "MAX_BYTES", 16_000)  # 12,000 for a user, and 9,000 for a request
    intake, stalled = await start(), []
    assert await refusal(take(intake, stalling(5000), stalling(4001))) == 413

    async def stall(size):
        before = intake._bytes.by_user["ann"]
        stalled.append(asyncio.create_task(take(intake, stalling(size), user="ann")))
        await until(lambda: intake._bytes.by_user["ann"] == before + size)

    await stall(9000)
    assert await refusal(take(intake, stalling(2251), user="ann")) == 429
    assert await take(intake, bytes(1000), user="ann")
    for size in (2250, 560, 140):
        await stall(size)
    assert await refusal(take(intake, bytes(100), user="ann")) == 429
    assert await take(intake, bytes(1000), user="bob")
    await abandon(stalled)
    assert await take(intake, bytes(4000), user="ann")


async def test_one_user_s_silent_urls_leave_room_for_another_s_request(start, stalling):
    intake = await start()
    tasks = [asyncio.create_task(take(intake, stalling(1), user="ann")) for _ in range(600)]
    await until(lambda: tasks[-1].done())
    assert {task.exception().status for task in tasks if task.done()} == {429}
    stalled = [task for task in tasks if not task.done()]
    assert len(stalled) == 383
    assert len(await take(intake, *(b"%d" % n for n in range(32)), user="bob")) == 32
    await abandon(stalled)


async def test_an_item_does_not_queue_behind_all_of_another_user_s(start):
    intake = await start()
    slow = [asyncio.create_task(take(intake, b"sleep 0.5 %d" % n, user="ann")) for n in range(40)]
    await until(lambda: any(task.done() for task in slow))
    [item] = await take(intake, b"quick", user="bob")
    assert int(item.text.split()[1]) < 20  # how many were finished before it
    await abandon([task for task in slow if not task.done()])


async def test_a_start_up_error_reaches_the_caller(start):
    with pytest.raises(SetupError, match="the folder is broken"):
        await start("broken")

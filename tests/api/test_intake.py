"""The intake, with a processor that crashes, stalls or refuses on cue."""

import asyncio
import sys

import psutil
import pytest

from baton.media import intake as module
from baton.media.fetch import Fetcher
from baton.media.intake import Attachment, Intake
from baton.media.limits import Limits
from baton.media.link import Setup
from baton.media.preparer import Preparer
from baton.protocol.errors import RequestError, SetupError
from tests.support import scripted_processor
from tests.support.media_files import data_url


@pytest.fixture
async def start():
    opened = []

    async def start(folder="", seconds=30.0, cache_bytes=1 << 26):
        command, limits = [sys.executable, scripted_processor.__file__], Limits()
        preparer = Preparer(Setup(folder, limits, "{}"), seconds, command)
        opened.append(Intake(Fetcher(limits, (), None), preparer, limits, {}, b"", cache_bytes))
        await opened[-1].start()
        return opened[-1]

    children = set(psutil.Process().children())
    yield start
    for intake in opened:
        assert (intake._items, intake._bytes, intake._flights) == (0, 0, {})
        await intake.close()
    assert set(psutil.Process().children()) <= children


async def take(intake, *files, detail=None, **options):
    parts = [Attachment("image", data_url(f), detail, f"part[{i}]") for i, f in enumerate(files)]
    return list((await intake.take(parts, options)).values())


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


@pytest.mark.parametrize(("bound", "most"), [("MAX_ITEMS", 1), ("MAX_BYTES", 15)])
async def test_what_is_in_flight_is_bounded(start, monkeypatch, bound, most):
    intake = await start()
    monkeypatch.setattr(module, bound, most)
    first = asyncio.create_task(take(intake, b"sleep 0.3"))
    await asyncio.sleep(0.05)
    with pytest.raises(RequestError) as caught:
        await take(intake, b"one more")
    assert caught.value.status == 429
    await first
    assert await take(intake, b"one more")


async def test_a_start_up_error_reaches_the_caller(start):
    with pytest.raises(SetupError, match="the folder is broken"):
        await start("broken")

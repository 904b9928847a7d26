"""Both ends of a pull, with pages that transports cannot reach."""

import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from baton.protocol.lease import Extent
from baton.protocol.model import PAGE_TOKENS
from baton.protocol.sequence import LegId
from baton.transfer import staging, wire
from baton.transfer.arena import Arena
from tests.support.lender import BLOCK, Rig
from tests.support.tools import eventually

FILLED = 4 * PAGE_TOKENS + 5


class Copier:
    """An arena stands in for a device's pool."""

    def __init__(self, pool):
        self.pool, self.exported = pool, []

    def pin(self, memory):
        pass

    def read_pages(self, pages, target):
        target[:] = b"".join(map(self.pool.block, pages))
        self.exported.append(len(pages))

    def write_pages(self, pages, source):
        for index, page in enumerate(pages):
            self.pool.block(page)[:] = source[index * BLOCK : (index + 1) * BLOCK]


def staged(pool, batch, shared=False):
    return staging.Staging(Copier(pool), batch, BLOCK, "shm", shared=shared)


@pytest.fixture(params=["shm", "tcp"])
def rig(request):
    with Rig(request.param) as rig:
        rig.transfer, rig.blocks = request.param, [5, 2, 7, 0, 3]
        rig.wait_for_blocks = lambda lease, selection, first, timeout: Extent(
            rig.blocks[first:], FILLED, True
        )
        rig.store = rig.lending.stores[b"f"] = staged(rig.source, 2, shared=True)
        yield rig
        rig.store.close()


def arrived(rig, target):
    return all(target.block(i) == rig.source.block(b) for i, b in enumerate(rig.blocks))


def stalled(rig):
    """A taker that asks for a block, and neither reads it nor hangs up."""
    endpoint, subject = rig.holder.endpoint, ("i", b"f", LegId("f", 0, 1))
    connection = socket.socket(socket.AF_UNIX)
    connection.settimeout(30)
    connection.connect("\0" + endpoint.socket)
    wire.send(connection, wire.Open(wire.proof("t", *subject), *subject, "shm"), wire.Want(0, 1))
    assert wire.receive(connection, Extent).blocks
    return connection


@pytest.mark.parametrize(("batch", "expected"), [(1, [32, 64, 96, 128]), (3, [64, 128])])
def test_a_copy_counts_only_as_far_as_the_smaller_slot_goes(rig, batch, expected):
    pull = rig.taker(into=staged(rig.target, batch)).pull(0, [0, 1, 2, 3, 4])
    assert list(pull) == [*expected, FILLED]
    assert arrived(rig, rig.target)
    assert rig.store._copier.exported == [expected[0] // 32] * len(expected) + [1]


def test_more_pulls_than_slots_do_not_mix(rig):
    pool = Arena(80, BLOCK, shared=False)
    store, places = staged(pool, 2), [list(range(n, n + 5)) for n in range(0, 80, 5)]
    with ThreadPoolExecutor(16) as threads:
        pulls = threads.map(lambda own: list(rig.taker(into=store).pull(0, own)), places)
        assert list(pulls) == [[64, 128, FILLED]] * 16
    assert all(pool.block(n) == rig.source.block(rig.blocks[n % 5]) for n in range(80))


def test_a_copy_that_is_not_confirmed_reaches_no_page(rig):
    rig.confirmations = 1
    pull = rig.taker(into=staged(rig.target, 2)).pull(0, [0, 1, 2, 3, 4])
    assert next(pull) == 64
    with pytest.raises(wire.Denial, match="ended during the copy"):
        next(pull)
    assert not any(rig.target.memory[2 * BLOCK :])
    eventually(lambda: len(rig.store._out._free) == staging._SLOTS)


@pytest.mark.parametrize("rig", ["shm"], indirect=True)
def test_a_stalled_taker_loses_its_slot_and_its_copy(rig, monkeypatch):
    monkeypatch.setattr(staging, "_PATIENCE_SECONDS", 0.2)
    monkeypatch.setattr(wire, "KEEPALIVE_SECONDS", 0.01)
    monkeypatch.setattr(wire, "SILENCE_SECONDS", 60.0)
    with ExitStack() as stack:
        oldest, *_ = [stack.enter_context(stalled(rig)) for _ in range(staging._SLOTS)]
        assert list(rig.taker().pull(0, [0, 1, 2, 3, 4])) == [64, 128, FILLED]
        assert arrived(rig, rig.target)
        with pytest.raises(BrokenPipeError):
            wire.send(oldest, wire.Confirm())


def test_a_stalled_holder_loses_its_slot(rig, monkeypatch):
    monkeypatch.setattr(staging, "_PATIENCE_SECONDS", 0.2)
    monkeypatch.setattr(staging, "_SLOTS", 1)
    store, woken = staged(rig.target, 2), threading.Event()
    with Rig(rig.transfer) as slow, ThreadPoolExecutor(1) as threads:
        slow.has_lease = lambda _: woken.wait(30)
        stuck = threads.submit(list, slow.taker(into=store).pull(0, [7]))
        eventually(lambda: not store._in._free)
        assert list(rig.taker(into=store).pull(0, [0, 1, 2, 3, 4]))[-1] == FILLED
        woken.set()
        assert isinstance(stuck.exception(), wire.TransferError)
    assert arrived(rig, rig.target)
    assert not any(rig.target.block(7))

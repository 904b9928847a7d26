import os
import random
import socket

import pytest
from msgspec.structs import replace

from baton.protocol.lease import Extent
from baton.protocol.messages import Source
from baton.protocol.sequence import LegId
from baton.transfer import wire
from baton.transfer.arena import Arena
from baton.transfer.holder import Holder
from baton.transfer.taker import Taker
from tests.support.proxy import Proxy
from tests.support.tools import eventually

BLOCK = 100_000


class Rig:
    """A holder whose lease grows by a block each time that it is asked, and a taker's arena."""

    def __init__(self, transfer, block_bytes=BLOCK):
        self.source = Arena(8, block_bytes, shared=transfer == "shm")
        self.target = Arena(8, block_bytes, shared=False)
        self.source.memory[:] = random.Random(0).randbytes(8 * block_bytes)
        self.blocks, self.unbroken = [5, 2, 7], True
        self.holder = Holder(transfer, {b"f": self.source}, self, token="t", incarnation="i")

    def wait_for_blocks(self, lease, first, timeout):
        return Extent(self.blocks[first : first + 1], first + 1, first == 2)

    def has_lease(self, lease):
        return self.unbroken

    def taker(self, token="t", fingerprint=b"f", **endpoint):
        source = Source(replace(self.holder.endpoint, **endpoint), LegId("f", 0, 1))
        return Taker(source, self.target, token=token, fingerprint=fingerprint)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.holder.close()
        self.source.close()


@pytest.fixture(params=["shm", "tcp"])
def rig(request):
    with Rig(request.param) as rig:
        yield rig


def test_blocks_arrive_as_they_are_ready_and_only_those_asked_for(rig):
    descriptors = len(os.listdir("/proc/self/fd"))  # noqa: PTH208
    assert list(rig.taker().pull(1, [4, 0])) == [2, 3]
    assert [rig.target.block(i) for i in (4, 0)] == [rig.source.block(i) for i in (2, 7)]
    assert not any(any(rig.target.block(i)) for i in (1, 2, 3, 5, 6, 7))
    eventually(lambda: len(os.listdir("/proc/self/fd")) <= descriptors)  # noqa: PTH208


def test_a_copy_does_not_count_if_the_lease_broke_during_it(rig):
    pull = rig.taker().pull(0, [0, 1, 2])
    assert next(pull) == 1
    rig.unbroken = False
    with pytest.raises(wire.TransferError, match="ended during the copy"):
        next(pull)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"token": "wrong"}, "token"),
        ({"incarnation": "earlier"}, "restarted"),
        ({"fingerprint": b"other"}, "fingerprint"),
    ],
)
def test_a_stranger_gets_a_reason_and_no_bytes(rig, change, reason):
    with pytest.raises(wire.TransferError, match=reason):
        list(rig.taker(**change).pull(0, [0]))
    assert not any(rig.target.memory)


def test_an_abandoned_pull_writes_no_more(rig):
    taker = rig.taker()
    pull = taker.pull(0, [0, 1, 2])
    next(pull)
    taker.abandon()
    assert list(pull) == []
    assert not any(rig.target.block(1))


def test_shared_memory_does_not_use_dev_shm():
    before = os.statvfs("/dev/shm").f_bfree
    with Rig("shm", 10 << 20) as rig:  # more than Docker's 64 MB
        assert list(rig.taker().pull(0, [0, 1, 2])) == [1, 2, 3]
        assert (before - os.statvfs("/dev/shm").f_bfree) * 4096 < 10 << 20


@pytest.mark.parametrize("fault", ["flip", "cut"])
@pytest.mark.parametrize("offset", [5, 20, 45, 5000, BLOCK + 5000, 3 * BLOCK])
def test_damage_on_the_way_is_detected(fault, offset):
    with Rig("tcp") as rig, Proxy(rig.holder.endpoint.address, fault, offset) as proxy:
        confirmed = []
        with pytest.raises(wire.TransferError):
            confirmed.extend(rig.taker(address=proxy.address).pull(0, [0, 1, 2]))
        assert len(confirmed) < 3
        for index in range(len(confirmed)):
            assert rig.target.block(index) == rig.source.block(rig.blocks[index])


def test_a_silent_holder_is_given_up_on(monkeypatch):
    monkeypatch.setattr(wire, "SILENCE_SECONDS", 0.1)
    with Rig("tcp") as rig, socket.create_server(("127.0.0.1", 0)) as mute:
        taker = rig.taker(address=f"127.0.0.1:{mute.getsockname()[1]}")
        with pytest.raises(wire.TransferError, match="silent"):
            list(taker.pull(0, [0]))

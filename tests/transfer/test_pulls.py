import logging
import os
import socket
from contextlib import ExitStack

import pytest

from baton.protocol.lease import Extent
from baton.protocol.sequence import LegId
from baton.transfer import holder, wire
from tests.support.lender import BLOCK, Rig
from tests.support.proxy import Proxy
from tests.support.tools import eventually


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
    rig.confirmations = 1
    pull = rig.taker().pull(0, [0, 1, 2])
    assert next(pull) == 1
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


def test_a_long_copy_over_shm_is_whole_or_fails():
    with Rig("shm", 6 << 20) as rig:
        rig.step = 3
        assert list(rig.taker().pull(0, [0, 1, 2])) == [3]
        assert all(
            bytes(rig.target.block(i)) == bytes(rig.source.block(b))
            for i, b in enumerate(rig.blocks)
        )
        rig.blocks = [5, 8, 7]
        with pytest.raises(wire.TransferError, match="outside"):
            list(rig.taker().pull(0, [0, 1, 2]))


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


@pytest.mark.parametrize(
    ("offered", "own", "elsewhere", "used"),
    [
        (None, None, False, "shm"),
        (None, None, True, "tcp"),
        (None, "tcp", False, "tcp"),
        ("tcp", None, False, "tcp"),
        ("shm", "tcp", False, "shm"),
    ],
)
def test_each_pair_picks_its_best_transfer_and_says_so_once(offered, own, elsewhere, used, caplog):
    with Rig(offered, own=own) as rig, caplog.at_level(logging.INFO):
        # From another host or network namespace, the holder's local socket does not exist.
        change = {"socket": "baton-of-another-host"} if elsewhere else {}
        for _ in range(2):
            assert list(rig.taker(**change).pull(0, [0, 1, 2])) == [1, 2, 3]
    assert rig.target.block(2) == rig.source.block(7)
    assert [message.split()[-1] for message in caplog.messages] == [used]


def test_a_holder_that_offers_only_shm_to_another_host_is_named_as_the_cause():
    with Rig("shm") as rig:
        assert not rig.holder.endpoint.address
        with pytest.raises(wire.TransferError, match="--transfer shm"):
            list(rig.taker(socket="baton-of-another-host").pull(0, [0]))


def dial(rig):
    return socket.create_connection(
        ("127.0.0.1", int(rig.holder.endpoint.address.split(":")[1])), 10
    )


@pytest.mark.parametrize("change", [{"lease": LegId("f", 1, 1)}, {"incarnation": "earlier"}])
def test_a_proof_opens_one_lease_of_one_holder(change):
    fields = {"incarnation": "i", "fingerprint": b"f", "lease": LegId("f", 0, 1)}
    opening = wire.Open(wire.proof("t", **fields | change), transfer="tcp", **fields)
    with Rig("tcp") as rig, dial(rig) as connection:
        wire.send(connection, opening, wire.Want(0, 1))
        with pytest.raises(wire.Denial, match="token"):
            wire.receive(connection, Extent)


def test_connections_that_show_no_proof_take_no_seat_and_are_soon_closed(monkeypatch):
    for name, value in {"_MAX_PULLS": 1, "_MAX_UNPROVEN": 3, "_PROOF_SECONDS": 0.5}.items():
        monkeypatch.setattr(holder, name, value)
    with Rig("tcp") as rig, ExitStack() as stack:
        mutes = [stack.enter_context(dial(rig)) for _ in range(8)]
        assert list(rig.taker().pull(0, [0, 1, 2])) == [1, 2, 3]
        for mute in mutes:
            mute.settimeout(wire.SILENCE_SECONDS / 2)
            assert mute.recv(1) == b""

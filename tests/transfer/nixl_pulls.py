"""Run by test_nixl.py."""

import logging
import socket
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from baton.errors import SetupError
from baton.transfer import agent, wire
from baton.transfer.arena import Arena
from baton.transfer.selection import Transports
from baton.transfer.transports import Tcp
from tests.support.lender import Rig


@pytest.fixture
def rig(caplog):
    caplog.set_level(logging.INFO, "baton.transfer")
    with Rig("nixl", own="nixl") as rig:
        yield rig


def agent_of(rig):
    return rig.taking.by_name["nixl"].agent


def pull(rig, **whence):
    rig.target.clear(range(8))
    assert list(rig.taker(**whence).pull(0, [4, 0, 1]))[-1] == 3
    assert [rig.target.block(i) for i in (4, 0, 1)] == [rig.source.block(i) for i in rig.blocks]


def used(caplog):
    return [message.split()[-1] for message in caplog.messages if message.startswith("pulling")]


def test_blocks_arrive_and_count_only_under_an_unbroken_lease(rig, caplog):
    pull(rig)
    assert used(caplog) == ["nixl"]
    rig.confirmations = 0
    with pytest.raises(wire.Denial, match="ended during the copy"):
        pull(rig)


def test_many_pulls_of_many_slots_each_share_the_staging_buffer(monkeypatch):
    monkeypatch.setattr(agent, "_SLOT_BYTES", 1)
    with Rig("nixl", own="nixl") as rig, ThreadPoolExecutor(8) as pool:
        rig.blocks, rig.step = list(range(8)), 8
        targets = [Arena(8, rig.source.block_bytes, shared=False) for _ in range(16)]
        pulls = pool.map(lambda own: list(rig.taker(into=own).pull(0, rig.blocks)), targets)
        assert list(pulls) == [[8]] * 16
        assert all(target.memory == rig.source.memory for target in targets)
        assert len(agent_of(rig)._free) == agent._SLOTS


@pytest.mark.parametrize(("offered", "own"), [("nixl", None), (None, "nixl"), ("nixl", "tcp")])
def test_a_pair_in_which_one_lacks_nixl_uses_tcp(offered, own, caplog):
    with Rig(offered, own=own) as rig, caplog.at_level(logging.INFO):
        pull(rig)
    assert used(caplog) == ["tcp"]


def test_a_block_that_changes_on_the_way_is_detected(rig, monkeypatch):
    has_landed = agent.Agent.has_landed

    def damaged(self, read):
        if landed := has_landed(self, read):
            read.blocks[0, 5000] ^= 1
        return landed

    monkeypatch.setattr(agent.Agent, "has_landed", damaged)
    with pytest.raises(wire.TransferError, match="checksum"):
        pull(rig)


def test_peers_are_loaded_when_needed_replaced_and_bounded(rig, monkeypatch):
    monkeypatch.setattr(agent, "_MAX_PEERS", 2)
    peers = agent_of(rig)._peers
    assert not peers
    pull(rig)
    port = rig.holder.endpoint.address.rpartition(":")[2]
    rig.holder.close()
    with monkeypatch.context() as patch:
        patch.setattr(Tcp, "listen", lambda host, _: socket.create_server((host, int(port))))
        restarted = Rig("nixl", incarnation="again")
    with restarted, Rig("nixl", incarnation="b") as b, Rig("nixl", incarnation="c") as c:
        pull(rig, of=restarted.holder.endpoint)
        assert list(peers) == ["again"]
        for other in (b, c, restarted):
            pull(rig, of=other.holder.endpoint)
        assert list(peers) == ["c", "again"]


def test_it_listens_on_loopback_and_costs_nothing_while_idle(rig):
    pull(rig)
    process, arena = psutil.Process(), Arena(1024, 1 << 20, shared=False)
    resident = process.memory_info().rss
    routes = Transports("nixl", {b"f": arena}, token="t", incarnation="k", bind_host="127.0.0.1")
    assert process.memory_info().rss - resident < len(arena.memory) / 10
    assert {each.laddr.ip for each in process.net_connections() if each.status == "LISTEN"} == {
        "127.0.0.1"
    }
    before = time.process_time()
    time.sleep(1)
    assert time.process_time() - before < 0.02
    routes.close()


def test_a_ucx_that_cannot_start_says_where_to_look(monkeypatch):
    monkeypatch.setenv("UCX_NET_DEVICES", "none0")
    with pytest.raises(SetupError, match="UCX_NET_DEVICES"):
        Rig("nixl")

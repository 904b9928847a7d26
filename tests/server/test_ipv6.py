"""Clusters over IPv6: on loopback, and between hosts that have no IPv4 address."""

import asyncio
import contextlib
import os
import re
import socket
import sys

import pytest
import zmq

from baton import SetupError
from baton.addresses import is_loopback
from baton.config.network import choose_network, listen
from baton.config.settings import Settings
from baton.protocol.cache_events import Cleared
from baton.protocol.messages import CacheEvents
from baton.telemetry.kv_events import KvEvents
from baton.worker.vllm.subscriber import AllBlocksCleared, Subscriber
from tests.support.broker import NatsServer
from tests.support.hosts import hosts
from tests.support.server import BATON, SPLIT, Joiner, Server
from tests.support.tools import PROSE, eventually, require_module

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="namespaces")

SECRET = "a-token-of-the-ipv6-tests"
TOKEN = ["--cluster-token", SECRET]
SMALL = ["--kv-tokens", 4096]
FRONTEND = ["--workers", 0, "--min-workers", 2, "--split", "always", *TOKEN]
ASK = {"prompt": PROSE, "max_tokens": 8, "seed": 1}


def on(host):
    # These hosts share a kernel, and UCX would find its way round the network through that.
    return {"command": [*host.command, *BATON], "env": os.environ | {"UCX_TLS": "tcp"}}


def check_hand_off(server):
    """The whole prompt's KV went from one worker to the other."""
    eventually(server.is_ready, 120)
    reply = server.complete(**ASK)
    _, decode = server.legs(reply)
    assert decode["fetched_tokens"] == reply["usage"]["prompt_tokens"]
    assert decode["computed_prompt_tokens"] == 0


def pulls(process):
    return re.findall(r"pulling from (\S+):\d+ over (\w+)", process.log)


def test_a_port_on_every_address_takes_both_families():
    with hosts(1) as [host], host.entered(), listen("::", 0) as listener:
        for address in ("::1", "127.0.0.1", host.address):
            with socket.create_connection((address, listener.getsockname()[1])):
                connection, _ = listener.accept()
            with connection:
                assert is_loopback(connection.getsockname()[0]) == (address != host.address)


@pytest.mark.parametrize(
    ("options", "bind", "advertise"),
    [
        ({"host": "::"}, "::", "fd77::1"),
        ({"host": "[::0]"}, "::", "fd77::1"),
        ({"host": "0.0.0.0"}, "::", "fd77::1"),
        ({"host": "::1"}, "::1", "::1"),
        ({"host": "fd77::1"}, "fd77::1", "fd77::1"),
        ({"advertise_host": "[FD77:0::1]"}, "fd77::1", "fd77::1"),
        ({"advertise_host": "fd77::99"}, "::", "fd77::99"),
        ({"join": "http://[fd77::2]:8000"}, "fd77::1", "fd77::1"),
        ({"join": "http://[::1]:8000"}, "::1", "::1"),
        ({"cluster": "nats://[fd77::2]:4222"}, "fd77::1", "fd77::1"),
    ],
    ids=str,
)
def test_where_a_host_with_only_ipv6_listens(options, bind, advertise):
    with hosts(1, ipv6=True) as [host], host.entered():
        network = choose_network(Settings("m", cluster_token=SECRET, **options))
    assert network == (SECRET, bind, advertise, True)


def test_mistakes_are_named():
    for host in ("::", "0.0.0.0", "fe80::1", "[fd77::1]:80", "node:80"):
        with pytest.raises(SetupError, match="--advertise-host takes"):
            Settings("m", advertise_host=host)
    with pytest.raises(SetupError, match="IPv6 address goes in brackets"):
        Settings("m", join="http://fd77::1:8000")
    with pytest.raises(SetupError, match="fd77::1, which needs a cluster token"):
        choose_network(Settings("m", advertise_host="fd77::1"))


@pytest.mark.slow
def test_one_host_on_ipv6_loopback(tiny):
    with hosts(1, ipv6=True) as [host], host.entered(), zmq.Context() as context:
        flags = ["--host", "::1", "--transfer", "tcp", "--kv-events", "tcp://[::1]:5557"]
        flags += ["--api-server-count", 2]
        with Server(tiny, *SPLIT, *SMALL, *flags, **on(host)) as server:
            check_hand_off(server)
            assert pulls(server) == [("[::1]", "tcp")]
            with context.socket(zmq.DEALER) as asker:
                asker.ipv6, asker.linger, asker.rcvtimeo = True, 0, 30_000
                asker.connect("tcp://[::1]:5558")
                asker.send_multipart([b"", bytes(8)])
                assert b"BlockStored" in asker.recv_multipart()[-1]
            with Joiner(tiny, server.url, *SMALL, **on(host)):
                server.wait_for(3, 120)


@pytest.mark.slow
@pytest.mark.parametrize("way", ["addresses", "names", "nats", "nixl"])
def test_three_hosts_with_only_ipv6(tiny, way):
    if way == "nixl":
        require_module("nixl_cu12")
    transfer = "nixl" if way == "nixl" else "tcp"
    with hosts(3, ipv6=True) as everyone, everyone[0].entered(), contextlib.ExitStack() as stack:
        front, first, second = everyone
        flags, url, holder = ["--host", "::", "--port", 8000], "http://[fd77::1]:8000", "[fd77::2]"
        advertised = []
        if way == "addresses":
            flags += ["--api-server-count", 2]
        elif way == "names":
            for host in everyone:
                host.name({front.address: "front", first.address: "first"})
            url, holder, advertised = "http://front:8000", "first", ["--advertise-host", "first"]
        elif way == "nats":
            url = stack.enter_context(NatsServer(host=front.address)).url
            flags += ["--cluster", url]
        server = stack.enter_context(Server(tiny, *FRONTEND, *flags, key="k", **on(front)))
        server.url = "http://[::1]:8000"
        flags = [*SMALL, *TOKEN, "--transfer", transfer, "--role"]
        stack.enter_context(Joiner(tiny, url, *flags, "prefill", *advertised, **on(first)))
        taker = stack.enter_context(Joiner(tiny, url, *flags, "decode", **on(second)))
        check_hand_off(server)
        assert pulls(taker) == [(holder, transfer)]


@pytest.mark.slow
def test_a_frontend_on_every_address_takes_a_worker_with_only_ipv4(tiny):
    with hosts(2) as (front, other), other.entered():
        flags = ["--host", "::", "--port", 8000, "--prefill", 1, "--split", "always"]
        with Server(tiny, *flags, *SMALL, *TOKEN, key="k", **on(front)) as server:
            server.url = f"http://{front.address}:8000"
            with Joiner(tiny, server.url, "--role", "decode", *SMALL, *TOKEN, **on(other)) as taker:
                server.wait_for(2, 120)
                check_hand_off(server)
                assert pulls(taker) == [(front.address, "tcp")]


async def test_kv_events_are_followed_over_ipv6():
    publisher, batches = KvEvents("[::1]:0"), asyncio.Queue()
    publisher.cached("worker-0", CacheEvents(0, [Cleared()]))  # so only a replay can bring it
    subscriber = Subscriber(publisher.address, publisher.replay_address, binds=False)
    following = asyncio.create_task(subscriber.follow(batches.put_nowait))
    try:
        assert await asyncio.wait_for(batches.get(), 30) == [AllBlocksCleared()]
    finally:
        following.cancel()
        await asyncio.wait([following])
        publisher.close()

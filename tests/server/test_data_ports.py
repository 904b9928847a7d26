"""`--data-ports`. Each test has a network namespace of its own, where every port is free."""

import os
import signal
import socket
import sys
from contextlib import ExitStack

import psutil
import pytest

from baton import SetupError
from baton.cluster.host.ports import reserve_within
from baton.config.settings import Settings
from baton.transfer.transports import Tcp
from tests.support.hosts import Namespace
from tests.support.server import SPLIT, Joiner, Server
from tests.support.tools import PROSE, eventually

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="namespaces")

SMALL = ["--kv-tokens", 4096, "--transfer", "tcp"]


@pytest.fixture(autouse=True)
def namespace():
    with Namespace() as own, own.entered():
        yield


def listening(worker):
    connections = psutil.Process(worker["pid"]).net_connections("tcp")
    return [each.laddr.port for each in connections if each.status == psutil.CONN_LISTEN]


def replace_prefill(server, ending):
    """Returns the workers' ports once another has taken its place, and has handed a prompt off."""
    [old] = [each for each in server.workers() if each["role"] == "prefill"]
    os.kill(old["pid"], ending)
    eventually(lambda: old["id"] not in [each["id"] for each in server.workers()])
    workers = server.wait_for(2, 120)
    reply = server.complete(PROSE, max_tokens=2, cache_salt=old["id"])
    assert server.legs(reply)[1]["fetched_tokens"] == reply["usage"]["prompt_tokens"]
    return sorted(port for worker in workers for port in listening(worker))


def linger(port):
    """Leaves a closed connection of the port in TIME_WAIT, as a worker that has ended does."""
    address = "127.0.0.1", port
    with socket.create_server(address) as listener, socket.create_connection(address):
        listener.accept()[0].close()


def test_a_worker_takes_the_lowest_free_port_or_says_that_there_is_none():
    linger(9101)
    with socket.create_server(("", 9100)), Tcp.listen("127.0.0.1", (9100, 9101)) as listener:
        assert listener.getsockname()[1] == 9101
        with pytest.raises(SetupError, match="every port of --data-ports 9100-9101 is in use"):
            Tcp.listen("127.0.0.1", (9100, 9101))


def test_vllm_servers_get_ports_of_the_range_before_they_listen():
    linger(9101)
    with socket.create_server(("127.0.0.1", 9100)), ExitStack() as held:
        assert [reserve_within((9100, 9103), count, held) for count in (2, 1)] == [9101, 9103]
        socket.create_server(("127.0.0.1", 9101)).close()  # the server itself can have it
        with pytest.raises(SetupError, match="9100-9103 has no 1 free"):
            reserve_within((9100, 9103), 1, held)
        held.close()
        assert reserve_within((9100, 9103), 3, held) == 9101


@pytest.mark.parametrize("pools", [{"prefill": 1, "decode": 2}, {"autoscale": "1:3"}])
def test_a_range_that_is_too_small_is_refused_before_anything_starts(pools):
    assert Settings("m", data_ports="9100-9102", **pools).data_port_range == (9100, 9102)
    with pytest.raises(SetupError, match=r"9100-9101 has 2 port\(s\), and 3 workers"):
        Settings("m", data_ports="9100-9101", **pools)


@pytest.mark.slow
def test_workers_and_their_replacements_listen_only_in_the_range(tiny):
    with Server(tiny, *SPLIT, *SMALL, "--data-ports", "9100-9101") as server:
        assert replace_prefill(server, signal.SIGKILL) == [9100, 9101]
        assert replace_prefill(server, signal.SIGTERM) == [9100, 9101]  # its successor must wait
        assert "has 2 port(s)" in server.refusal("/cluster/scale", {"decode": 2}, 409)["message"]
        with Joiner(tiny, server.url, *SMALL, "--data-ports", "9100-9101") as joiner:
            assert joiner.process.wait(120) == 1
            assert "every port of --data-ports 9100-9101 is in use" in joiner.log
        with Joiner(tiny, server.url, *SMALL, "--data-ports", "9100-9102"):
            assert listening(server.wait_for(3, 120)[-1]) == [9102]

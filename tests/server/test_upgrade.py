"""SIGHUP: a successor takes over the port, and the old server finishes its requests."""

import json
import os
import pty
import secrets
import shutil
import signal
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from http.client import HTTPConnection
from itertools import pairwise
from urllib.parse import urlsplit

import msgspec
import psutil
import pytest
import zmq

from baton.config.settings import Settings
from baton.errors import SetupError
from baton.server.upgrade import link
from baton.server.upgrade.state import Inheritance
from tests.support.adapters import write_adapter
from tests.support.models import write_model
from tests.support.server import BATON, Joiner, Server, events, is_gone, paused
from tests.support.tools import eventually

TEXT = "/v1/completions"
RETIRED = "accepts no more connections"
SMALL = ["--kv-tokens", 8192, "--worker-timeout", 600]
ASK = {"prompt": [5] * 40, "max_tokens": 100, "seed": 1, "ignore_eos": True}
LONG = ASK | {"max_tokens": 1500}


def text(chunks):
    return "".join(chunk["choices"][0]["text"] for chunk in chunks)


def hang_up(server, until):
    """Sends SIGHUP, and returns what is logged up to one of the phrases in `until`."""
    start = len(server.log)
    server.process.send_signal(signal.SIGHUP)
    eventually(lambda: any(phrase in server.log[start:] for phrase in until), 120)
    return server.log[start:]


def upgrade(server, old_frontends=1):
    """Returns once only the successor accepts connections, since for a moment both do."""
    retired = server.log.count(RETIRED) + old_frontends
    assert "not upgraded" not in hang_up(server, [" at http", "not upgraded"])
    eventually(lambda: server.log.count(RETIRED) == retired)


def refusal(server):
    said = hang_up(server, [" at http", "not upgraded"])
    assert "not upgraded, and nothing has changed" in said
    return said


def family(server):
    return psutil.Process(server.process.pid).children(recursive=True)


def pids(server):
    return {each["pid"] for part in server.call("/cluster").values() for each in part}


def connect(server):
    return closing(HTTPConnection(urlsplit(server.url).netloc, timeout=120))


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@contextmanager
def on_terminal(model, *flags, prefix=(), **options):
    """Gives a server, and a function that closes its terminal."""
    ours, theirs = (os.fdopen(each, "rb") for each in pty.openpty())
    command = ["setsid", "--ctty", *prefix, *BATON]
    with ours, theirs, Server(model, *flags, command=command, stdin=theirs, **options) as server:
        yield server, ours.close


@contextmanager
def kv_events(port):
    """Gives a function that returns the types of the events since its last call."""

    def read():
        kinds = set()
        while subscriber.poll(100):
            _, batch, _ = msgspec.msgpack.decode(subscriber.recv_multipart()[-1])
            kinds |= {event["type"] for event in batch}
        return kinds

    with zmq.Context.instance().socket(zmq.SUB) as subscriber:
        subscriber.linger = 0
        subscriber.subscribe(b"")
        subscriber.connect(f"tcp://127.0.0.1:{port}")
        yield read


@contextmanager
def load(server):
    """Clients that never retry: one keeps its connection alive, and one does not."""
    expected, done = text([server.complete(**ASK)]), threading.Event()

    def client(keeps_alive):
        with connect(server) as connection:
            while not done.wait(0.05):
                connection.request("POST", TEXT, json.dumps(ASK | {"stream": True}))
                assert text(events(connection.getresponse())) == expected
                if not keeps_alive:
                    connection.close()

    with ThreadPoolExecutor() as pool:
        clients = [pool.submit(client, keeps_alive) for keeps_alive in (True, False)]
        try:
            yield
        finally:
            done.set()
        for each in clients:
            each.result()


@pytest.mark.slow
def test_ten_upgrades_under_load_fail_no_request_and_leave_nothing_behind(tiny, tmp_path):
    config = tmp_path / "baton.yaml"
    config.write_text("api-server-count: 2")
    with Server(tiny, *SMALL, "--config", config) as server:
        expected, keeper = text([server.complete(**LONG)]), psutil.Process(server.process.pid)
        [worker], seen = server.workers(), set()
        with server.open(TEXT, LONG | {"stream": True}) as reply:
            stream = events(reply)
            chunks = [next(stream)]
            with paused(worker):
                config.write_text("api-server-count: 1")
                upgrade(server, old_frontends=2)
                with load(server):
                    for before, count in pairwise([1, 1, 1, 3, 1, 1, 1, 1, 1, 1]):
                        config.write_text(f"api-server-count: {count}")
                        upgrade(server, before)
                        assert len(server.call("/cluster")["frontends"]) == count
                        seen.add(server.workers()[0]["pid"])
            assert text([*chunks, *stream]) == expected
        assert len(seen) == 9
        eventually(lambda: server.log.count("has finished its requests") == 10, 60)
        assert {each.pid for each in family(server)} == pids(server)
        assert len(keeper.children()) == 1
        assert keeper.num_fds() < 30
        config.unlink()
        os.mkfifo(config)
        hang_up(server, ["a successor is starting"])
        with config.open("w"):  # the successor has opened it too, and waits for its end
            left = family(server)
            keeper.kill()
            server.process.wait()
            eventually(lambda: all(map(is_gone, left)))


@pytest.mark.slow
def test_a_successor_that_fails_or_hangs_changes_nothing(tiny, tmp_path):
    config = tmp_path / "baton.yaml"
    config.write_text("max-num-seqs: 8")
    with Server(tiny, *SMALL, "--config", config) as server, connect(server) as idle:
        before = pids(server)
        stored = server.openai.responses.create(model="m", input="Hi", max_output_tokens=16)
        with load(server):
            for setting, reason in [
                ("max-num-sex: 8", "max_num_sex"),
                ("host: localhost", "--host"),
            ]:
                config.write_text(setting)
                assert reason in refusal(server).replace("max-num-sex", "max_num_sex")
            config.unlink()
            os.mkfifo(config)  # reading it never ends
            hang_up(server, ["a successor is starting"])
            assert (
                "upgraded"
                in server.refusal("/v1/unload_lora_adapter", {"lora_name": "a"}, 409)["message"]
            )
            assert pids(server) == before
            [hung] = [each for each in family(server) if each.pid not in before]
            idle.request("GET", "/ready")
            assert idle.getresponse().read()
            config.unlink()
            config.write_text("max-model-len: 500")
            upgrade(server)
            idle.request("POST", TEXT, json.dumps(ASK))
            reply = idle.getresponse()
            assert (reply.status, reply.headers["connection"]) == (200, "close")
        assert server.call("/v1/models")["data"][0]["max_model_len"] == 500
        assert server.openai.responses.retrieve(stored.id).output_text == stored.output_text
        left = [hung, *family(server)]
        with server.open(TEXT, ASK | {"stream": True, "max_tokens": 400}) as reply:
            server.process.terminate()
            assert list(events(reply))[-1]["choices"][0]["finish_reason"] == "length"
        assert server.process.wait(30) == 0
        assert all(map(is_gone, left))


@pytest.mark.slow
def test_swapped_weights_and_adapters_are_kept_and_nohup_outlives_the_terminal(bytewise, tmp_path):
    def save(name, seed):
        return write_model(tmp_path / name, tokenizer=bytewise, seed=seed, eos_token_id=2)

    def answers():
        return [text([server.complete(**ASK, model=name)]) for name in ("m", "red")]

    first, second = save("first", 0), save("second", 1)
    red = write_adapter(tmp_path / "red", second)
    flags = [*SMALL, "--cache-dir", tmp_path / "cache"]
    with on_terminal(first, *flags, prefix=["nohup"], cwd=tmp_path) as (server, close_terminal):
        server.call("/update_weights_from_disk", {"model_path": str(second)})
        server.open("/v1/load_lora_adapter", {"lora_name": "red", "lora_path": str(red)}).close()
        expected = answers()
        upgrade(server)
        close_terminal()
        upgrade(server)
        eventually(lambda: server.log.count("has finished its requests") == 2, 60)
        os.kill(server.workers()[0]["pid"], signal.SIGKILL)  # its files have outlived the old ones
        assert answers() == expected
        write_adapter(red, second, seed=1)
        assert "the adapter 'red' has changed on disk" in refusal(server)
        shutil.rmtree(second)
        save("second", 2)
        assert f"{second} has changed since m got its weights" in refusal(server)
        assert answers() == expected
        server.call("/update_weights_from_disk", {"model_path": str(first)})


@pytest.mark.slow
def test_joined_workers_and_subscribers_follow_and_a_closed_terminal_ends_the_server(tiny):
    control, publisher = free_port(), free_port()
    flags = ["--workers", 0, "--worker-timeout", 600, "--cluster-port", control]
    flags += ["--kv-events", publisher, "--kv-events-replay", "none"]
    with ExitStack() as stack:
        server, close_terminal = stack.enter_context(on_terminal(tiny, *flags))
        joiner = stack.enter_context(Joiner(tiny, server.url, *SMALL))
        read_events = stack.enter_context(kv_events(publisher))
        eventually(lambda: "serving" in server.log, 60)
        [worker] = server.workers()

        def stores_a_page():
            server.complete(**ASK, cache_salt=secrets.token_hex())
            return "BlockStored" in read_events()

        eventually(stores_a_page)
        for count in (1, 2):
            with load(server):
                upgrade(server)
            eventually(lambda: "AllBlocksCleared" in read_events())
            eventually(lambda n=count: server.log.count("has finished its requests") == n, 60)
            assert server.complete(**ASK)["usage"]["prompt_tokens_details"]["cached_tokens"]
            eventually(stores_a_page)
        assert [each["pid"] for each in server.workers()] == [worker["pid"]]
        assert joiner.log.count(f"serving the frontend at tcp://127.0.0.1:{control}\n") == 2
        left = family(server)
        close_terminal()
        assert server.process.wait(30) == 0
        assert all(map(is_gone, left))


def test_what_the_first_release_hands_over_is_still_read():
    sample = (
        b'{"type":"start","version":1,"listeners":[3],"state":{"version":1,"host":"127.0.0.1",'
        b'"port":8000,"models":[{"name":"m","configured":{"path":"m","revision":null},'
        b'"served":{"path":"n","revision":null},"digest":"ab","context":2048,'
        b'"adapters":[{"name":"red","path":"r","digest":"cd"}],"joined":["w"],'
        b'"kv_events":"5557"}],"variables":{}}}'
    )
    start = msgspec.json.decode(sample, type=link.Message)
    assert (start.version, start.listeners) == (link.VERSION, [3])
    inheritance = Inheritance(start.state, Settings("m"))
    assert (inheritance.joined, inheritance.kv_endpoints) == ({"m": ["w"]}, {"5557"})
    with pytest.raises(SetupError, match="--port was 8000 and is now 8001"):
        Inheritance(start.state, Settings("m", port=8001))
    with pytest.raises(SetupError, match="format 2"):
        Inheritance(msgspec.Raw(b'{"version":2}'), Settings("m"))

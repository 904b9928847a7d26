"""`baton worker`, on loopback."""

import asyncio
import logging
import os
import signal
import socket
from contextlib import ExitStack

import pytest
from aiohttp import web

from baton.cluster import discovery
from baton.config.network import choose_network
from baton.config.settings import Settings
from tests.support.encoder_models import write_encoder
from tests.support.faults import Saboteur
from tests.support.models import write_model
from tests.support.server import Joiner, Server, events
from tests.support.tools import PROSE, eventually

TOKEN = ["--cluster-token", "0123456789abcdef"]
SMALL = ["--kv-tokens", 16384]
ASK = {"prompt": PROSE[:600], "max_tokens": 20, "seed": 1, "logprobs": 0}
LONG = ASK | {"max_tokens": 4000, "ignore_eos": True}


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def text(reply):
    return reply["choices"][0]["text"]


@pytest.fixture(scope="module")
def expected(tiny):
    with Server(tiny, *SMALL) as alone:
        return text(alone.complete(**ASK)), text(alone.complete(**LONG))


def test_workers_may_come_first_and_keep_their_caches_when_the_frontend_restarts(tiny, expected):
    port = free_port()
    flags = ["--workers", 0, "--port", port, "--split", "always"]
    with ExitStack() as stack:
        url = f"http://127.0.0.1:{port}"
        prefill = stack.enter_context(Joiner(tiny, url, "--role", "prefill", *SMALL))
        eventually(lambda: "waiting for the frontend" in prefill.log, 30)
        with Server(tiny, *flags, "--min-workers", "prefill=1,decode=2", key="k") as server:
            eventually(lambda: f"{url}: 2 decode\n" in server.log, 30)
            assert "2 decode" in server.refusal("/ready", None, 503)["message"]
            stack.enter_context(Joiner(tiny, url, "--decode", 2, *SMALL))
            eventually(server.is_ready, 30)
            reply, before = server.complete(**ASK), server.workers()
            assert text(reply) == expected[0]
            assert server.legs(reply)[1]["fetched_tokens"] == reply["usage"]["prompt_tokens"]
            server.process.kill()
            server.process.wait()
        with Server(tiny, *flags, "--min-workers", 3) as server:
            assert {w["pid"] for w in server.wait_for(3)} == {w["pid"] for w in before}
            reply = server.complete(**ASK)
            assert text(reply) == expected[0]
            assert reply["usage"]["prompt_tokens_details"]["cached_tokens"] > 100


@pytest.mark.slow
def test_a_joined_worker_is_replaced_given_roles_drained_and_stopped(tiny, expected, tmp_path):
    saboteur = Saboteur(tmp_path)
    env = os.environ | saboteur.env
    with (
        Server(tiny, "--prefill", 1, "--split", "always", *SMALL, *TOKEN) as server,
        Joiner(tiny, server.url, "--decode", 2, *SMALL, *TOKEN, env=env) as joiner,
    ):

        def disturb(fault):
            """Does it to the worker that is in the middle of an answer."""
            with saboteur.held_answer(server, LONG) as (first, rest, release):
                name = server.legs(first)[-1]["worker"]
                worker = next(each for each in server.workers() if each["id"] == name)
                fault(worker)
                eventually(lambda: server.legs(first)[-1]["worker"] != name)
                release()
                assert "".join(map(text, [first, *rest])) == expected[1]
            return name

        def post(worker, action, body=b""):
            server.call(f"/cluster/workers/{worker['id']}/{action}", body)

        server.wait_for(3)
        gone = disturb(lambda worker: os.kill(worker["pid"], signal.SIGKILL))
        eventually(lambda: gone not in [w["id"] for w in server.workers()])
        server.wait_for(3)
        changed = disturb(lambda worker: post(worker, "role", {"role": "prefill"}))
        assert [w["role"] for w in server.workers() if w["id"] == changed] == ["prefill"]
        disturb(lambda worker: post(worker, "drain"))
        server.wait_for(2)
        post({"id": changed}, "role", {"role": "decode"})
        disturb(lambda _: joiner.process.terminate())
        assert joiner.process.wait(20) == 0
        server.wait_for(1)


@pytest.mark.slow
def test_a_worker_that_was_given_up_comes_back(tiny, expected):
    with (
        Server(tiny, "--workers", 0, "--worker-timeout", 1) as server,
        Joiner(tiny, server.url, "--worker-timeout", 60, *SMALL),
    ):
        [worker] = server.wait_for(1)
        with server.open("/v1/completions", LONG | {"stream": True}) as response:
            stream = events(response)
            first = next(stream)
            os.kill(worker["pid"], signal.SIGSTOP)
            eventually(lambda: not server.is_ready())
            os.kill(worker["pid"], signal.SIGCONT)
            assert "".join(map(text, [first, *stream])) == expected[1]
        assert server.wait_for(1)[0]["pid"] == worker["pid"]
        assert server.complete("a", max_tokens=20000, stop_token_ids=[5], logit_bias={5: 100})
        error = server.refusal("/v1/completions", {"prompt": [5] * 20000})
        assert "16384 tokens" in error["message"]


async def test_a_proxy_s_errors_are_ridden_out_and_its_password_is_not_logged(monkeypatch, caplog):
    monkeypatch.setattr(discovery, "_POLL_SECONDS", 0.001)
    caplog.set_level(logging.INFO, "baton")
    statuses, found, port = [429, 200, 404, 401, 200], asyncio.Queue(), free_port()

    async def reply(_):
        listed = {"frontends": [{"name": "f", "address": "tcp://0.0.0.0:1"}]}
        return web.json_response(listed, status=statuses.pop(0) if statuses else 200)

    await (runner := web.ServerRunner(web.Server(reply))).setup()
    await web.TCPSite(runner, "127.0.0.1", port).start()
    polling = discovery.Polling(f"http://bob:hunter2@127.0.0.1:{port}", TOKEN[1])
    task = asyncio.create_task(polling.run(found.put_nowait))
    seen = [[f.address for f in await asyncio.wait_for(found.get(), 20)] for _ in range(5)]
    task.cancel()
    await asyncio.wait([task])
    await runner.cleanup()
    assert seen == [[], ["tcp://127.0.0.1:1"], [], [], ["tcp://127.0.0.1:1"]]
    assert "waiting for the frontend" in caplog.text
    assert "hunter2" not in caplog.text


def test_a_name_that_is_loopback_only_here_is_listened_for_everywhere(monkeypatch):
    found = socket.getaddrinfo("127.0.1.1", None)
    monkeypatch.setattr(socket, "getaddrinfo", lambda *_, **__: found)
    network = choose_network(Settings("m", advertise_host="node", cluster_token=TOKEN[1]))
    assert (network.bind, network.advertise) == ("0.0.0.0", "node")


def test_a_wrong_token_or_model_is_refused_clearly(tiny, smol, tmp_path):
    retrained = write_model(tmp_path / "a", tokenizer=smol, vocab_size=49200, seed=1)
    deeper = write_model(tmp_path / "b", tokenizer=smol, vocab_size=49200, num_hidden_layers=3)
    with Server(tiny, "--workers", 0, *TOKEN) as server, ExitStack() as stack:
        cases = {
            "the cluster token is wrong": (tiny, server.url, "--cluster-token", "x" * 16),
            "the digest of its checkpoint's weights": (retrained, server.url, *TOKEN),
            "its layers is 3, where the cluster has 2": (deeper, server.url, *TOKEN),
            "quantization is int8": (tiny, server.url, *TOKEN, "--quantization", "int8"),
            "at least 16 characters": (tiny, server.url, "--cluster-token", "short"),
            "--join takes http://HOST:PORT": (tiny, "frontend:8000"),
        }
        joiners = {said: stack.enter_context(Joiner(*case, *SMALL)) for said, case in cases.items()}
        for said, joiner in joiners.items():
            assert joiner.process.wait(60) == 1
            assert said in joiner.log
        assert server.workers() == []


def test_a_worker_joins_the_model_that_it_has(tiny, expected, tmp_path):
    embedder = write_encoder(tmp_path / "embedder")
    (config := tmp_path / "c.yaml").write_text(
        f"models:\n- {tiny}\n- {{model: {tiny}, served-model-name: twin, workers: 0}}\n"
        f"- {{model: {embedder}, served-model-name: embedder, workers: 0}}"
    )
    with ExitStack() as stack:
        server = stack.enter_context(Server("--config=" + str(config), *SMALL))
        other = write_encoder(tmp_path / "other", seed=1)
        refused = stack.enter_context(Joiner(other, server.url))
        stack.enter_context(Joiner(embedder, server.url))
        stack.enter_context(Joiner(tiny, server.url, "--served-model-name", "twin", *SMALL))
        assert [worker["model"] for worker in server.wait_for(3)] == ["m", "twin", "embedder"]
        assert text(server.complete(**ASK, model="twin")) == expected[0]
        assert server.call("/v1/embeddings", {"model": "embedder", "input": "a"})["data"]
        assert refused.process.wait(30) == 1
        assert "checkpoint's weights" in refused.log
        assert "(for embedder, the nearest of its models)" in refused.log

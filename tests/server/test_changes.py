"""Several models on one port, and adapters and new weights while they serve."""

import http.client
import json
import os
import re
import shutil
import signal
import socket
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from types import SimpleNamespace
from urllib.parse import urlsplit

import psutil
import pytest

from baton.errors import RequestError
from baton.protocol.adapters import Adapter
from baton.server import adapters
from tests.support.adapters import write_adapter
from tests.support.encoder_models import write_encoder
from tests.support.frontends import frontends, successor_of
from tests.support.models import write_model
from tests.support.server import BATON, Joiner, Server, events, paused
from tests.support.tools import PROSE, eventually

TEXT, SWAP = "/v1/completions", "/update_weights_from_disk"
LOAD, UNLOAD = "/v1/load_lora_adapter", "/v1/unload_lora_adapter"
ASK = {"prompt": PROSE[:200], "max_tokens": 40, "seed": 1, "ignore_eos": True}
LONG = ASK | {"max_tokens": 1500}
TOKEN = "0123456789abcdef"


def answer(client, **fields):
    """Its fingerprint and its text."""
    reply = client.call(TEXT, ASK | fields)
    return reply["system_fingerprint"], reply["choices"][0]["text"]


def swap(client, folder, **fields):
    reply = client.call(SWAP, {"model_path": str(folder), **fields})
    assert reply["success"] is True
    return reply


def post(client, route, body):
    with client.open(route, body) as response:
        assert response.status == 200, response.read()


def names(client):
    return [card["id"] for card in client.call("/v1/models")["data"]]


def workers_of(server, model="m"):
    return [worker for worker in server.workers() if worker["model"] == model]


def kill(worker):
    os.kill(worker["pid"], signal.SIGKILL)


@pytest.fixture(scope="module")
def files(tmp_path_factory, bytewise):
    root = tmp_path_factory.mktemp("changes")

    def save(name, seed, **fields):
        return write_model(root / name, tokenizer=bytewise, seed=seed, eos_token_id=2, **fields)

    first = save("first", 0)
    return SimpleNamespace(
        root=root,
        save=save,
        first=first,
        second=save("second", 1),
        embedder=write_encoder(root / "embedder", pooling="mean"),
        reranker=write_encoder(root / "reranker", labels=1),
        red=write_adapter(root / "red", first, seed=1),
        blue=write_adapter(root / "blue", first, seed=2),
    )


@pytest.fixture(scope="module")
def shared(files):
    """Three models and an adapter, behind two frontends."""
    flags = ["embedder", "reranker", "--api-server-count", 2, "--cache-dir", files.root / "cache"]
    flags += ["--kv-tokens", 8192, "--lora-modules", f"red={files.red}", "--worker-timeout", 60]
    with Server(files.first, *flags, "--cluster-token", TOKEN, cwd=files.root) as server:
        yield server


@pytest.fixture
def server(shared):
    shared.wait_for(3)
    return shared


@pytest.mark.slow
def test_every_frontend_serves_every_model(server):
    assert [worker["model"] for worker in server.workers()] == ["m", "embedder", "reranker"]
    results = []
    for frontend in frontends(server):
        assert sorted(names(frontend)) == ["embedder", "m", "red", "reranker"]
        embedded = frontend.call("/v1/embeddings", {"input": "Alice"})
        ranked = frontend.call("/v1/rerank", {"query": "who", "documents": ["Alice", "it"]})
        assert (embedded["model"], ranked["model"]) == ("embedder", "reranker")
        results.append((answer(frontend), embedded["data"], ranked["results"]))
    assert results[0] == results[1]


@pytest.mark.slow
def test_adapters_come_and_go_on_every_frontend_and_on_a_replacement(server, files):
    primary, replica = frontends(server)
    folder = shutil.copytree(files.blue, files.root / "checkpoint")
    post(replica, LOAD, {"lora_name": "blue", "lora_path": str(folder)})
    shutil.rmtree(folder)
    base, red, blue = (answer(primary, model=name) for name in ("m", "red", "blue"))
    assert len({*base, *red, *blue}) == 6
    assert answer(replica, model="blue") == blue

    os.kill(replica.pid, signal.SIGKILL)
    replica = successor_of(replica)
    assert [answer(replica, model=name) for name in ("red", "blue")] == [red, blue]

    again = {"lora_name": "blue", "lora_path": str(files.red)}
    assert "already loaded" in replica.refusal(LOAD, again)["message"]
    for name in ("embedder", "m", "", "a\nb"):
        assert replica.refusal(LOAD, again | {"lora_name": name})["param"] == "lora_name"
    bad = again | {"lora_path": str(files.second), "load_inplace": True}
    assert "adapter_config.json" in replica.refusal(LOAD, bad)["message"]
    assert answer(primary, model="blue") == blue
    post(primary, LOAD, again | {"load_inplace": True})
    assert answer(replica, model="blue") == red

    post(primary, UNLOAD, {"lora_name": "blue"})
    replica.refusal(UNLOAD, {"lora_name": "blue"}, 404)
    for frontend in (primary, replica):
        frontend.refusal(TEXT, ASK | {"model": "blue"}, 404)


@contextmanager
def load_on(server):
    """Gives a list that fills with (model, fingerprint, text), from four clients."""
    answers, done = [], threading.Event()

    def keep_asking(model):
        while not done.wait(0.02):
            answers.append((model, *answer(server, model=model)))

    with ThreadPoolExecutor() as pool:
        clients = [pool.submit(keep_asking, model) for model in ("m", "m", "m", "red")]
        try:
            yield answers
        finally:
            done.set()
        for client in clients:
            client.result()


def held(server, cache_dir):
    """The processes, descriptors and files that a swap could leak."""
    primary = psutil.Process(server.process.pid)
    counts = [len(primary.children(recursive=True))]
    for process in (primary, psutil.Process(frontends(server)[-1].pid)):
        counts.append(process.num_fds() - len(process.net_connections("tcp")))
        counts.append(len(process.net_connections("tcp")))
    return counts + [len(list(cache_dir.glob(pattern))) for pattern in ("*", "*/*")]


@pytest.mark.slow
def test_ten_swaps_under_load_fail_no_request_and_mix_no_answer(server, files):
    """Like a trainer, it saves to one path again and again."""
    quiet = {}
    for seed in (2, 3):
        fingerprint = swap(server, files.save("latest", seed))["system_fingerprint"]
        quiet[seed] = {(model, *answer(server, model=model)) for model in ("m", "red")}
        assert answer(server)[0] == fingerprint
    assert len({text for each in quiet.values() for *_, text in each}) == 4
    server.wait_for(3)
    before = held(server, files.root / "cache")
    with load_on(server) as answers:
        for seed in [2, 3] * 5:
            swap(server, files.save("latest", seed))
            assert ("m", *answer(server)) in quiet[seed]
    assert set(answers) == quiet[2] | quiet[3]
    server.wait_for(3)
    eventually(lambda: max(map(int.__sub__, held(server, files.root / "cache"), before)) <= 0, 10)


@pytest.mark.slow
def test_an_old_answer_outlives_its_worker_its_files_and_two_swaps(server, files):
    swap(server, files.save("latest", 4))
    expected = answer(server, **LONG)
    [old] = [w for w in server.wait_for(3) if w["model"] == "m"]
    with ThreadPoolExecutor() as pool:
        os.kill(old["pid"], signal.SIGSTOP)
        with frontends(server)[0].open(TEXT, LONG | {"stream": True}) as response:
            folders = [files.save("latest", 5), files.second]
            swapped = {each["system_fingerprint"] for each in pool.map(swap, [server] * 2, folders)}
            assert answer(server)[0] in swapped - {expected[0]}
            kill(old)
            chunks = list(events(response))
    assert {chunk["system_fingerprint"] for chunk in chunks} == {expected[0]}
    assert "".join(chunk["choices"][0]["text"] for chunk in chunks) == expected[1]


@pytest.mark.slow
def test_a_stream_that_begins_with_no_live_worker_has_the_fingerprint(server):
    expected, [worker] = answer(server)[0], workers_of(server)
    ask = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 2, "stream": True}
    kill(worker)
    with frontends(server)[-1].open("/v1/chat/completions", ask) as response:
        assert {chunk["system_fingerprint"] for chunk in events(response)} == {expected}


@pytest.mark.slow
def test_a_bad_folder_changes_nothing(server, files):
    before = answer(server), server.wait_for(3)[-1]["pid"], held(server, files.root / "cache")[-1]
    cut = shutil.copytree(files.second, files.root / "cut")
    os.truncate(cut / "model.safetensors", 5000)
    lacking = files.save("lacking", 1, edit=lambda tensors: tensors.pop("model.norm.weight"))
    for folder, cause in [
        (files.root / "nowhere", "nowhere"),
        ("~no-such-user/model", "there is no folder"),
        (cut, "model.safetensors"),
        (lacking, "model.norm.weight"),
        (files.embedder, "embedder"),
    ]:
        with server.open(SWAP, {"model_path": str(folder)}) as response:
            reply = json.load(response)
        assert (response.status, reply["success"]) == (400, False)
        assert cause in reply["message"]
    other_task = {"model_path": str(files.reranker), "model": "embedder"}
    assert "another kind of model" in server.refusal(SWAP, other_task)["message"]
    after = answer(server), server.wait_for(3)[-1]["pid"], held(server, files.root / "cache")[-1]
    assert after == before


def without_tokenizer(folder):
    for file in [*folder.glob("*token*"), *folder.glob("chat_template*")]:
        file.unlink()
    return folder


@pytest.mark.slow
def test_weights_with_no_tokeniser_keep_the_served_one_if_it_fits(server, files):
    def chat(client):
        ask = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 8, "seed": 1}
        reply = client.call("/v1/chat/completions", ask)
        return reply["system_fingerprint"], reply["choices"]

    digests = set(files.root.glob("cache/digests/*"))
    whole = files.save("whole", 6)
    (whole / "chat_template.jinja").write_text("{{ messages[0].content }}, and")
    assert "tokeniser" not in swap(server, whole)["message"]
    expected, bare = chat(server), without_tokenizer(files.save("bare", 6))
    shutil.rmtree(whole)
    assert "the served one was kept" in swap(server, bare)["message"]
    assert [chat(frontend) for frontend in frontends(server)] == [expected] * 2
    assert set(files.root.glob("cache/digests/*")) == digests

    (bare / "tokenizer_config.json").write_text("{}")
    wider = without_tokenizer(files.save("wider", 6, vocab_size=2048))
    for folder, cause in [(bare, "has no tokenizer.json"), (wider, "2048 tokens")]:
        with server.open(SWAP, {"model_path": str(folder)}) as response:
            assert response.status == 400
            assert cause in json.load(response)["message"]
    server.wait_for(3)


@pytest.mark.slow
def test_a_swap_is_refused_while_a_worker_from_elsewhere_has_the_old_weights(server, files):
    with Joiner(files.embedder, server.url, "--cluster-token", TOKEN):
        server.wait_for(4)
        [_, joined] = workers_of(server, "embedder")
        with server.open(SWAP, {"model_path": str(files.embedder), "model": "embedder"}) as reply:
            assert reply.status == 409
            assert joined["id"] in json.load(reply)["message"]
        server.call(f"/cluster/workers/{joined['id']}/drain", b"")
        server.wait_for(3)


@pytest.mark.slow
def test_pools_carry_over_and_an_adapter_that_does_not_fit_is_named(server, files):
    server.call("/cluster/scale", {"both": 0, "prefill": 1, "decode": 1})
    server.wait_for(4)
    reply = swap(server, files.save("shallow", 1, num_hidden_layers=1))
    assert "'red' was unloaded" in reply["message"]
    assert sorted(names(frontends(server)[-1])) == ["embedder", "m", "reranker"]
    server.wait_for(4)
    assert sorted(worker["role"] for worker in workers_of(server)) == ["decode", "prefill"]
    server.call("/cluster/scale", {"both": 1, "prefill": 0, "decode": 0})


def num_waiting(server):
    with server.open("/metrics") as response:
        return float(re.search(rb"^vllm:num_requests_waiting\S* (.*)", response.read(), re.M)[1])


def starting_worker(server, *known):
    def find():
        return [w for w in server.workers() if w["id"] not in {each["id"] for each in known}]

    return eventually(find)[0]


@pytest.mark.slow
def test_with_room_for_one_copy_requests_wait_and_a_failure_brings_the_old_weights_back(files):
    """One data port leaves no room for a second worker, as a full memory would."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    flags = ["--data-ports", f"{port}-{port}", "--kv-tokens", 4096, "--worker-timeout", 60]
    with Server(files.save("only", 0), *flags) as server, ThreadPoolExecutor() as pool:
        old, [worker] = answer(server), server.workers()
        folder = files.save("only", 1)
        failing = pool.submit(server.open, SWAP, {"model_path": str(folder)})
        os.kill((new := starting_worker(server, worker))["pid"], signal.SIGSTOP)
        assert not psutil.pid_exists(worker["pid"])
        waiting = pool.submit(answer, server)
        eventually(lambda: num_waiting(server) == 1)
        assert server.is_ready()
        server.refusal("/cluster/scale", {"both": 2}, 409)
        kill(new)
        with failing.result() as response:
            assert response.status == 400
        assert waiting.result() == old
        assert num_waiting(server) == 0

        # This caller leaves while its swap waits for a running answer.
        [worker] = server.workers()
        with ExitStack() as stack:
            with paused(worker):
                running = stack.enter_context(server.open(TEXT, ASK | {"stream": True}))
                with start_swap(server, folder):
                    eventually(lambda: server.log.count("new requests wait") == 2)
                waiting = pool.submit(answer, server)
            assert "".join(chunk["choices"][0]["text"] for chunk in events(running)) == old[1]
        assert not {*waiting.result()} & {*old}
        assert waiting.result() == answer(server)

        [worker] = server.wait_for(1)
        cut_off = pool.submit(server.open, SWAP, {"model_path": str(files.first)})
        os.kill((new := starting_worker(server, worker))["pid"], signal.SIGSTOP)
        server.process.terminate()
        eventually(lambda: "finishing what is running" in server.log)
        kill(new)
        with cut_off.result() as response:
            assert response.status == 503
        assert server.process.wait(30) == 0


def start_swap(server, folder):
    """Returns the connection, whose reply is never read."""
    body = json.dumps({"model_path": str(folder)})
    connection = http.client.HTTPConnection(urlsplit(server.url).netloc)
    connection.request("POST", SWAP, body, {"Content-Type": "application/json"})
    return closing(connection)


@pytest.mark.slow
def test_a_bad_lora_module_fails_before_any_worker_starts(files):
    command = [*BATON, "serve", files.first, "--port", "0", "--lora-modules", f"a={files.second}"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert done.returncode == 1
    assert "--lora-modules a: " in done.stderr
    assert "worker" not in done.stderr


def test_adapters_are_limited_in_number_and_in_bytes(monkeypatch):
    monkeypatch.setattr(adapters, "MAX_ADAPTERS", 2)
    monkeypatch.setattr(adapters, "MAX_ADAPTER_BYTES", 10)
    small, large = Adapter("", b"1234", 1), Adapter("", b"1234567", 1)
    services = [SimpleNamespace(adapters={name: small}) for name in "ab"]
    adapters.check_limits("a", small, services)
    with pytest.raises(RequestError, match="2 adapters are loaded"):
        adapters.check_limits("c", small, services)
    with pytest.raises(RequestError, match="the adapters would take"):
        adapters.check_limits("a", large, services)

"""Two servers that are already running, under one frontend after another."""

import contextlib
import itertools
import json
import os
import signal
import subprocess
import sys

import pytest

from baton.cluster.host.ports import reserve
from tests.support.server import Joiner, Server, events
from tests.support.tools import PROSE, SMOL, eventually

TOKEN = ["--engine", "vllm", "--cluster-token", "0123456789abcdef"]
NIXL = {"kv_connector": "NixlConnector", "kv_role": "kv_both"}


def kill_group(process):
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)


@pytest.fixture(scope="module")
def servers(vllm, smol, tmp_path_factory):
    """The process of each, by its URL."""
    started, cores = {}, itertools.cycle(sorted(os.sched_getaffinity(0)))
    with contextlib.ExitStack() as stack:
        for _ in range(2):
            port = reserve(4, stack)
            told = {"endpoint": f"tcp://*:{port + 1}", "replay_endpoint": f"tcp://*:{port + 2}"}
            command = [*vllm.command, "serve", SMOL, "--served-model-name", "m", *vllm.arguments]
            command += ["--host", "127.0.0.1", "--port", str(port), "--max-model-len", "2048"]
            command += ["--kv-events-config", json.dumps(told | {"enable_kv_cache_events": True})]
            command += ["--kv-transfer-config", json.dumps(NIXL), "--enable-prompt-tokens-details"]
            command += ["--enable-auto-tool-choice", "--tool-call-parser", "hermes"]
            traces = {"profiler": "torch", "torch_profiler_dir": str(tmp_path_factory.mktemp("p"))}
            command += ["--profiler-config", json.dumps(traces)]
            variables = {
                "VLLM_NIXL_SIDE_CHANNEL_PORT": str(port + 3),
                "VLLM_CPU_OMP_THREADS_BIND": str(next(cores)),
                "VLLM_CPU_KVCACHE_SPACE": "1",
            }
            process = subprocess.Popen(
                command, env=os.environ | variables, stdout=sys.stderr, process_group=0
            )
            stack.callback(process.wait)
            stack.callback(kill_group, process)
            started[f"http://127.0.0.1:{port}"] = process
        yield started


def wait_until_adopted(frontend, url, process):
    def is_listed():
        assert process.poll() is None, "vLLM exited; its log is in the captured stderr"
        return any(worker.get("url") == url for worker in frontend.workers())

    eventually(is_listed, 900)


@contextlib.contextmanager
def adopting(servers, roles, *flags):
    with contextlib.ExitStack() as stack:
        frontend = stack.enter_context(Server(SMOL, *TOKEN, "--workers", 0, *flags))
        frontend.joiners = {}
        for count, (url, role) in enumerate(zip(servers, roles, strict=True), 1):
            joiner = Joiner(SMOL, frontend.url, *TOKEN, "--url", url, "--role", role)
            frontend.joiners[url] = stack.enter_context(joiner)
            wait_until_adopted(frontend, url, servers[url])
            frontend.wait_for(count, 900)
        yield frontend


@pytest.fixture(scope="class")
def equals(servers):
    with adopting(servers, ["both", "both"]) as frontend:
        yield frontend


class TestEquals:
    def test_they_are_listed_as_themselves(self, equals, servers):
        listed = {worker["url"]: worker["pid"] for worker in equals.workers()}
        assert listed == {url: process.pid for url, process in servers.items()}
        assert equals.call("/v1/models")["data"][0]["max_model_len"] == 2048

    def test_a_second_turn_goes_where_the_first_is_cached(self, equals):
        def ask(*turns):
            roles = itertools.cycle(["user", "assistant"])
            messages = [{"role": next(roles), "content": text} for text in turns]
            body = {"messages": messages, "max_tokens": 4, "temperature": 0}
            reply = equals.call("/v1/chat/completions", body)
            return equals.legs(reply)[0]["worker"], reply["usage"]

        homes = {}
        for name in ("Ann", "Bob"):
            homes[name], _ = ask(f"{name} asks: {PROSE * 2}")
        assert homes["Ann"] != homes["Bob"]
        eventually(lambda: all(worker["pages"]["cached"] for worker in equals.workers()))
        for number, name in enumerate(["Bob", "Bob", "Ann"]):
            worker, usage = ask(f"{name} asks: {PROSE * 2}", "Yes.", f"And {number}?")
            assert worker == homes[name]
            assert usage["prompt_tokens_details"]["cached_tokens"] == 256

    def test_the_profiler_is_started_and_stopped_on_both(self, equals):
        for route in ("/start_profile", "/stop_profile"):
            with equals.open(route, b"") as response:
                assert response.status == 200

    def test_a_reset_names_what_the_servers_lack(self, equals):
        assert "VLLM_SERVER_DEV_MODE" in equals.refusal("/reset_prefix_cache", b"", 409)["message"]

    def test_a_drained_servers_stream_goes_on_and_the_server_stays(self, equals, servers):
        body = {"prompt": "1, 2, 3, 4, 5,", "max_tokens": 60, "temperature": 0, "stream": True}
        with equals.open("/v1/completions", body) as response:
            chunks = list(itertools.islice(stream := events(response), 4))
            former = equals.legs(chunks[0])[0]["worker"]
            equals.call(f"/cluster/workers/{former}/drain", b"")
            chunks += stream
        text = "".join(chunk["choices"][0]["text"] for chunk in chunks)
        assert "".join(f" {number}," for number in range(6, 99)).startswith(text)
        first, second = equals.legs(chunks[0])
        assert first["worker"] == former != second["worker"]
        assert first["output_tokens"] + second["output_tokens"] == len(chunks) == 60
        [left] = equals.wait_for(1)
        [drained] = servers.keys() - {left["url"]}
        assert equals.joiners[drained].process.wait(20) == 0
        assert [process.poll() for process in servers.values()] == [None, None]


def test_requests_pass_through_to_vllms_own_routes(servers, vllm):
    with adopting(servers, ["prefill", "decode"], "--passthrough", "--split", "always") as frontend:
        # Baton's own routes have no `bad_words`.
        messages = [{"role": "user", "content": "What is the capital of Italy?"}]
        body = {"model": "m", "messages": messages, "temperature": 0, "max_tokens": 12}
        with frontend.open("/v1/chat/completions", body | {"stream": True}) as response:
            chunks, name = list(events(response)), response.headers["x-baton-request-id"]
        assert "Rome" in "".join(c["choices"][0]["delta"].get("content", "") for c in chunks)
        prefill, decode = frontend.legs({"id": name})
        assert prefill["computed_prompt_tokens"] == decode["fetched_tokens"] > 0
        if vllm.is_real:
            assert vllm.metric(frontend.workers()[1], "nixl_bytes_transferred_sum") > 0

        reply = frontend.call("/v1/chat/completions", body | {"bad_words": ["Rome"]})
        assert reply["system_fingerprint"].startswith("vllm")
        assert "Rome" not in reply["choices"][0]["message"]["content"]
        assert frontend.call("/v1/models")["data"][0]["owned_by"] == "vllm"
        with frontend.open("/v1/chat/completions", body | {"top_p": 7}) as response:
            assert (response.status, json.load(response)["error"]["code"]) == (400, 400)

import os
import signal
import socket
import subprocess
from pathlib import Path

import psutil
import pytest

from tests.support.models import write_model
from tests.support.server import BATON, SPLIT, Server, events, is_gone
from tests.support.tools import eventually

LONG = {"prompt": [5] * 50, "max_tokens": 3000, "ignore_eos": True, "seed": 1}


def test_each_worker_is_a_child_on_its_own_cores(tiny):
    with Server(tiny, *SPLIT) as server:
        first, second = (psutil.Process(worker["pid"]) for worker in server.workers())
        assert first.ppid() == second.ppid() == server.process.pid
        assert not set(first.cpu_affinity()) & set(second.cpu_affinity())
        assert all(p.memory_info().rss < 150e6 for p in (first, second)), "KV is not yet touched"
        assert not any("torch" in part.path for part in first.memory_maps())


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_however_the_frontend_ends_nothing_is_left(tiny, tmp_path, ending):
    shared = set(Path("/dev/shm").iterdir())
    with Server(
        tiny,
        *SPLIT,
        "--shutdown-timeout",
        0.2,
        cwd=tmp_path,
        env=os.environ | {"TMPDIR": str(tmp_path)},
    ) as server:
        workers = [psutil.Process(worker["pid"]) for worker in server.workers()]
        with server.open("/v1/completions", LONG | {"max_tokens": 30000, "stream": True}) as reply:
            stream = events(reply)
            next(stream)
            server.process.send_signal(ending)
            if ending != signal.SIGKILL:
                assert "shutting down" in list(stream)[-1]["error"]["message"]
                assert server.process.wait(20) == 0
        server.process.wait(20)
        eventually(lambda: all(map(is_gone, workers)))
    assert not list(tmp_path.iterdir())
    assert set(Path("/dev/shm").iterdir()) == shared


def test_a_stream_outlives_its_worker_which_is_replaced(tiny):
    with Server(tiny, *SPLIT) as server:
        expected = server.call("/v1/completions", LONG)["choices"][0]["text"]
        victim = server.workers()[1]["pid"]
        with server.open("/v1/completions", LONG | {"stream": True}) as reply:
            stream = events(reply)
            chunks = [next(stream) for _ in range(10)]
            os.kill(victim, signal.SIGKILL)
            chunks += stream
        assert "".join(chunk["choices"][0]["text"] for chunk in chunks) == expected
        assert len(server.legs(chunks[0])) > 2
        eventually(lambda: [w["state"] for w in server.workers()] == ["ready", "ready"])
        assert server.legs(server.complete([9] * 40))[1]["fetched_tokens"] == 40


def test_a_replacement_that_dies_while_starting_is_replaced_too(tiny):
    def listed(state):
        return eventually(lambda: [w for w in server.workers() if w["state"] == state])[0]

    with Server(tiny) as server:
        os.kill(listed("ready")["pid"], signal.SIGKILL)
        os.kill(listed("starting")["pid"], signal.SIGKILL)
        assert server.legs(server.complete("Hi"))[0]["worker"] == "worker-2"


def failure(*arguments, **options):
    command = [*BATON, "serve", *map(str, arguments)]
    # The pipe closes only when no child is left to hold it.
    result = subprocess.run(command, capture_output=True, text=True, timeout=60, **options)
    assert result.returncode != 0
    assert "Traceback" not in result.stderr
    return result.stderr


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--workers", 200, "--decode", 200], "must add up to"),
        (["--step-tokens", 0], "--step-tokens"),
        (["--split", "sometimes"], "sometimes"),
        (["--max-model-len", 10**6], "32768 positions"),
        (["--kv-tokens", 10**12], "does not fit in memory"),
        (["--cpus", "x"], "--cpus takes a list"),
        (["--cpus", "60000"], "CPU 60000"),
    ],
)
def test_a_bad_flag_is_named(tiny, flags, message):
    assert message in failure(tiny, "--port", 0, *flags)


def test_a_worker_s_own_error_is_shown(smol, tmp_path):
    write_model(tmp_path, tokenizer=smol, edit=lambda t: t["model.norm.weight"].fill(float("nan")))
    assert "holds a NaN or an infinity" in failure(tmp_path, "--port", 0, *SPLIT)


def test_a_port_that_is_taken_is_named(tiny):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert f"port {port}: Address already in use" in failure(tiny, "--port", port)


def test_a_model_that_is_nowhere_is_explained():
    offline = os.environ | {"HF_HUB_OFFLINE": "1"}
    assert "Check its spelling" in failure("no/such-model", "--port", 0, env=offline)

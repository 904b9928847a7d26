"""`--launcher ray`. Ray's nodes are real, and its GPUs are only numbers."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from baton.cluster.ray.slices import Node, Slice, default_cpus, in_whole_ranks, lay_out, shortage
from tests.support.ray_cluster import RayCluster, only_loopback, ray_environment
from tests.support.server import BATON, SPLIT, Process, Server, events, is_gone
from tests.support.tools import PROSE, eventually, require_module

RAY = ["--launcher", "ray"]
SMALL = ["--kv-tokens", 16384]
ASK = {"prompt": PROSE[:600], "max_tokens": 20, "seed": 1, "ignore_eos": True}
LONG = ASK | {"max_tokens": 2000}
HEAD, OTHER = "127.0.0.2", "127.0.0.3"


def text(reply):
    return reply["choices"][0]["text"]


def environment(worker):
    return psutil.Process(worker["pid"]).environ()


def node(worker):
    return environment(worker)["NODE"]


def processes(server):
    """Its own, and each worker with its actor."""
    workers = [psutil.Process(worker["pid"]) for worker in server.workers()]
    own = psutil.Process(server.process.pid).children(recursive=True)
    return [*own, *workers, *(worker.parent() for worker in workers)]


@pytest.fixture(scope="module")
def expected(tiny):
    with Server(tiny, *SMALL) as alone:
        return text(alone.complete(**ASK)), text(alone.complete(**LONG))


@pytest.fixture(scope="module")
def isolated(tiny):
    """It follows `tiny`, which may need a download."""
    with only_loopback():
        yield


@pytest.fixture(scope="module")
def two_nodes(isolated):
    with RayCluster() as cluster:
        cluster.add("head", HEAD, cpus=2, gpus=2)
        cluster.add("other", OTHER, cpus=2, gpus=1)
        yield cluster


@pytest.fixture
def cluster(two_nodes):
    yield two_nodes
    eventually(lambda: not two_nodes.groups() and not two_nodes.actors())


def refusal(model, *flags, env):
    with Process([*BATON, "serve", model, "--port", 0, *RAY, *flags], env=env) as failing:
        assert failing.process.wait(60) == 1
        return failing.log


def test_slices_are_spread_packed_or_split_as_the_strategy_says():
    nodes = [Node("a", "", Slice(4)), Node("b", "", Slice(5, 1)), Node("c", "", Slice(0, 2))]
    two, three = Slice(2), Slice(3)
    assert lay_out(nodes, [two] * 3, "strict") == [{"b": two}, {"a": two}, {"b": two}]
    assert lay_out(nodes, [two] * 3, "fill") == [{"a": two}, {"a": two}, {"b": two}]
    assert (
        len(lay_out(nodes, [three] * 3, "strict")) == len(lay_out(nodes, [three] * 3, "fill")) == 2
    )
    assert lay_out(nodes, [three] * 4, "span")[2:] == [{"b": two, "a": Slice(1)}]
    # The worker goes first, so that part needs a CPU.
    [bundles] = lay_out(nodes, [Slice(1, 3)] * 2, "span")
    assert list(bundles.items()) == [("b", Slice(1, 1)), ("c", Slice(0, 2))]
    defaults = [default_cpus(nodes, Slice(1), [1] * workers) for workers in (1, 2, 3, 4, 5, 99)]
    assert defaults == [5, 4, 2, 2, 1, 1]


def test_a_slice_of_processes_is_cut_only_between_ranks():
    nodes, rank = [Node("a", "", Slice(5, 4)), Node("b", "", Slice(9, 1))], Slice(2, 1)
    assert lay_out(in_whole_ranks(nodes, rank), [rank * 3], "span") == [{"a": rank * 2, "b": rank}]
    assert lay_out(in_whole_ranks(nodes, rank), [rank * 4], "span") == []


def test_slices_of_different_sizes_are_packed_tightly_if_nothing_else_fits():
    nodes = [Node("a", "", Slice(8, 4)), Node("b", "", Slice(9, 3))]
    rank = Slice(1, 1)
    for strategy in ("strict", "fill"):
        laid = lay_out(nodes, [rank * 2, rank * 3, rank * 2], strategy)
        assert laid == [{"b": rank * 3}, {"a": rank * 2}, {"a": rank * 2}]
    assert default_cpus(nodes, rank, [2, 3, 2]) == 2
    said = shortage(nodes, rank, [4, 4, 1], "strict", 1)
    assert "2 worker(s) with 4 CPU(s) and 4 GPU(s) each, and 1 worker(s) with 1 CPU(s)" in said


@contextlib.contextmanager
def load(server, answer):
    """Keeps two answers streaming. Gives the legs of those that have ended, and were right."""
    finished, stopping = [], threading.Event()

    def stream():
        for _ in range(10000):
            with server.open("/v1/completions", ASK | {"stream": True}) as response:
                chunks = list(events(response))
            assert "".join(map(text, chunks)) == answer
            finished.append(server.legs(chunks[0]))
            if stopping.wait(0.1):
                return

    with ThreadPoolExecutor(2) as pool:
        streams = [pool.submit(stream) for _ in range(2)]
        try:
            yield finished
        finally:
            stopping.set()
            for each in streams:
                each.result()


def disturb(server, answer, fault):
    """Does it in the middle of an answer, which then ends on another worker."""
    with server.open("/v1/completions", LONG | {"stream": True}) as response:
        stream = events(response)
        chunks = [next(stream) for _ in range(3)]
        name = server.legs(chunks[0])[-1]["worker"]
        fault(next(each for each in server.workers() if each["id"] == name))
        assert "".join(map(text, [*chunks, *stream])) == answer
    legs = server.legs(chunks[0])
    assert legs[-1]["worker"] != name
    return legs[-1]


@pytest.mark.slow
def test_scaling_and_the_loss_of_a_node_change_no_token(tiny, cluster, expected):
    with Server(tiny, *RAY, *SPLIT, *SMALL, env=cluster.environment) as server:

        def lose_node(worker):
            assert node(worker) == "other"
            os.kill(worker["pid"], signal.SIGSTOP)  # so that the answer cannot end first
            cluster.remove("other")

        assert list(map(node, server.workers())) == ["head", "other"]
        reply = server.complete(**ASK)
        assert text(reply) == expected[0]
        assert server.legs(reply)[1]["fetched_tokens"] == reply["usage"]["prompt_tokens"]
        with load(server, expected[0]) as finished:
            server.call("/cluster/scale", {"prefill": 2})
            before = server.wait_for(3)
            assert list(map(node, before)) == ["head", "other", "head"]

            error = server.refusal("/cluster/scale", {"prefill": 1, "decode": 4}, 409)
            assert "asked for 2 worker(s) with 1 CPU(s) each" in error["message"]
            assert f"Free: 1 CPU(s) and 1 GPU(s) on {OTHER}, 0 CPU(s)" in error["message"]
            assert [(w["id"], w["role"], w["state"]) for w in server.workers()] == [
                (w["id"], w["role"], "ready") for w in before
            ]
            assert len(cluster.groups()) == 3

            lost = psutil.Process(before[1]["pid"])
            try:
                disturb(server, expected[1], lose_node)
            finally:
                with contextlib.suppress(psutil.NoSuchProcess):
                    lost.kill()
            eventually(lambda: "is waiting for room" in server.log, 60)
            assert server.is_ready()
            cluster.add("other", OTHER, cpus=2, gpus=1)
            assert [node(w) for w in server.wait_for(3) if w["role"] == "decode"] == ["other"]

            leg = disturb(
                server, expected[1], lambda _: server.call("/cluster/scale", {"decode": 0})
            )
            assert leg["fetched_tokens"]  # so it was drained, and not just ended
            server.wait_for(2)
            eventually(lambda: cluster.groups() == [{"head": [1, 0]}] * 2)
        assert len(finished) >= 2
        left = processes(server)
    eventually(lambda: all(map(is_gone, left)))


@pytest.mark.slow
def test_workers_fill_nodes_in_turn_get_devices_and_variables_and_obey_signals(
    tiny, cluster, expected
):
    given = {
        "HF_TOKEN": "hf_secret",
        "NCCL_DEBUG": "WARN",
        "UCX_TLS": "tcp",
        "BATON_ISA": "portable",
    }
    kept = {"BATON_API_KEY": "k", "UNRELATED": "1"}
    env = cluster.environment | given | kept | {"CUDA_VISIBLE_DEVICES": "7"}
    flags = ["--distributed-executor-backend", "ray", "--placement", "fill", "--worker-gpus", 1]
    with Server(tiny, *flags, "--workers", 2, "--max-num-seqs", 2, key="k", env=env) as server:
        workers = server.workers()
        assert cluster.groups() == [{"head": [1, 1]}] * 2
        assert {environment(w)["CUDA_VISIBLE_DEVICES"] for w in workers} == {"0", "1"}
        for worker in workers:
            assert environment(worker).items() >= given.items()
            assert not environment(worker).keys() & kept.keys()
            assert (worker["threads"], worker["isa"]) == (1, "portable")
        leg = disturb(server, expected[1], lambda worker: os.kill(worker["pid"], signal.SIGTERM))
        assert leg["fetched_tokens"]
        assert sorted(map(node, server.wait_for(2))) == ["head", "other"]
        left = processes(server)
        server.process.kill()
        server.process.wait()
        eventually(lambda: all(map(is_gone, left)))


@pytest.mark.slow
def test_only_span_lets_a_slice_cross_nodes(tiny, cluster, expected):
    said = refusal(tiny, "--worker-cpus", 3, env=cluster.environment)
    assert "too small: asked for 1 worker(s) with 3 CPU(s) each (--placement strict)" in said
    assert f"Free: 2 CPU(s) and 2 GPU(s) on {HEAD}, 2 CPU(s) and 1 GPU(s) on {OTHER}" in said
    flags = ["--worker-cpus", 3, "--placement", "span", "--enable-log-requests"]
    with Server(tiny, *RAY, *SMALL, *flags, env=cluster.environment) as server:
        [worker] = server.workers()
        assert cluster.groups() == [{"head": [2, 0], "other": [1, 0]}]
        assert worker["threads"] <= 2
        assert environment(worker)["CUDA_VISIBLE_DEVICES"] == ""
        assert f"it uses the 2 CPU(s) on {HEAD}, and the rest is idle" in server.log
        assert text(server.complete(**ASK)) == expected[0]
        eventually(lambda: " worker-0: " in server.log.partition("serving")[2])


@pytest.mark.slow
def test_a_torch_slice_has_ranks_on_both_nodes_and_ends_with_any_of_them(tiny, cluster):
    forced = ASK | {"logit_bias": {"500": 100}, "logprobs": 0, "max_tokens": 4}
    with Server(tiny, *SMALL) as native:
        expected = native.complete(**forced)["choices"][0]["logprobs"]["token_logprobs"]
    flags = ["--backend", "torch", "--decode-slices", 4, "--placement", "span", "--worker-gpus", 0]
    with Server(tiny, *RAY, *SMALL, *flags, env=cluster.environment) as server:
        assert cluster.groups() == [{"head": [2, 0], "other": [2, 0]}]
        logprobs = server.complete(**forced)["choices"][0]["logprobs"]["token_logprobs"]
        assert logprobs == pytest.approx(expected, abs=0.1)
        [worker] = server.workers()
        ours = cluster.processes()
        firsts = [each for each in ours if "baton.controller.ray" in each.cmdline()]
        [remote] = [each for each in firsts if each.environ()["NODE"] != node(worker)]
        ranks = [*firsts, *(child for each in firsts for child in each.children())]
        assert len(ranks) == worker["ranks"] == 4
        remote.children()[0].kill()
        eventually(lambda: "worker-0 (decode) has ended: its rank 3 has ended: sig" in server.log)
        eventually(lambda: all(map(is_gone, ranks)))


@contextlib.contextmanager
def idle_servers(tiny, folder, *flags, env):
    """Gives the environments of two vLLM servers that never come up, by their number of ranks."""
    command = folder / "vllm"
    command.write_text(f"""#!{sys.executable}
import json, os, sys, time
ranks = sys.argv[sys.argv.index("--tensor-parallel-size") + 1]
with open(f"{folder}/{{ranks}}", "w") as file:
    json.dump(dict(os.environ), file)
os.rename(file.name, file.name + ".json")
time.sleep(60)
""")
    command.chmod(0o755)
    flags = [*RAY, "--engine", "vllm", "--vllm-command", command, *flags]
    with Process([*BATON, "serve", tiny, "--port", 0, *flags], env=env) as serving:
        eventually(lambda: serving.process.poll() or len(list(folder.glob("*.json"))) == 2, 60)
        yield {int(path.stem): json.loads(path.read_text()) for path in folder.glob("*.json")}
        serving.process.terminate()
        serving.process.wait(30)


@pytest.mark.slow
def test_vllm_servers_get_slices_of_different_sizes(tiny, cluster, tmp_path):
    env = cluster.environment | {"VLLM_LOGGING_LEVEL": "DEBUG", "VLLM_HOST_IP": "127.0.0.9"}
    flags = ["--prefill-slices", 1, "--decode-slices", 2]
    with idle_servers(tiny, tmp_path, *flags, env=env) as servers:
        assert sorted(cluster.groups(), key=list) == [{"head": [2, 2]}, {"other": [1, 1]}]
        assert sorted(servers[2]["CUDA_VISIBLE_DEVICES"].split(",")) == ["0", "1"]
        assert (servers[1]["NODE"], servers[1]["CUDA_VISIBLE_DEVICES"]) == ("other", "0")
        assert servers[1]["VLLM_LOGGING_LEVEL"] == "DEBUG"
        assert servers[1].get("VLLM_HOST_IP") != "127.0.0.9"


@pytest.mark.slow
def test_vllm_servers_share_out_a_nodes_tpu(tiny, isolated, tmp_path):
    flags = ["--prefill-slices", 1, "--decode-slices", 2]
    with RayCluster() as cluster:
        cluster.add("head", "127.0.0.4", cpus=3, tpus=4)
        with idle_servers(tiny, tmp_path, *flags, env=cluster.environment) as servers:
            one, two = (servers[ranks]["TPU_VISIBLE_CHIPS"].split(",") for ranks in (1, 2))
            assert (len(one), len(two), len({*one, *two})) == (1, 2, 3)


@pytest.mark.slow
def test_what_keeps_a_worker_from_starting_is_named(tiny, cluster):
    said = refusal(tiny, "--kv-tokens", 10**12, env=cluster.environment)
    assert "worker-0 could not start: --kv-tokens 1000000000000 does not fit in memory" in said
    assert f"on the Ray node {HEAD}" in said
    for address, cause in [(f"{HEAD}:1", "Connection refused"), ("ray://localhost:1", "not a URL")]:
        assert cause in refusal(tiny, env=cluster.environment | {"RAY_ADDRESS": address})


@pytest.mark.slow
def test_a_cluster_with_a_token_is_joined_only_with_that_token(tiny, isolated, expected):
    with RayCluster(token="a" * 64) as cluster:
        cluster.add("head", "127.0.0.5", cpus=2)
        with Server(tiny, *RAY, *SMALL, env=cluster.environment) as server:
            assert text(server.complete(**ASK)) == expected[0]
        for wrong in ({"RAY_AUTH_TOKEN": "b" * 64}, {"RAY_AUTH_MODE": "disabled"}):
            assert "RAY_AUTH_TOKEN" in refusal(tiny, env=cluster.environment | wrong)


def test_a_ray_without_token_authentication_is_refused(tiny, tmp_path):
    require_module("ray")
    (record := tmp_path / "ray-2.51.1.dist-info").mkdir()
    (record / "METADATA").write_text("Name: ray\nVersion: 2.51.1\n")
    path = os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("PYTHONPATH")]))
    with only_loopback():
        said = refusal(tiny, env=os.environ | {"PYTHONPATH": path})
    assert "needs Ray 2.52, the first with token authentication, and this is 2.51.1" in said


@pytest.mark.slow
def test_the_python_api_uses_the_cluster_that_its_caller_has_joined(tiny, cluster, expected):
    script = f"""
import os, sys, ray
from baton import LLM, SamplingParams
ray.init(os.environ.pop("RAY_ADDRESS"), log_to_driver=False)
with LLM({str(tiny)!r}, launcher="ray", kv_tokens=4096) as llm:
    assert any(g["state"] == "CREATED" for g in ray.util.placement_group_table().values())
    params = SamplingParams(max_tokens=20, seed=1, ignore_eos=True)
    sys.stdout.write(llm.generate([{ASK["prompt"]!r}], params, use_tqdm=False)[0].outputs[0].text)
"""
    said = subprocess.check_output([sys.executable, "-c", script], env=cluster.environment)
    assert said.decode() == expected[0]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("victim", "code"), [(None, 0), ("frontend", -signal.SIGKILL), ("gcs_server", 1)]
)
def test_a_local_cluster_is_private_and_shares_its_fate(tiny, isolated, expected, victim, code):
    impatient = {"RAY_gcs_rpc_server_reconnect_timeout_s": "3"}
    inherited = {"RAY_AUTH_MODE": "disabled"}  # as if left in the shell for another cluster
    with (
        tempfile.TemporaryDirectory() as folder,
        Server(tiny, *RAY, *SMALL, env=ray_environment(folder) | impatient | inherited) as server,
    ):
        assert text(server.complete(**ASK)) == expected[0]
        started = processes(server)
        assert {"gcs_server", "raylet"} <= {each.name() for each in started}
        assert environment(server.workers()[0])["RAY_AUTH_MODE"] == "token"
        listening = [each for each in psutil.net_connections() if each.status == "LISTEN"]
        own = {server.process.pid, *(each.pid for each in started)}
        hosts = {each.laddr.ip.removeprefix("::ffff:") for each in listening if each.pid in own}
        assert hosts == {"127.0.0.1"}
        target = next((each for each in started if each.name() == victim), server.process)
        target.send_signal(signal.SIGKILL if victim else signal.SIGTERM)
        assert server.process.wait(30) == code
        assert ("baton: the link to Ray was lost" in server.log) == (victim == "gcs_server")
        eventually(lambda: all(map(is_gone, started)))

"""What a vLLM server is started with, and what it is asked."""

import contextlib
import json
import subprocess
import sys

import pytest
from llguidance import LLMatcher
from msgspec.structs import replace

from baton.models.config import read_config
from baton.protocol.model import Fingerprint
from baton.protocol.sequence import Grammar, Sampling, Sequence
from baton.protocol.workers import Limits, Placement, VllmSpec, WorkerSpec
from baton.worker.vllm import bodies, launch
from baton.worker.vllm.metrics import Rank, read_ranks
from baton.worker.vllm.server import Server
from baton.worker.vllm.worker import VllmWorker
from tests.support.server import BATON

PORTS = launch.Ports(1, 2, 3, 4)


@pytest.fixture
def spec(tiny):
    vllm = VllmSpec("org/model", ("m",), Fingerprint("", read_config(tiny)), 30, connects=True)
    return WorkerSpec("w", "decode", "", "", (), "", None, Limits(1, 1, 1), Placement(1), vllm=vllm)


def flags(spec, *arguments):
    words = launch.command(spec, replace(spec.vllm, arguments=arguments), PORTS)
    return [(word, after) for word, after in zip(words, [*words[1:], ""], strict=True)]


async def test_a_worker_tells_every_frontend_of_its_slice(spec):
    spec = replace(spec, ranks=2, placement=Placement(1, platform="cuda", devices=("4", "5")))
    vllm = replace(spec.vllm, url="http://127.0.0.1:1")  # never dialled
    server = Server(spec, vllm, contextlib.ExitStack())
    info = VllmWorker(spec, vllm, server).describe()
    await server.client.close()
    assert (info.ranks, info.devices) == (2, ("4", "5"))


def test_a_slice_sets_the_devices_and_what_is_left_for_the_tensor_size(spec):
    spec = replace(spec, ranks=4, placement=Placement(1, platform="cuda", devices=tuple("4567")))
    assert ("--tensor-parallel-size", "2") in flags(spec, "-dp", "2")
    variables = launch.environment(
        spec, spec.vllm, PORTS, {"CUDA_VISIBLE_DEVICES": "0", "BATON_API_KEY": "k"}
    )
    assert variables["CUDA_VISIBLE_DEVICES"] == "4,5,6,7"
    assert not variables.keys() & {"BATON_API_KEY", "VLLM_CPU_OMP_THREADS_BIND"}


@pytest.mark.parametrize(("cpus", "bound"), [((2, 3, 6, 7), "2,3|6,7"), ((5,), "5|5")])
def test_each_rank_on_a_cpu_has_its_share_of_the_cores(spec, cpus, bound):
    spec = replace(spec, ranks=2, placement=Placement(len(cpus), cpus))
    assert launch.environment(spec, spec.vllm, PORTS, {})["VLLM_CPU_OMP_THREADS_BIND"] == bound


def test_the_operators_flag_replaces_batons(spec):
    assert json.loads(dict(flags(spec))["--kv-transfer-config"])["kv_role"] == "kv_both"
    assert "--kv-transfer-config" not in dict(flags(spec, "--kv-transfer-config.kv_role", "x"))


def test_a_continuation_asks_for_the_rest_with_fresh_draws():
    sampling = Sampling(10, 99, 1.0, seed=2**64 - 1, seeded=True, min_tokens=5)
    first, rest, unseeded = (
        bodies.to_answer(each, {}, 9).fields
        for each in [
            Sequence((1, 2), sampling),
            Sequence((1, 2), sampling, (3, 4, 5)),
            Sequence((1, 2), replace(sampling, seeded=False)),
        ]
    )
    assert (rest["prompt"], rest["max_tokens"], rest["min_tokens"]) == ([1, 2, 3, 4, 5], 4, 2)
    assert 0 <= rest["seed"] != first["seed"] < 2**63
    assert "seed" not in unseeded


@pytest.mark.parametrize("part", [{"json_schema": {}}, {"lark_grammar": 'start: A\nA: "@x"'}])
def test_a_grammar_of_several_parts_is_one_text(part):
    outer = {"name": "reply", "lark_grammar": 'start: @x | A\nA: "@x"'}
    for parts in ([part], [outer, {"name": "x", **part}]):
        text = bodies.lark(Grammar(json.dumps({"grammars": parts}), ()))
        assert LLMatcher.validate_grammar(LLMatcher.grammar_from_lark(text)) == ""
    assert text.count('"@x"') == 1 + ("lark_grammar" in part)


def test_each_ranks_load_is_read():
    metrics = b"""# HELP vllm:num_requests_running Requests.
vllm:num_requests_running{engine="0",model_name="a b"} 2.0
vllm:num_requests_running{engine="1",model_name="a b"} 3.0
vllm:num_requests_waiting_by_reason{engine="1",reason="capacity"} 9.0
vllm:kv_cache_usage_perc{engine="1"} 0.5
vllm:num_preemptions_total{engine="0"} 4.0
vllm:cache_config_info{block_size="16",engine="1",num_gpu_blocks="10"} 1.0
"""
    assert read_ranks(metrics) == {0: Rank(2, preemptions=4), 1: Rank(3, used=0.5, kv_tokens=160)}


def test_a_servers_own_error_ends_the_command(tiny, tmp_path):
    script = tmp_path / "vllm.py"
    script.write_text(
        "print('(EngineCore pid=1) ERROR ValueError: no room for KV')\n"
        "print('some advice')\n"
        "raise RuntimeError('engine failed, see above')"
    )
    command = [*BATON, "serve", tiny, "--port", "0", "--engine", "vllm"]
    command += ["--vllm-command", f"{sys.executable} {script}"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert done.returncode == 1
    assert done.stderr.splitlines()[-1] == (
        "baton: worker-0 could not start: vLLM ended with exit code 1: "
        "ValueError: no room for KV ... RuntimeError: engine failed, see above"
    )

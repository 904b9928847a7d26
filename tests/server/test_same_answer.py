"""The promise, on a real model: every arrangement gives what one quiet worker gives."""

import os

import pytest

from baton.models.config import read_config
from baton.protocol.cache_shape import CacheShape
from baton.text.tokenizer.tokenizer import Tokenizer
from tests.support.gguf_models import WIDE, write_gguf
from tests.support.hybrid_models import QWEN3_5_MOE, write_hybrid
from tests.support.models import EXPERTS, MULTIPLIERS
from tests.support.quantized_folders import gptq, write_quantized
from tests.support.server import SPLIT, Server
from tests.support.tools import PROSE
from tests.support.windowed_models import GEMMA, GEMMA4, GPT_OSS, MXFP4, write_windowed

SEEDED = {"temperature": 0.9, "top_k": 50, "top_p": 0.95, "seed": 11}


@pytest.fixture(scope="module")
def requests(smol):
    ids = Tokenizer(smol).encode(PROSE, add_special_tokens=True)
    return [
        {"prompt": ids[start : start + length], "max_tokens": 12, "logprobs": 3} | sampling
        for start, length, sampling in [
            (0, 90, {"temperature": 0}),
            (1, 64, SEEDED),
            (2, 31, {"temperature": 0}),
            (3, 1, SEEDED),
        ]
    ]


@pytest.fixture(scope="module")
def quiet(smol):
    with Server(smol) as server:
        yield server


@pytest.fixture(scope="module")
def expected(quiet, requests):
    replies = [quiet.complete(**request) for request in requests]
    assert cached(replies) == [0, 0, 0, 0]
    return choices(replies)


def choices(replies):
    return [reply["choices"] for reply in replies]


def cached(replies):
    return [reply["usage"]["prompt_tokens_details"]["cached_tokens"] for reply in replies]


def overlapping(is_on):
    return os.environ | {"BATON_OVERLAP": str(int(is_on))}


def test_from_cache(quiet, requests, expected):
    replies = [quiet.complete(**request) for request in requests]
    assert (choices(replies), cached(replies)) == (expected, [64, 32, 0, 0])


def test_among_15_others(smol, requests, expected):
    others = [{"prompt": [100 + i] * (3 + 2 * i), "max_tokens": 14} for i in range(12)]
    with Server(smol) as server:
        assert choices(server.complete_together(others + requests)[12:]) == expected


@pytest.mark.parametrize(
    "flags", [["--step-tokens", 1], ["--step-tokens", 13], ["--workers", 2]], ids=str
)
def test_with_any_step_and_any_threads(smol, requests, expected, flags):
    with Server(smol, *flags) as server:
        assert choices(server.complete_together(requests)) == expected


def test_on_one_thread(smol, quiet, requests, expected):
    with Server(smol, "--cpus", quiet.workers()[0]["cpus"][0]) as server:
        assert [worker["threads"] for worker in server.workers()] == [1]
        assert choices(server.complete_together(requests)) == expected


@pytest.mark.parametrize(
    "flags", [[], pytest.param(SPLIT, marks=pytest.mark.slow)], ids=["alone", "split"]
)
def test_with_overlapped_steps(smol, requests, expected, flags):
    with Server(smol, "--step-tokens", 13, *flags, env=overlapping(True)) as server:
        assert choices(server.complete_together(requests)) == expected
        replies = [server.complete(**request) for request in requests]
        assert (choices(replies), cached(replies)) == (expected, [64, 32, 0, 0])


@pytest.mark.parametrize(
    ("flags", "overlaps"),
    [([], False), (SPLIT, False), pytest.param([], True, marks=pytest.mark.slow)],
    ids=["alone", "split", "overlapped"],
)
def test_under_preemption(smol, quiet, requests, flags, overlaps):
    longer = [
        request | {"prompt": request["prompt"][:30], "max_tokens": 70} for request in requests[:3]
    ]
    with Server(smol, "--kv-tokens", 160, *flags, env=overlapping(overlaps)) as server:
        replies = server.complete_together(longer)
        assert server.workers()[-1]["preemptions"] > 0
        if flags:
            assert [server.legs(reply)[1]["fetched_tokens"] for reply in replies] == [30] * 3
    assert choices(replies) == choices(quiet.complete_together(longer))


@pytest.mark.parametrize("flag", ["--quantization", "--kv-cache-dtype"])
def test_int8_is_its_own_answer_and_just_as_steady(smol, requests, expected, flag):
    with Server(smol, flag, "int8") as server:
        alone = choices([server.complete(**request) for request in requests])
    with Server(smol, flag, "int8", *SPLIT, "--step-tokens", 13) as server:
        replies = server.complete_together(requests)
        assert [server.legs(reply)[1]["fetched_tokens"] for reply in replies] == [90, 64, 31, 1]
    assert choices(replies) == alone != expected


@pytest.mark.parametrize(
    "family",
    [{}, {"architecture": "granitemoe"} | EXPERTS | MULTIPLIERS],
    ids=["dense", "experts"],
)
def test_a_gguf_of_mixed_types_is_just_as_steady(tmp_path, requests, family):
    """The split server reads the model from a split file."""
    types = {"attn_v": "Q6_K", "attn_output": "IQ4_XS", "ffn_down": "Q5_1"}
    types |= {"ffn_gate_inp": "F32", "ffn": "Q4_K", "": "Q4_0"}
    model = {"types": types, "vocab_size": 300, **WIDE, "num_hidden_layers": 2} | family
    requests = [each | {"prompt": [i % 300 for i in each["prompt"]]} for each in requests]
    with Server(write_gguf(tmp_path / "whole.gguf", **model)) as server:
        alone = choices([server.complete(**request) for request in requests])
    parts = write_gguf(tmp_path / "parts.gguf", split=8, **model)
    with Server(parts, *SPLIT, "--step-tokens", 13) as server:
        replies = server.complete_together(requests)
        assert [server.legs(reply)[1]["fetched_tokens"] for reply in replies] == [90, 64, 31, 1]
    assert choices(replies) == alone


@pytest.mark.parametrize(
    ("write", "fields"),
    [
        pytest.param(write_windowed, GEMMA, id="gemma 3"),
        pytest.param(write_windowed, GEMMA4 | {"vocab_size_per_layer_input": 49200}, id="gemma 4"),
        pytest.param(write_windowed, GPT_OSS | MXFP4, id="gpt-oss"),
        pytest.param(write_hybrid, QWEN3_5_MOE, id="qwen3.5"),
    ],
)
def test_windows_and_recurrent_state_are_just_as_steady(smol, tmp_path, requests, write, fields):
    """The longest prompt passes every window, and the first regular snapshot."""
    model = write(tmp_path, fields | {"vocab_size": 49200}, tokenizer=smol)
    interval = CacheShape(read_config(model)).snapshot_interval
    requests = [*requests, requests[1] | {"prompt": list(range(7, interval + 47)), "n": 2}]
    lengths = [len(request["prompt"]) for request in requests]
    with Server(model) as server:
        alone = choices([server.complete(**request) for request in requests])
    with Server(model, *SPLIT, "--step-tokens", 13, env=overlapping(True)) as server:
        replies = server.complete_together(requests)
        decodes = [server.legs(reply)[1] for reply in replies[:4]]
        assert [leg["fetched_tokens"] for leg in decodes] == lengths[:4]
        assert [leg["computed_prompt_tokens"] for leg in decodes] == [0] * 4
        again = server.complete_together(requests)
    assert choices(replies) == choices(again) == alone
    assert cached(again) == [(length - 1) // 32 * 32 for length in lengths]


@pytest.mark.parametrize("weights", ["gptq", "int4"])
def test_4_bits_are_just_as_steady(tiny, tmp_path, requests, weights):
    model = tiny
    if weights == "gptq":
        write_quantized(tiny, model := tmp_path / "gptq", gptq(symmetric=False, shuffled=True))
    with Server(model, "--quantization", weights) as server:
        alone = choices([server.complete(**request) for request in requests])
    with Server(model, "--quantization", weights, *SPLIT, "--step-tokens", 13) as server:
        replies = server.complete_together(requests)
        assert [server.legs(reply)[1]["fetched_tokens"] for reply in replies] == [90, 64, 31, 1]
    assert choices(replies) == alone


@pytest.mark.parametrize("transfer", ["shm", "tcp"])
def test_split(smol, requests, expected, transfer):
    with Server(smol, *SPLIT, "--transfer", transfer, "--step-tokens", 32) as server:
        assert len({worker["pid"] for worker in server.workers()}) == 2
        for hits, fetched in [([0] * 4, [90, 64, 31, 1]), ([64, 32, 0, 0], [26, 0, 31, 1])]:
            replies = server.complete_together(requests)
            assert (choices(replies), cached(replies)) == (expected, hits)
            prefills, decodes = zip(*map(server.legs, replies), strict=True)
            assert {(leg["stage"], leg["worker"]) for leg in prefills} == {("prefill", "worker-0")}
            assert {(leg["stage"], leg["worker"]) for leg in decodes} == {("decode", "worker-1")}
            assert [leg["fetched_tokens"] for leg in decodes] == fetched
            assert [leg["computed_prompt_tokens"] for leg in decodes] == [0] * 4

"""The promise, on a real model: every arrangement gives what one quiet worker gives.

The quiet worker has --no-speculate. The others are forced to check drafts of some kind.
"""

import os
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import pytest

from baton.models.config import read_config
from baton.protocol.cache_shape import CacheShape
from baton.text.tokenizer.tokenizer import Tokenizer
from tests.support.adapters import write_adapter
from tests.support.drafts import DraftForcer
from tests.support.encoder_models import write_encoder
from tests.support.gguf_models import WIDE, write_gguf
from tests.support.hybrid_models import QWEN3_5_MOE, add_head, write_hybrid
from tests.support.models import EXPERTS, MULTIPLIERS
from tests.support.quantized_folders import gptq, write_quantized
from tests.support.server import SPLIT, Server, events
from tests.support.tiers import ALWAYS_READ
from tests.support.tools import PROSE, eventually
from tests.support.windowed_models import GEMMA, GEMMA4, GPT_OSS, MXFP4, write_windowed

SEEDED = {"temperature": 0.9, "top_k": 50, "top_p": 0.95, "seed": 11}
PENALTIES = {"repetition_penalty": 1.3, "frequency_penalty": 1, "presence_penalty": 0.5}
# What a draft's rows must get right, other than logits.
FEATURES = [
    {"prompt": "one two one two", "max_tokens": 14, "logprobs": 1} | fields
    for fields in [
        SEEDED | PENALTIES | {"n": 2},
        {"temperature": 0, "frequency_penalty": 2, "logit_bias": {"500": 30}, "min_tokens": 6}
        | {"stop_token_ids": [500]},
        SEEDED | {"structured_outputs": {"regex": "([a-f][0-9]){20}"}},
        {"prompt": "1, 2, 3, 4,", "temperature": 0, "stop": "7,"},
    ]
]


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
def forcer(tmp_path_factory):
    return DraftForcer(tmp_path_factory.mktemp("drafts"))


@pytest.fixture(scope="module")
def serve(forcer):
    @contextmanager
    def serve(model, *flags, drafts, overlaps=False, **env):
        env = os.environ | forcer.env | {"BATON_OVERLAP": str(int(overlaps))} | env
        off = ["--no-speculate"] * (drafts == "none")
        with Server(model, *flags, *off, env=env) as server, forcer.checking(drafts):
            yield server

    return serve


@pytest.fixture(scope="module")
def quiet(smol, forcer):
    with Server(smol, "--no-speculate", env=os.environ | forcer.env) as server:
        yield server


@pytest.fixture(scope="module")
def featured(quiet):
    replies = [quiet.complete(**request) for request in FEATURES]
    endings = [reply["choices"][0]["finish_reason"] for reply in replies]
    assert endings == ["length", "stop", "length", "stop"]
    return with_usage(replies)


@pytest.fixture(scope="module")
def expected(quiet, requests):
    replies = [quiet.complete(**request) for request in requests]
    assert cached(replies) == [0, 0, 0, 0]
    return choices(replies)


def choices(replies):
    return [reply["choices"] for reply in replies]


def cached(replies):
    return [reply["usage"]["prompt_tokens_details"]["cached_tokens"] for reply in replies]


def with_usage(replies):
    return [(reply["choices"], reply["usage"]["completion_tokens"]) for reply in replies]


def test_from_cache(quiet, requests, expected):
    replies = [quiet.complete(**request) for request in requests]
    assert (choices(replies), cached(replies)) == (expected, [64, 32, 0, 0])


def test_among_15_others(serve, smol, requests, expected):
    others = [{"prompt": [100 + i] * (3 + 2 * i), "max_tokens": 14} for i in range(12)]
    with serve(smol, drafts="random") as server:
        assert choices(server.complete_together(others + requests)[12:]) == expected


@pytest.mark.parametrize(
    ("flags", "drafts"),
    [(["--step-tokens", 1], "none"), (["--step-tokens", 13], "right"), (["--workers", 2], "wrong")],
    ids=str,
)
def test_with_any_step_and_any_threads(serve, smol, requests, expected, flags, drafts):
    with serve(smol, *flags, drafts=drafts) as server:
        assert choices(server.complete_together(requests)) == expected


def test_on_one_thread(serve, smol, quiet, requests, expected):
    with serve(smol, "--cpus", quiet.workers()[0]["cpus"][0], drafts="right") as server:
        assert [worker["threads"] for worker in server.workers()] == [1]
        assert choices(server.complete_together(requests)) == expected


@pytest.mark.parametrize(
    "flags", [[], pytest.param(SPLIT, marks=pytest.mark.slow)], ids=["alone", "split"]
)
def test_with_overlapped_steps(serve, forcer, smol, requests, expected, featured, flags):
    """The draft model is the model itself in int8, so it is nearly always right."""
    flags = ["--step-tokens", 13, "--draft-model", smol, *flags]
    with serve(smol, *flags, drafts="random", overlaps=True) as server:
        assert choices(server.complete_together(requests)) == expected
        assert with_usage(server.complete_together(FEATURES)) == featured
        replies = [server.complete(**request) for request in requests]
        assert (choices(replies), cached(replies)) == (expected, [64, 32, 0, 0])
        with forcer.checking("model"):
            assert with_usage(server.complete_together(FEATURES)) == featured


@pytest.mark.parametrize(
    ("flags", "drafts", "overlaps"),
    [
        ([], "wrong", False),
        (SPLIT, "random", False),
        pytest.param([], "random", True, marks=pytest.mark.slow),
    ],
    ids=["alone", "split", "overlapped"],
)
def test_under_preemption(serve, smol, quiet, requests, flags, drafts, overlaps):
    longer = [
        request | {"prompt": request["prompt"][:30], "max_tokens": 70} for request in requests[:3]
    ]
    alone = choices(quiet.complete_together(longer))
    with serve(smol, "--kv-tokens", 160, *flags, drafts=drafts, overlaps=overlaps) as server:
        replies = server.complete_together(longer)
        assert server.workers()[-1]["preemptions"] > 0
        if flags:
            assert [server.legs(reply)[1]["fetched_tokens"] for reply in replies] == [30] * 3
    assert choices(replies) == alone


@pytest.mark.parametrize("flag", ["--quantization", "--kv-cache-dtype"])
def test_int8_is_its_own_answer_and_just_as_steady(serve, smol, requests, expected, flag):
    with serve(smol, flag, "int8", drafts="none") as server:
        alone = choices([server.complete(**request) for request in requests])
    with serve(smol, flag, "int8", *SPLIT, "--step-tokens", 13, drafts="random") as server:
        replies = server.complete_together(requests)
        assert [server.legs(reply)[1]["fetched_tokens"] for reply in replies] == [90, 64, 31, 1]
    assert choices(replies) == alone != expected


@pytest.mark.parametrize(
    "family",
    [{}, {"architecture": "granitemoe"} | EXPERTS | MULTIPLIERS],
    ids=["dense", "experts"],
)
def test_a_gguf_of_mixed_types_is_just_as_steady(serve, tmp_path, requests, family):
    """The split server reads the model from a split file."""
    types = {"attn_v": "Q6_K", "attn_output": "IQ4_XS", "ffn_down": "Q5_1"}
    types |= {"ffn_gate_inp": "F32", "ffn": "Q4_K", "": "Q4_0"}
    model = {"types": types, "vocab_size": 300, **WIDE, "num_hidden_layers": 2} | family
    requests = [each | {"prompt": [i % 300 for i in each["prompt"]]} for each in requests]
    with serve(write_gguf(tmp_path / "whole.gguf", **model), drafts="none") as server:
        alone = choices([server.complete(**request) for request in requests])
    parts = write_gguf(tmp_path / "parts.gguf", split=8, **model)
    with serve(parts, *SPLIT, "--step-tokens", 13, drafts="random") as server:
        replies = server.complete_together(requests)
        assert [server.legs(reply)[1]["fetched_tokens"] for reply in replies] == [90, 64, 31, 1]
    assert choices(replies) == alone


@pytest.mark.parametrize(
    ("write", "fields"),
    [
        pytest.param(write_windowed, GEMMA, id="gemma 3"),
        pytest.param(write_windowed, GEMMA4 | {"vocab_size_per_layer_input": 49200}, id="gemma 4"),
        pytest.param(write_windowed, GPT_OSS | MXFP4, id="gpt-oss"),
        pytest.param(partial(write_hybrid, edit=add_head), QWEN3_5_MOE, id="qwen3.5"),
    ],
)
def test_windows_and_recurrent_state_are_just_as_steady(
    serve, forcer, smol, tiny, tmp_path, requests, write, fields
):
    """The longest prompt passes every window, and the first regular snapshot.

    One answer has two tokens to choose from, so a random head or draft model is often right.
    """
    model = write(tmp_path, fields | {"vocab_size": 49200}, tokenizer=smol)
    interval = CacheShape(read_config(model)).snapshot_interval
    longest = requests[1] | {"prompt": list(range(7, interval + 47)), "n": 2}
    requests = [*requests[:3], requests[3] | {"logit_bias": {"7": 30, "8": 30}}, longest]
    lengths = [len(request["prompt"]) for request in requests]
    with serve(model, drafts="none") as server:
        alone = choices([server.complete(**request) for request in requests])
    flags = [*SPLIT, "--step-tokens", 13, "--draft-model", "mtp" if fields is QWEN3_5_MOE else tiny]
    with serve(model, *flags, drafts="random", overlaps=True) as server:
        replies = server.complete_together(requests)
        decodes = [server.legs(reply)[1] for reply in replies[:4]]
        assert [leg["fetched_tokens"] for leg in decodes] == lengths[:4]
        assert [leg["computed_prompt_tokens"] for leg in decodes] == [0] * 4
        assert choices(replies) == alone
        for kind in ("right", "wrong", "random", "model"):
            with forcer.checking(kind):
                again = server.complete_together(requests)
            assert choices(again) == alone
            assert cached(again) == [(length - 1) // 32 * 32 for length in lengths]


@pytest.mark.parametrize("kind", ["windows, int8 kv and an adapter", "hybrid"])
def test_from_disk_after_a_restart(serve, forcer, smol, tmp_path, requests, kind):
    """The first server computes everything. The second is split, and its prefill worker reads."""
    flags, names = ["--kv-cache-dir", tmp_path / "kv", "--kv-tokens", 4096], ["m"]
    write, fields = (write_hybrid, QWEN3_5_MOE) if kind == "hybrid" else (write_windowed, GEMMA)
    model = write(tmp_path / "model", fields | {"vocab_size": 49200}, tokenizer=smol)
    if kind != "hybrid":  # the base model has the same prompts as the adapter
        adapter = write_adapter(tmp_path / "a", model, rank=4, seed=4)
        flags += ["--kv-cache-dtype", "int8", f"--lora-modules=a={adapter}"]
        names.append("a")
    longest = requests[1] | {"prompt": list(range(7, 307)), "n": 2}
    requests = [each | {"model": name} for each in (longest, *requests[:2]) for name in names]
    with serve(model, *flags, drafts="none") as server:
        replies = [server.complete(**request) for request in requests]
        assert not any(cached(replies))
    alone = choices(replies)
    flags += [*SPLIT, "--step-tokens", 13]
    sabotage = Path(forcer.env["PYTHONPATH"])
    code = (sabotage / "sitecustomize.py").read_text() + ALWAYS_READ
    (tmp_path / "sitecustomize.py").write_text(code)
    path = f"{tmp_path}{os.pathsep}{sabotage}"
    with serve(model, *flags, drafts="random", overlaps=True, PYTHONPATH=path) as server:
        eventually(lambda: all(worker["tiers"][0]["blocks"] for worker in server.workers()))
        replies = server.complete_together(requests)
    assert choices(replies) == alone
    assert cached(replies) == [(len(each["prompt"]) - 1) // 32 * 32 for each in requests]


@pytest.mark.parametrize("weights", ["gptq", "int4"])
def test_4_bits_are_just_as_steady(serve, tiny, tmp_path, requests, weights):
    model = tiny
    if weights == "gptq":
        write_quantized(tiny, model := tmp_path / "gptq", gptq(symmetric=False, shuffled=True))
    with serve(model, "--quantization", weights, drafts="none") as server:
        alone = choices([server.complete(**request) for request in requests])
    flags = ["--quantization", weights, *SPLIT, "--step-tokens", 13]
    with serve(model, *flags, drafts="random") as server:
        replies = server.complete_together(requests)
        assert [server.legs(reply)[1]["fetched_tokens"] for reply in replies] == [90, 64, 31, 1]
    assert choices(replies) == alone


@pytest.mark.parametrize(("transfer", "drafts"), [("shm", "right"), ("tcp", "wrong")])
def test_split(serve, smol, requests, expected, featured, transfer, drafts):
    with serve(smol, *SPLIT, "--transfer", transfer, "--step-tokens", 32, drafts=drafts) as server:
        assert len({worker["pid"] for worker in server.workers()}) == 2
        assert with_usage(server.complete_together(FEATURES)) == featured
        for hits, fetched in [([0] * 4, [90, 64, 31, 1]), ([64, 32, 0, 0], [26, 0, 31, 1])]:
            replies = server.complete_together(requests)
            assert (choices(replies), cached(replies)) == (expected, hits)
            prefills, decodes = zip(*map(server.legs, replies), strict=True)
            assert {(leg["stage"], leg["worker"]) for leg in prefills} == {("prefill", "worker-0")}
            assert {(leg["stage"], leg["worker"]) for leg in decodes} == {("decode", "worker-1")}
            assert [leg["fetched_tokens"] for leg in decodes] == fetched
            assert [leg["computed_prompt_tokens"] for leg in decodes] == [0] * 4


@pytest.mark.parametrize("weights", ["none", pytest.param("int4", marks=pytest.mark.slow)])
def test_adapters_are_just_as_steady(serve, tiny, tmp_path, requests, weights):
    """Three adapters and the base model have the same prompts, and a worker has two slots."""
    ranks = {"a": 4, "b": 16, "c": 3}
    paths = {n: write_adapter(tmp_path / n, tiny, rank=r, seed=r) for n, r in ranks.items()}
    flags = ["--quantization", weights, *(f"--lora-modules={n}={p}" for n, p in paths.items())]
    requests = [each | {"model": name} for each in requests[:2] for name in ("m", *ranks)]
    long = requests[-1] | {"max_tokens": 400, "ignore_eos": True}
    with serve(tiny, *flags, drafts="none") as server:
        alone = choices([server.complete(**request) for request in requests])
        [expected] = server.complete(**long)["choices"]
    assert len({str(each) for each in alone}) == len(requests)

    flags += [*SPLIT, "--step-tokens", 13, "--max-loras", 2, "--draft-model", tiny]
    with serve(tiny, *flags, drafts="random", overlaps=True) as server:
        assert choices(server.complete_together(requests)) == alone
        replies = server.complete_together(requests)
        assert (choices(replies), cached(replies)) == (alone, [64] * 4 + [32] * 4)

        decoder, logprobs = server.workers()[1], []
        with server.open("/v1/completions", long | {"stream": True}) as response:
            for number, event in enumerate(events(response)):
                if number == 2:
                    os.kill(decoder["pid"], signal.SIGKILL)
                logprobs += event["choices"][0]["logprobs"]["token_logprobs"]
        assert logprobs == expected["logprobs"]["token_logprobs"]
        assert len(server.legs(event)) > 2
        server.wait_ready(without=[decoder])


@pytest.mark.parametrize(
    ("family", "head", "weights"),
    [
        ("bert", {"pooling": "mean", "dense": [32]}, "none"),
        pytest.param("modernbert", {"labels": 3}, "int8", marks=pytest.mark.slow),
    ],
    ids=["embedder", "classifier"],
)
def test_pooled_texts_are_just_as_steady(tmp_path, family, head, weights):
    model = write_encoder(tmp_path, family, **head)
    texts = [[3 + (7 * n + i) % 900 for i in range(n)] for n in (1, 2, 15, 16, 17, 33, 100, 250)]
    route = "/classify" if "labels" in head else "/v1/embeddings"

    def results(reply):
        return [item.get("embedding") or item["probs"] for item in reply["data"]]

    with Server(model, "--quantization", weights, "--step-tokens", 200) as server:
        alone = [results(server.call(route, {"input": [text]}))[0] for text in texts]
        assert len({str(each) for each in alone}) == len(texts)
        assert results(server.call(route, {"input": texts[::-1]})) == alone[::-1]

        [worker] = server.workers()
        with ThreadPoolExecutor(1) as pool:
            reply = pool.submit(server.call, route, {"input": texts * 200})
            eventually(lambda: server.workers()[0]["waiting"])
            os.kill(worker["pid"], signal.SIGKILL)
        assert results(reply.result()) == alone * 200
        assert len({leg["worker"] for leg in server.legs(reply.result())}) == 2

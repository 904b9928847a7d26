"""The promise with the Triton kernels: every arrangement gives what one quiet worker gives.

Without a GPU, the workers run the same kernels in Triton's interpreter. That takes milliseconds for
each program, so the model is then smaller, and the requests are shorter.
"""

import os
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch

from baton.protocol.model import PAGE_TOKENS
from benchmarks.gpu_model import write_tokenizer
from tests.support.adapters import write_adapter
from tests.support.drafts import DraftForcer
from tests.support.encoder_models import MAX_TOKENS, write_encoder
from tests.support.faults import Saboteur
from tests.support.models import write_model
from tests.support.server import SPLIT, Server
from tests.support.tools import eventually, require_module

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("same answer")]
GPUS = torch.cuda.device_count()
PATIENCE = 300

SEEDED, GREEDY = {"temperature": 0.9}, {"temperature": 0}
PENALTIES = {"repetition_penalty": 1.3, "frequency_penalty": 0.5, "presence_penalty": 0.5}
GRAMMAR = {"structured_outputs": {"regex": "( w[0-9]{1,3}){200}"}}
# A prompt's length on a GPU, its length in the interpreter, and the request's fields. A page has 32
# tokens and a span of attention 256, or 64 in the interpreter. So some prompts end at a boundary,
# and some answers cross one.
KINDS = {
    "greedy": (7, 2, GREEDY),
    "one token": (1, 1, SEEDED),
    "a whole page": (32, 32, GREEDY),
    "into a page": (30, 31, SEEDED),
    "into a span": (250, 63, GREEDY),
    "a whole span": (256, 3, SEEDED),
    "many spans": (2500, 4, GREEDY),
    "top-p": (100, 2, SEEDED | {"top_p": 0.8}),
    "top-k": (257, 3, SEEDED | {"top_k": 20}),
    "every cut": (500, 2, SEEDED | {"top_k": 200, "top_p": 0.9, "min_p": 0.02}),
    "greedy penalties": (65, 5, GREEDY | PENALTIES),
    "seeded penalties": (700, 3, SEEDED | PENALTIES | {"logit_bias": {"300": 4}}),
    "grammar": (40, 2, SEEDED | GRAMMAR),
    "logprobs": (1020, 2, SEEDED | {"logprobs": 20}),
    "prompt logprobs": (300, 9, GREEDY | {"prompt_logprobs": 2}),
    "choices": (270, 5, SEEDED | {"n": 3}),
    "an adapter": (260, 2, SEEDED | {"model": "small"}),
    "a larger adapter": (50, 2, GREEDY | {"model": "large"}),
}
if GPUS:
    SHAPE = {"vocab_size": 32000, "hidden_size": 1024, "intermediate_size": 3584}
    SHAPE |= {"num_attention_heads": 8, "num_key_value_heads": 2}
    ANSWER, KILLED_AT = 48, 22
    ADAPTERS = {"small": {"rank": 8, "targets": ["q_proj", "v_proj"]}, "large": {"rank": 40}}
else:
    SHAPE = {"vocab_size": 512, "hidden_size": 128, "intermediate_size": 128}
    SHAPE |= {"num_attention_heads": 2, "num_key_value_heads": 1}
    ANSWER, KILLED_AT = 3, 2
    ADAPTERS = {
        "small": {"targets": ["v_proj"]},
        "large": {"rank": 20, "targets": ["0.mlp.up_proj"]},
    }


def request(seed, on_gpu, interpreted, fields):
    length = on_gpu if GPUS else interpreted
    prompt = np.random.default_rng(seed).integers(SHAPE["vocab_size"] - 1, size=length).tolist()
    usual = {"prompt": prompt, "max_tokens": ANSWER, "seed": seed, "logprobs": 1}
    return usual | {"return_token_ids": True} | fields


REQUESTS = {name: request(seed, *kind) for seed, (name, kind) in enumerate(KINDS.items())}


@pytest.fixture(scope="module")
def saboteur(tmp_path_factory):
    return Saboteur(tmp_path_factory.mktemp("faults"))


@pytest.fixture(scope="module")
def forcer(tmp_path_factory):
    return DraftForcer(tmp_path_factory.mktemp("drafts"))


@pytest.fixture(scope="module")
def variables(saboteur, forcer):
    require_module("triton")
    path = os.pathsep.join([str(Path(__file__).parent / "site"), forcer.env["PYTHONPATH"]])
    variables = os.environ | saboteur.env | forcer.env | {"PYTHONPATH": path}
    variables |= {"NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"}
    return variables | ({} if GPUS else {"TRITON_INTERPRET": "1", "OMP_NUM_THREADS": "1"})


@pytest.fixture(scope="module")
def serve(tmp_path_factory, variables):
    tokenizer = write_tokenizer(tmp_path_factory.mktemp("tokenizer"), SHAPE["vocab_size"])
    model = write_model(tmp_path_factory.mktemp("model"), tokenizer=tokenizer, **SHAPE)
    adapters = [
        f"{name}={write_adapter(tmp_path_factory.mktemp(name), model, **settings)}"
        for name, settings in ADAPTERS.items()
    ]
    # Other tests share the machine, and a worker that they hold up should not be replaced.
    usual = ["--worker-timeout", PATIENCE, "--lora-modules", *adapters]
    usual += ["--backend", "torch", "--kv-tokens", 16384]
    usual += ["--speculate"] * (not GPUS)  # on a CPU that is not the default
    return lambda *flags: Server(model, *usual, *flags, env=variables)


@pytest.fixture(scope="module")
def quiet(serve):
    with serve() as server:
        yield server


@pytest.fixture(scope="module")
def expected(quiet):
    """Each request alone."""
    replies = {name: quiet.complete(**fields) for name, fields in REQUESTS.items()}
    assert not any(map(cached, replies.values()))
    lengths = [len(c["token_ids"]) for reply in replies.values() for c in reply["choices"]]
    assert lengths == [ANSWER] * (len(REQUESTS) + 2)
    return choices(replies)


def together(server, **fields):
    replies = server.complete_together([each | fields for each in REQUESTS.values()])
    return dict(zip(REQUESTS, replies, strict=True))


def choices(replies):
    return {name: reply["choices"] for name, reply in replies.items()}


def cached(reply):
    return reply["usage"]["prompt_tokens_details"]["cached_tokens"]


def assert_same(replies, expected):
    """Names every request that differs, since which ones do points to the cause."""
    found = choices(replies)
    differing = [name for name in expected if found[name] != expected[name]]
    for name in differing[:1]:
        for choice, alone in zip(found[name], expected[name], strict=True):
            assert choice["logprobs"]["token_logprobs"] == alone["logprobs"]["token_logprobs"], (
                differing
            )
    assert not differing


def test_from_cache(quiet, expected):
    replies = together(quiet)
    assert_same(replies, expected)
    for name, fields in REQUESTS.items():
        if "prompt_logprobs" not in fields:
            assert cached(replies[name]) >= (len(fields["prompt"]) - 1) // PAGE_TOKENS * PAGE_TOKENS


def test_an_adapter_changes_the_answer(quiet, expected):
    """So that the other tests would notice if it were left out."""
    for name in ("an adapter", "a larger adapter"):
        [plain] = quiet.complete(**REQUESTS[name] | {"model": "m", "max_tokens": 1})["choices"]
        assert (
            plain["logprobs"]["token_logprobs"][0]
            != expected[name][0]["logprobs"]["token_logprobs"][0]
        )


def test_together(quiet, expected):
    replies = together(quiet, cache_salt="afresh")
    assert_same(replies, expected)
    assert not any(map(cached, replies.values()))


@pytest.mark.parametrize("kind", ["right", "wrong", *["random"] * bool(GPUS)])
def test_with_drafts(quiet, forcer, expected, kind):
    """The interpreter has time for one request, whose answer has room for one draft."""
    with forcer.checking(kind):
        name = "seeded penalties"
        replies = together(quiet) if GPUS else {name: quiet.complete(**REQUESTS[name])}
    assert_same(replies, {name: expected[name] for name in replies})


@pytest.mark.cuda
def test_a_token_at_a_time(serve, expected):
    """Every prompt token then takes the path of a decoded one."""
    with serve("--step-tokens", 1) as server:
        assert_same(together(server), expected)


@pytest.mark.cuda
def test_with_4_bit_weights_and_int8_kv(serve, expected):
    flags = "--quantization", "int4", "--kv-cache-dtype", "int8"
    with serve(*flags) as server:
        alone = choices({name: server.complete(**fields) for name, fields in REQUESTS.items()})
    assert alone != expected
    with serve(*flags, *SPLIT, "--step-tokens", 37) as server:
        assert_same(together(server), alone)


@pytest.mark.cuda
def test_from_host_memory_and_from_disk(serve, expected, tmp_path):
    name = "many spans" if GPUS else "into a span"
    fields, pages = REQUESTS[name], len(REQUESTS[name]["prompt"]) // PAGE_TOKENS
    flags = ["--kv-cache-dir", tmp_path / "kv", "--kv-offloading-size", 0.1]
    flags += ["--kv-tokens", len(fields["prompt"]) + ANSWER + PAGE_TOKENS]

    def figures(key):
        return {tier["name"]: tier[key] for tier in server.workers()[0]["tiers"]}

    with serve(*flags) as server:
        server.complete(**fields)
        eventually(lambda: min(figures("written_blocks").values()) >= pages)
        for salt in "ab":  # these evict it from the pool
            server.complete(**fields, cache_salt=salt)
        assert server.complete(**fields)["choices"] == expected[name]
        assert figures("read_tokens") == {"host": pages * PAGE_TOKENS, "disk": 0}
    with serve(*flags) as server:
        eventually(lambda: figures("blocks")["disk"] >= pages)
        assert server.complete(**fields)["choices"] == expected[name]
        assert figures("read_tokens") == {"host": 0, "disk": pages * PAGE_TOKENS}


def test_split_in_small_chunks_and_across_a_kill(serve, saboteur, expected):
    """On a machine with one GPU, the two workers share it."""
    with serve(*SPLIT, "--step-tokens", 37) as server:
        if GPUS:  # the interpreter has time only for the second part, which is split too
            replies = together(server, cache_salt="undisturbed")
            assert_same(replies, expected)
            for name, reply in replies.items():
                assert_handed_off(server.legs(reply), name)

        [victim] = [worker for worker in server.wait_ready() if worker["role"] == "decode"]
        with ThreadPoolExecutor(1) as pool:
            with saboteur.fault("hold", KILLED_AT):
                future = pool.submit(together, server)
                eventually(lambda: future.done() or are_held(server), PATIENCE)
                os.kill(victim["pid"], signal.SIGKILL)
                eventually(lambda: victim["id"] not in [w["id"] for w in server.workers()])
            replies = future.result()
        assert_same(replies, expected)
        for name, reply in replies.items():
            legs = [leg for leg in server.legs(reply) if leg["choice"] == 0]
            assert_handed_off(legs, name)
            assert legs[1]["worker"] == victim["id"]
            assert sum(leg["output_tokens"] for leg in legs[2:]) == ANSWER - KILLED_AT
        if GPUS:  # the replacement needs the memory that the killed worker had
            server.wait_for(2, PATIENCE)


def assert_handed_off(legs, name):
    assert [leg["stage"] for leg in legs[:2]] == ["prefill", "decode"], name
    assert legs[1]["fetched_tokens"] + legs[1]["cached_tokens"] == len(REQUESTS[name]["prompt"])


def are_held(server):
    listed = server.call("/cluster/requests")["requests"]
    written = sum(each["output_tokens"] for each in listed if each["outcome"] == "running")
    return written == KILLED_AT * sum(fields.get("n", 1) for fields in REQUESTS.values())


@pytest.mark.cuda
@pytest.mark.parametrize("ranks", [2, 4, 8])
def test_on_a_slice(serve, expected, ranks):
    if ranks > GPUS:
        pytest.skip(f"it takes {ranks} GPUs")
    with serve("--decode-slices", ranks) as server:
        assert [len(worker["devices"]) for worker in server.workers()] == [ranks]
        assert_same(together(server), expected)


@pytest.mark.cuda
@pytest.mark.parametrize(("family", "pooling"), [("bert", "mean"), ("modernbert", "cls")])
def test_embeddings_together(variables, tmp_path, family, pooling):
    """Without a GPU, tests/gpu/test_encoders.py has time only for single steps."""
    write_encoder(tmp_path, family, pooling=pooling, hidden_size=384, intermediate_size=1536)
    rng, sizes = np.random.default_rng(0), [1, 2, 17, 32, 33, 64, 65, 200, *[MAX_TOKENS] * 3]
    texts = [rng.integers(1000, size=size).tolist() for size in sizes]
    flags = "--backend", "torch", "--worker-timeout", PATIENCE
    with Server(tmp_path, *flags, env=variables) as server:

        def embed(*inputs):
            return [
                e["embedding"] for e in server.call("/v1/embeddings", {"input": inputs})["data"]
            ]

        assert embed(*texts) == [embed(text)[0] for text in texts]

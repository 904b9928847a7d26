"""`baton serve` on as many GPUs as there are, against one pass of the native back end."""

import contextlib
import os

import numpy as np
import pytest
import torch
from tokenizers import Tokenizer

from tests.support.hosts import Namespace
from tests.support.models import all_logits, load
from tests.support.server import Server
from tests.support.tools import require_module

pytestmark = pytest.mark.slow
PROMPTS = [np.random.default_rng(n).integers(3, 500, n).tolist() for n in (5, 64, 300)]
TORCH, SPLIT = "--backend torch", "--split always --prefill 1 --decode 1"


def case(name, gpus, flags, *, also_on_cpu=False):
    """`gpus` is the fewest that it takes. tests/server covers hand-offs on a CPU."""
    return pytest.param(gpus, flags.split(), id=name, marks=[] if also_on_cpu else pytest.mark.cuda)


@pytest.mark.parametrize(
    ("gpus", "flags"),
    [
        case("to native", 1, f"{SPLIT} --prefill-backend torch --allow-mixed", also_on_cpu=True),
        case("from native", 1, f"{SPLIT} --decode-backend torch --allow-mixed --transfer tcp"),
        case("shm", 1, f"{TORCH} {SPLIT} --transfer shm"),
        case("nixl", 1, f"{TORCH} {SPLIT} --transfer nixl"),
        case(
            "to a slice",
            2,
            "--split always --prefill 1 --decode-slices 2 --decode-backend torch --allow-mixed",
        ),
        case("from a slice", 3, f"{TORCH} --split always --prefill-slices 2 --decode 1"),
        case("replicated heads", 6, f"{TORCH} --split always --prefill-slices 2 --decode-slices 4"),
    ],
)
def test_answers_have_the_native_logprobs(device, model, cache_dir, gpus, flags):
    is_gpu = device.type == "cuda"
    if is_gpu and torch.cuda.device_count() < gpus:
        pytest.skip(f"it takes {gpus} GPUs")
    fields = {"max_tokens": 40, "logprobs": 0, "return_token_ids": True, "seed": 1}
    requests = [fields | {"prompt": p, "temperature": n % 2} for n, p in enumerate(PROMPTS)]
    variables = os.environ | {"NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"}
    with contextlib.ExitStack() as stack:
        if "nixl" in flags:
            require_module(f"nixl_cu{torch.version.cuda.partition('.')[0]}")
            variables |= {"UCX_NET_DEVICES": "lo"}
        # UCX and gloo probe the network. A GPU's container seldom has the right to confine them.
        if "nixl" in flags or (not is_gpu and any("slices" in flag for flag in flags)):
            stack.enter_context(stack.enter_context(Namespace()).entered())
        # Other tests share the machine, and a worker that they hold up should not be replaced.
        usual = "--kv-tokens", 4096, "--worker-timeout", 120
        server = stack.enter_context(Server(model, *flags, *usual, env=variables))
        workers = server.wait_ready()
        replies = server.complete_together(requests)
        legs = [server.legs(reply) for reply in replies]

    assert {worker["isa"] for worker in workers if worker["backend"] == "torch"} == {device.type}
    ranks = [worker["ranks"] * (is_gpu and worker["backend"] == "torch") for worker in workers]
    assert [len(worker["devices"]) for worker in workers] == ranks
    native = load(model, cache_dir)
    known = Tokenizer.from_file(str(model / "tokenizer.json")).get_vocab_size()
    for prompt, reply, own in zip(PROMPTS, replies, legs, strict=True):
        if "--split" in flags:
            assert [leg["stage"] for leg in own] == ["prefill", "decode"]
            assert own[1]["fetched_tokens"] == len(prompt)
        [choice] = reply["choices"]
        logits = all_logits(native, prompt + choice["token_ids"][:-1])[len(prompt) - 1 :]
        expected = torch.from_numpy(logits[:, :known]).log_softmax(1)[
            range(40), choice["token_ids"]
        ]
        errors = np.abs(expected.numpy() - choice["logprobs"]["token_logprobs"])
        assert errors.mean() < 0.05
        assert errors.max() < 0.3

"""The back end on the device, with batches, chunks and moved pages, against itself on the CPU."""

import gc
from functools import partial

import numpy as np
import pytest
import torch

from baton.backends.batch import Chunk, LogprobsRequest, PoolRequest
from baton.backends.torch.kv_cache import KVCache
from baton.backends.torch.memory import room_for_kv
from baton.backends.torch.rank import Rank
from baton.errors import SetupError
from baton.models.config import read_config
from baton.worker.load import network_builder
from tests.gpu.cases import load_backend
from tests.support.models import chunk_pages, family, write_model
from tests.support.steps import ONE_TABLE, device_step, run_step

TOKENS = np.random.default_rng(0).integers(1000, size=301).tolist()


@pytest.fixture(autouse=True)
def release_memory():
    """Later tests start servers on the same GPU."""
    yield
    if torch.cuda.is_available():
        gc.collect()
        torch.cuda.empty_cache()


def chunk(start, stop, first_page=0, config=ONE_TABLE, **fields):
    pages = chunk_pages(config, start, stop, first_page)
    fields = fields or {"logprobs": LogprobsRequest(TOKENS[start + 1 : stop + 1], 0, 1000)}
    return Chunk(TOKENS[start:stop], start, pages, **fields)


def logprobs(backend, *chunks):
    return [
        each.chosen for outcome in run_step(backend, chunks) for each in outcome.prompt_logprobs
    ]


def assert_near(found, expected, device):
    """On a GPU, activations are bf16."""
    errors = np.abs(np.subtract(found, expected))
    assert errors.mean() < (0.05 if device.type == "cuda" else 0.005)
    assert errors.max() < (0.3 if device.type == "cuda" else 0.03)


@pytest.mark.parametrize(
    "fields",
    [{}, family("Qwen2"), family("Qwen3"), family("Mistral") | {"sliding_window": 40}],
    ids=["Llama", "Qwen2", "Qwen3", "Mistral"],
)
def test_chunks_and_batches_give_the_logprobs_of_one_pass(device, tmp_path, fields):
    folder = write_model(tmp_path, **fields)
    expected = logprobs(load_backend(folder, "cpu"), chunk(0, 300))
    backend = load_backend(folder, device.type)
    own = partial(chunk, config=backend.fingerprint.config)
    run_step(backend, [own(0, 100, logprobs=None)])
    found = logprobs(backend, own(100, 290), own(0, 1, 16))
    for n in range(10):
        found += logprobs(backend, own(290 + n, 291 + n), own(1 + n, 2 + n, 16))
    rows = [*range(100, 290), 0, *(row for n in range(10) for row in (290 + n, 1 + n))]
    assert_near(found, np.take(expected, rows), device)


def test_hidden_states_are_pooled(device, model):
    def pooled(platform):
        chunks = [chunk(0, 5, 8), chunk(0, 50, pool=PoolRequest("sum", 50, b""))]
        return np.frombuffer(run_step(load_backend(model, platform), chunks)[1].pooled) / 50

    assert_near(pooled(device.type), pooled("cpu"), device)


@pytest.mark.parametrize("kv_type", ["bfloat16", "int8"])
def test_pages_go_to_the_cpu_and_come_back(device, model, kv_type):
    here, there = (
        load_backend(model, platform, kv_type=kv_type) for platform in (device.type, "cpu")
    )
    expected = logprobs(there, chunk(0, 100, 16))[70:]
    run_step(here, [chunk(0, 70, logprobs=None)])
    there.write_pages([4, 5, 6], sent := here.read_pages([0, 1, 2]).cpu())
    assert_near(logprobs(there, chunk(70, 100, 4)), expected, device)
    here.write_pages([8, 9, 10], sent.to(device))
    assert logprobs(here, chunk(70, 100, 8)) == logprobs(here, chunk(70, 100))


def test_what_others_hold_of_a_device_is_not_room():
    assert room_for_kv(total=1000, free=600, reserved=300, peak=350, utilization=0.9) == 450


def test_memory_that_is_kept_for_another_model_is_not_room_before_or_after_it_loads():
    total, held, kept = 40 << 30, 10 << 30, 3 << 30
    for free in (29 << 30, 26 << 30):
        assert room_for_kv(total, free, held, held, 0.9, kept=kept) == 22 << 30


@pytest.mark.cuda
def test_the_pool_takes_what_its_share_of_memory_leaves(model):
    free, total = torch.cuda.mem_get_info()
    share = 1 - free / total / 2
    backend = load_backend(model, "cuda", 2**30, gpu_memory_utilization=share)
    assert len(logprobs(backend, chunk(0, 300, backend.pages - 10))) == 300
    assert 0 < share * total - (total - torch.cuda.mem_get_info()[0]) < 3 * 2**30


@pytest.mark.cuda
@pytest.mark.parametrize("fields", [{"gpu_memory_utilization": 0.001}, {"exact_pages": True}])
def test_a_pool_that_cannot_fit_is_refused(model, fields):
    with pytest.raises(SetupError, match="--gpu-memory-utilization"):
        load_backend(model, "cuda", 2**30, **fields)


@pytest.mark.cuda
def test_a_forward_pass_never_waits_for_the_device(device, model):
    network = network_builder(model, config := read_config(model))(Rank(device))
    kv = KVCache(config, Rank(device), 16)
    kv.memory.zero_()
    step = device_step([([1, 2], 0, [15], 1), ([3], 300, [*range(10)], 1)], device)
    _, expected = network.forward(step, kv)  # which loads the weights
    torch.cuda.set_sync_debug_mode("error")
    try:
        _, found = network.forward(step, kv)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert torch.equal(found, expected)

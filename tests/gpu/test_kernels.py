"""Each Triton kernel against the plain one."""

import pytest
import torch
from torch.testing import assert_close

from baton.backends.torch import kernels, reference
from baton.backends.torch.rank import Rank
from baton.models.config import read_config
from baton.protocol.model import PAGE_TOKENS
from baton.worker.load import network_builder
from tests.gpu.cases import normal, paged, projected
from tests.support.models import family, write_model
from tests.support.steps import device_step

pytestmark = pytest.mark.triton
both_types = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
# Rows and length: prompts, whole and in part, among decodes at and around the edges of pages.
MIXED = [(1, 1), (70, 70), (1, 32), (1, 33), (2, 129), (37, 200), (1, 600)]


@both_types
@pytest.mark.parametrize(("rows", "width"), [(3, 64), (1, 576), (2, 5120), (0, 64)])
def test_rms_norm(device, dtype, rows, width):
    x = normal(device, rows, width + 8, dtype=dtype)[:, :width] * 0.01
    scale = normal(device, width, seed=1, dtype=dtype)
    assert_close(kernels.rms_norm(x, scale, 1e-5), reference.rms_norm(x, scale, 1e-5))


@both_types
@pytest.mark.parametrize(("rows", "width"), [(3, 112), (2, 2500), (1, 37), (0, 64)])
def test_silu_mul(device, dtype, rows, width):
    both = normal(device, rows, 2 * width, dtype=dtype) * 4
    assert_close(kernels.silu_mul(both), reference.silu_mul(both))


@both_types
@pytest.mark.parametrize("normed", [False, True])
@pytest.mark.parametrize("shape", [(32, 8, 128), (9, 3, 80), (1, 1, 16)], ids=str)
def test_rotate_changes_queries_and_keys_and_nothing_else(device, dtype, normed, shape):
    dim = shape[2]
    turns = normal(device, 3, dim, seed=1, dtype=torch.float32)
    scales = [normal(device, dim, seed=seed, dtype=dtype) for seed in (2, 3)]
    found, expected = (projected(device, 3, *shape, dtype) for _ in range(2))
    kernels.rotate(*found[:2], turns, (*scales, 0.1) if normed else None)
    reference.rotate(*expected[:2], turns, (*scales, 0.1) if normed else None)
    assert_close(found, expected)


@both_types
@pytest.mark.parametrize(("kv_heads", "dim"), [(8, 128), (3, 80), (1, 16)])
def test_write_kv_fills_its_slots_and_no_others(device, dtype, kv_heads, dim):
    _, keys, values = projected(device, 7, 2, kv_heads, dim, dtype)
    found, expected = (paged(device, [(1, 1), (5, 35), (1, 64)], kv_heads, dim) for _ in range(2))
    kernels.write_kv(keys, values, *found)
    reference.write_kv(keys, values, *expected)
    assert_close(found[:2], expected[:2], rtol=0, atol=0, equal_nan=True)


def check_attention(queries, *arguments):
    found = kernels.attend(queries, *arguments)
    assert found.is_contiguous()
    # The kernel rounds each weight to bf16, which is 2 ** -9 of a value as large as 4.
    assert_close(found, reference.attend(queries, *arguments), atol=8e-3, rtol=8e-3)


@pytest.mark.parametrize(
    ("heads", "kv_heads", "dim", "window", "softcap"),
    [
        (8, 2, 128, 0, 0),
        (7, 1, 64, 0, 0),
        (2, 2, 80, 0, 0),
        (3, 1, 96, 5, 0),
        (2, 1, 256, 300, 3.0),
        (2, 1, 16, 1, 0),
        (18, 1, 8, 0, 3.0),
    ],
)
def test_attention_in_a_mixed_step(device, heads, kv_heads, dim, window, softcap):
    queries, _, _ = projected(device, sum(rows for rows, _ in MIXED), heads, kv_heads, dim)
    pages = paged(device, MIXED, kv_heads, dim)
    check_attention(queries, *pages, 2 * dim**-0.5, window, softcap)


@pytest.mark.parametrize(
    "sequences",
    [[(1, 4500), (1, 257)], [(1, 256), (1, 3)], [(300, 300)]],
    ids=["many spans", "one span", "no decode"],
)
def test_attention_of_heads_that_lie_far_apart(device, sequences):
    queries = normal(device, 2, sum(rows for rows, _ in sequences), 32).transpose(0, 1)
    check_attention(queries, *paged(device, sequences, 1, 32), 0.7)


def test_attention_reads_nothing_before_the_window(device):
    keys, values, step = paged(device, [(1, 100), (3, 100)], 1, 32)
    for pages in (keys, values):
        pages[step.table[:, 0]] = pages[step.table[:, 1], :, :20] = torch.nan
    check_attention(normal(device, 4, 2, 32), keys, values, step, 0.3, 46)


def test_pages_beyond_the_reach_of_32_bits(device):
    """On a CPU, memory that is never touched costs nothing."""
    far = 2**31 // (PAGE_TOKENS * 32)
    pool = torch.empty(far + 4, 1, PAGE_TOKENS, 32, dtype=torch.bfloat16, device=device)
    pages = pool[:-2], pool[2:]
    step = device_step([([0] * 3, 0, [far], 1), ([0], 0, [far + 1], 1)], device)
    queries, keys, values = projected(device, 4, 2, 1, 32)
    kernels.write_kv(keys, values, *pages, step)
    assert torch.equal(pool[far, 0, :3], keys[:3, 0])
    check_attention(queries, *pages, step, 0.3)


@pytest.mark.parametrize(
    "fields",
    [family("Qwen3") | {"head_dim": 32}, family("Mistral") | {"sliding_window": 6}],
    ids=["Qwen3", "Mistral"],
)
def test_a_whole_decoder(device, tmp_path, fields):
    config = read_config(write_model(tmp_path, **fields))
    steps = [
        [([*range(9)], 0, [2], 9)],
        [([5], 9, [2], 1), ([7, 8, 9], 0, [1], 0)],
        [([4, 4], 3, [1], 0)],
        [([6], 10, [2], 1), ([3], 5, [1], 1)],
    ]

    def logits(chosen):
        rank = Rank(device)
        rank.dtype, rank.kernels = torch.bfloat16, chosen
        network = network_builder(tmp_path, config)(rank)
        shape = config.layers, 2, 3, config.kv_heads, PAGE_TOKENS, config.head_dim
        kv = torch.full(shape, torch.nan, dtype=torch.bfloat16, device=device)
        return torch.cat(
            [network.forward(device_step(step, device), kv)[1] for step in steps]
        ).float()

    found, expected = logits(kernels), logits(reference)
    assert (found - expected).norm(dim=1).max() < 0.04 * expected.norm(dim=1).min()


@pytest.mark.cuda
def test_attention_at_full_size(device):
    sequences = [(2048, 6000), (1, 100_000), *[(1, 100 + 37 * n) for n in range(100)]]
    queries, _, _ = projected(device, sum(rows for rows, _ in sequences), 32, 8, 128)
    check_attention(queries, *paged(device, sequences, 8, 128), 0.2)

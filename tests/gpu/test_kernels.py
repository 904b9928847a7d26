"""Each Triton kernel against the plain one."""

import pytest
import torch
from torch.testing import assert_close

from baton.backends.torch import kernels, reference
from baton.backends.torch.kv_cache import KVCache
from baton.backends.torch.pages import codes_and_scales
from baton.backends.torch.rank import Rank
from baton.backends.torch.reference import Norms
from baton.models.config import read_config
from baton.protocol.model import PAGE_TOKENS, RecurrentLayers
from baton.worker.load import network_builder
from tests.gpu.cases import delta_inputs, normal, paged, projected, recurrent_step, windowed_step
from tests.support.models import family, write_model
from tests.support.steps import device_step

pytestmark = pytest.mark.triton
both_types = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
# Rows and length: prompts, whole and in part, among decodes at and around the edges of pages.
MIXED = [(1, 1), (70, 70), (1, 32), (1, 33), (2, 129), (1, 260)]


@both_types
@pytest.mark.parametrize(("rows", "width"), [(3, 64), (1, 576), (2, 5120), (0, 64)])
def test_rms_norm(device, dtype, rows, width):
    x = normal(device, rows, width + 8, dtype=dtype)[:, :width] * 0.01
    scale = normal(device, width, seed=1, dtype=dtype)
    assert_close(kernels.rms_norm(x, scale, 1e-5), reference.rms_norm(x, scale, 1e-5))
    assert_close(kernels.rms_norm(x, None, 1e-5), reference.rms_norm(x, None, 1e-5))


@pytest.mark.parametrize(("activation", "gates"), [("sigmoid", 1), ("silu", 1100), ("gelu", 1100)])
def test_gate(device, activation, gates):
    arguments = normal(device, 2, 1100), normal(device, 2, gates, seed=1), activation
    assert_close(kernels.gate(*arguments), reference.gate(*arguments))


@pytest.mark.parametrize(
    ("group", "apart"),
    [
        (RecurrentLayers((0, 2), 2, 6, 24, 12, 4), False),
        (RecurrentLayers((2,), 1, 1, 16, 16, 2), True),
        pytest.param(RecurrentLayers((0, 2), 16, 48, 128, 128, 4), False, marks=pytest.mark.cuda),
    ],
)
def test_delta_net(device, group, apart):
    """The first sequence starts afresh over NaN, and the last is padding."""
    sequences, inputs = [(2, 2), (1, 40), (5, 9), (1, 1)], delta_inputs(device, group, 9)

    def results(chosen):
        state, step = recurrent_step(device, group, sequences, apart, drafts=2)
        state[: len(state) // 4], step.scans[-1, -1] = torch.nan, -1
        return chosen.delta_net(*inputs, state, step, group, 2)[:-1], state

    found, expected = results(kernels), results(reference)
    assert_close(found[0], expected[0])
    assert_close(found[1], expected[1], atol=1e-5, rtol=1e-4, equal_nan=True)


def test_the_state_after_each_draft_has_the_bits_of_a_step_that_ends_there(device):
    group = RecurrentLayers((2,), 1, 1, 16, 16, 4)
    *inputs, weights = delta_inputs(device, group, 3)

    def written(rows, drafts):
        state, step = recurrent_step(device, group, [(rows, rows)], drafts=drafts)
        kernels.delta_net(*(x[:rows] for x in inputs), weights, state.zero_(), step, group, 2)
        return state[step.pages[1:][: len(state)]].chunk(2 + drafts)[1:]

    for rows, found in enumerate(written(3, 2), 1):
        assert found.any()
        assert torch.equal(found, *written(rows, 0))


@pytest.mark.parametrize(("rows", "width", "count"), [(3, 64, 8), (2, 1100, 3), (1, 16, 12)])
def test_parts_are_added_in_order_alone_or_before_a_norm(device, rows, width, count):
    parts, scale = normal(device, count, rows, width, seed=1), normal(device, width, seed=2)
    alone, normed, expected = (normal(device, rows, width) for _ in range(3))
    kernels.add_parts(alone, parts)
    reference.add_parts(expected, parts)
    found = kernels.rms_norm(normed, scale, 1e-5, parts)
    assert torch.equal(alone, expected)
    assert torch.equal(normed, expected)
    assert torch.equal(found, kernels.rms_norm(expected, scale, 1e-5))


@pytest.mark.parametrize(
    ("rows", "outputs", "inputs"), [(1, 200, 576), (17, 1, 8), (130, 37, 264), (260, 130, 72)]
)
def test_products(device, rows, outputs, inputs):
    x, total = normal(device, rows, inputs) * inputs**-0.5, normal(device, rows, outputs, seed=1)
    both, bias = normal(device, 2 * outputs, inputs, seed=2), normal(device, outputs, seed=3)
    weight = both[:outputs]
    exact = x.float(), weight.float(), bias.float()
    found = kernels.linear(x, weight, bias, torch.float32)
    assert_close(found, reference.linear(*exact), atol=1e-4, rtol=1e-4)
    assert torch.equal(kernels.linear(x, weight, bias), found.bfloat16())
    assert_close(kernels.glu(x, both), reference.glu(x.float(), both.float()).bfloat16())
    gates = kernels.linear(x, weight, None, torch.float32)
    assert torch.equal(kernels.gated_linear(x, both[outputs:], gates), kernels.glu(x, both))
    parts = kernels.partial_products(x, weight, bias, 8)
    assert_close(parts, reference.partial_products(*exact, 8).bfloat16())
    expected = total.clone()
    reference.add_parts(expected, parts)
    kernels.add_linear(total, x, weight, bias, 8)
    assert torch.equal(total, expected)


@pytest.mark.parametrize(
    ("heads", "kv_heads", "dim", "turned", "normed", "dtype"),
    [
        (8, 8, 128, 128, "qk", torch.bfloat16),
        (9, 3, 80, 80, "", torch.float32),
        (9, 3, 80, 20, "qk", torch.bfloat16),
        (1, 1, 16, 0, "", torch.bfloat16),
        (1, 1, 512, 512, "qkv", torch.float32),
        (3, 0, 16, 16, "q", torch.bfloat16),
    ],
)
def test_heads_are_rotated_and_fill_their_slots(
    device, heads, kv_heads, dim, turned, normed, dtype
):
    qkv = projected(device, 7, heads, kv_heads, dim, dtype)
    turns = normal(device, 7, turned, seed=1, dtype=torch.float32) if turned else None
    query, key = (normal(device, dim, seed=seed, dtype=dtype) for seed in (2, 3))
    norms = Norms(query, key if "k" in normed else None, 0.1, "v" in normed) if normed else None

    def results(chosen):
        keys, values, step = paged(device, [(1, 1), (5, 35), (1, 64)], kv_heads or 1, dim)
        step.slots[0, 2] = -1  # padding
        queries = chosen.rotate_and_store(qkv, keys, values, step, turns, norms, 0, kv_heads > 0)
        return queries, keys, values

    found, expected = results(kernels), results(reference)
    assert_close(found, expected, equal_nan=True)
    if "v" not in normed:
        assert_close(found[2], expected[2], rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(("heads", "kv_heads", "dim"), [(2, 1, 128), (9, 3, 96), (1, 1, 18)])
def test_heads_are_transformed_and_stored_in_int8(device, heads, kv_heads, dim):
    qkv = projected(device, 3, heads, kv_heads, dim, torch.float32)
    turns, qkv[0] = normal(device, 3, dim, seed=1, dtype=torch.float32), 0

    def results(chosen):
        keys, values, step = paged(device, [(1, 1), (2, 33)], kv_heads, dim, "int8")
        step.slots[0, 1] = -1  # padding
        queries = chosen.rotate_and_store(qkv, keys, values, step, turns)
        return queries, *codes_and_scales(keys), *codes_and_scales(values)

    assert_close(results(kernels), results(reference), atol=0, rtol=1e-6, equal_nan=True)


def check_attention(queries, *arguments):
    found = kernels.attend(queries, *arguments)
    assert found.is_contiguous()
    # The kernel rounds each weight to bf16, which is 2 ** -9 of a value as large as 4.
    assert_close(found, reference.attend(queries, *arguments), atol=8e-3, rtol=8e-3)


@pytest.mark.parametrize(
    ("heads", "kv_heads", "dim", "window", "softcap"),
    [
        (4, 2, 128, 0, 0),
        (7, 1, 80, 0, 0),
        (3, 1, 96, 5, 0),
        (1, 1, 256, 100, 3.0),
        (1, 1, 512, 0, 0),
        (2, 1, 8, 1, 0),
        *(pytest.param(*case, 0, 0, marks=pytest.mark.cuda) for case in [(18, 1, 64), (8, 1, 512)]),
    ],
)
def test_attention_in_a_mixed_step(device, heads, kv_heads, dim, window, softcap):
    queries = normal(device, sum(rows for rows, _ in MIXED), heads, dim)
    pages = paged(device, MIXED, kv_heads, dim)
    check_attention(queries, *pages, 2 * dim**-0.5, window, softcap)


@pytest.mark.parametrize("table", [0, 1], ids=["full", "window"])
def test_attention_in_either_table_with_rows_that_see_each_other(device, table):
    """The run crosses from one block of rows into the next."""
    step, pages = windowed_step(device, [(1, 100), (70, 130)], 9, [(60, 8)])
    keys, values = normal(device, 2, pages, 1, PAGE_TOKENS, 16)
    queries = normal(device, 71, 2, 16, seed=1)
    check_attention(queries, keys, values, step, 0.3, 9 * table, 0.0, None, table)
    seen = [each[2 * n + table + pages // 2, 0] for each in (keys, values) for n in range(5)]
    seen = torch.cat(seen).float().chunk(2)
    found = kernels.attend(queries, keys, values, step, 0.3, 9 * table, 0.0, None, table)
    for row, last in (59, 118), (60, 126), (67, 126), (68, 127):
        own_keys, own_values = (each[(row + 59 - 8) * table : last + 1] for each in seen)
        expected = (0.3 * queries[row].float() @ own_keys.T).softmax(1) @ own_values
        assert_close(found[row].float(), expected, atol=8e-3, rtol=8e-3)


def test_attention_with_sinks(device):
    """They range from one that changes nothing to one that outweighs every key."""
    sinks = torch.tensor([-50, 0.5, 4, 200], dtype=torch.bfloat16, device=device)
    pages = paged(device, [(1, 1), (20, 40), (1, 300)], 2, 16)
    check_attention(normal(device, 22, 4, 16), *pages, 0.3, 0, 0.0, sinks)


@pytest.mark.parametrize(("dim", "window"), [(128, 0), (80, 40)])
def test_attention_over_int8_pages(device, dim, window):
    sequences = [(1, 33), (5, 70), (1, 300)]
    pages = paged(device, sequences, 2, dim, "int8")
    check_attention(normal(device, 7, 4, dim), *pages, 2 * dim**-0.5, window)


@pytest.mark.parametrize(
    "sequences",
    [[(1, 2100), (1, 257)], [(1, 256), (1, 3)], [(66, 300)]],
    ids=["many spans", "one span", "no decode"],
)
def test_attention_of_heads_that_lie_far_apart(device, sequences):
    queries = normal(device, 2, sum(rows for rows, _ in sequences), 32).transpose(0, 1)
    check_attention(queries, *paged(device, sequences, 1, 32), 0.7)


def test_attention_reads_nothing_before_the_window(device):
    keys, values, step = paged(device, [(1, 100), (3, 100)], 1, 32)
    table = step.pages.view(2, 4)
    for pages in (keys, values):
        pages[table[:, 0]] = pages[table[:, 1], :, :20] = torch.nan
    check_attention(normal(device, 4, 2, 32), keys, values, step, 0.3, 46)


def test_pages_beyond_the_reach_of_32_bits(device):
    """On a CPU, memory that is never touched costs nothing."""
    far = 2**31 // (PAGE_TOKENS * 32)
    pool = torch.empty(far + 4, 1, PAGE_TOKENS, 32, dtype=torch.bfloat16, device=device)
    pages = pool[:-2], pool[2:]
    step = device_step([([0] * 3, 0, [far], 1), ([0], 0, [far + 1], 1)], device)
    qkv = projected(device, 4, 2, 1, 32)
    queries = kernels.rotate_and_store(qkv, *pages, step)
    assert torch.equal(pool[far, 0, :3], qkv[:3, 2])
    check_attention(queries, *pages, step, 0.3)


@pytest.mark.parametrize(
    "fields",
    [family("Qwen3") | {"head_dim": 32}, family("Mistral") | {"sliding_window": 6}],
    ids=["Qwen3", "Mistral"],
)
def test_a_whole_decoder(device, tmp_path, fields):
    config = read_config(write_model(tmp_path, **fields, vocab_size=100))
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
        kv = KVCache(config, rank, 3)
        kv.memory.fill_(-1)  # NaN
        return torch.cat(
            [network.forward(device_step(step, device), kv)[1] for step in steps]
        ).float()

    found, expected = logits(kernels), logits(reference)
    assert (found - expected).norm(dim=1).max() < 0.04 * expected.norm(dim=1).min()


@pytest.mark.cuda
def test_attention_at_full_size(device):
    sequences = [(2048, 6000), (1, 100_000), *[(1, 100 + 37 * n) for n in range(100)]]
    queries = normal(device, sum(rows for rows, _ in sequences), 32, 128)
    check_attention(queries, *paged(device, sequences, 8, 128), 0.2)

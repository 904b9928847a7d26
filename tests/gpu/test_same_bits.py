"""A token's results from the Triton kernels do not depend on its company.

The interpreter shows that the order of the sums is the same. Only a GPU shows that the bits are.
"""

from itertools import pairwise

import numpy as np
import pytest
import torch

from baton.backends.batch import Chunk, flatten
from baton.backends.torch import kernels, ops, step
from baton.backends.torch.rank import Rank
from baton.backends.torch.runner import ModelRunner
from baton.models.config import read_config
from baton.protocol.model import PAGE_TOKENS, RecurrentLayers
from baton.protocol.pages import pages_for
from baton.worker.load import network_builder
from tests.gpu.cases import delta_inputs, normal, paged, recurrent_step
from tests.models.slices import run_slice
from tests.support.models import chunk_pages, family, write_model
from tests.support.steps import device_step

pytestmark = pytest.mark.triton
TOKENS = np.random.default_rng(0).integers(100, size=270).tolist()
SMALL = {"vocab_size": 100, "num_hidden_layers": 2, "max_position_embeddings": 512}


def on_gpu(*values):
    return pytest.param(*values, marks=pytest.mark.cuda)


@pytest.mark.parametrize(
    ("outputs", "inputs"), [(70, 320), on_gpu(6144, 4096), on_gpu(4096, 14336), on_gpu(960, 576)]
)
def test_products_of_any_number_of_rows(device, outputs, inputs):
    x, both = normal(device, 300, inputs), normal(device, 2 * outputs, inputs, seed=1)

    def products(x):
        total = x.new_ones(len(x), outputs)
        if len(x) > 16:
            kernels.add_linear(total, x, both[:outputs], None, 8)
        else:
            kernels.add_parts(total, kernels.partial_products(x, both[:outputs], None, 8))
        exact = kernels.linear(x, both[:outputs], None, torch.float32)
        return torch.cat([exact, kernels.glu(x, both), total], dim=1)

    expected = products(x)
    for rows in (1, 16, 17, 100):
        assert torch.equal(products(x[7 : 7 + rows].clone()), expected[7 : 7 + rows]), rows


@pytest.mark.parametrize(
    ("heads", "kv_heads", "dim", "window", "length", "kv_type"),
    [
        (3, 1, 16, 0, 600, "bfloat16"),
        (1, 1, 16, 200, 600, "bfloat16"),
        (1, 1, 16, 0, 600, "int8"),
        on_gpu(32, 8, 128, 0, 9000, "bfloat16"),
        on_gpu(32, 8, 128, 0, 9000, "int8"),
        on_gpu(14, 2, 64, 0, 3000, "bfloat16"),
        on_gpu(8, 4, 256, 1000, 3000, "bfloat16"),
    ],
)
def test_attention_in_any_chunk_or_decoded(
    device, monkeypatch, heads, kv_heads, dim, window, length, kv_type
):
    """The queries are fp32 so that the results are, and no rounding hides a difference."""
    queries = normal(device, length, heads, dim, dtype=torch.float32)
    keys, values, whole = paged(device, [(length, length)], kv_heads, dim, kv_type)
    pages = whole.pages.tolist()

    def attend(*ranges):
        chunks = [([0] * len(r), r.start, pages[: pages_for(r.stop)], 1) for r in ranges]
        rows = [row for each in ranges for row in each]
        found = kernels.attend(
            queries[rows], keys, values, device_step(chunks, device), 0.3, window
        )
        return found, rows

    expected, _ = attend(range(length))
    decodes = [range(at, at + 1) for at in (0, 31, 255, 256, 511, 530, length - 1)]
    for most_spans in (4096, 9):
        monkeypatch.setattr(step, "MOST_SPANS", most_spans)
        found, rows = attend(*decodes[:3], range(250, 263), *decodes[3:], range(499, 570))
        assert torch.equal(found, expected[rows])


@pytest.mark.parametrize(
    "group",
    [RecurrentLayers((0,), 1, 2, 16, 8, 4), on_gpu(RecurrentLayers((0,), 16, 32, 128, 128, 4))],
)
def test_delta_net_in_any_chunks(device, group):
    *projections, weights = delta_inputs(device, group, 8, torch.float32)

    def results(*ends):
        state, outs = recurrent_step(device, group, [(1, 1)])[0], []
        for start, stop in pairwise([0, *ends]):
            _, own = recurrent_step(device, group, [(stop - start, stop)])
            inputs = (each[start:stop].clone() for each in projections)
            outs.append(kernels.delta_net(*inputs, weights, state, own, group, 0))
        return torch.cat(outs), state

    torch.testing.assert_close(results(1, 3, 7, 8), results(8), rtol=0, atol=0)


@pytest.mark.parametrize(
    "fields",
    [
        family("Qwen3") | {"attention_bias": True},
        on_gpu(family("Mistral") | {"sliding_window": 40}),
        on_gpu(family("Qwen3Moe") | {"num_experts": 16, "moe_intermediate_size": 96}),
    ],
    ids=["Qwen3", "Mistral", "Qwen3-MoE"],
)
def test_a_decoder_in_one_pass_in_chunks_and_in_padded_decodes(device, tmp_path, fields):
    """The interpreter has no time to fill a span, so its decodes cross only the end of a page."""
    edge = step.SPAN_KEYS if device.type == "cuda" else PAGE_TOKENS
    config, rank = read_config(write_model(tmp_path, **SMALL | fields)), Rank(device)
    runner = ModelRunner(config, rank, network_builder(tmp_path, config)(rank))
    runner.allocate(18)
    runner.kv_cache.memory.fill_(-1)  # NaN

    def logits(*pieces):
        chunks = [
            Chunk(TOKENS[start:stop], start, chunk_pages(config, start, stop, first_page))
            for start, stop, first_page in pieces
        ]
        rows = [row for start, stop, _ in pieces for row in range(start, stop)]
        _, found = runner.compute(flatten(chunks, config, [len(c.tokens) for c in chunks]))
        return found[: len(rows)].clone(), rows

    expected, _ = logits((0, edge + 2, 0))
    assert expected.dtype == torch.float32
    decodes = [[(edge + n, edge + n + 1, 9), (20 + n, 21 + n, 0), (n, n + 1, 0)] for n in (0, 1)]
    for pieces in [[(0, 5, 9)], [(5, edge - 1, 9), (9, 10, 0)], [(edge - 1, edge, 9)], *decodes]:
        found, rows = logits(*pieces)
        assert torch.equal(found, expected[rows]), pieces


@pytest.mark.parametrize(
    ("ranks", "tokens"), [(2, 5), (4, 3), (8, 2), on_gpu(2, 259), on_gpu(8, 259)]
)
def test_a_slice_has_the_bits_of_one_rank(device, monkeypatch, tmp_path, ranks, tokens):
    """The ranks are threads that share the device. Five rows take the path of a long prompt."""
    monkeypatch.setattr(ops, "_FEW_ROWS", 4)
    heads = {"num_attention_heads": 8, "num_key_value_heads": 2, "head_dim": 16}
    write_model(tmp_path, **SMALL | family("Qwen3") | heads | {"num_hidden_layers": 1})
    found, network = run_slice(tmp_path, ranks, TOKENS[:tokens], device)
    assert torch.equal(found, run_slice(tmp_path, 1, TOKENS[:tokens], device)[0])
    assert network.sums_like_one_rank()


def test_a_slice_of_another_size_says_that_it_sums_differently(device, tmp_path):
    heads = {"num_attention_heads": 3, "num_key_value_heads": 3, "head_dim": 16}
    write_model(tmp_path, **SMALL | heads)
    found, network = run_slice(tmp_path, 3, TOKENS[:5], device)
    expected, _ = run_slice(tmp_path, 1, TOKENS[:5], device)
    assert (found - expected).norm() < 0.04 * expected.norm()
    assert not network.sums_like_one_rank()

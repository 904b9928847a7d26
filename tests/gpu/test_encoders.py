"""Models that are not causal and keep no KV, in plain torch and in Triton."""

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from baton.backends.batch import Chunk, PoolRequest, flatten
from baton.backends.torch import kernels, reference
from baton.backends.torch.rank import Rank
from baton.backends.torch.runner import ModelRunner
from baton.backends.torch.warmup import trial_batches
from baton.errors import SetupError
from baton.models.config import read_config
from baton.protocol.workers import Limits
from baton.worker.load import network_builder
from tests.gpu.cases import load_backend, normal
from tests.models.slices import on_ranks
from tests.support.encoder_models import FAMILIES, MAX_TOKENS, write_encoder
from tests.support.plain_ops import exact_logits
from tests.support.steps import run_step

TOKENS = np.random.default_rng(0).integers(1000, size=MAX_TOKENS).tolist()
TOKENS[3] = 1  # padding, which takes no position in RoBERTa
in_triton = pytest.mark.triton


def hidden_states(folder, device, *steps, ranks=1):
    """For each step. That is a list of texts: a length, a second segment, and the wanted rows."""
    config = read_config(folder)

    def run(rank):
        runner, results = ModelRunner(config, rank, network_builder(folder, config)(rank)), []
        runner.allocate(0)
        for texts in steps:
            chunks = [
                Chunk(TOKENS[:size], 0, [], pool=PoolRequest("sum", n, b""), second_segment=second)
                for size, second, n in texts
            ]
            results.append(runner.compute(flatten(chunks, config, [n for *_, n in texts]))[0])
        return results

    return on_ranks(ranks, device, run)


def assert_near(found, expected, share=0.03):
    errors = np.linalg.norm(torch.as_tensor(found).cpu().double().numpy() - expected, axis=-1)
    assert (errors < share * np.linalg.norm(expected, axis=-1)).all()


@in_triton
@pytest.mark.parametrize(("rows", "width", "biased"), [(2, 384, True), (1, 64, False)])
def test_layer_norm(device, rows, width, biased):
    x, parts = normal(device, rows, width) + 3, normal(device, 8, rows, width, seed=1)
    weights = normal(device, width, seed=2), normal(device, width, seed=3) if biased else None
    found, expected = (
        k.layer_norm(x.clone(), *weights, 1e-12, parts) for k in (kernels, reference)
    )
    assert_close(found, expected)


@in_triton
@pytest.mark.parametrize("activation", ["gelu_erf", "gelu", "silu"])
def test_an_activated_product(device, activation):
    factors = normal(device, 3, 40) / 3, normal(device, 37, 40, seed=1), normal(device, 37, seed=2)
    expected = reference.activated_linear(*(each.float() for each in factors), activation)
    assert_close(kernels.activated_linear(*factors, activation), expected.bfloat16())


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("ranks", [1, 2])
def test_packed_texts_get_what_numpy_gives_each(device, tmp_path, family, ranks):
    """A single wanted row is a text's first, and any other number are its last."""
    texts = [(70, 30, 70), (1, 0, 1), (MAX_TOKENS, 0, 1), (33, 32, 2), (5, 0, 0), (2, 1, 2)]
    [found] = hidden_states(write_encoder(tmp_path, family), device, texts, ranks=ranks)
    expected = []
    for size, second, wanted in texts:
        states = exact_logits(tmp_path, TOKENS[:size], second_segment=second)
        expected.append(states[:1] if wanted == 1 else states[size - wanted :])
    assert_near(found, np.concatenate(expected), 0.05 if Rank(device).uses_triton else 0.02)


@in_triton
@pytest.mark.parametrize("family", ["bert", "modernbert"])
def test_a_text_has_the_same_bits_in_any_batch_and_on_a_slice(device, tmp_path, family):
    """The interpreter has time only for short texts, whose ends are beyond each other's window."""
    size, others = (200, [(MAX_TOKENS, 9, 1)]) if device.type == "cuda" else (6, [])
    small = {"num_hidden_layers": 2, "num_attention_heads": 2, "local_attention": 4}
    write_encoder(tmp_path, family, **small)
    text, first = (size, 4, size), (size, 4, 1)
    [alone] = hidden_states(tmp_path, device, [text])
    assert_near(alone, exact_logits(tmp_path, TOKENS[:size], second_segment=4), 0.05)
    [mixed] = hidden_states(tmp_path, device, [*others, (1, 0, 1), (2, 0, 0), text])
    assert torch.equal(mixed[-size:], alone)
    assert torch.equal(*hidden_states(tmp_path, device, [first], ranks=2), alone[:1])


def test_the_back_end_starts_with_no_pool_and_runs_its_trial_steps(device, tmp_path):
    backend = load_backend(write_encoder(tmp_path), device.type, pages=0)
    assert backend.pages == 0
    batches = list(trial_batches(backend.fingerprint.config, Limits(0, 600, 8)))
    assert [len(chunk.tokens) for chunk in batches[0].chunks] == [MAX_TOKENS, MAX_TOKENS, 88]
    for batch in batches:
        assert all(output.pooled for output in backend.submit(batch).result())
    [output] = run_step(backend, [Chunk(TOKENS[:9], 0, [], pool=PoolRequest("first", 1, b""))])
    assert_near(np.frombuffer(output.pooled).copy(), exact_logits(tmp_path, TOKENS[:9])[0], 0.05)
    with pytest.raises(SetupError, match="adapters need a causal model"):
        backend.load_adapter(0, {})

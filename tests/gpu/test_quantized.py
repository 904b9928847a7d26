"""Packed weights against their plain values, in the Triton kernels and in plain torch."""

from collections import Counter
from functools import partial
from zlib import crc32

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from baton.backends.batch import Chunk, flatten
from baton.backends.ops import Weight, trace_weights
from baton.backends.quantize import layout_of, read_as
from baton.backends.torch import kernels, packed
from baton.backends.torch.ops import TorchOps
from baton.backends.torch.rank import Rank
from baton.backends.torch.runner import ModelRunner
from baton.backends.torch.weights import Shards
from baton.errors import SetupError
from baton.models.arch.llama import Llama
from baton.models.rotary import frequencies_by_rope
from baton.models.sizes import WeightSizes
from tests.gpu.cases import META, normal, random_packed
from tests.models.slices import run_ranks
from tests.support.quantized import FORMATS, RandomCheckpoint

TOKENS = [3, 99, 41, 0, 58]
PACKED = [name for name in FORMATS if name != "F16"]  # which is converted as it is loaded
# The formats of a model's matrices, by a part of their names. The first that matches counts.
MODELS = {
    "Q4_K_M": {"v_proj": "Q6_K", "emb": "Q6_K", "o_proj": "Q8_0", "down": "Q5_0", "": "Q4_K"},
    "unlike": {"q_proj": "FP8", "k_proj": "FP8", "up_proj": "Q5_0", "o_proj": "AWQ", "": "GPTQ"},
    "partly 16 bits": {"k_proj": None, "gate": "F16", "down": "F16", "emb": "F16", "": "AWQ"},
}


def on_gpu(*values):
    return pytest.param(*values, marks=pytest.mark.cuda)


@pytest.mark.parametrize("name", PACKED)
@pytest.mark.parametrize("columns", [range(600), range(200, 400), range(304, 768)], ids=str)
def test_a_shard_has_exactly_the_values_that_were_read(device, name, columns):
    matrix, values = random_packed(device, name, 5, 768, columns)
    assert torch.equal(matrix.values(slice(5)), values)
    ids = torch.tensor([4, 0, 4], dtype=torch.int32, device=device)
    assert torch.equal(matrix.values(ids), values[ids])


@pytest.mark.parametrize("name", PACKED)
def test_a_shard_takes_hardly_more_than_its_stored_size(name):
    """Qwen2.5 72B's widest matrix on eight ranks, which cut most kinds of group."""
    layout, width = FORMATS[name], 29568 // 8
    for start in range(0, 8 * width, width):
        matrix = packed.Packed(layout, 8192, range(start, start + width), META)
        assert 1 <= matrix.nbytes / (8192 * width * layout.bytes_per_value) < 1.05


@pytest.mark.triton
@pytest.mark.parametrize("name", PACKED)
def test_the_kernel_unpacks_every_layout(device, name):
    matrix, values = random_packed(device, name, 9, 768, range(176, 600))
    x = normal(device, 2, 424)
    found = kernels.linear(x, matrix, None, torch.float32)
    assert_close(found, x.float() @ values.bfloat16().float().T, atol=2e-5, rtol=2e-5)


@pytest.mark.triton
@pytest.mark.parametrize(
    ("name", "outputs", "inputs"),
    [("Q5_K", 35, 256), *(on_gpu(name, 4096, 11008) for name in ("Q4_K", "Q6_K", "AWQ", "FP8"))],
)
def test_every_product_is_that_of_the_values_for_any_number_of_rows(device, name, outputs, inputs):
    matrix, values = random_packed(device, name, 2 * outputs, inputs)
    x, bias = normal(device, 260, inputs), normal(device, 2 * outputs, seed=1)

    def products(x, weight):
        total = x.new_ones(len(x), len(weight))
        if len(x) > 100:
            kernels.add_linear(total, x, weight, bias, 8)
        else:
            kernels.add_parts(total, kernels.partial_products(x, weight, bias, 8))
        exact = kernels.linear(x, weight, bias, torch.float32)
        return torch.cat([exact, kernels.glu(x, weight), total], dim=1)

    expected = products(x, matrix)
    # A tensor core may get a packed weight's inputs in another order than a plain one's.
    assert_close(expected[:3], products(x[:3], values.bfloat16()), atol=0.02, rtol=0.01)
    for rows in (1, 17, 100):
        assert torch.equal(products(x[:rows], matrix), expected[:rows]), rows


def model_config(hidden=64, tied=True, heads=8):
    """Eight ranks have 40 of the MLP's inputs each, which cuts groups and even runs of 16."""
    fields = {"head_dim": 16, "attention_bias": True, "tie_word_embeddings": tied}
    return Llama(100, hidden, 320, 1, heads, heads // 4 or heads, **fields).model_config()


def checkpoint_of(model):
    formats = MODELS[model].items()
    return RandomCheckpoint(
        lambda name: FORMATS.get(next(kind for part, kind in formats if part in name)),
        crc32(model.encode()),
    )


def builder(config, checkpoint, quantization="none"):
    forward = partial(Llama.forward, config)
    model = forward, frequencies_by_rope(config), checkpoint
    TorchOps(config, *model, Rank(META))  # so that the ranks' threads find the tensors drawn
    return lambda rank: TorchOps(config, *model, rank, quantization)


def logits(config, checkpoint, device, ranks=1, quantization="none"):
    return run_ranks(config, builder(config, checkpoint, quantization), ranks, TOKENS, device)[0]


def expanded(checkpoint, read):
    plain = RandomCheckpoint(lambda _: None)
    plain.tensors = {name: read(name) for name in checkpoint.tensors}
    return plain


def assert_near(found, expected):
    """With the Triton kernels, activations are bf16, and so the order of the inputs shows."""
    limit = 0.02 if Rank(found.device).uses_triton else 1e-4
    assert (found - expected).norm() < limit * expected.norm()


def assert_same(found, expected):
    """Plain torch's sums follow the batch and the slice."""
    assert_near(found, expected)
    assert torch.equal(found, expected) or not Rank(found.device).uses_triton


@pytest.mark.parametrize(
    "model", [*MODELS, pytest.param("unlike", marks=pytest.mark.triton, id="in Triton")]
)
def test_a_model_computes_what_its_values_do_on_any_slice(device, monkeypatch, model):
    monkeypatch.setattr(packed, "_SLAB_VALUES", 2000)
    config = model_config(256 if model == "Q4_K_M" else 64, tied=model != "partly 16 bits")
    checkpoint = checkpoint_of(model)
    found = logits(config, checkpoint, device)
    plain = expanded(checkpoint, lambda name: checkpoint.read(name, 0, None))
    assert_near(found, logits(config, plain, device))
    assert_same(logits(config, checkpoint, device, 8), found)


def test_f16_weights_are_converted_once_and_not_in_every_step(device):
    weight, rank = Weight("a.weight", (8, 64)), Rank(device)
    (checkpoint := RandomCheckpoint(lambda _: FORMATS["F16"])).require({weight.name: weight.shape})
    [fused] = Shards(checkpoint, rank, 16, "none").matrices(weight)
    values = torch.from_numpy(checkpoint.read(weight.name, 0, 8))
    assert torch.equal(fused.matrix, values.to(device, rank.dtype))
    sizes = WeightSizes(Counter({FORMATS["F16"]: 8 * 64}))
    assert sizes.total_bytes(rank.dtype.itemsize) == fused.matrix.nbytes


@pytest.mark.parametrize("quantization", ["int8", "int4"])
def test_weights_are_quantized_as_they_are_loaded(device, quantization):
    config, checkpoint = model_config(), RandomCheckpoint(lambda _: None)
    found = logits(config, checkpoint, device, 4, quantization)
    weights = {weight.name: weight for weight in trace_weights(partial(Llama.forward, config))}

    def rounded(name):
        if len(weights[name].shape) == 1:
            return checkpoint.tensors[name]
        layout = layout_of(checkpoint, weights[name], quantization)
        return read_as(checkpoint, name, layout, 0, None).values()

    assert_near(found, logits(config, expanded(checkpoint, rounded), device, 4))
    assert not torch.equal(found, logits(config, checkpoint, device, 4))


def test_replayed_decodes_give_the_logits_of_one_pass(device, caplog):
    config, rank = model_config(), Rank(device)
    runner = ModelRunner(config, rank, builder(config, checkpoint_of("unlike"))(rank))
    runner.allocate(2)
    _, expected = runner.compute(flatten([Chunk(TOKENS, 0, [0])], config, [len(TOKENS)]))
    for position, token in enumerate(TOKENS):
        _, found = runner.compute(flatten([Chunk([token], position, [1])], config, [1]))
        assert_same(found[0], expected[position])
    assert not caplog.records


def test_a_slice_that_cannot_divide_reordered_inputs_is_refused(device):
    with pytest.raises(SetupError, match=r"slice of 3 .*down_proj.*activation order.*320 inputs"):
        logits(model_config(heads=3), checkpoint_of("unlike"), device, 3)


@pytest.mark.parametrize(
    ("name", "field", "value"),
    [
        ("Q4_0", "scales", np.inf),
        ("Q4_K", "super_offsets", np.nan),
        ("MXFP4", "scales", 0xFF80),
        ("FP8", "codes", 0xFF),
        ("F16", "codes", np.nan),
    ],
)
def test_a_weight_that_is_not_finite_is_refused(device, name, field, value):
    config = model_config(256)
    checkpoint = RandomCheckpoint(lambda each: FORMATS[name] if "emb" in each else None)
    builder(config, checkpoint)
    getattr(checkpoint.tensors["model.embed_tokens.weight"], field)[7, 0] = value
    with pytest.raises(SetupError, match=r"embed_tokens\.weight .* NaN or an infinity"):
        logits(config, checkpoint, device)

"""Mixtures of experts and Granite: their files, their sizes, and the relatives that are refused."""

import json
import math

import gguf
import numpy as np
import pytest

from baton.backends.ops import trace_weights
from baton.backends.quantize import INT4, INT8
from baton.backends.sharding import check_size
from baton.engine.costs import guess_costs
from baton.errors import SetupError
from baton.models.checkpoint import open_checkpoint
from baton.models.config import check_weights, forward_of, parameter_count, read_config
from baton.models.hub import find_folder
from baton.models.sizes import estimate_weights, measure_weights
from tests.support.gguf_models import WIDE, write_gguf
from tests.support.models import (
    EXPERTS,
    MULTIPLIERS,
    TINY,
    family,
    random_tensors,
    write_model,
)
from tests.support.quantized_folders import awq, fp8, gptq, write_quantized
from tests.support.windowed_models import GEMMA4, GPT_OSS

QWEN3_MOE = family("Qwen3Moe") | EXPERTS | {"moe_intermediate_size": 64, "norm_topk_prob": True}
GRANITE_4 = family("GraniteMoeHybrid") | {
    "num_local_experts": 0,
    "position_embedding_type": "rope",
    "layer_types": ["attention"] * 2,
    "shared_intermediate_size": 64,
}
EXPERT = "model.layers.0.mlp.experts.3.up_proj.weight"


def config_of(folder, fields):
    (folder / "config.json").write_text(json.dumps(TINY | fields))
    return read_config(folder)


def read_weights(folder):
    checkpoint, weights = open_checkpoint(folder), trace_weights(forward_of(read_config(folder)))
    checkpoint.require({weight.name: weight.shape for weight in weights})
    return {weight.name: checkpoint.read(weight.name, 0, weight.shape[0]) for weight in weights}


# What llama.cpp's converter adds to a dense Granite 4.
GRANITE_4_KEYS = {
    "attention.head_count_kv": [2, 2],
    "expert_count": 0,
    "expert_used_count": 0,
    "expert_shared_feed_forward_length": 112,
    "rope.scaling.finetuned": True,
    "ssm.state_size": 256,
}


@pytest.mark.parametrize(
    ("architecture", "fields", "keys"),
    [
        ("granite", family("Granite") | MULTIPLIERS, {}),
        ("granite", family("Granite") | MULTIPLIERS, GRANITE_4_KEYS),
        ("granite", family("Granite") | {"attention_multiplier": 0.25}, {"attention.scale": None}),
        ("granitemoe", family("GraniteMoe") | MULTIPLIERS | EXPERTS, {}),
        ("llama", family("Mixtral") | EXPERTS, {}),
        ("qwen3moe", QWEN3_MOE, {"feed_forward_length": 640}),
    ],
)
def test_a_gguf_has_the_config_and_the_weights_of_its_original(
    architecture, fields, keys, tmp_path
):
    keys = {f"{architecture}.{key}": value for key, value in keys.items()}
    folder = find_folder(str(write_gguf(tmp_path / "m.gguf", architecture, keys=keys, **fields)))
    config = config_of(tmp_path, fields)
    assert read_config(folder) == config
    np.testing.assert_equal(read_weights(folder), random_tensors(config))


@pytest.mark.parametrize("kind", ["BF16", "F16", "Q4_K", "IQ3_S"])
def test_an_expert_is_read_from_a_stack_of_any_type(kind, tmp_path):
    path = write_gguf(tmp_path / "m.gguf", "granitemoe", types={"up_exps": kind}, **WIDE, **EXPERTS)
    saved = next(t for t in gguf.GGUFReader(path).tensors if t.name == "blk.0.ffn_up_exps.weight")
    expected = gguf.dequantize(saved.data, saved.tensor_type)[3]
    checkpoint = open_checkpoint(find_folder(str(path)))
    np.testing.assert_array_equal(checkpoint.read(EXPERT, 7, 300), expected[7:300])
    mapped, dtype = checkpoint.mapped(EXPERT)
    found = gguf.dequantize(mapped.view(np.uint8), gguf.GGMLQuantizationType[dtype])
    np.testing.assert_array_equal(found, expected)
    if kind in ("F16", "Q4_K"):
        rows = checkpoint.read_quantized(EXPERT, 7, 300)
        np.testing.assert_array_equal(rows.values(), expected[7:300])


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("expert_count", 4, r"ffn_gate_inp.weight has shape \(5, 64\).*\(4, 64\)"),
        ("expert_count", 2**31 - 1, "expert_count: Expected `int` <= 1024"),
        ("expert_used_count", 6, "num_experts_per_tok is 6, but there are only 5"),
        ("expert_gating_func", 2, "expert_gating_func = 2 is not supported"),
        ("rope.scaling.finetuned", False, "finetuned = False .* no rope"),
    ],
)
def test_a_gguf_that_would_be_computed_wrongly_is_refused(key, value, message, tmp_path):
    keys = {f"granitemoe.{key}": value}
    with pytest.raises(SetupError, match=message):
        find_folder(str(write_gguf(tmp_path / "m.gguf", "granitemoe", keys=keys, **EXPERTS)))


def fuse_mlps(tensors):
    """Gives a Granite the tensors of a Granite 4."""
    for layer in ("model.layers.0", "model.layers.1"):
        gate, up, down = (
            tensors.pop(f"{layer}.mlp.{n}_proj.weight") for n in ("gate", "up", "down")
        )
        tensors[f"{layer}.shared_mlp.input_linear.weight"] = np.concatenate([gate, up])
        tensors[f"{layer}.shared_mlp.output_linear.weight"] = down


@pytest.mark.parametrize(
    "form", [awq(), gptq(4, 32, symmetric=False, shuffled=True), fp8()], ids=["awq", "gptq", "fp8"]
)
def test_quantized_experts_and_fused_matrices_stay_quantized(form, tmp_path):
    source = write_model(tmp_path / "experts", **QWEN3_MOE)
    values = write_quantized(source, folder := tmp_path / "quantized experts", form)
    np.testing.assert_equal(read_weights(folder), values)
    assert open_checkpoint(folder).layout(EXPERT).bits <= 8

    source = write_model(tmp_path / "fused", edit=fuse_mlps, **GRANITE_4)
    folder, up = tmp_path / "quantized fused", "model.layers.1.mlp.up_proj.weight"
    values = write_quantized(source, folder, form, only="_linear.weight")
    expected = values["model.layers.1.shared_mlp.input_linear.weight"][64:]
    np.testing.assert_equal(read_weights(folder)[up], expected)
    checkpoint = open_checkpoint(folder)
    rows = checkpoint.read_quantized(up, 5, 40)
    order = checkpoint.input_order(up) if rows.layout.reordered else slice(None)
    np.testing.assert_equal(rows.values(), expected[5:40, order])


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda t: t.pop(EXPERT), f"lacks the tensor {EXPERT}"),
        (lambda t: t.update({EXPERT.replace("3", "5"): t[EXPERT]}), "does not use: .*experts.5.up"),
    ],
)
def test_a_missing_or_unused_expert_is_refused_by_name(edit, message, tmp_path):
    with pytest.raises(SetupError, match=message):
        check_weights(write_model(tmp_path, edit=edit, **QWEN3_MOE))


def test_memory_counts_every_expert_and_leaves_routers_in_16_bits(tmp_path):
    config = read_config(write_model(tmp_path, **QWEN3_MOE))
    sizes = measure_weights(tmp_path, config, "int4")
    assert sizes == estimate_weights(tmp_path, config, "int4")
    assert sizes.values.total() == parameter_count(config) == open_checkpoint(tmp_path).parameters
    tensors = random_tensors(config)
    plain = [t for name, t in tensors.items() if t.ndim == 1 or name.endswith("mlp.gate.weight")]
    assert sizes.values.keys() == {None, INT4, INT8}
    assert sizes.values[None] == sum(each.size for each in plain)


def test_costs_count_only_the_chosen_experts(tmp_path):
    dense = config_of(tmp_path, family("Qwen3") | {"head_dim": 16, "intermediate_size": 2 * 64})
    config = config_of(tmp_path, QWEN3_MOE)
    routers = config.layers * 5 * config.hidden
    assert config.layer_parameters == dense.layer_parameters + routers
    assert math.isclose(guess_costs(config, 1).token, guess_costs(dense, 1).token, rel_tol=0.01)


def test_each_rank_of_a_slice_needs_an_expert(tmp_path):
    with pytest.raises(SetupError, match=r"2 experts; these sizes do: 1, 2$"):
        check_size(config_of(tmp_path, family("Mixtral") | {"num_local_experts": 2}), 4)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"model_type": "qwen4_moe"}, "sparse attention.*--engine vllm, or use Qwen3.5"),
        ({"model_type": "jamba"}, "Mamba .*--engine vllm, or use .*Granite 3"),
        (GRANITE_4 | {"layer_types": ["attention", "mamba"]}, "Mamba .*without -h-"),
        (GRANITE_4 | {"layer_types": None}, "Mamba .*without -h-"),
    ],
)
def test_a_refusal_says_what_baton_lacks_and_what_to_run(fields, message, tmp_path):
    with pytest.raises(SetupError, match=message):
        config_of(tmp_path, fields)


@pytest.mark.parametrize(
    "fields",
    [
        QWEN3_MOE | {"mlp_only_layers": [0]},
        GRANITE_4 | {"num_local_experts": 4},
        GRANITE_4 | {"position_embedding_type": "nope"},
    ],
)
def test_a_variant_that_baton_lacks_goes_to_transformers(fields, tmp_path):
    assert config_of(tmp_path, fields).transformers_model.startswith(fields["architectures"][0])


@pytest.mark.parametrize("fields", [QWEN3_MOE, GEMMA4, GPT_OSS], ids=["qwen3", "gemma4", "gpt-oss"])
def test_a_second_forward_pass_does_not_name_every_expert_again(tmp_path, fields):
    forward = forward_of(config_of(tmp_path, fields))
    first, second = ([w for w in trace_weights(forward) if w.split == "expert"] for _ in range(2))
    assert first
    assert list(map(id, first)) == list(map(id, second))

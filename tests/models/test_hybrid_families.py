"""Qwen3.5 and Qwen3-Next against transformers, in each form that they are published in."""

import json

import numpy as np
import pytest
import safetensors.numpy
import torch
import transformers

from baton.backends.ops import trace_weights
from baton.backends.quantize import INT4, layout_of
from baton.backends.quantized import from_bf16
from baton.backends.sharding import check_size
from baton.errors import SetupError
from baton.models.checkpoint import open_checkpoint
from baton.models.config import check_weights, forward_of, parameter_count, read_config
from baton.models.hub import find_folder
from baton.models.sizes import estimate_weights, measure_weights
from tests.models.slices import run_slice
from tests.models.test_windowed_families import their_model, without, write_config
from tests.support.hybrid_models import (
    QWEN3_5,
    QWEN3_5_MOE,
    QWEN3_NEXT,
    convert_to_gguf,
    write_hybrid,
)
from tests.support.models import all_logits, load
from tests.support.plain_ops import exact_logits
from tests.support.quantized_folders import awq, compressed, fp8, gptq, write_quantized

TOKENS = np.random.default_rng(0).integers(1000, size=300).tolist()
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}
# Its last layer is DeltaNet, and it has the settings that the others leave off.
UNUSUAL = QWEN3_NEXT | {"num_hidden_layers": 3, "norm_topk_prob": False, "rope_scaling": YARN}
UNUSUAL |= {"tie_word_embeddings": True}
# With every expert chosen, rounding cannot send a token to another one.
ALL_EXPERTS = {"num_experts_per_tok": 5}
FAMILIES = {"dense": QWEN3_5, "moe": QWEN3_5_MOE, "next": QWEN3_NEXT, "unusual": UNUSUAL}


@torch.no_grad()
def logits_of(model):
    return model(input_ids=torch.tensor([TOKENS])).logits[0].float().numpy()


@pytest.mark.parametrize("name", FAMILIES)
def test_the_forward_pass_is_that_of_transformers(name, tmp_path):
    theirs = their_model(write_hybrid(tmp_path, FAMILIES[name]))
    expected = logits_of(theirs)
    np.testing.assert_allclose(exact_logits(tmp_path, TOKENS), expected, rtol=0, atol=1e-3)
    for ranks in (1, 2):
        on_torch, _ = run_slice(tmp_path, ranks, TOKENS[:70])
        np.testing.assert_allclose(on_torch, expected[:70], rtol=0, atol=1e-3)
    config = read_config(tmp_path)
    assert parameter_count(config) == theirs.num_parameters()
    assert measure_weights(tmp_path, config, "none").total_bytes() == 2 * theirs.num_parameters()


@pytest.mark.parametrize("name", FAMILIES)
def test_the_native_back_end_is_as_close_as_their_bf16_in_any_chunks(name, tmp_path):
    folder = write_hybrid(tmp_path / "model", FAMILIES[name])
    exact, rounded = (logits_of(their_model(folder, t)) for t in (torch.float32, torch.bfloat16))
    backend = load(folder, tmp_path, threads=1)
    ours = all_logits(backend, TOKENS)
    assert np.abs(ours - exact).mean() <= np.abs(rounded - exact).mean()
    for count, chunk in [(40, 1), (40, 3), (300, 77)]:
        np.testing.assert_array_equal(all_logits(backend, TOKENS[:count], chunk), ours[:count])


def weights_of(folder):
    check_weights(folder)
    checkpoint, weights = open_checkpoint(folder), trace_weights(forward_of(read_config(folder)))
    return {weight.name: checkpoint.read(weight.name, 0, weight.shape[0]) for weight in weights}


@pytest.mark.parametrize("original_names", [True, False])
def test_a_folder_with_a_tower_and_a_draft_head_has_the_same_text_model(original_names, tmp_path):
    text = their_model(plain := write_hybrid(tmp_path / "plain", QWEN3_5_MOE))
    tower = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2}
    config = transformers.Qwen3_5MoeConfig(
        text_config=text.config, vision_config=tower | {"out_hidden_size": 64}
    )
    whole = transformers.Qwen3_5MoeForConditionalGeneration(config)
    whole.model.language_model, whole.lm_head = text.model, text.lm_head
    for model in (whole, text):
        folder = tmp_path / type(model).__name__
        model.save_pretrained(folder, save_original_format=original_names)
        saved = safetensors.numpy.load_file(folder / "model.safetensors")
        saved["mtp.layers.0.input_layernorm.weight"] = np.ones(64, "f4")
        safetensors.numpy.save_file(saved, folder / "model.safetensors")
        np.testing.assert_equal(weights_of(folder), weights_of(plain))


def test_a_model_saved_without_its_output_layer_only_embeds(tmp_path):
    their_model(write_hybrid(tmp_path / "plain")).model.save_pretrained(tmp_path / "bare")
    check_weights(tmp_path / "bare")
    assert not read_config(tmp_path / "bare").generates


# The fields of Qwen's own config.json, where they are not transformers' defaults.
A3B = {
    "model_type": "qwen3_5_moe_text",
    "attn_output_gate": True,
    "output_gate_type": "swish",
    "full_attention_interval": 4,
    "mlp_only_layers": [],
    "mtp_num_hidden_layers": 1,
    "mamba_ssm_dtype": "float32",
    "rope_parameters": {"mrope_interleaved": True, "mrope_section": [11, 11, 10]}
    | {"rope_type": "default", "rope_theta": 10000000, "partial_rotary_factor": 0.25},
}
SHORT = {"num_hidden_layers": 4}


@pytest.mark.parametrize(
    "fields",
    [
        UNUSUAL,
        {"model_type": "qwen3_5_text"},
        {"model_type": "qwen3_next"} | SHORT,
        {"model_type": "qwen3_5_moe", "text_config": A3B | SHORT, "vision_config": {}},
    ],
    ids=["unusual", "defaults", "next's defaults", "nested"],
)
def test_a_config_means_the_same_once_transformers_has_filled_it_in(fields, tmp_path):
    published = write_config(tmp_path / "published", fields)
    theirs = transformers.AutoConfig.from_pretrained(published)
    filled = json.loads(theirs.to_json_string(use_diff=False))
    text = filled.get("text_config", filled)
    for older in ("full_attention_interval", "partial_rotary_factor", "rope_theta"):
        text.pop(older, None)
    assert read_config(write_config(tmp_path / "filled", filled)) == read_config(published)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        (QWEN3_5 | {"linear_num_value_heads": 5}, "linear_num_key_heads must divide"),
        (QWEN3_5 | {"layer_types": ["linear_attention"]}, "num_hidden_layers entries"),
        (QWEN3_5 | {"layer_types": ["sliding_attention"] * 4}, "layer_types"),
        (QWEN3_5 | {"full_attention_interval": 5}, "both linear_attention and full_attention"),
        (QWEN3_5 | {"output_gate_type": "sigmoid"}, "output_gate_type"),
        (QWEN3_5 | {"attn_output_gate": False}, "attn_output_gate = False.*--engine vllm"),
        (QWEN3_NEXT | {"partial_rotary_factor": 0.1}, "gives 3 of 32 dimensions"),
        (QWEN3_NEXT | {"mlp_only_layers": [0]}, r"mlp_only_layers = \[0\].*--engine vllm"),
    ],
)
def test_a_config_that_would_be_computed_wrongly_is_refused(fields, message, tmp_path):
    with pytest.raises(SetupError, match=message):
        read_config(write_config(tmp_path, fields))


def test_a_slice_must_divide_the_key_heads(tmp_path):
    with pytest.raises(SetupError, match=r"the 2 key heads .* these sizes do: 1, 2$"):
        check_size(read_config(write_config(tmp_path, QWEN3_NEXT)), 4)


def test_a_fused_tensor_of_the_wrong_size_is_refused_by_name(tmp_path):
    write_config(write_hybrid(tmp_path), without(QWEN3_5, "linear_conv_kernel_dim"))
    check_weights(tmp_path)
    write_config(tmp_path, QWEN3_5 | {"linear_key_head_dim": 32})
    with pytest.raises(SetupError, match=r"in_proj_qkv.weight has shape \(256, 64\).*\(320, 64\)"):
        check_weights(tmp_path)


@pytest.mark.parametrize(
    ("fields", "form"),
    [
        (QWEN3_5, fp8((128, 128))),
        (QWEN3_NEXT | ALL_EXPERTS, awq()),
        (QWEN3_NEXT | ALL_EXPERTS, gptq(symmetric=False, shuffled=True)),
        (QWEN3_5_MOE | ALL_EXPERTS, compressed(4, (1, 32), packed=True)),
    ],
    ids=["fp8", "awq", "gptq", "compressed-tensors"],
)
def test_a_quantized_folder_is_read_through_the_same_views(fields, form, tmp_path):
    only = tuple(f"{end}.weight" for end in ("_proj", "_qkv", "_z", "_qkvz", "_proj_b"))
    source, folder = write_hybrid(tmp_path / "source", fields), tmp_path / "quantized"
    values = write_quantized(source, folder, form, only=only)
    floats = write_hybrid(tmp_path / "floats", fields, edit=lambda tensors: tensors.update(values))
    np.testing.assert_equal(weights_of(folder), weights_of(floats))
    assert open_checkpoint(folder).layout("model.layers.0.linear_attn.in_proj_v.weight")
    assert_is_near(all_logits(load(folder, tmp_path), TOKENS[:70]), floats)


def assert_is_near(logits, folder):
    """A product with integer weights rounds its inputs to 8 bits."""
    exact = exact_logits(folder, TOKENS[: len(logits)])
    assert np.abs(logits - exact).mean() < 0.1 * np.abs(exact).mean()


def test_quantizing_at_load_spares_the_small_matrices(tmp_path):
    folder = write_hybrid(tmp_path / "model", QWEN3_NEXT | ALL_EXPERTS)
    config, checkpoint = read_config(folder), open_checkpoint(folder)
    matrices = [w for w in trace_weights(forward_of(config)) if "0.linear_attn" in w.name]
    in_int4 = [w for w in matrices if w.shape[1:] and layout_of(checkpoint, w, "int4") == INT4]
    names = [weight.name.split(".")[-2] for weight in in_int4]
    assert names == ["in_proj_q", "in_proj_k", "in_proj_v", "in_proj_z", "out_proj"]
    assert estimate_weights(folder, config, "int4") == measure_weights(folder, config, "int4")
    assert_is_near(all_logits(load(folder, tmp_path, quantization="int8"), TOKENS[:70]), folder)


def fuse_projections(tensors):
    """As recent versions of the converter do for a dense model."""
    for layer in (0, 2):
        for first, second in (("attn_qkv", "attn_gate"), ("ssm_beta", "ssm_alpha")):
            parts = [tensors.pop(f"blk.{layer}.{name}.weight") for name in (first, second)]
            tensors[f"blk.{layer}.{first}_{second.split('_')[1]}.weight"] = np.vstack(parts)


@pytest.mark.parametrize(
    ("fields", "kind", "edit"),
    [(QWEN3_5, "BF16", fuse_projections), (QWEN3_5_MOE, "F16", None), (QWEN3_NEXT, "F32", None)],
    ids=["dense", "moe", "next"],
)
def test_a_gguf_has_the_weights_of_its_safetensors(fields, kind, edit, tmp_path):
    original = write_hybrid(tmp_path / "original", fields)
    path = convert_to_gguf(original, tmp_path / "m.gguf", types={"": kind}, edit=edit)
    folder = find_folder(str(path))
    assert read_config(folder) == read_config(original)
    expected, checkpoint = weights_of(original), open_checkpoint(folder)
    for name, found in weights_of(folder).items():
        np.testing.assert_allclose(found, expected[name], rtol=0, atol=1e-6, err_msg=name)
        mapped, dtype = checkpoint.mapped(name)
        np.testing.assert_array_equal(from_bf16(mapped) if dtype == "BF16" else mapped, found)


def test_quantized_columns_of_a_gguf_stay_packed_in_their_saved_order(tmp_path):
    original, types = write_hybrid(tmp_path / "original"), {"conv1d": "F32", "": "Q8_0"}
    folder = find_folder(str(convert_to_gguf(original, tmp_path / "m.gguf", types=types)))
    assert open_checkpoint(folder).layout("model.layers.0.linear_attn.out_proj.weight").reordered
    assert_is_near(all_logits(load(folder, tmp_path), TOKENS[:70]), original)
    logits, exact = run_slice(folder, 2, TOKENS[:70])[0], exact_logits(folder, TOKENS[:70])
    np.testing.assert_allclose(logits, exact, rtol=0, atol=1e-3)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"keys": {"ssm.group_count": None}}, "lacks the key qwen35.ssm.group_count"),
        ({"keys": {"ssm.group_count": 4}}, "linear_num_key_heads must divide"),
        ({"keys": {"ssm.inner_size": 100}}, "inner_size = 100 is not a multiple of 6 heads"),
        ({"keys": {"nextn_predict_layers": 5}}, "nextn_predict_layers = 5"),
        ({"edit": lambda tensors: tensors.pop("blk.0.ssm_a")}, "lacks the tensor blk.0.ssm_a$"),
        ({"edit": lambda tensors: tensors["blk.0.ssm_a"].put(1, 0)}, "0.linear_attn.A_log as -exp"),
    ],
)
def test_a_damaged_gguf_is_refused_by_name(change, message, tmp_path):
    path = convert_to_gguf(write_hybrid(tmp_path / "original"), tmp_path / "m.gguf", **change)
    with pytest.raises(SetupError, match=message):
        weights_of(find_folder(str(path)))

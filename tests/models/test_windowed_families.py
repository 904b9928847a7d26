"""Gemma 3, Gemma 4 and gpt-oss against transformers, in each form that they are published in."""

import json

import numpy as np
import pytest
import safetensors.numpy
import torch
import transformers
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from baton.errors import SetupError
from baton.models.checkpoint import open_checkpoint
from baton.models.config import check_weights, parameter_count, read_config
from baton.models.gguf.blocks import BLOCK_TYPES
from baton.models.hub import find_folder
from tests.models.slices import run_slice
from tests.support.models import all_logits, load
from tests.support.plain_ops import exact_logits
from tests.support.windowed_models import (
    GEMMA,
    GEMMA4,
    GEMMA4_DENSE,
    GPT_OSS,
    MXFP4,
    convert_to_gguf,
    write_windowed,
)

TOKENS = np.random.default_rng(0).integers(1000, size=90).tolist()
EXPERTS = "model.layers.1.mlp.experts"
TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
TOWER |= {"num_attention_heads": 2, "image_size": 28, "patch_size": 14}
E2B = GEMMA4 | {"attention_k_eq_v": False, "enable_moe_block": False}
FAMILIES = {"gemma": GEMMA, "gemma 4": GEMMA4, "e2b": E2B, "gpt-oss": GPT_OSS}
each_family = pytest.mark.parametrize("fields", FAMILIES.values(), ids=FAMILIES)
UNIFIED = {"model_type": "gemma4_unified_text", "architectures": ["Gemma4UnifiedForCausalLM"]}


def their_model(folder, dtype=torch.float32):
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=dtype, attn_implementation="eager", output_loading_info=True
    )
    assert not any(report.values())
    return model


@torch.no_grad()
def their_logits(folder, dtype=torch.float32):
    return their_model(folder, dtype)(input_ids=torch.tensor([TOKENS])).logits[0].float().numpy()


def write_config(folder, fields):
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(fields))
    return folder


@pytest.mark.parametrize(
    "fields",
    [
        GEMMA | {"final_logit_softcapping": 3.0},
        GEMMA4,
        E2B,
        GEMMA4_DENSE | UNIFIED,
    ],
    ids=["soft cap", "gemma 4", "e2b", "12b"],
)
def test_the_forward_pass_is_exactly_that_of_transformers(fields, tmp_path):
    folder = write_windowed(tmp_path, fields)
    np.testing.assert_allclose(
        exact_logits(folder, TOKENS), their_logits(folder), rtol=0, atol=1e-4
    )


@each_family
def test_the_native_back_end_is_as_close_to_transformers_as_their_bf16(fields, tmp_path):
    folder = write_windowed(tmp_path / "model", fields)
    exact, rounded = their_logits(folder), their_logits(folder, torch.bfloat16)
    backend = load(folder, tmp_path)
    ours = all_logits(backend, TOKENS)
    np.testing.assert_array_equal(all_logits(backend, TOKENS, [33, 1, 1, 29, 7]), ours)
    # In five layers, rounding sends a few tokens to other experts, and chance says how many.
    for measure in [np.median] if fields is GEMMA4 else [np.mean, np.max]:
        assert measure(np.abs(ours - exact)) <= measure(np.abs(rounded - exact))


@each_family
def test_the_torch_back_end_equals_transformers_on_any_slice(fields, tmp_path):
    exact = their_logits(write_windowed(tmp_path, fields))
    for ranks in (1, 2, 4):
        np.testing.assert_allclose(run_slice(tmp_path, ranks, TOKENS)[0], exact, rtol=0, atol=1e-3)
    theirs = their_model(tmp_path)
    scalars = sum(name.endswith("layer_scalar") for name, _ in theirs.named_buffers())
    assert parameter_count(read_config(tmp_path)) == theirs.num_parameters() + scalars


def without(fields, *names):
    return {name: value for name, value in fields.items() if name not in names}


SIZES = {"vocab_size": 100, "hidden_size": 64, "intermediate_size": 96}
SIZES |= {"num_hidden_layers": 13, "num_attention_heads": 8}
GEMMA_4B = {"model_type": "gemma3_text", "hidden_size": 2560, "intermediate_size": 10240}
GEMMA_4B |= {"num_hidden_layers": 34, "sliding_window": 1024, "rope_scaling": GEMMA["rope_scaling"]}


@pytest.mark.parametrize(
    "fields",
    [
        GEMMA,
        GPT_OSS,
        SIZES | {"model_type": "gemma3_text"},
        SIZES | {"model_type": "gpt_oss"},
        without(GPT_OSS, "num_local_experts") | {"num_experts": 3},
        {"model_type": "gemma3", "text_config": GEMMA_4B, "vision_config": TOWER},
        GEMMA4,
        {"model_type": "gemma4", "text_config": {"num_hidden_layers": 13}},
        {"model_type": "gemma4_unified", "text_config": {"num_hidden_layers": 13}},
    ],
    ids=[
        "gemma",
        "gpt-oss",
        "gemma's defaults",
        "gpt-oss's defaults",
        "num_experts",
        "nested",
        "gemma 4",
        "gemma 4's defaults",
        "12b's defaults",
    ],
)
def test_a_config_means_the_same_once_transformers_has_filled_it_in(fields, tmp_path):
    published = write_config(tmp_path / "published", fields)
    theirs = transformers.AutoConfig.from_pretrained(published)
    filled = json.loads(theirs.to_json_string(use_diff=False))
    text = filled.get("text_config", filled)
    assert {"layer_types", "rope_parameters", "head_dim"} <= text.keys()
    for older in ("sliding_window_pattern", "rope_local_base_freq", "rope_theta"):
        text.pop(older, None)
    if "num_local_experts" in text:
        text.pop("num_experts", None)
    assert read_config(write_config(tmp_path / "filled", filled)) == read_config(published)


@pytest.mark.parametrize("original_names", [True, False])
def test_gemma_with_a_tower_is_its_text_model(original_names, tmp_path):
    plain = write_windowed(tmp_path / "plain", GEMMA)
    text = their_model(plain).model
    config = transformers.Gemma3Config(
        text_config=text.config, vision_config=TOWER, mm_tokens_per_image=4
    )
    whole = transformers.Gemma3ForConditionalGeneration(config)
    whole.model.language_model.load_state_dict(text.state_dict())
    whole.save_pretrained(tmp_path / "whole", save_original_format=original_names)
    assert read_config(tmp_path / "whole").bidirectional_media
    logits = [all_logits(load(each, tmp_path), TOKENS) for each in (plain, tmp_path / "whole")]
    np.testing.assert_array_equal(*logits)


def test_gemma_saved_without_its_output_layer_is_the_same_model(tmp_path):
    plain = write_windowed(tmp_path / "plain", GEMMA)
    their_model(plain).model.save_pretrained(tmp_path / "bare")
    logits = [all_logits(load(each, tmp_path), TOKENS) for each in (plain, tmp_path / "bare")]
    np.testing.assert_array_equal(*logits)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        (GEMMA | {"use_bidirectional_attention": True}, "use_bidirectional_attention = True"),
        (GEMMA | {"sliding_window": None}, "no positive sliding_window"),
        (GEMMA | {"sliding_window_pattern": 0}, "sliding_window_pattern"),
        (GEMMA | {"rope_parameters": {"rope_type": "linear", "factor": 8.0}}, "rope_parameters"),
        (GPT_OSS | {"swiglu_limit": 10.0}, "swiglu_limit = 10.0"),
        (GPT_OSS | {"attention_bias": False}, "attention_bias = False"),
        (GPT_OSS | {"num_experts_per_tok": 6}, "num_experts_per_tok"),
    ],
)
def test_a_config_that_would_be_computed_wrongly_is_refused(fields, message, tmp_path):
    with pytest.raises(SetupError, match=message):
        read_config(write_config(tmp_path, fields))


def test_gemma_with_a_soft_cap_in_attention_is_left_to_transformers(tmp_path):
    config = read_config(write_config(tmp_path, GEMMA | {"attn_logit_softcapping": 30.0}))
    assert config.transformers_model.startswith("Gemma3ForCausalLM")


def test_mxfp4_has_the_values_that_transformers_gives(tmp_path):
    def use_every_scale(tensors):
        scales = tensors[f"{EXPERTS}.gate_up_proj_scales"]
        scales.flat = np.arange(scales.size) % 253

    write_windowed(tmp_path, GPT_OSS | MXFP4, edit=use_every_scale)
    saved, ours = safetensors.numpy.load_file(tmp_path / "model.safetensors"), {}
    check_weights(tmp_path)
    checkpoint = open_checkpoint(tmp_path)
    for name, rows in [("gate", 96), ("up", 96), ("down", 64)]:
        weights = [f"{EXPERTS}.{i}.{name}_proj.weight" for i in range(5)]
        assert {checkpoint.layout(each) for each in weights} == {BLOCK_TYPES["MXFP4"].layout}
        ours[name] = np.stack([checkpoint.read(each, 0, rows).T for each in weights])
        part = checkpoint.read_quantized(weights[3], 5, 22).values()
        np.testing.assert_array_equal(part, ours[name][3].T[5:22])

    def theirs(name):
        packed = [torch.tensor(saved[f"{EXPERTS}.{name}_{part}"]) for part in ("blocks", "scales")]
        return convert_moe_packed_tensors(*packed, dtype=torch.float32).numpy()

    np.testing.assert_array_equal(ours["gate"], theirs("gate_up_proj")[..., ::2])
    np.testing.assert_array_equal(ours["up"], theirs("gate_up_proj")[..., 1::2])
    np.testing.assert_array_equal(ours["down"], theirs("down_proj"))


def test_mxfp4_is_the_same_model_on_both_back_ends(tmp_path):
    floats = write_windowed(tmp_path / "floats", GPT_OSS)
    exact, rounded = their_logits(floats), their_logits(floats, torch.bfloat16)
    packed = write_windowed(tmp_path / "packed", GPT_OSS | MXFP4)
    np.testing.assert_allclose(run_slice(packed, 2, TOKENS)[0], exact, rtol=0, atol=1e-3)
    ours = all_logits(load(packed, tmp_path), TOKENS)
    assert np.abs(ours - exact).mean() <= np.abs(rounded - exact).mean()


BLOCKS, SCALES = f"{EXPERTS}.down_proj_blocks", f"{EXPERTS}.down_proj_scales"


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda t: t.pop(SCALES), f"{SCALES} is missing"),
        (lambda t: t.pop(BLOCKS), f"{BLOCKS} is missing"),
        (lambda t: t.update({BLOCKS: t[BLOCKS].reshape(5, 64, -1)}), f"{BLOCKS} has shape"),
        (lambda t: t.update({SCALES: t[SCALES][:4]}), f"{SCALES} has shape"),
        (lambda t: t.update({SCALES: t[SCALES].astype("f4")}), f"{SCALES} is F32"),
        (lambda t: t.update({n: t[n][:4] for n in (BLOCKS, SCALES)}), r"down_proj.*\(5, 64, 96\)"),
        (lambda t: t[SCALES].put(700, 255), f"{SCALES} holds a NaN"),
    ],
)
def test_damaged_mxfp4_is_refused_by_name(edit, message, tmp_path):
    with pytest.raises(SetupError, match=message):
        load(write_windowed(tmp_path, GPT_OSS | MXFP4, edit=edit), tmp_path)


@pytest.mark.parametrize(
    ("fields", "types"),
    [
        (GEMMA | {"query_pre_attn_scalar": 32}, {"": "BF16"}),
        (GEMMA4, {"": "BF16"}),
        (GEMMA4_DENSE, {"": "BF16"}),
        (GPT_OSS, {"bias": "F32", "": "BF16"}),
        (GPT_OSS | MXFP4, {"exps.weight": "MXFP4"}),
    ],
    ids=["gemma", "gemma 4", "dense gemma 4", "gpt-oss", "mxfp4"],
)
def test_a_gguf_gives_the_logits_of_its_safetensors(fields, types, tmp_path):
    original = write_windowed(tmp_path / "original", fields)
    folder = find_folder(str(convert_to_gguf(original, tmp_path / "m.gguf", types=types)))
    assert read_config(folder) == read_config(original)
    logits = [all_logits(load(each, tmp_path / "cache"), TOKENS) for each in (folder, original)]
    np.testing.assert_array_equal(*logits)


def test_what_a_gemma_gguf_leaves_out_is_as_in_llama_cpp(tmp_path):
    def convert(name, fields, *absent):
        original = write_windowed(tmp_path / name, GEMMA | fields)
        path = convert_to_gguf(original, tmp_path / f"{name}.gguf", keys=dict.fromkeys(absent))
        return read_config(find_folder(str(path)))

    absent = "attention.sliding_window_pattern", "rope.freq_base_swa"
    largest = convert("27b", {"num_hidden_layers": 62}, *absent)
    assert largest.options["attention_scale"] == (largest.hidden / largest.heads) ** -0.5
    assert [largest.attention_of(i).window for i in range(7)] == [20, 20, 20, 20, 20, 0, 20]
    assert largest.attention_of(0).rope.theta == 10000
    assert convert("full", {}, "attention.sliding_window").attention_of(0).window == 0

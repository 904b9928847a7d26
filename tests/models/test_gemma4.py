"""The forms that Gemma 4 is published in. test_windowed_families.py checks its arithmetic."""

import json

import numpy as np
import pytest
import safetensors.numpy

from baton.errors import SetupError
from baton.models.config import check_weights, parameter_count, read_config
from baton.models.hub import find_folder
from baton.protocol.page_layout import page_layout
from tests.support.models import all_logits, load
from tests.support.plain_ops import exact_logits
from tests.support.quantized_folders import fp8, gptq, write_quantized
from tests.support.windowed_models import GEMMA4, GEMMA4_DENSE, convert_to_gguf, write_windowed

TOKENS = np.random.default_rng(0).integers(1000, size=50).tolist()
TOWERS = ("vision_tower", "audio_tower", "embed_vision", "embed_audio")


def config_of(folder, fields):
    (folder / "config.json").write_text(json.dumps(fields))
    return read_config(folder)


def nested(text):
    outer = {"architectures": ["Gemma4ForConditionalGeneration"], "model_type": "gemma4"}
    return outer | {"text_config": text | {"architectures": None}, "audio_config": None}


def test_a_folder_as_google_publishes_it_is_its_text_model(tmp_path):
    def publish(tensors):
        for module in ("k_proj", "v_proj", "k_norm"):  # layer 3 shares layer 1's KV
            spare = tensors[f"model.layers.0.self_attn.{module}.weight"].copy()
            tensors[f"model.layers.3.self_attn.{module}.weight"] = spare
        for name in list(tensors):
            tensors[name.replace("model.", "model.language_model.", 1)] = tensors.pop(name)
        tensors |= {f"model.{tower}.weight": np.ones(4, "f4") for tower in TOWERS}

    published = write_windowed(tmp_path / "published", nested(GEMMA4), edit=publish)
    plain = write_windowed(tmp_path / "plain", GEMMA4)
    check_weights(published)
    np.testing.assert_array_equal(*(exact_logits(each, TOKENS) for each in (published, plain)))


def test_values_that_the_config_says_are_the_keys_are_not_ignored(tmp_path):
    write_windowed(tmp_path, GEMMA4_DENSE | {"attention_k_eq_v": False})
    config_of(tmp_path, GEMMA4_DENSE | {"num_global_key_value_heads": None})
    with pytest.raises(SetupError, match=r"does not use: model\.layers\.1\.self_attn\.v_proj"):
        check_weights(tmp_path)


def test_the_smallest_model_has_its_published_size_and_pages_only_for_its_own_kv(tmp_path):
    text = {"hidden_size": 1536, "intermediate_size": 6144, "num_hidden_layers": 35}
    text |= {"num_key_value_heads": 1, "num_kv_shared_layers": 20, "use_double_wide_mlp": True}
    text["layer_types"] = (["sliding_attention"] * 4 + ["full_attention"]) * 7
    config = config_of(tmp_path, nested(text))
    assert round(parameter_count(config), -8) == 4.6e9  # 5.1 billion with its towers
    tables = page_layout(config).tables
    assert sorted(layer for table in tables for layer in table.layers) == list(range(15))
    shapes = {(table.window, table.head_dim, table.rope.turning_pairs) for table in tables}
    assert shapes == {(0, 512, 64), (512, 256, 0)}


def with_full_rope(**fields):
    ropes = GEMMA4["rope_parameters"]
    return {"rope_parameters": ropes | {"full_attention": ropes["full_attention"] | fields}}


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"use_bidirectional_attention": "all"}, "use_bidirectional_attention = 'all'"),
        ({"hidden_activation": "silu"}, "hidden_activation = 'silu'"),
        ({"num_kv_shared_layers": 3}, "no KV to share"),
        ({"num_global_key_value_heads": 3}, "3 KV heads must divide"),
        ({"top_k_experts": 6}, "top_k_experts"),
        ({"num_experts": None}, "enable_moe_block needs"),
        ({"vocab_size_per_layer_input": 500}, "vocab_size_per_layer_input"),
        ({"per_layer_config": {"2": {"head_dim": 64}}}, "the same heads"),
        ({"per_layer_config": {"2": {"sliding_window": 8}}}, "sliding_window"),
        (with_full_rope(rope_type="yarn"), "yarn"),
        (with_full_rope(partial_rotary_factor=0.01), "turns none"),
    ],
)
def test_a_config_that_would_be_computed_wrongly_is_refused(fields, message, tmp_path):
    with pytest.raises(SetupError, match=message):
        config_of(tmp_path, GEMMA4 | fields)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"attention.sliding_window_pattern": None}, "lacks the key gemma4.attention.sliding"),
        ({"attention.sliding_window_pattern": [False, True]}, "the last layer has a window"),
        ({"attention.head_count_kv": [2, 1, 1]}, "for each of 2 layers"),
        ({"rope.dimension_count_swa": 16}, "rope.dimension_count_swa = 16"),
    ],
)
def test_a_gguf_that_would_be_computed_wrongly_is_refused(keys, message, tmp_path):
    original = write_windowed(tmp_path / "original", GEMMA4_DENSE)
    with pytest.raises(SetupError, match=message):
        find_folder(str(convert_to_gguf(original, tmp_path / "m.gguf", keys=keys)))


def separate_experts(tensors):
    """As quantizers do."""
    for name in [name for name in tensors if ".experts." in name]:
        module, _, stack = name.rpartition(".")
        parts = stack.split("_")[:-1]
        for i, expert in enumerate(tensors.pop(name)):
            for part, matrix in zip(parts, np.split(expert, len(parts)), strict=True):
                tensors[f"{module}.{i}.{part}_proj.weight"] = matrix.copy()


@pytest.mark.parametrize("form", [gptq(shuffled=True, symmetric=False), fp8()], ids=["gptq", "fp8"])
def test_a_quantized_folder_computes_with_its_values(form, tmp_path):
    source = write_windowed(tmp_path / "source", GEMMA4, edit=separate_experts)
    folder, linears = tmp_path / "quantized", ("_proj.weight", "gate.weight", "projection.weight")
    values = write_quantized(source, folder, form, only=linears)
    values = {name: np.ascontiguousarray(each, "f4") for name, each in values.items()}
    safetensors.numpy.save_file(values, source / "model.safetensors")
    exact = exact_logits(source, TOKENS)
    np.testing.assert_array_equal(exact_logits(folder, TOKENS), exact)
    assert np.median(np.abs(all_logits(load(folder, tmp_path), TOKENS) - exact)) < 0.05

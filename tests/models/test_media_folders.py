import json

import numpy as np
import pytest
import safetensors.numpy
from transformers import AutoConfig

from baton.errors import SetupError
from baton.models.config import parameter_count, read_config
from baton.models.generation import read_generation_config
from baton.models.hub import find_folder
from baton.models.multimodal import FAMILIES
from baton.models.weights.safetensors import Safetensors
from tests.support.models import TINY, all_logits, load, write_model

LLAVA = {"model_type": "llava", "text_config": TINY}
SIZES = {name: value for name, value in TINY.items() if isinstance(value, int)}
FLAT = SIZES | {
    "model_type": "qwen2_vl",
    "rope_scaling": {"type": "mrope", "mrope_section": [2, 3, 3]},
    "vision_config": {},
}
QWEN3 = {
    "model_type": "qwen3_vl",
    "text_config": SIZES | {"head_dim": 16, "rope_scaling": {"mrope_section": [4, 2, 2]}},
    "vision_config": {"deepstack_visual_indexes": [5]},
}
TOWER = {"vision_tower.patch.weight": np.arange(4096, dtype="f4")}


def config_of(folder, fields):
    (folder / "config.json").write_text(json.dumps(fields))
    return read_config(folder)


def write_llava(folder, tensors=TOWER, **fields):
    file = write_model(folder) / "model.safetensors"
    text = {f"language_model.{n}": t for n, t in safetensors.numpy.load_file(file).items()}
    safetensors.numpy.save_file(text | tensors, file)
    config_of(folder, LLAVA | fields)
    return folder


@pytest.mark.parametrize(
    "fields",
    [
        *({"model_type": kind, "text_config": {"vocab_size": 32064}} for kind in FAMILIES),
        *(
            {"model_type": "llava", "text_config": {"model_type": kind}}
            for kind in ("llama", "mistral", "qwen2", "qwen3")
        ),
        FLAT,
    ],
    ids=lambda fields: fields["model_type"],
)
def test_what_a_config_leaves_out_has_the_default_of_transformers(fields, tmp_path):
    ours, theirs = config_of(tmp_path, fields), AutoConfig.from_pretrained(tmp_path).text_config
    assert (ours.vocab, ours.hidden) == (theirs.vocab_size, theirs.hidden_size)
    assert (ours.intermediate, ours.layers) == (theirs.intermediate_size, theirs.num_hidden_layers)
    assert (ours.heads, ours.kv_heads) == (theirs.num_attention_heads, theirs.num_key_value_heads)
    assert ours.max_positions == theirs.max_position_embeddings
    assert ours.norm_epsilon == theirs.rms_norm_eps
    assert ours.rope.theta == theirs.rope_parameters["rope_theta"]


def test_axes_lie_in_sections_or_take_turns(tmp_path):
    assert config_of(tmp_path, LLAVA).rope.axes == ()
    assert config_of(tmp_path, FLAT).rope.axes == (0, 0, 1, 1, 1, 2, 2, 2)
    assert config_of(tmp_path, QWEN3).rope.axes == (0, 1, 2, 0, 1, 2, 0, 0)


def test_either_level_ties_the_embeddings(tmp_path):
    tie = {"tie_word_embeddings": True}
    assert not config_of(tmp_path, LLAVA).tied
    assert config_of(tmp_path, LLAVA | tie).tied
    assert config_of(tmp_path, LLAVA | {"text_config": TINY | tie}).tied


@pytest.mark.parametrize("outer", [True, False])
def test_a_saved_head_outweighs_a_tie_at_either_level(outer, tmp_path):
    tie = {"tie_word_embeddings": True}
    tied = write_llava(tmp_path / "tied", **tie if outer else {"text_config": TINY | tie})
    folders = tied, write_llava(tmp_path / "untied")
    assert np.array_equal(*(all_logits(load(folder, tmp_path), [1, 2]) for folder in folders))


def test_a_scaling_at_the_top_reaches_the_language_model(tmp_path):
    yarn = {"rope_type": "yarn", "factor": 2.0}
    rope = config_of(tmp_path, QWEN3 | {"rope_scaling": yarn}).rope
    assert (rope.kind, rope.axes) == ("yarn", config_of(tmp_path, QWEN3).rope.axes)


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        (LLAVA | {"text_config": TINY | {"model_type": "gemma2"}}, "gemma2"),
        (LLAVA | {"architectures": ["LlavaNextForConditionalGeneration"]}, "LlavaNext"),
        (LLAVA | {"text_config": TINY | {"hidden_act": "gelu"}}, "hidden_act"),
        (LLAVA | {"text_config": TINY | {"qk_layer_norms": True}}, "qk_layer_norms"),
        (LLAVA | {"text_config": TINY | {"hidden_size": "64"}}, "hidden_size"),
        (LLAVA | {"text_config": TINY | {"rope_scaling": {"type": "mrope"}}}, "mrope"),
        (LLAVA | {"text_config": []}, "text_config"),
        (LLAVA | {"quantization_config": {"quant_method": "hqq"}}, "hqq"),
        (FLAT | {"rope_scaling": {"mrope_section": [2, 3, 4]}}, "mrope_section .* add up to 8"),
        (FLAT | {"rope_scaling": {"mrope_section": [4, 4]}}, "mrope_section"),
        (QWEN3 | {"vision_config": {}}, "deepstack_visual_indexes"),
    ],
)
def test_an_unsupported_config_is_refused_by_name(fields, named, tmp_path):
    with pytest.raises(SetupError, match=named):
        config_of(tmp_path, fields)


@pytest.mark.parametrize(
    ("tensors", "message"),
    [
        ({}, "lacks the tensors of vision_tower"),
        (TOWER | {"image_newline": np.ones(1, "f4")}, "does not use: image_newline"),
        (TOWER | {"language_model.model.extra": np.ones(1, "f4")}, "does not use: model.extra"),
        (TOWER | {"model.language_model.norm.weight": np.ones(64, "f4")}, "under two names"),
    ],
)
def test_wrong_tensors_are_refused_by_name(tensors, message, tmp_path):
    with pytest.raises(SetupError, match=message):
        load(write_llava(tmp_path, tensors), tmp_path)


def test_the_fingerprint_follows_the_tower_and_its_settings(tmp_path):
    def fingerprint(name, *tensors, **fields):
        return load(write_llava(tmp_path / name, *tensors, **fields), tmp_path).fingerprint

    first = fingerprint("first")
    assert fingerprint("copy") == first
    tuned = fingerprint("tuned", {name: v + (v == 700) for name, v in TOWER.items()})
    for other in (tuned, fingerprint("deeper", vision_feature_layer=-1)):
        assert other.weights == first.weights
        assert other.tower != first.tower
    assert load(write_model(tmp_path), tmp_path).fingerprint.tower == ""


def test_the_inner_eos_counts_only_if_there_is_no_other(tmp_path):
    config_of(tmp_path, LLAVA | {"text_config": TINY | {"eos_token_id": 2}})
    assert read_generation_config(tmp_path).defaults().stop_ids == (2,)
    (tmp_path / "generation_config.json").write_text('{"eos_token_id": 7}')
    assert read_generation_config(tmp_path).defaults().stop_ids == (7,)


@pytest.mark.parametrize("name", ["SmolVLM-256M-Instruct", "SmolVLM2-256M-Video-Instruct"])
def test_a_published_smolvlm_is_read(name):
    folder = find_folder(f"HuggingFaceTB/{name}")
    config, saved = read_config(folder), Safetensors(folder)
    assert (config.layers, config.media_width, config.rope.theta) == (30, 576, 100000)
    assert saved.parameters == parameter_count(config)
    assert round((saved.parameters + saved.tower_parameters) / 1e6) == 256
    assert read_generation_config(folder).defaults().stop_ids == (49279,)

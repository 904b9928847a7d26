import json

import numpy as np
import pytest

from baton.errors import SetupError
from baton.models.config import parameter_count, read_config
from baton.models.generation import read_generation_config
from baton.models.hub import find_folder
from baton.models.weights.safetensors import Safetensors
from tests.support.models import TINY, all_logits, family, load, write_model


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"hidden_act": "gelu", "rope_interleaved": True}, "rope_interleaved"),
        (family("Qwen3", "ForSequenceClassification"), "Qwen3ForSequenceClassification"),
        ({"model_type": "qwen2"}, "LlamaForCausalLM .model_type 'qwen2'"),
        (family("Qwen2") | {"mlp_bias": True}, "mlp_bias"),
        ({"is_causal": False}, "is_causal"),
        ({"sliding_window": 64}, "sliding_window"),
        (family("Mistral") | {"sliding_window": 0}, "sliding_window"),
        (family("Qwen2") | {"layer_types": ["sliding_attention"] * 2}, "sliding_window"),
        (family("Qwen3") | {"layer_types": ["linear_attention"] * 2}, "linear_attention"),
        (family("Qwen3") | {"layer_types": ["full_attention"]}, "layer_types"),
        ({"quantization_config": {"quant_method": "gptq"}}, "gptq settings.*bits"),
        ({"quantization_config": {"load_in_4bit": True}}, "bitsandbytes"),
        ({"quantization": {"bits": 4}}, "quantized"),
        ({"rope_scaling": {"rope_type": "spiral", "factor": 2}}, "spiral"),
        ({"rope_scaling": {"rope_type": "default", "mrope_section": [4, 4]}}, "mrope_section"),
        ({"rope_scaling": {"rope_type": "yarn"}}, "'yarn' needs factor"),
        ({"rope_scaling": {"rope_type": "llama3"}}, "factor"),
        ({"rope_scaling": {"factor": 4.0}}, "needs a rope_type"),
        ({"rope_scaling": {"rope_type": "linear", "factor": 2, "attn_factor": 2}}, "attn_factor"),
        ({"rope_theta": 5e5, "rope_parameters": {"rope_theta": 1e5}}, "rope_theta is 500000"),
        ({"rope_traditional": True}, "rope_traditional"),
        ({"logit_scale": 0.5}, "logit_scale"),
        ({"num_key_value_heads": 3}, "num_key_value_heads"),
        ({"hidden_size": "64"}, "hidden_size"),
    ],
)
def test_an_unsupported_config_is_refused_by_name(fields, named, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(TINY | fields))
    with pytest.raises(SetupError, match=named):
        read_config(tmp_path)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda t: t.pop("model.norm.weight"), "lacks the tensor model.norm.weight"),
        (lambda t: t.update(extra=np.zeros(1, "f4")), "does not use: extra"),
        (lambda t: t.update({"model.norm.weight": np.ones(3, "f4")}), r"has shape \(3,\)"),
        (lambda t: t.update({"model.norm.weight": np.ones(64, "i1")}), "model.norm.weight is I8"),
        (lambda t: t["lm_head.weight"].fill(np.nan), "lm_head.weight .* NaN"),
    ],
)
def test_wrong_tensors_are_refused_by_name(edit, message, tmp_path):
    with pytest.raises(SetupError, match=message):
        load(write_model(tmp_path, edit=edit), tmp_path)
    assert not list(tmp_path.glob("*.partial"))


HEAD, EMBEDDING = "lm_head.weight", "model.embed_tokens.weight"


def test_a_saved_head_that_differs_from_a_tied_embedding_is_used(tmp_path):
    def add_head(tensors):
        tensors[HEAD] = tensors[EMBEDDING].copy()
        tensors[HEAD][[700, 900]] = tensors[HEAD][[900, 700]]

    plain = write_model(tmp_path / "plain", tie_word_embeddings=True)
    swapped = write_model(tmp_path / "swapped", tie_word_embeddings=True, edit=add_head)
    expected, found = (all_logits(load(f, tmp_path), [1, 2, 3]) for f in (plain, swapped))
    expected[:, [700, 900]] = expected[:, [900, 700]]
    assert np.array_equal(found, expected)


LEFTOVERS = {
    "model.layers.0.self_attn.rotary_emb.inv_freq": np.ones(8, "f4"),
    "model.layers.0.self_attn.rotary_emb.cos_cached": np.ones((4, 16), "f4"),
    "model.rotary_emb.sin_cached": np.ones((4, 16), "f4"),
    "model.layers.1.mlp.up_proj._extra_state": np.zeros(0, "u1"),
    "v_head.summary.weight": np.ones((1, 64), "f4"),
    "value_head.weight": np.ones((1, 64), "f4"),
}


@pytest.mark.parametrize(
    "edit",
    [
        lambda t: t.update({HEAD: t[EMBEDDING].copy()}),
        lambda t: t.update({HEAD: t.pop(EMBEDDING)}),
        lambda t: t.update(LEFTOVERS),
        lambda t: t.update({f"_orig_mod.{name}": t.pop(name) for name in list(t)}),
    ],
    ids=["both names", "only the head", "leftovers", "compiled"],
)
def test_what_training_tools_save_gives_the_same_model(edit, tmp_path):
    plain = write_model(tmp_path / "plain", tie_word_embeddings=True)
    saved = write_model(tmp_path / "saved", tie_word_embeddings=True, edit=edit)
    assert np.array_equal(*(all_logits(load(f, tmp_path), [1, 2, 3]) for f in (plain, saved)))
    assert len({file.stat().st_size for file in tmp_path.glob("*.weights")}) == 1


def test_the_digest_covers_every_value(tmp_path):
    def nudge(tensors):
        tensors[EMBEDDING][123, 45] += 1

    folders = write_model(tmp_path / "a"), write_model(tmp_path / "b", edit=nudge)
    assert Safetensors(folders[0]).digest != Safetensors(folders[1]).digest


YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768}


def test_a_scaling_that_is_added_keeps_the_saved_base_frequency(tmp_path):
    saved = {"rope_type": "default", "rope_theta": 100000}
    rope = read_config(write_model(tmp_path, rope_parameters=saved, rope_scaling=YARN)).rope
    assert (rope.theta, rope.kind, rope.factor) == (100000, "yarn", 4)


def test_attn_factor_multiplies_the_amplitude_of_yarn(tmp_path):
    scaling = YARN | {"attn_factor": 0.8782488562869419}  # as in DeepSeek-R1-0528-Qwen3-8B
    config = read_config(write_model(tmp_path, rope_scaling=scaling, **family("Qwen3")))
    assert config.rope.amplitude == pytest.approx(1)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: data[: len(data) // 2], "half downloaded"),
        (lambda data: b"", "half downloaded"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1\n", "git-lfs pointer"),
    ],
)
def test_a_file_that_is_not_weights_is_explained(damage, message, tmp_path):
    file = write_model(tmp_path) / "model.safetensors"
    file.write_bytes(damage(file.read_bytes()))
    with pytest.raises(SetupError, match=message):
        load(tmp_path, tmp_path)


def test_a_width_that_the_kernels_cannot_take_is_named(tmp_path):
    with pytest.raises(SetupError, match="head_dim is 8"):
        load(write_model(tmp_path, head_dim=8), tmp_path)


def test_defaults_and_stop_ids_come_from_both_config_files(tmp_path):
    write_model(tmp_path, eos_token_id=3)
    assert read_generation_config(tmp_path).defaults().temperature == 1
    generation = {"eos_token_id": [7, 5], "temperature": 0.6, "top_p": 0.9, "top_k": 20}
    (tmp_path / "generation_config.json").write_text(json.dumps(generation), "utf-8-sig")
    found = read_generation_config(tmp_path).defaults()
    assert (found.stop_ids, found.temperature, found.top_p, found.top_k) == (
        (3, 5, 7),
        0.6,
        0.9,
        20,
    )


def test_a_path_that_is_missing_is_not_looked_for_on_the_hub(tmp_path):
    with pytest.raises(SetupError, match="there is no folder"):
        find_folder(str(tmp_path / "missing"))


def test_penalties_in_the_generation_config_become_defaults(tmp_path):
    file = write_model(tmp_path) / "generation_config.json"
    file.write_text(json.dumps({"min_p": 0.05, "repetition_penalty": 1.1}))
    found = read_generation_config(tmp_path).defaults()
    assert (found.min_p, found.repetition_penalty) == (0.05, 1.1)


def test_yarn_stretches_the_context(tmp_path):
    yarn = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768}
    assert read_config(write_model(tmp_path, rope_scaling=yarn)).max_positions == 131072


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ("adapter_config.json adapter_model.safetensors", "LoRA adapter.*--lora-modules"),
        ("config.json quantize_config.json gptq_model-4bit.safetensors", "GPTQ.*rename"),
        ("config.json hf_quant_config.json model.safetensors", "modelopt"),
        ("params.json consolidated.safetensors", "no config.json"),
        ("config.json pytorch_model-00001-of-00002.bin", "pytorch_model.bin.*save_pretrained"),
        ("config.json tokenizer.json", "no weights"),
        ("config.json model.safetensors tokenizer.model", "tokenizer.model.*AutoTokenizer"),
    ],
)
def test_a_folder_in_another_format_says_what_to_use(files, message, tmp_path):
    for name in files.split():
        (tmp_path / name).touch()
    with pytest.raises(SetupError, match=message):
        find_folder(str(tmp_path))


def without_prefix(*dropped):
    def edit(tensors):
        for name in list(tensors):
            tensors[name.removeprefix("model.")] = tensors.pop(name)
        for name in dropped:
            del tensors[name]

    return edit


@pytest.mark.parametrize("tied", [True, False])
def test_tensors_without_their_prefix_are_the_same_model(tied, tmp_path):
    usual = write_model(tmp_path / "usual", tie_word_embeddings=tied)
    bare = write_model(tmp_path / "bare", tie_word_embeddings=tied, edit=without_prefix())
    logits = [all_logits(load(folder, tmp_path), [1, 2, 3]) for folder in (usual, bare)]
    assert np.array_equal(*logits)


@pytest.mark.parametrize(
    ("fields", "edit"),
    [
        (family("Llama", "Model"), None),
        (family("Mistral", "Model"), without_prefix()),
        (family("Qwen2", "Model"), without_prefix()),
        (family("Qwen3"), without_prefix("lm_head.weight")),
    ],
)
def test_a_model_without_an_output_layer_only_embeds(fields, edit, tmp_path):
    config = load(write_model(tmp_path, edit=edit, **fields), tmp_path).fingerprint.config
    assert not config.generates
    assert parameter_count(config) == Safetensors(tmp_path).parameters


def test_a_chat_model_that_lost_its_output_layer_is_refused(tmp_path):
    with pytest.raises(SetupError, match="lacks the tensor lm_head"):
        load(write_model(tmp_path, edit=lambda t: t.pop("lm_head.weight")), tmp_path)

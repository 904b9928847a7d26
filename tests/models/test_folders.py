import json

import numpy as np
import pytest

from baton.models.config import read_config, read_defaults
from baton.models.folder import find_folder
from baton.protocol.errors import SetupError
from tests.support.models import TINY, load, write_model


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"model_type": "mamba", "architectures": ["MambaForCausalLM"]}, "MambaForCausalLM"),
        ({"hidden_act": "gelu"}, "hidden_act"),
        ({"attention_bias": True}, "attention_bias"),
        ({"quantization_config": {"quant_method": "awq"}}, "awq"),
        ({"rope_scaling": {"rope_type": "yarn"}}, "yarn"),
        ({"rope_scaling": {"rope_type": "llama3"}}, "factor"),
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


def test_a_tied_model_may_repeat_its_embedding_but_not_contradict_it(tmp_path):
    def add_head(scale):
        return lambda t: t.update({"lm_head.weight": scale * t["model.embed_tokens.weight"]})

    assert load(write_model(tmp_path, tie_word_embeddings=True, edit=add_head(1)), tmp_path)
    with pytest.raises(SetupError, match="lm_head"):
        load(write_model(tmp_path, tie_word_embeddings=True, edit=add_head(2)), tmp_path)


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
    assert read_defaults(tmp_path).temperature == 1
    generation = {"eos_token_id": [7, 5], "temperature": 0.6, "top_p": 0.9, "top_k": 20}
    (tmp_path / "generation_config.json").write_text(json.dumps(generation), "utf-8-sig")
    found = read_defaults(tmp_path)
    assert (found.stop_ids, found.temperature, found.top_p, found.top_k) == (
        (3, 5, 7),
        0.6,
        0.9,
        20,
    )


def test_a_path_that_is_missing_is_not_looked_for_on_the_hub(tmp_path):
    with pytest.raises(SetupError, match="there is no folder"):
        find_folder(str(tmp_path / "missing"))

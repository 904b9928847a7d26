import json

import pytest

from baton.models.pooling import read_pooling
from baton.models.pooling_head import read_head
from baton.models.pooling_modules import module_files
from baton.protocol.defaults import Pooling
from tests.support.encoder_models import add_dense
from tests.support.models import write_model, write_pooling

OLD, NEW = "sentence_transformers.models.", "sentence_transformers.base.modules.moved."
USUAL = (OLD + "Transformer", OLD + "Pooling")


def read(folder, pooling, modules=USUAL, **others):
    listed = [{"type": kind, "path": f"{i}_Module"} for i, kind in enumerate(modules)]
    (folder / "1_Module").mkdir(exist_ok=True)
    for name, content in ({"modules": listed, "1_Module/config": pooling} | others).items():
        (folder / f"{name}.json").write_text(json.dumps(content))
    return read_pooling(folder)


def test_without_a_config_it_is_the_last_token_normalised(tmp_path):
    assert read_pooling(tmp_path) == Pooling("last", normalize=True)


@pytest.mark.parametrize(
    ("flag", "name", "mode"),
    [
        ("lasttoken", "lasttoken", "last"),
        ("cls_token", "cls", "first"),
        ("mean_tokens", "mean", "mean"),
        ("weightedmean_tokens", ["weightedmean"], "weighted_mean"),
        ("mean_sqrt_len_tokens", "mean_sqrt_len_tokens", "mean_sqrt_length"),
        ("max_tokens", "max", "max"),
    ],
)
def test_both_formats_name_a_mode(flag, name, mode, tmp_path):
    flags = {"pooling_mode_mean_tokens": False, f"pooling_mode_{flag}": True}
    assert read(tmp_path, flags) == Pooling(mode, normalize=False, declared=True)
    modules = [NEW + kind for kind in ("Transformer", "Pooling", "Normalize")]
    assert read(tmp_path, {"pooling_mode": name}, modules) == Pooling(mode, declared=True)


def test_prompts_and_dimensions_are_read(tmp_path):
    named = {"prompts": {"ask": "Q: ", "b": None}, "default_prompt_name": "ask", "truncate_dim": 8}
    found = read(tmp_path, {"include_prompt": False}, config_sentence_transformers=named)
    assert (found.prompts, found.default_prompt) == ({"ask": "Q: ", "b": ""}, "ask")
    assert (found.include_prompt, found.dimensions, found.refusal) == (False, 8, None)


@pytest.mark.parametrize(
    ("own", "tokenizers", "length"), [(128, 512, 128), (None, 512, 512), (None, 10**30, None)]
)
def test_max_seq_length_is_the_modules_or_else_the_tokenisers(own, tokenizers, length, tmp_path):
    files = {
        "sentence_bert_config": {"max_seq_length": own, "tokenizer_args": {"padding_side": "left"}},
        "tokenizer_config": {"model_max_length": tokenizers},
    }
    expected = Pooling("mean", normalize=False, max_length=length, declared=True)
    assert read(tmp_path, {}, **files) == expected


def test_an_early_folder_names_its_settings_after_the_architecture(tmp_path):
    settings = {"max_seq_length": 75, "do_lower_case": True}
    found = read(tmp_path, {}, sentence_roberta_config=settings)
    assert (found.max_length, found.lower_case) == (75, True)


@pytest.mark.parametrize(
    ("config", "named"),
    [
        ({"activation_function": "own.Tanh"}, "own.Tanh"),
        ({"use_residual": True}, "use_residual"),
        ({"module_input_name": "token_embeddings"}, "token_embeddings"),
        ({"module_output_name": "scores"}, "causal CrossEncoder"),
        ({"bias": False}, "linear.bias"),
        ({"out_features": 9}, "implies"),
    ],
)
def test_a_bad_dense_module_leaves_a_decoder_its_other_uses(config, named, tmp_path):
    folder = add_dense(write_pooling(write_model(tmp_path), "mean"), 8, **config)
    assert named in read_pooling(folder).refusal
    assert read_head(folder) is None


def test_a_dense_module_must_fit_and_be_inside_the_folder(tmp_path):
    folder = add_dense(write_pooling(write_model(tmp_path), "mean"), 8)
    write_model(folder, hidden_size=128)
    assert "takes 64 values, but is given 128" in read_pooling(folder).refusal
    (folder / "2_Dense/model.safetensors").unlink()
    assert "pytorch_model.bin is not read" in read_pooling(folder).refusal
    listed = folder / "modules.json"
    listed.write_text(listed.read_text().replace("2_Dense", "../2_Dense"))
    assert "not a subfolder" in read_pooling(folder).refusal
    assert module_files(folder) == ["pooling/config.json"]


@pytest.mark.parametrize(
    ("pooling", "others", "named"),
    [
        ({}, {"modules": [*USUAL, OLD + "LSTM"]}, "LSTM"),
        ({}, {"modules": ["own.Transformer", OLD + "Pooling"]}, "own.Transformer"),
        ({"pooling_mode": ["mean", "max"]}, {}, "max"),
        ({"pooling_mode_mean_tokens": True, "pooling_mode_cls_token": True}, {}, "cls_token"),
        ({"pooling_mode": "median"}, {}, "median"),
        ([], {}, "1_Module/config.json"),
        ({}, {"config": {"is_causal": False}}, "bidirectional"),
        ({}, {"config": {"auto_map": {"AutoModel": "own.Model"}}}, "auto_map"),
        ({}, {"sentence_bert_config": {"modality_config": {"message": {}}}}, "message"),
        ({}, {"sentence_bert_config": {"tokenizer_args": {"add_eos_token": True}}}, "add_eos"),
        ({}, {"sentence_bert_config": {"processing_kwargs": {"text": {}}}}, "processing_kwargs"),
        ({}, {"sentence_bert_config": {"config_args": {"is_causal": False}}}, "is_causal"),
        ({}, {"sentence_bert_config": {"query_length": 32}}, "query_length"),
        ({}, {"sentence_bert_config": {"max_seq_length": 0}}, "max_seq_length"),
        ({}, {"config_sentence_transformers": {"default_prompt_name": "x"}}, "default_prompt_name"),
    ],
)
def test_what_cannot_be_followed_is_refused_by_name(pooling, others, named, tmp_path):
    refusal = read(tmp_path, pooling, **others).refusal
    assert named in refusal
    assert str(tmp_path) not in refusal  # clients read it

"""PEFT folders as people save them: what is the same adapter, and what is refused."""

import numpy as np
import pytest
from msgspec.structs import replace

from baton.errors import SetupError
from baton.models.config import read_config
from baton.models.hub import find_folder
from baton.models.lora import adapter, adapter_weights, read_adapter
from tests.support.adapters import lora_weights, write_adapter
from tests.support.encoder_models import write_encoder
from tests.support.gguf_models import write_gguf
from tests.support.hybrid_models import QWEN3_5, convert_to_gguf, write_hybrid
from tests.support.models import write_model
from tests.support.plain_ops import exact_logits
from tests.support.windowed_models import GEMMA, write_windowed

QUERY = "base_model.model.model.layers.0.self_attn.q_proj"
TOKENS = list(range(5, 25))


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("model"))


def read(folder, model):
    return read_adapter(str(folder), read_config(model), model)


def renamed(old, new):
    return lambda t: t.update({name.replace(old, new): t.pop(name) for name in list(t)})


def added(module, *parts, value=1.0):
    shapes = {"lora_A.weight": (4, 64), "lora_B.weight": (64, 4)}
    name = f"base_model.model.{module}.{{}}"
    new = {name.format(p): np.full(shapes.get(p, 64), value, "f4") for p in parts or shapes}
    return lambda tensors: tensors.update(new)


@pytest.mark.parametrize(
    "options",
    [
        {"edit": renamed(".weight", ".default.weight")},
        {"edit": renamed("base_model.model.", "_orig_mod.base_model.model.")},
        {"edit": renamed("model.layers", "layers"), "task_type": "FEATURE_EXTRACTION"},
        {"edit": renamed("model.layers", "model.language_model.layers")},
        {"edit": renamed("model.layers", "language_model.model.layers")},
        {"lora_dropout": 0.1, "base_model_name_or_path": "other", "a_later_feature": None},
        {"modules_to_save": [], "use_dora": False, "bias": "none", "init_lora_weights": "gaussian"},
        {"target_modules": ".*_proj", "layers_to_transform": [0, 1], "rank_pattern": {}},
        {"use_rslora": True, "lora_alpha": 4},
    ],
)
def test_the_digest_is_of_what_decides_the_answer(options, model, tmp_path):
    plain = read(write_adapter(tmp_path / "plain", model), model)
    assert read(write_adapter(tmp_path / "other", model, **options), model) == plain


def test_other_matrices_or_scales_have_another_digest(model, tmp_path):
    changes = [{}, {"seed": 1}, {"lora_alpha": 9}, {"alpha_pattern": {"1.mlp.up_proj": 9}}]
    digests = {read(write_adapter(tmp_path, model, **each), model).digest for each in changes}
    assert len(digests) == len(changes)


@pytest.mark.parametrize("dtype", ["f2", "f8"])
def test_other_types_give_the_same_values(dtype, model, tmp_path):
    def convert(tensors):
        tensors.update({name: values.astype(dtype) for name, values in tensors.items()})

    plain = lora_weights(write_adapter(tmp_path, model), model)
    for name, lora in lora_weights(write_adapter(tmp_path, model, edit=convert), model).items():
        assert (lora.a.dtype, lora.b.dtype) == (np.float32, np.float32)
        np.testing.assert_allclose(lora.b, plain[name].b, atol=1e-7)


@pytest.mark.parametrize("family", ["llama", "qwen3_5"])
def test_a_gguf_takes_the_adapter_of_its_original(family, model, tmp_path):
    """The first has its queries and keys permuted, and the second its value heads."""
    if family == "llama":
        write_gguf(tmp_path / "m.gguf")
    else:
        convert_to_gguf(model := write_hybrid(tmp_path / "m", QWEN3_5), tmp_path / "m.gguf")
    folder, gguf = write_adapter(tmp_path / "a", model), find_folder(str(tmp_path / "m.gguf"))
    ours, theirs = (exact_logits(m, TOKENS, adapter=lora_weights(folder, m)) for m in (gguf, model))
    np.testing.assert_allclose(ours, theirs, atol=1e-4)


def test_a_tower_counts_only_if_it_is_used_and_was_trained(tmp_path):
    model = write_windowed(tmp_path / "model", GEMMA)
    tower = "model.vision_tower.encoder.layers.0.self_attn.q_proj"
    plain = read(write_adapter(tmp_path / "plain", model), model)
    untrained = write_adapter(tmp_path / "untrained", model, edit=added(tower, value=0))
    trained = write_adapter(tmp_path / "trained", model, edit=added(tower))
    seeing = replace(read_config(model), media_depth=1)
    assert read(trained, model) == read_adapter(str(untrained), seeing, model) == plain
    with pytest.raises(SetupError, match=r"vision_tower.*LoRA on a tower"):
        read_adapter(str(trained), seeing, model)


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"peft_type": "IA3", "feedforward_modules": ["x"]}, "peft_type = 'IA3'"),
        ({"task_type": "SEQ_CLS"}, "SEQ_CLS"),
        ({"use_dora": True}, "DoRA"),
        ({"remarks": "checked"}, "remarks = 'checked' is a setting that Baton does not know"),
        ({"modules_to_save": ["lm_head"]}, "modules_to_save"),
        ({"bias": "all"}, "bias = 'all'"),
        ({"lora_bias": True}, "lora_bias"),
        ({"alora_invocation_tokens": [1]}, "aLoRA"),
        ({"target_parameters": ["mlp.experts.down_proj"]}, "experts"),
        ({"trainable_token_indices": [1]}, "trainable_token_indices"),
        ({"layer_replication": [[0, 1]]}, "layer_replication"),
        ({"init_lora_weights": "pissa"}, "pissa"),
        ({"a_later_feature": 2}, "a_later_feature"),
        ({"r": 8}, "gives it rank 8"),
        ({"r": 0}, r"\$\.r"),
        ({"lora_alpha": float("nan")}, "lora_alpha"),
        ({"rank": 513, "targets": ["0.self_attn.k_proj"]}, "limit is 512"),
        ({"rank_pattern": {"(": 4}}, "rank_pattern"),
        ({"alpha_pattern": {"(.*)*x": 4}}, "too complex"),
        ({"layers_to_transform": 0}, "layers_to_transform leaves out"),
        ({"edit": added("model.embed_tokens", "lora_embedding_A")}, "embeddings"),
        ({"edit": added("lm_head")}, "output layer"),
        ({"edit": added("model.layers.0.mlp.experts.0.up_proj")}, "an expert"),
        ({"edit": added("model.layers.0.mlp.up_proj", "lora_magnitude_vector")}, "DoRA"),
        ({"edit": added("model.layers.0.mlp.up_proj", "lora_B.bias")}, "bias"),
        ({"edit": added("layers.0.self_attn.q_proj")}, "two names"),
        ({"edit": lambda t: t.pop(f"{QUERY}.lora_B.weight")}, "both a lora_A and a lora_B"),
        ({"edit": lambda t: t[f"{QUERY}.lora_B.weight"].fill(np.inf)}, "infinity"),
        ({"edit": lambda t: t.update({f"{QUERY}.lora_A.weight": np.ones((4, 64), "i1")})}, "I8"),
        ({"edit": lambda t: t.clear()}, "no LoRA matrices"),
    ],
)
def test_what_is_not_plain_lora_is_refused_by_name(options, named, model, tmp_path):
    with pytest.raises(SetupError, match=named):
        read(write_adapter(tmp_path / "a", model, **options), model)


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"hidden_size": 128}, r"has shape \(128, 128\), and not \(64, 64\)"),
        ({"num_hidden_layers": 3}, "layers.2.self_attn.q_proj, which this model lacks"),
        ({"num_hidden_layers": 1}, "include model.layers.1.self_attn.q_proj"),
    ],
)
def test_an_adapter_for_another_model_says_so(fields, named, model, tmp_path):
    other = write_model(tmp_path / "base", **fields)
    with pytest.raises(SetupError, match=f"another model.*{named}.*{other}"):
        read(write_adapter(tmp_path / "a", other, targets=["q_proj"]), model)


def test_only_causal_models_of_our_own_take_adapters(model, tmp_path):
    folder = write_adapter(tmp_path / "a", model)
    with pytest.raises(SetupError, match="bert is bidirectional"):
        read(folder, write_encoder(tmp_path / "bert"))
    with pytest.raises(SetupError, match="computed by transformers"):
        read_adapter(str(folder), replace(read_config(model), architecture=""), model)


def test_bad_files_say_what_is_wrong(model, tmp_path, monkeypatch):
    folder = write_adapter(tmp_path / "a", model)
    tensors, data = folder / adapter.TENSORS, read(folder, model).data

    def refuses(path, named):
        with pytest.raises(SetupError, match=named):
            read(path, model)

    with pytest.raises(SetupError, match="cannot be read"):
        adapter_weights(data[:-1], read_config(model), model)
    refuses(model, "not a PEFT adapter")
    refuses(tensors, "give its folder")
    for missing in ("missing", "x" * 5000, "a\0b"):
        refuses(tmp_path / missing, "there is no folder")
    with monkeypatch.context() as patch:
        patch.setitem(adapter.MAX_BYTES, adapter.TENSORS, 1000)
        refuses(folder, "over the limit")
    tensors.write_bytes(tensors.read_bytes()[:-9])
    refuses(folder, "damaged")
    tensors.rename(folder / "adapter_model.bin")
    refuses(folder, "adapter_model.bin is not read")

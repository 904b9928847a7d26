"""BERT, RoBERTa and ModernBERT, against transformers and in the forms that they are saved in."""

import mmap

import numpy as np
import pytest
import torch
import transformers
from msgspec.structs import replace

from baton.backends.quantize import layout_of, quantize
from baton.errors import SetupError
from baton.models.config import (
    check_weights,
    forward_of,
    parameter_count,
    read_config,
    read_fingerprint,
)
from baton.models.pooling import read_pooling
from baton.models.sizes import estimate_weights, measure_weights
from baton.models.snapshot import Snapshot
from baton.protocol.workers import Placement
from baton.worker.load import load_native
from tests.models.pooled import cosine, pooled
from tests.support.encoder_models import FAMILIES, MAX_TOKENS, add_dense, write_encoder
from tests.support.plain_ops import CheckpointOps, exact_logits

TOKENS = np.random.default_rng(0).integers(4, 1000, size=50).tolist()
ROPES = {
    "full_attention": {"rope_type": "default", "rope_theta": 900.0},
    "sliding_attention": {"rope_type": "default", "rope_theta": 50.0},
}


def fingerprint(folder, quantization="none"):
    return read_fingerprint(folder, read_config(folder), quantization)


def native(folder, cache_dir, quantization="none"):
    pages = memoryview(mmap.mmap(-1, 4096))
    return load_native(folder, fingerprint(folder, quantization), pages, Placement(1), cache_dir)


@pytest.mark.parametrize(
    ("family", "fields"),
    [
        ("bert", {}),
        ("bert", {"hidden_act": "gelu_new", "layer_norm_eps": 0.1}),
        ("roberta", {"pad_token_id": 3, "hidden_act": "silu"}),
        ("xlm-roberta", {}),
        ("modernbert", {}),
        ("modernbert", {"global_rope_theta": 900.0, "local_rope_theta": 50.0, "norm_bias": True}),
        ("modernbert", {"rope_parameters": ROPES, "attention_bias": True, "local_attention": 7}),
        ("modernbert", {"layer_types": ["sliding_attention"] * 2 + ["full_attention"]}),
    ],
    ids=str,
)
def test_hidden_states_are_those_of_transformers(family, fields, tmp_path):
    folder = write_encoder(tmp_path, family, **fields)
    check_weights(folder)
    tokens = [*TOKENS[:9], 1, 3, *TOKENS[9:]]  # with padding, which takes no position in RoBERTa
    with torch.no_grad():
        theirs = transformers.AutoModel.from_pretrained(folder)(torch.tensor([tokens]))[0][0]
    np.testing.assert_allclose(exact_logits(folder, tokens), theirs, atol=1e-4)


@pytest.mark.parametrize(
    ("family", "fields"),
    [
        *((family, {}) for family in FAMILIES),
        ("modernbert", {"classifier_pooling": "mean", "classifier_bias": True, "norm_bias": True}),
        ("modernbert", {"classifier_activation": "gelu_new"}),
    ],
    ids=str,
)
def test_a_classifier_gives_the_logits_of_transformers(family, fields, tmp_path):
    folder = write_encoder(tmp_path, family, labels=3, **fields)
    check_weights(folder)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(folder)
    segments = {"token_type_ids": torch.tensor([[0] * 20 + [1] * 30])} if family == "bert" else {}
    with torch.no_grad():
        theirs = model(torch.tensor([TOKENS]), **segments).logits[0]
    np.testing.assert_allclose(pooled(folder, TOKENS, second_segment=20), theirs, atol=1e-4)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(
    ("kind", "dtype"), [("", torch.float32), ("ForMaskedLM", torch.float16)], ids=["base", "masked"]
)
def test_folders_as_transformers_saves_them(family, kind, dtype, tmp_path, cache_dir):
    source, saved = write_encoder(tmp_path / "source", family), tmp_path / "saved"
    model = getattr(transformers, f"AutoModel{kind}").from_pretrained(source, dtype=dtype)
    model.save_pretrained(saved, max_shard_size="200KB")
    assert read_config(saved) == read_config(source)
    ours = pooled(saved, TOKENS, backend=native(saved, cache_dir))
    assert cosine(ours, pooled(source, TOKENS)) > 0.9999


def test_the_names_and_buffers_of_old_checkpoints_change_nothing(tmp_path):
    def age(tensors):
        for name in list(tensors):
            old = name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta")
            tensors[f"bert.{old}"] = tensors.pop(name)
        tensors["bert.embeddings.position_ids"] = np.arange(MAX_TOKENS)[None]
        for unused in ("bert.pooler.dense.bias", "cls.seq_relationship.bias"):
            tensors[unused] = np.ones(2, np.float32)

    old = write_encoder(tmp_path / "old", edit=age, architectures=["BertForPreTraining"])
    check_weights(old)
    assert fingerprint(old) == fingerprint(write_encoder(tmp_path / "clean"))


class RoundedOps(CheckpointOps):
    """Computes exactly, with the weights that `--quantization` leaves."""

    def __init__(self, folder, quantization):
        super().__init__(folder, TOKENS)
        self.quantization = quantization

    def read(self, weight):
        values = super().read(weight)
        layout = values.ndim > 1 and layout_of(self.checkpoint, weight, self.quantization)
        return quantize(values, layout).values() if layout else values


@pytest.mark.parametrize("family", FAMILIES)
def test_sizes_and_quantization(family, tmp_path, cache_dir):
    folder = write_encoder(tmp_path, family)
    config, model = read_config(folder), transformers.AutoModel.from_pretrained(folder)
    sizes = {name: p for name, p in model.named_parameters() if "pooler" not in name}
    assert (config.cache, config.generates, config.max_positions) == ((), False, MAX_TOKENS)
    assert parameter_count(config) == sum(p.numel() for p in sizes.values())
    matrices = [p for name, p in sizes.items() if p.dim() == 2 and "embeddings" not in name]
    assert config.layer_parameters == sum(p.numel() for p in matrices)
    for quantization in ("int8", "int4"):
        measured = measure_weights(folder, config, quantization)
        assert measured.is_quantized
        assert measured == estimate_weights(folder, config, quantization)
        ours = pooled(folder, TOKENS, backend=native(folder, cache_dir, quantization))
        rounded = forward_of(config)(RoundedOps(folder, quantization)).mean(0)
        assert cosine(ours, rounded) > 0.999


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"edit": lambda t: t.pop("embeddings.LayerNorm.bias")}, "lacks.*embeddings.LayerNorm"),
        ({"edit": lambda t: t.update({"classifier.bias": np.ones(2, "f4")})}, "not use: classif"),
        ({"labels": 2, "edit": lambda t: t.pop("bert.pooler.dense.bias")}, "lacks.*pooler.dense"),
        (
            {"labels": 2, "edit": lambda t: t.update({"classifier.bias": np.ones(3, "f4")})},
            "classifier.bias has shape",
        ),
        ({"architectures": ["BertForTokenClassification"]}, "BertForTokenClassification"),
        ({"position_embedding_type": "alibi"}, "position_embedding_type"),
        ({"is_decoder": True}, "is_decoder"),
        ({"hidden_act": "relu"}, "hidden_act = 'relu'"),
        ({"num_attention_heads": 5}, "num_attention_heads"),
        ({"auto_map": {"AutoModel": "own.Model"}}, "auto_map"),
        ({"quantization_config": {"quant_method": "awq"}}, "awq"),
        ({"pooling": "median"}, "median"),
        ({"family": "roberta", "pad_token_id": 999}, "pad_token_id"),
        ({"family": "modernbert", "mlp_bias": True}, "mlp_bias"),
        ({"family": "modernbert", "layer_types": ["full_attention"]}, "layer_types"),
        ({"family": "modernbert", "rope_scaling": {"type": "linear", "factor": 2}}, "rope_scaling"),
        (
            {"family": "modernbert", "rope_parameters": ROPES}
            | {"rope_scaling": {"rope_type": "linear", "factor": 2}},
            "rope_type 'linear'",
        ),
    ],
)
def test_what_would_be_wrong_is_refused_by_name(options, named, tmp_path):
    def start():
        check_weights(write_encoder(tmp_path, **options))
        fingerprint(tmp_path)

    with pytest.raises(SetupError, match=named):
        start()


IDENTITY = "torch.nn.modules.linear.Identity"


@pytest.mark.parametrize(
    ("labels", "fields", "activation"),
    [
        (1, {}, "sigmoid"),
        (3, {}, "softmax"),
        (3, {"problem_type": "multi_label_classification"}, "sigmoid"),
        (1, {"problem_type": "regression"}, "identity"),
        (1, {"sbert_ce_default_activation_function": IDENTITY}, "identity"),
        (1, {"sentence_transformers": {"activation_fn": IDENTITY, "version": "4"}}, "identity"),
    ],
)
def test_a_classifier_names_its_labels_and_activation(labels, fields, activation, tmp_path):
    pooling = read_pooling(write_encoder(tmp_path, labels=labels, **fields))
    assert (pooling.task, pooling.width, pooling.activation) == ("classify", labels, activation)
    assert pooling.labels == tuple(f"class {i}" for i in range(labels))
    assert (pooling.normalize, pooling.max_length) == (False, MAX_TOKENS)


def test_workers_with_different_heads_do_not_match(tmp_path):
    def nudge(tensors):
        tensors["classifier.bias"] += 1

    ours = fingerprint(write_encoder(tmp_path / "a", labels=1))
    theirs = fingerprint(write_encoder(tmp_path / "b", labels=1, edit=nudge))
    assert "its head's weights" in ours.mismatch(theirs)
    assert ours.mismatch(replace(theirs, checkpoint="", head="")) is None  # it has no weights
    dense = [add_dense(write_encoder(tmp_path / f"{n}", pooling="cls"), 8, seed=n) for n in (0, 1)]
    assert fingerprint(dense[0]).digest() != fingerprint(dense[1]).digest()


@pytest.mark.parametrize("options", [{"labels": 2}, {"dense": [8]}], ids=str)
def test_a_snapshot_keeps_the_head_when_the_folder_is_overwritten(options, tmp_path):
    folder = write_encoder(tmp_path / "model", **options)
    other, expected = write_encoder(tmp_path / "other", seed=1, **options), fingerprint(folder)
    snapshot = Snapshot(tmp_path / "cache")
    snapshot.fill(folder, weights=True)
    for file in folder.rglob("*.safetensors"):
        file.write_bytes((other / file.relative_to(folder)).read_bytes())
    assert fingerprint(snapshot.folder) == expected != fingerprint(folder)

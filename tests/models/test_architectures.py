"""Adding an architecture, and what an architecture says about its weights and its cache."""

import json

import msgspec
import numpy as np
import pytest
from msgspec.structs import replace

from baton.engine.costs import guess_costs
from baton.errors import SetupError
from baton.models.arch import ARCHITECTURES
from baton.models.config import parameter_count, read_config
from baton.models.weights.safetensors import Safetensors
from baton.protocol.model import AttentionLayers, Fingerprint
from baton.protocol.page_layout import page_layout
from tests.models.slices import run_slice
from tests.support.models import TINY, all_logits, family, load, random_tensors, write_model

LOOPED = {"model_type": "looped_llama", "architectures": ["LoopedLlamaForCausalLM"]}
TOKENS = np.random.default_rng(0).integers(1000, size=70).tolist()


@pytest.fixture(autouse=True)
def registered(monkeypatch):
    monkeypatch.setitem(ARCHITECTURES, "looped_llama", "tests.models.looped_llama:LoopedLlama")


def write_looped(folder, num_loops):
    write_model(folder)
    (folder / "config.json").write_text(json.dumps(TINY | LOOPED | {"num_loops": num_loops}))
    return folder


@pytest.fixture
def unrolled(tmp_path):
    """A plain Llama of four layers, whose last two repeat its first two."""
    saved = random_tensors(read_config(write_model(tmp_path / "plain")))
    repeated = {
        name.replace("layers.0", "layers.2").replace("layers.1", "layers.3"): tensor
        for name, tensor in saved.items()
    }
    return write_model(
        tmp_path / "unrolled", num_hidden_layers=4, edit=lambda t: t.update(saved | repeated)
    )


@pytest.mark.parametrize("backend", ["native", "torch", "two torch ranks"])
def test_a_new_architecture_runs_on_each_back_end(backend, unrolled, tmp_path):
    def logits(folder):
        if backend == "native":
            return all_logits(load(folder, tmp_path), TOKENS)
        return run_slice(folder, 1 if backend == "torch" else 2, TOKENS)[0].numpy()

    once, twice = (logits(write_looped(tmp_path / str(n), n)) for n in (1, 2))
    np.testing.assert_allclose(twice, logits(unrolled), rtol=0, atol=1e-5)
    assert np.abs(twice - once).mean() > 0.1


def test_sizes_and_costs_come_from_the_forward_pass(unrolled, tmp_path):
    looped = read_config(folder := write_looped(tmp_path / "looped", 2))
    assert parameter_count(looped) == Safetensors(folder).parameters
    assert page_layout(looped).page_bytes == page_layout(read_config(unrolled)).page_bytes
    assert guess_costs(looped, 1) == guess_costs(read_config(unrolled), 1)


def test_an_architectures_own_field_is_checked_and_reaches_the_handshake(tmp_path):
    with pytest.raises(SetupError, match="num_loops"):
        read_config(write_looped(tmp_path, 0))
    ours = Fingerprint("", read_config(write_looped(tmp_path, 2)))
    sent = msgspec.msgpack.decode(msgspec.msgpack.encode(ours), type=Fingerprint)
    assert sent.mismatch(ours) is None
    other = replace(ours.config, options=ours.config.options | {"num_loops": 4})
    assert "'num_loops': 4" in Fingerprint("", other).mismatch(ours)


@pytest.mark.parametrize(
    ("name", "fields", "ranks"),
    [
        ("Qwen3", {"attention_bias": True, "head_dim": 16}, 2),
        ("Qwen2", {"tie_word_embeddings": True, "vocab_size": 1001}, 4),  # over 2 KV heads
    ],
)
def test_a_slice_splits_each_weight_as_the_architecture_says(name, fields, ranks, tmp_path):
    write_model(tmp_path, **family(name), **fields)
    whole, split = (run_slice(tmp_path, count, TOKENS)[0] for count in (1, ranks))
    np.testing.assert_allclose(split, whole, rtol=0, atol=1e-4)


def test_layers_are_grouped_by_their_window_and_each_group_has_its_own_pages(tmp_path):
    kinds = ["sliding_attention", "full_attention", "sliding_attention"]
    fields = family("Mistral") | {"num_hidden_layers": 3, "sliding_window": 40}
    mixed = read_config(write_model(tmp_path, layer_types=kinds, **fields))
    plain = read_config(write_model(tmp_path, num_hidden_layers=3))
    assert mixed.cache == (AttentionLayers((1,)), AttentionLayers((0, 2), 40))
    assert plain.cache == (AttentionLayers((0, 1, 2)),)
    layer_bytes = 2 * 2 * 32 * 16 * 2
    assert page_layout(plain).page_bytes == 3 * layer_bytes
    assert page_layout(mixed).page_bytes == layer_bytes
    assert [table.layers for table in page_layout(mixed).tables] == [(1,), (0,), (2,)]

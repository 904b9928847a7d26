import json

import numpy as np
import pytest
import torch
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoTokenizer,
    LlamaConfig,
    LlamaForCausalLM,
)
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from baton.backends.ops import trace_weights
from baton.models.checkpoint import open_checkpoint
from baton.models.config import forward_of, parameter_count, read_config
from baton.models.rotary import frequencies
from tests.models.slices import run_slice
from tests.support.models import EXPERTS, MULTIPLIERS, TINY, all_logits, family, load, write_model
from tests.support.plain_ops import PlainOps
from tests.support.tools import PROSE

LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}
WINDOWS = {"use_sliding_window": True, "sliding_window": 40}


def their_logits(folder, tokens, dtype):
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype, use_kernels=False)
    with torch.no_grad():
        return model(torch.tensor([tokens])).logits[0].float().numpy()


def assert_as_close_as_their_bf16(ours, exact, rounded):
    assert np.abs(ours - exact).mean() <= np.abs(rounded - exact).mean()
    assert np.abs(ours - exact).max() <= np.abs(rounded - exact).max()


def compare(folder, cache_dir, length=150):
    tokens = np.random.default_rng(0).integers(1000, size=length).tolist()
    theirs = [their_logits(folder, tokens, dtype) for dtype in (torch.float32, torch.bfloat16)]
    return all_logits(load(folder, cache_dir), tokens), *theirs


@pytest.fixture(scope="module")
def real(smol):
    tokens = AutoTokenizer.from_pretrained(smol).encode(PROSE)
    return tokens, *(their_logits(smol, tokens, t) for t in (torch.float32, torch.bfloat16))


def test_logits_on_real_text(isa, real, smol, cache_dir):
    tokens, exact, rounded = real
    assert_as_close_as_their_bf16(all_logits(load(smol, cache_dir), tokens), exact, rounded)


def test_int8_keeps_the_perplexity_of_real_text(real, smol, cache_dir):
    tokens, exact, _ = real
    ours = all_logits(load(smol, cache_dir, quantization="int8"), tokens)
    losses = [
        torch.nn.functional.cross_entropy(torch.tensor(logits[:-1]), torch.tensor(tokens[1:]))
        for logits in (ours, exact)
    ]
    assert abs(torch.exp(losses[0] - losses[1]) - 1) < 0.02


@pytest.mark.parametrize(
    "fields",
    [
        {"rope_theta": 500.0},
        {"rope_parameters": {"rope_type": "default", "rope_theta": 300.0}},
        {"rope_scaling": {"type": "linear", "factor": 4.0}},
        {"rope_scaling": LLAMA3 | {"original_max_position_embeddings": 64}},
        {"head_dim": 32, "tie_word_embeddings": True},
        {"num_key_value_heads": None, "rms_norm_eps": 0.01},
    ],
    ids=str,
)
def test_config_fields_mean_what_they_mean_to_transformers(fields, tmp_path):
    assert_as_close_as_their_bf16(*compare(write_model(tmp_path, **fields), tmp_path))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_sharded_folders_as_transformers_saves_them(dtype, tmp_path):
    torch.manual_seed(0)
    config = LlamaConfig.from_pretrained(write_model(tmp_path / "source"), initializer_range=0.1)
    LlamaForCausalLM(config).to(dtype).save_pretrained(tmp_path / "saved", max_shard_size="100KB")
    (tmp_path / "saved" / "consolidated.safetensors").write_text("not in the index")
    assert_as_close_as_their_bf16(*compare(tmp_path / "saved", tmp_path))


@pytest.mark.parametrize(
    ("name", "fields"),
    [
        ("Llama", {"attention_bias": True}),
        ("Mistral", {"sliding_window": None, "head_dim": 32}),
        ("Mistral", {"sliding_window": 2}),
        ("Mistral", {"sliding_window": 40}),
        ("Mistral", {"sliding_window": 270}),
        (
            "Mistral",
            WINDOWS | {"head_dim": 16, "layer_types": ["full_attention", "sliding_attention"]},
        ),
        ("Qwen2", {"sliding_window": 40, "max_window_layers": 0, "tie_word_embeddings": True}),
        ("Qwen2", WINDOWS | {"max_window_layers": 1}),
        ("Qwen2", {"rope_scaling": YARN}),
        ("Qwen3", {}),
        ("Qwen3", {"attention_bias": True, "head_dim": 32, "rope_parameters": YARN}),
        ("Qwen3", WINDOWS | {"layer_types": ["sliding_attention", "full_attention"]}),
    ],
    ids=str,
)
def test_each_family_is_the_model_that_transformers_builds(name, fields, tmp_path):
    folder = write_model(tmp_path, **family(name), **fields)
    assert_as_close_as_their_bf16(*compare(folder, tmp_path, length=600))


GRANITE_4 = MULTIPLIERS | {
    "num_local_experts": 0,
    "position_embedding_type": "rope",
    "layer_types": ["attention"] * 2,
    "shared_intermediate_size": 80,
}
QWEN3_MOE = {"num_experts": 6, "num_experts_per_tok": 3, "moe_intermediate_size": 48}
SAVED_BY_TRANSFORMERS = {
    "granite": ("Granite", MULTIPLIERS | {"attention_bias": True}),
    "granite moe": ("GraniteMoe", MULTIPLIERS | EXPERTS | {"tie_word_embeddings": True}),
    "granite 4": ("GraniteMoeHybrid", GRANITE_4),
    "mixtral": ("Mixtral", EXPERTS | {"sliding_window": 40}),
    "qwen3 moe": ("Qwen3Moe", QWEN3_MOE | WINDOWS),
    "qwen3 moe renormalised": ("Qwen3Moe", QWEN3_MOE | {"norm_topk_prob": True, "head_dim": 32}),
}
TOKENS = np.random.default_rng(0).integers(1000, size=150).tolist()


@pytest.fixture(scope="module", params=SAVED_BY_TRANSFORMERS)
def saved(request, tmp_path_factory):
    """One model, with its makers' tensors and with those that transformers 5 holds in memory."""
    name, fields = SAVED_BY_TRANSFORMERS[request.param]
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**TINY | family(name) | fields))
    for weight in model.parameters():
        weight.data = weight.data.normal_(weight.ndim == 1, 0.15).bfloat16().float()
    folders = [tmp_path_factory.mktemp(form) for form in ("published", "held")]
    model.save_pretrained(folders[0])
    model.save_pretrained(folders[1], save_original_format=False)
    return folders, their_logits(folders[0], TOKENS, torch.float32)


class ExactOps(PlainOps):
    round = staticmethod(np.asarray)


def test_either_form_of_a_family_is_exactly_the_model_of_transformers(saved):
    folders, exact = saved
    for folder in folders:
        config, checkpoint = read_config(folder), open_checkpoint(folder)
        shapes = {weight.name: weight.shape for weight in trace_weights(forward_of(config))}
        checkpoint.require(shapes)
        tensors = {name: checkpoint.read(name, 0, shape[0]) for name, shape in shapes.items()}
        ours = forward_of(config)(ExactOps(config, TOKENS, tensors))
        np.testing.assert_allclose(ours, exact, rtol=0, atol=1e-4)


@pytest.mark.parametrize("backend", ["native", "two torch ranks"])
def test_a_back_end_is_as_close_as_their_bf16(saved, backend, tmp_path):
    """Rounding sends a few tokens to other experts, so the largest error is a matter of chance."""
    (folder, _), exact = saved
    if backend == "native":
        ours = all_logits(load(folder, tmp_path), TOKENS)
    else:
        ours = run_slice(folder, 2, TOKENS)[0].numpy()
    rounded = their_logits(folder, TOKENS, torch.bfloat16)
    ours, theirs = (np.quantile(np.abs(each - exact), [0.5, 0.9]) for each in (ours, rounded))
    assert (ours <= theirs).all()


def both_configs(folder, fields):
    (folder / "config.json").write_text(json.dumps(fields))
    return read_config(folder), AutoConfig.from_pretrained(folder)


@pytest.mark.parametrize(
    "name", ["Llama", "Mistral", "Qwen2", "Qwen3", "Qwen3Moe", "Mixtral", "Granite", "GraniteMoe"]
)
def test_absent_fields_have_the_defaults_of_their_family(name, tmp_path):
    sizes = {field: value for field, value in TINY.items() if field.endswith("_size")}
    fields = {"num_hidden_layers": 30, "num_attention_heads": 64, "use_sliding_window": True}
    ours, theirs = both_configs(tmp_path, sizes | fields | family(name) | {"hidden_size": 128})
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(theirs)
    assert parameter_count(ours) == model.num_parameters()
    assert ours.max_positions == theirs.max_position_embeddings
    assert ours.norm_epsilon == theirs.rms_norm_eps
    assert ours.rope.theta == theirs.rope_parameters["rope_theta"]
    window = getattr(theirs, "sliding_window", None)
    windows = [getattr(layer.self_attn, "sliding_window", window) for layer in model.model.layers]
    assert [ours.attention_of(layer).window for layer in range(30)] == [
        window or 0 for window in windows
    ]


@pytest.mark.parametrize(
    "rope",
    [
        LLAMA3,
        YARN,
        YARN | {"original_max_position_embeddings": 32768, "rope_theta": 1e6},
        YARN | {"beta_fast": 8.0, "beta_slow": 2.0, "truncate": False},
        YARN | {"mscale": 0.7, "mscale_all_dim": 1.2},
        {"type": "yarn", "factor": 2.0, "attention_factor": 1.5},
    ],
    ids=str,
)
def test_scaled_frequencies_are_those_of_transformers(rope, tmp_path):
    ours, theirs = both_configs(tmp_path, TINY | {"head_dim": 128, "rope_scaling": rope})
    expected, amplitude = ROPE_INIT_FUNCTIONS[ours.rope.kind](theirs)
    np.testing.assert_allclose(frequencies(ours.rope, 128), expected, rtol=1e-5)
    assert ours.rope.amplitude == pytest.approx(amplitude)

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig, LlamaForCausalLM

from tests.support.models import all_logits, load, write_model
from tests.support.tools import PROSE

LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}


def their_logits(folder, tokens, dtype):
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype, use_kernels=False)
    with torch.no_grad():
        return model(torch.tensor([tokens])).logits[0].float().numpy()


def assert_as_close_as_their_bf16(ours, exact, rounded):
    assert np.abs(ours - exact).mean() <= np.abs(rounded - exact).mean()
    assert np.abs(ours - exact).max() <= np.abs(rounded - exact).max()


def compare(folder, cache_dir):
    tokens = np.random.default_rng(0).integers(1000, size=150).tolist()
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

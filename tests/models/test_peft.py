"""Adapters that PEFT makes and saves give the logits that PEFT gives."""

import numpy as np
import peft
import pytest
import torch
from transformers import AutoModelForCausalLM

from baton.backends.batch import Chunk
from tests.models.test_against_transformers import assert_as_close_as_their_bf16
from tests.models.test_experts import GRANITE_4, QWEN3_MOE, fuse_mlps
from tests.support.adapters import lora_weights, write_adapter
from tests.support.hybrid_models import QWEN3_5, QWEN3_NEXT, write_hybrid
from tests.support.media_models import model_class, write_media_model
from tests.support.models import chunk_pages, load, write_model
from tests.support.plain_ops import exact_logits
from tests.support.quantized_folders import awq, gptq, write_quantized
from tests.support.steps import step_logits
from tests.support.windowed_models import GEMMA4, GPT_OSS, write_windowed

TOKENS = np.random.default_rng(0).integers(300, size=40).tolist()
ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]


def logits_of(model, tokens=TOKENS):
    with torch.no_grad():
        return model(input_ids=torch.tensor([tokens])).logits[0].float().numpy()


def native_logits(backend, weights, tokens=TOKENS):
    config = backend.fingerprint.config
    backend.load_adapter(0, weights)
    chunk = Chunk(tokens, 0, chunk_pages(config, 0, len(tokens)), adapter=0)
    return step_logits(backend, [chunk], [len(tokens)])[:, : config.vocab].copy()


def adapt(folder, kind=AutoModelForCausalLM, **settings):
    torch.manual_seed(0)
    model = kind.from_pretrained(folder, dtype=torch.float32, use_kernels=False)
    return peft.get_peft_model(model, peft.LoraConfig(**{"r": 4, "lora_alpha": 2} | settings))


def assert_same_logits(model, folder, saved):
    model.save_pretrained(saved)
    ours = exact_logits(folder, TOKENS, adapter=lora_weights(saved, folder))
    np.testing.assert_allclose(ours, logits_of(model.eval()), atol=2e-3)
    assert np.abs(ours - exact_logits(folder, TOKENS)).max() > 0.1


@pytest.mark.parametrize(
    "settings",
    [
        {"use_rslora": True, "layers_to_transform": [1], "target_modules": ATTENTION},
        {"target_modules": r".*\.(gate|down)_proj", "exclude_modules": ["0.mlp.gate_proj"]},
        {
            "target_modules": "all-linear",
            "rank_pattern": {"k_proj": 2, r"^model\.layers\.1\..*": 7, "proj": 3},
            "alpha_pattern": {"layers.0.mlp.up_proj": 5, "(up|o)_proj": 0.5},
        },
    ],
    ids=["layers", "regex", "patterns"],
)
def test_settings_mean_what_they_mean_to_peft(settings, tmp_path):
    folder = write_model(tmp_path / "model")
    assert_same_logits(adapt(folder, init_lora_weights=False, **settings), folder, tmp_path / "a")


SHARED = ["shared_expert.gate_proj", "shared_expert.down_proj", "shared_expert_gate"]


@pytest.mark.parametrize(
    ("write", "targets"),
    [
        pytest.param(lambda f: write_model(f, **QWEN3_MOE), ATTENTION, id="qwen3_moe"),
        pytest.param(
            lambda f: write_model(f, edit=fuse_mlps, **GRANITE_4), "all-linear", id="granite"
        ),
        pytest.param(lambda f: write_hybrid(f, QWEN3_5), "all-linear", id="qwen3_5"),
        pytest.param(
            lambda f: write_hybrid(f, QWEN3_NEXT),
            [*ATTENTION, *SHARED, "in_proj_qkvz", "in_proj_ba", "out_proj"],
            id="qwen3_next",
        ),
        pytest.param(lambda f: write_windowed(f, GEMMA4), "all-linear", id="gemma4"),
        pytest.param(lambda f: write_windowed(f, GPT_OSS), "all-linear", id="gpt_oss"),
    ],
)
def test_every_family_finds_its_matrices(write, targets, tmp_path):
    folder = write(tmp_path / "model")
    model = adapt(folder, init_lora_weights=False, target_modules=targets)
    assert_same_logits(model, folder, tmp_path / "a")


@pytest.mark.parametrize("name", ["gemma3", "llava"])
def test_a_language_model_inside_a_multimodal_one(name, tmp_path):
    folder = write_media_model(tmp_path / "model", name)
    model = adapt(folder, model_class(name), target_modules=ATTENTION)  # these match the tower too
    for module, values in model.named_parameters():
        if "lora_B" in module and "language_model" in module:
            torch.nn.init.normal_(values, std=0.3)
    assert_same_logits(model, folder, tmp_path / "a")


@pytest.mark.parametrize("form", [awq(), gptq(shuffled=True)], ids=["awq", "act-order gptq"])
def test_a_quantized_model_takes_the_adapter_of_its_original(form, tmp_path, cache_dir):
    original = write_model(tmp_path / "original", intermediate_size=128)
    write_quantized(original, folder := tmp_path / "quantized", form)
    weights = lora_weights(write_adapter(tmp_path / "a", original), folder)
    exact = exact_logits(folder, TOKENS, adapter=weights)
    error = np.abs(native_logits(load(folder, cache_dir), weights) - exact).mean()
    assert error < 0.05 * np.abs(exact - exact_logits(folder, TOKENS)).mean()


def test_a_trained_adapter_is_as_close_to_peft_as_its_bf16_is(tmp_path, cache_dir):
    folder, text = write_model(tmp_path / "model"), torch.tensor([TOKENS])
    model = adapt(folder, r=16, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM")
    optimizer, losses = torch.optim.Adam(model.parameters(), 3e-3), []
    for _ in range(15):
        (loss := model(input_ids=text, labels=text).loss).backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    assert losses[-1] < losses[0] / 2
    model.eval().save_pretrained(saved := tmp_path / "a")
    base = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16, use_kernels=False)
    theirs = logits_of(model), logits_of(peft.PeftModel.from_pretrained(base, saved))
    backend = load(folder, cache_dir)
    assert_as_close_as_their_bf16(native_logits(backend, lora_weights(saved, folder)), *theirs)
    model.bfloat16().save_pretrained(saved)
    assert_as_close_as_their_bf16(native_logits(backend, lora_weights(saved, folder)), *theirs)

"""Architectures that transformers computes, against transformers by itself."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
import transformers

from baton.backends.batch import Chunk, LogprobsRequest, PoolRequest
from baton.backends.sharding import check_size
from baton.backends.torch.backend import TorchBackend
from baton.errors import SetupError
from baton.models.config import parameter_count, read_config, read_fingerprint
from baton.models.hub import find_folder
from baton.models.rope_fields import gather_rope
from baton.models.transformers.meta_model import text_config
from baton.models.weights.safetensors import Safetensors
from baton.protocol.sequence import Sampling
from baton.protocol.workers import Limits, Placement, WorkerSpec
from baton.worker.load import network_builder
from tests.models.slices import run_slice
from tests.support.models import TINY, chunk_pages
from tests.support.server import SPLIT, Server
from tests.support.steps import run_step, sample_after

VOCAB = 200
SIZES = {
    "vocab_size": VOCAB,
    "hidden_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 256,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
GATED = {"intermediate_size": 96, "num_key_value_heads": 2}
WINDOWED = GATED | {"sliding_window": 20}
GEMMA = WINDOWED | {
    "head_dim": 32,
    "query_pre_attn_scalar": 20,
    "layer_types": ["sliding_attention", "full_attention"],
}
LONGROPE = {"rope_type": "longrope", "short_factor": [1.5] * 8, "long_factor": [4.0] * 8}
EXPERTS = {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
EXPERTS |= {"shared_expert_intermediate_size": 4}  # every rank holds all of it
FAMILIES = {
    "gemma2": GEMMA | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 4.0},
    "gemma3_text": GEMMA | {"attention_bias": True},  # without biases, Baton computes it
    "phi3": WINDOWED | {"rope_parameters": LONGROPE, "original_max_position_embeddings": 96},
    "qwen2_moe": GATED | EXPERTS,
    "gpt2": {"scale_attn_by_inverse_layer_idx": True},
    "cohere": GATED | {"logit_scale": 0.5, "attention_bias": True},
    "llama": GATED | {"mlp_bias": True, "rope_parameters": {"rope_type": "dynamic", "factor": 2.0}},
}
TOKENS, OTHER = np.random.default_rng(0).integers(3, VOCAB, (2, 80)).tolist()


def configure(kind, **fields):
    return transformers.AutoConfig.for_model(kind, **SIZES | FAMILIES.get(kind, {}) | fields)


def write(folder, config, kind=transformers.AutoModelForCausalLM):
    """Weights are large enough that attention is far from even, and every part shows."""
    torch.manual_seed(0)
    model = kind.from_config(config, attn_implementation="eager").eval()
    for name, weight in model.named_parameters():
        if weight.ndim > 1:
            weight.data.normal_(0, 0.15)
        else:
            weight.data += torch.randn_like(weight) * (0.3 if "bias" in name else 0.1)
    model.save_pretrained(folder)
    return model


@torch.no_grad()
def reference(model, tokens=TOKENS):
    return model(input_ids=torch.tensor([tokens])).logits[0].log_softmax(1)


def start(folder):
    config = read_config(folder)
    spec = WorkerSpec("w", "both", str(folder), "", (), "", None, Limits(16, 256, 8), Placement(1))
    return TorchBackend(
        read_fingerprint(folder, config, "none"), network_builder(folder, config), spec
    )


def scoring(backend, first, end, first_page=0):
    return Chunk(
        TOKENS[first:end],
        first,
        chunk_pages(backend.fingerprint.config, first, end, first_page),
        logprobs=LogprobsRequest(TOKENS[first + 1 : end + 1], 0, VOCAB),
    )


def assert_close(found, wanted):
    """Pages are bf16, and now and then that sends a token to another expert."""
    errors = (torch.as_tensor(found) - wanted).abs().flatten()
    assert errors.mean() < 0.01
    assert errors.quantile(0.95) < 0.03


@pytest.mark.parametrize("kind", FAMILIES)
def test_a_family_matches_transformers_across_a_hand_off(kind, tmp_path):
    wanted = reference(write(tmp_path, configure(kind)))
    prefill, decode = start(tmp_path), start(tmp_path)
    found = run_step(prefill, [scoring(prefill, 0, 37)])[0].prompt_logprobs
    config = prefill.fingerprint.config
    other = Chunk(OTHER, 0, chunk_pages(config, 0, 80, 8))
    _, output = run_step(prefill, [other, scoring(prefill, 37, 60)])
    found += output.prompt_logprobs
    pages = chunk_pages(config, 59, 60)
    decode.write_pages([page + 5 for page in pages], prefill.read_pages(pages))
    beats = decode.progress()
    for at in range(60, 79):
        [output] = run_step(decode, [scoring(decode, at, at + 1, 5)])
        found += output.prompt_logprobs
    assert_close([each.chosen for each in found], wanted[range(79), TOKENS[1:]])
    assert decode.progress() - beats == 19 * 2


def test_an_embedding_is_pooled_beside_a_draw(tmp_path):
    model = write(tmp_path, configure("gemma2"))
    draw = sample_after(Sampling(1, VOCAB, 0.0), OTHER, len(OTHER))
    config = read_config(tmp_path)
    pooled, drawn = run_step(
        start(tmp_path),
        [
            Chunk(TOKENS, 0, chunk_pages(config, 0, 80), pool=PoolRequest("sum", 80, b"")),
            Chunk(OTHER, 0, chunk_pages(config, 0, 80, 8), draw),
        ],
    )
    states = model.model(torch.tensor([TOKENS])).last_hidden_state[0].detach()
    assert_close(np.frombuffer(pooled.pooled) / 80, states.mean(0))
    assert drawn.tokens[0] == reference(model, OTHER)[-1].argmax()


def test_gemma_3_with_a_tower_and_biases_serves_its_text(tmp_path):
    tower = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    tower |= {"num_attention_heads": 2, "image_size": 28, "patch_size": 14}
    config = transformers.Gemma3Config(
        text_config=configure("gemma3_text"), vision_config=tower, mm_tokens_per_image=4
    )
    wanted = reference(write(tmp_path, config, transformers.AutoModelForImageTextToText))
    [found] = run_step(backend := start(tmp_path), [scoring(backend, 0, 79)])
    assert_close([each.chosen for each in found.prompt_logprobs], wanted[range(79), TOKENS[1:]])


@pytest.mark.parametrize(
    ("kind", "count"), [("gemma2", 4), ("qwen2_moe", 2), ("qwen2_moe", 4), ("cohere", 2)]
)
def test_a_slice_divides_the_layers_and_the_experts(kind, count, tmp_path):
    model = write(tmp_path, configure(kind))
    logits, network = run_slice(tmp_path, count, TOKENS)
    held = network._model.num_parameters()
    assert torch.allclose(logits.log_softmax(1), reference(model), atol=1e-3)
    layers = model.model.layers
    whole = sum(weight.numel() for weight in layers.parameters())
    assert held - (model.num_parameters() - whole) < 1.3 * whole / count


@pytest.mark.parametrize(
    ("kind", "fields", "message"),
    [
        ("gpt2", {}, "GPT2LMHeadModel.*sizes do: 1$"),
        ("phi3", {}, "Phi3ForCausalLM.*sizes do: 1$"),
        ("qwen2_moe", {"num_experts": 2}, "2 experts; these sizes do: 1, 2$"),
    ],
)
def test_a_slice_that_the_model_cannot_fill_is_refused(kind, fields, message, tmp_path):
    configure(kind, **fields).save_pretrained(tmp_path)
    with pytest.raises(SetupError, match=message):
        check_size(read_config(tmp_path), 4)


def test_the_context_ends_before_the_rotary_frequencies_would_change(tmp_path):
    configure("phi3").save_pretrained(tmp_path)
    assert read_config(tmp_path).max_positions == 96


def test_yarn_stretches_the_context(tmp_path):
    yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256}
    configure("qwen2_moe", rope_parameters=yarn).save_pretrained(tmp_path)
    assert read_config(tmp_path).max_positions == 1024


def test_the_config_alone_gives_the_size_and_tells_arithmetic_apart(tmp_path):
    write(tmp_path, configure("qwen2_moe"))
    config = read_config(tmp_path)
    assert parameter_count(config) == pytest.approx(Safetensors(tmp_path).parameters, rel=0.01)
    configure(
        "qwen2_moe", num_experts_per_tok=1, architectures=["Qwen2MoeForCausalLM"]
    ).save_pretrained(tmp_path)
    assert read_config(tmp_path).transformers_model != config.transformers_model


@pytest.mark.parametrize(
    ("kind", "fields", "named"),
    [
        ("rwkv", {}, "'rwkv'.*state-space"),
        ("minimax", {}, "linear_attention"),
        ("lfm2", {"full_attn_idxs": [1]}, "conv"),
        ("recurrent_gemma", {}, "recurrent"),
        ("granite_swa", {"num_hidden_layers": 2}, "attention sinks"),
        ("bloom", {}, "AttentionInterface"),
        ("falcon", {"alibi": True}, "ALiBi"),
        ("llama4_text", {}, "chunked attention"),
        ("gemma2", {"use_bidirectional_attention": True}, "bidirectional"),
        ("electra", {}, "bidirectional"),
        ("gpt2", {"add_cross_attention": True}, "cross-attention"),
        ("t5", {}, "encoder-decoder"),
        ("gemma3n_text", {}, "share their KV"),
        ("deepseek_v3", {"num_hidden_layers": 1}, "MLA"),
        ("doge", {}, "mask or a bias of its own"),
        ("paligemma", {}, "multimodal"),
        ("gpt2", {"architectures": ["GPT2ForTokenClassification"]}, "GPT2ForTokenClassification"),
        (
            "gemma2",
            {"quantization_config": {"quant_method": "awq"}},
            "awq weights only for its own",
        ),
        ("gemma2", {"hidden_size": "wide"}, "hidden_size"),
        ("homemade", {"auto_map": {"AutoConfig": "own.Config"}}, "own code is never run"),
    ],
)
def test_what_would_be_wrong_is_refused_by_its_config(kind, fields, named, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": kind} | fields))
    with pytest.raises(SetupError, match=named):
        read_config(tmp_path)


def test_a_model_that_mixes_tokens_outside_attention_is_refused_at_load(tmp_path, monkeypatch):
    write(tmp_path, configure("gpt2"))
    mlp = transformers.models.gpt2.modeling_gpt2.GPT2MLP
    monkeypatch.setattr(mlp, "forward", lambda _, x: 0.01 * x.cumsum(1))
    with pytest.raises(SetupError, match=r"GPT2LMHeadModel.*two chunks"):
        start(tmp_path)


@pytest.mark.parametrize("kind", ["gemma2", "qwen3"])
def test_a_saved_head_that_differs_from_a_tied_embedding_is_used(kind, tmp_path):
    model = write(tmp_path, configure(kind, **GATED, tie_word_embeddings=False))
    file = tmp_path / "model.safetensors"
    tensors = safetensors.torch.load(file.read_bytes())
    table = tensors["model.embed_tokens.weight"]
    tensors["lm_head.weight"] = head = table.clone()
    head[TOKENS[1:9]] = table[OTHER[:8]]
    model.lm_head.weight.data = head
    leftovers = {"v_head.summary.bias": torch.ones(1), "lm_head._extra_state": torch.ones(0).byte()}
    safetensors.torch.save_file(tensors | leftovers, file)
    fields = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(fields | {"tie_word_embeddings": True}))
    [outcome] = run_step(backend := start(tmp_path), [scoring(backend, 0, 30)])
    wanted = reference(model)[range(30), TOKENS[1:31]]
    assert_close([each.chosen for each in outcome.prompt_logprobs], wanted)


@pytest.mark.parametrize("kind", ["cohere", "gemma3_text"])
def test_an_added_scaling_keeps_the_saved_base_frequency(kind):
    fields = configure(kind).to_dict()
    nested = kind == "gemma3_text"
    saved = fields["rope_parameters"]
    (saved["full_attention"] if nested else saved)["rope_theta"] = 123456.0
    fields["rope_scaling"] = {"rope_type": "yarn", "factor": 4.0, "attn_factor": 0.5}
    rope = text_config(gather_rope(fields, Path("config.json"))).rope_parameters
    rope = rope["full_attention"] if nested else rope
    assert (rope["rope_theta"], rope["rope_type"]) == (123456, "yarn")
    assert rope["attention_factor"] == pytest.approx(0.5693, abs=1e-4)


EXPERT = "model.layers.1.mlp.experts.3.gate_proj.weight"


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda t: t.pop("model.norm.weight"), "lacks the tensor model.norm.weight"),
        (lambda t: t.pop(EXPERT), "layers.1.mlp.experts.gate_up_proj"),
        (lambda t: t.update(extra=torch.zeros(1)), "does not use: extra"),
        (lambda t: t.update({"model.norm.weight": torch.ones(3)}), r"has shape \(3,\)"),
        (lambda t: t.update({"model.norm.weight": torch.ones(64).char()}), "norm.weight is I8"),
        (lambda t: t[EXPERT].fill_(torch.nan), f"{EXPERT} .* NaN"),
    ],
)
def test_wrong_tensors_are_refused_by_name(edit, message, tmp_path):
    write(tmp_path, configure("qwen2_moe"))
    file = tmp_path / "model.safetensors"
    tensors = safetensors.torch.load(file.read_bytes())
    edit(tensors)
    safetensors.torch.save_file(tensors, file)
    with pytest.raises(SetupError, match=message):
        start(tmp_path)


def test_without_the_extra_only_other_architectures_ask_for_it(tmp_path):
    script = """
import pathlib, sys
sys.modules["torch"] = sys.modules["transformers"] = None
from baton.models.config import read_config
for folder in sys.argv[1:]:
    print(read_config(pathlib.Path(folder)).layers)
"""
    for name, fields in {"own": TINY, "other": {"model_type": "gpt2"}}.items():
        (tmp_path / name).mkdir()
        (tmp_path / name / "config.json").write_text(json.dumps(fields))
    command = [sys.executable, "-c", script, tmp_path / "own", tmp_path / "other"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.stdout == "2\n"
    assert "run `pip install torch transformers`" in done.stderr


@pytest.mark.slow
def test_gpt_2_is_served_across_a_hand_off():
    name = "openai-community/gpt2"
    folder = find_folder(name)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    prompt = "The days of the week are Monday, Tuesday, Wednesday, Thursday and Friday. " * 3
    prompt += "The months of the year are January, February,"
    ids = tokenizer(prompt).input_ids
    whole = model.generate(torch.tensor([ids]), do_sample=False, max_new_tokens=12)[0].tolist()
    wanted = reference(model, whole)[range(len(ids) - 1, len(whole) - 1), whole[len(ids) :]]
    with Server(name, *SPLIT) as server:
        body = {"model": "m", "prompt": prompt, "temperature": 0, "max_tokens": 12, "logprobs": 1}
        reply = server.call("/v1/completions", body)
        legs = server.call(f"/cluster/requests/{reply['id']}")["legs"]
    [choice] = reply["choices"]
    assert choice["text"] == tokenizer.decode(whole[len(ids) :])
    assert choice["logprobs"]["token_logprobs"] == pytest.approx(wanted.tolist(), abs=0.05)
    assert legs[-1]["fetched_tokens"] > 0

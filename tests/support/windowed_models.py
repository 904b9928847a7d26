"""Small Gemma and gpt-oss models with random weights, in the forms that their makers publish."""

import json
import shutil

import gguf
import numpy as np
import safetensors.numpy

from baton.backends.ops import trace_weights
from baton.models.config import forward_of, read_config
from tests.support.gguf_models import write_gguf
from tests.support.models import EXPERTS, TINY, bf16, family, random_tensors

_WINDOWED = TINY | {"head_dim": 32, "intermediate_size": 96, "sliding_window": 20}
GEMMA = (
    _WINDOWED
    | family("Gemma3")
    | {"model_type": "gemma3_text", "tie_word_embeddings": True, "query_pre_attn_scalar": 20}
    | {"sliding_window_pattern": 2, "rope_theta": 5000.0, "rope_local_base_freq": 100.0}
    | {"rope_scaling": {"rope_type": "linear", "factor": 8.0}}
)
# As the 31B model.
GEMMA4_DENSE = (
    _WINDOWED
    | family("Gemma4")
    | {"model_type": "gemma4_text", "tie_word_embeddings": True, "final_logit_softcapping": 4.0}
    | {"layer_types": ["sliding_attention", "full_attention"], "global_head_dim": 64}
    | {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
    | {"hidden_size_per_layer_input": 0, "num_kv_shared_layers": 0}
    | {
        "rope_parameters": {
            "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
            "full_attention": {"rope_type": "proportional", "rope_theta": 500.0}
            | {"partial_rotary_factor": 0.25},
        }
    }
)
# Every kind of layer at once: E2B's embeddings and shared KV, and 26B-A4B's experts.
GEMMA4 = (
    GEMMA4_DENSE
    | {"num_hidden_layers": 5, "num_kv_shared_layers": 2, "use_double_wide_mlp": True}
    | {"layer_types": ["sliding_attention", *GEMMA4_DENSE["layer_types"] * 2]}
    | {"hidden_size_per_layer_input": 32, "vocab_size_per_layer_input": TINY["vocab_size"]}
    | {"enable_moe_block": True, "num_experts": 5, "top_k_experts": 2, "moe_intermediate_size": 32}
)
YARN = {"rope_type": "yarn", "factor": 32.0, "original_max_position_embeddings": 1024}
GPT_OSS = (
    _WINDOWED
    | family("GptOss")
    | EXPERTS
    | {"model_type": "gpt_oss", "rope_theta": 5000.0, "rope_scaling": YARN | {"truncate": False}}
)
MXFP4 = {"quantization_config": {"quant_method": "mxfp4", "modules_to_not_convert": ["lm_head"]}}
_E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6], np.float32)


def write_windowed(folder, fields, *, tokenizer=None, edit=None):
    """`fields` is the whole config. `edit` may change the tensors before they are saved."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(fields))
    config = read_config(folder)
    makers = {"gpt_oss": _gpt_oss_tensors, "gemma3": _gemma_tensors, "gemma4": _gemma4_tensors}
    [tensors] = (make(config) for name, make in makers.items() if name in config.architecture)
    if "quantization_config" not in fields:
        tensors = expand_mxfp4(tensors)
    if edit:
        edit(tensors)
    safetensors.numpy.save_file(tensors, folder / "model.safetensors")
    if tokenizer:
        for name in ("tokenizer.json", "tokenizer_config.json"):
            shutil.copyfile(tokenizer / name, folder / name)
    return folder


def _gemma_tensors(config):
    rng, tensors = np.random.default_rng(1), random_tensors(config)
    sizes = dict.fromkeys(("self_attn.q_norm", "self_attn.k_norm"), config.head_dim)
    for name in ("input", "post_attention", "pre_feedforward", "post_feedforward"):
        sizes[f"{name}_layernorm"] = config.hidden
    norms = {f"layers.{i}.{name}": n for i in range(config.layers) for name, n in sizes.items()}
    norms["norm"] = config.hidden
    return tensors | {f"model.{k}.weight": bf16(rng.normal(0, 0.2, n)) for k, n in norms.items()}


def _gemma4_tensors(config):
    rng, tensors = np.random.default_rng(1), {}
    for weight in dict.fromkeys(trace_weights(forward_of(config))):
        if len(weight.shape) > 1:
            values = rng.normal(0, 1.5 / np.sqrt(weight.shape[1]), weight.shape)
        else:
            # Attention's scores have no scale but these norms. The router's have a small one.
            means = {"k_norm.weight": 0.25, "router.scale": 8}
            mean = next((m for ending, m in means.items() if weight.name.endswith(ending)), 1)
            values = mean * rng.normal(1, 0.2, weight.shape)
        tensors[weight.name] = bf16(values)
    count = config.options.get("experts", 0)
    for layer in [f"model.layers.{i}" for i in range(config.layers) if count]:
        gates, ups, downs = (
            np.stack(
                [tensors.pop(f"{layer}.mlp.experts.{i}.{n}_proj.weight") for i in range(count)]
            )
            for n in ("gate", "up", "down")
        )
        tensors[f"{layer}.experts.gate_up_proj"] = np.concatenate([gates, ups], axis=1)
        tensors[f"{layer}.experts.down_proj"] = downs
    return tensors


def _gpt_oss_tensors(config):
    """The experts are in MXFP4, with weights large enough that some gates are clamped."""
    rng, count = np.random.default_rng(1), config.options["experts"]
    hidden, inner = config.hidden, config.intermediate
    tensors = {
        name.replace("mlp.gate.", "mlp.router."): tensor
        for name, tensor in random_tensors(config).items()
        if "experts" not in name
    }
    for name in [name for name in tensors if name.endswith(("_proj.weight", "router.weight"))]:
        tensors[name.replace("weight", "bias")] = bf16(rng.normal(0, 0.5, len(tensors[name])))
    stacks = {"gate_up_proj": (2 * inner, hidden, 123), "down_proj": (hidden, inner, 117)}
    for layer in range(config.layers):
        tensors[f"model.layers.{layer}.self_attn.sinks"] = bf16(rng.normal(5, 2, config.heads))
        for projection, (outputs, inputs, least) in stacks.items():
            name, shape = f"model.layers.{layer}.mlp.experts.{projection}", (count, outputs)
            groups = (*shape, inputs // 32)
            tensors[f"{name}_blocks"] = rng.integers(0, 256, (*groups, 16), np.uint8)
            tensors[f"{name}_scales"] = rng.integers(least, least + 3, groups, np.uint8)
            tensors[f"{name}_bias"] = bf16(rng.normal(0, 0.5, shape))
    return tensors


def expand_mxfp4(tensors):
    """The same model, with its experts as floats."""
    tensors = dict(tensors)
    for name in [name.removesuffix("_blocks") for name in tensors if name.endswith("_blocks")]:
        blocks, scales = tensors.pop(f"{name}_blocks"), tensors.pop(f"{name}_scales")
        codes = np.stack([blocks & 15, blocks >> 4], axis=-1)
        values = np.ldexp(np.r_[_E2M1, -_E2M1][codes], scales[..., None, None].astype(int) - 127)
        tensors[name] = values.reshape(*blocks.shape[:2], -1).swapaxes(1, 2).copy()
    return tensors


def convert_to_gguf(folder, path, *, keys=None, types=None):
    """Does to a folder from `write_windowed` what llama.cpp's converter does."""
    fields, config = json.loads((folder / "config.json").read_text()), read_config(folder)
    if fields["model_type"] == "gemma4_text":
        return _convert_gemma4(folder, fields, path, keys, types)
    is_gemma = fields["model_type"] == "gemma3_text"
    kind = gguf.MODEL_ARCH.GEMMA3 if is_gemma else gguf.MODEL_ARCH.GPT_OSS
    names, architecture = gguf.get_tensor_name_map(kind, config.layers), gguf.MODEL_ARCH_NAMES[kind]

    def convert(tensors):
        tensors.clear()
        saved = expand_mxfp4(safetensors.numpy.load_file(folder / "model.safetensors"))
        for name, tensor in saved.items():
            if name.endswith("_proj"):
                name, tensor = f"{name}.weight", tensor.swapaxes(1, 2)
            name = name.replace("_bias", ".bias").replace("sinks", "sinks.weight")
            parts = {name: tensor + 1 if is_gemma and "norm" in name else tensor}
            if "gate_up" in name:
                parts = {name.replace("gate_up", "gate"): tensor[:, ::2]}
                parts[name.replace("gate_up", "up")] = tensor[:, 1::2]
            for part, values in parts.items():
                tensors[names.get_name(part, (".weight", ".bias"))] = values.copy()

    own = {"attention.sliding_window": fields["sliding_window"]}
    own |= {"rope.scaling.type": config.rope.kind, "rope.scaling.factor": config.rope.factor}
    if is_gemma:
        own["attention.sliding_window_pattern"] = fields["sliding_window_pattern"]
        own["rope.freq_base_swa"] = fields["rope_local_base_freq"]
    else:
        own["rope.scaling.original_context_length"] = config.rope.original_positions
        own["expert_feed_forward_length"] = config.intermediate
    keys = {f"{architecture}.{key}": value for key, value in (own | (keys or {})).items()}
    return write_gguf(path, architecture, edit=convert, keys=keys, types=types, **fields)


def _convert_gemma4(folder, fields, path, keys, types):
    config = read_config(folder)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.GEMMA4, config.layers)
    full, sliding = config.attention
    scales = {"router.scale": "ffn_gate_inp", "router.per_expert_scale": "ffn_down_exps"}

    def convert(tensors):
        tensors.clear()
        turns = np.arange(full.head_dim // 2) < full.rope.turning_pairs
        tensors["rope_freqs.weight"] = np.where(turns, 1, 1e30).astype(np.float32)
        for name, tensor in safetensors.numpy.load_file(folder / "model.safetensors").items():
            if scale := scales.get(name.split(".", 3)[-1]):
                tensors[f"blk.{name.split('.')[2]}.{scale}.scale"] = tensor
            else:
                tensors[names.get_name(name.removesuffix(".weight")) + ".weight"] = tensor

    groups = [full if kind == "full_attention" else sliding for kind in fields["layer_types"]]
    shared = fields["num_kv_shared_layers"]
    widths = [1] * (config.layers - shared) + [1 + config.options["double_wide_mlp"]] * shared
    own = {
        "feed_forward_length": [config.intermediate * each for each in widths],
        "expert_feed_forward_length": fields.get("moe_intermediate_size"),
        "embedding_length_per_layer_input": fields["hidden_size_per_layer_input"],
        "final_logit_softcapping": fields["final_logit_softcapping"],
        "attention.head_count_kv": [group.kv_heads for group in groups],
        "attention.shared_kv_layers": shared,
        "attention.sliding_window": sliding.window,
        "attention.sliding_window_pattern": [group is sliding for group in groups],
    }
    for ending, group in ("", full), ("_swa", sliding):
        own[f"rope.freq_base{ending}"] = group.rope.theta
        for key in "attention.key_length", "attention.value_length", "rope.dimension_count":
            own[key + ending] = group.head_dim
    keys = {f"gemma4.{key}": value for key, value in (own | (keys or {})).items()}
    return write_gguf(path, "gemma4", edit=convert, keys=keys, types=types, **fields)

"""Small Qwen3.5 and Qwen3-Next models with random weights, in the forms that Qwen publishes."""

import json
import shutil

import gguf
import numpy as np
import safetensors.numpy

from baton.models.config import read_config
from tests.support.gguf_models import stack_experts, write_gguf
from tests.support.models import TINY, bf16

# Layers 0 and 2 are DeltaNet, and 1 and 3 are attention.
_HYBRID = TINY | {
    "num_hidden_layers": 4,
    "full_attention_interval": 2,
    "head_dim": 32,
    "intermediate_size": 96,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 32,
    "linear_conv_kernel_dim": 4,
}
_EXPERTS = {"num_experts": 5, "num_experts_per_tok": 2}
_EXPERTS |= {"moe_intermediate_size": 32, "shared_expert_intermediate_size": 64}
_ROPE = {"rope_theta": 5000.0, "partial_rotary_factor": 0.5}
_MROPE = {"rope_type": "default", "mrope_section": [3, 3, 2], "mrope_interleaved": True}


def _named(model_type, name):
    return {"model_type": model_type, "architectures": [f"{name}ForCausalLM"]}


QWEN3_5 = _HYBRID | _named("qwen3_5_text", "Qwen3_5") | {"rope_parameters": _ROPE | _MROPE}
QWEN3_5_MOE = QWEN3_5 | _EXPERTS | _named("qwen3_5_moe_text", "Qwen3_5Moe")
QWEN3_NEXT = _HYBRID | _EXPERTS | _ROPE | _named("qwen3_next", "Qwen3Next")


def write_hybrid(folder, fields=QWEN3_5, *, tokenizer=None, edit=None):
    """`fields` is the whole config. `edit` may change the tensors before they are saved."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(fields))
    tensors = hybrid_tensors(read_config(folder))
    if edit:
        edit(tensors)
    safetensors.numpy.save_file(tensors, folder / "model.safetensors")
    if tokenizer:
        for name in ("tokenizer.json", "tokenizer_config.json"):
            shutil.copyfile(tokenizer / name, folder / name)
    return folder


def hybrid_tensors(config):
    """The heads forget at rates from a few tokens to a few hundred, so a lost state shows."""
    rng, sizes = np.random.default_rng(0), config.recurrent
    shapes = {"model.embed_tokens": (config.vocab, config.hidden), "model.norm": (config.hidden,)}
    if not config.tied:
        shapes["lm_head"] = (config.vocab, config.hidden)
    for i in range(config.layers):
        mixer = _delta_net_shapes(config) if i in sizes.layers else _attention_shapes(config)
        shapes |= {f"model.layers.{i}.{n}": s for n, s in (mixer | _mlp_shapes(config)).items()}
    tensors = {
        f"{name}.weight": rng.normal(name.endswith("attn.norm"), 1 / np.sqrt(shape[-1]), shape)
        for name, shape in shapes.items()
    }
    for i in sizes.layers:
        rates = rng.permutation(np.linspace(-6, -1, sizes.value_heads))
        tensors[f"model.layers.{i}.linear_attn.A_log"] = rates
        tensors[f"model.layers.{i}.linear_attn.dt_bias"] = rng.normal(0, 1, sizes.value_heads)
    return {name: bf16(tensor) for name, tensor in tensors.items()}


def add_head(tensors):
    """An `edit` that adds a multi-token head, whose layer is a copy of layer 3."""
    rng, hidden = np.random.default_rng(1), len(tensors["model.norm.weight"])
    for name in [name for name in tensors if name.startswith("model.layers.3.")]:
        tensors[name.replace("model.layers.3", "mtp.layers.0")] = tensors[name].copy()
    tensors["mtp.fc.weight"] = bf16(rng.normal(0, 0.1, (hidden, 2 * hidden)))
    for name in ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm"):
        tensors[f"mtp.{name}.weight"] = bf16(rng.normal(0, 0.3, hidden))
    return tensors


def _delta_net_shapes(config):
    sizes, hidden, heads = config.recurrent, config.hidden, config.recurrent.value_heads
    values = heads * sizes.value_dim
    channels = 2 * sizes.key_heads * sizes.key_dim + values
    rows = {"qkv": channels, "z": values, "b": heads, "a": heads}
    if config.architecture == "qwen3_next":
        rows = {"qkvz": channels + values, "ba": 2 * heads}
    shapes = {f"in_proj_{name}": (count, hidden) for name, count in rows.items()}
    shapes |= {"conv1d": (channels, 1, sizes.conv_width), "norm": (sizes.value_dim,)}
    shapes["out_proj"] = (hidden, values)
    return {f"linear_attn.{name}": shape for name, shape in shapes.items()}


def _attention_shapes(config):
    hidden, head = config.hidden, config.head_dim
    queries, keys = config.heads * head, config.kv_heads * head
    shapes = {"q_proj": (2 * queries, hidden), "k_proj": (keys, hidden), "v_proj": (keys, hidden)}
    shapes |= {"o_proj": (hidden, queries), "q_norm": (head,), "k_norm": (head,)}
    return {f"self_attn.{name}": shape for name, shape in shapes.items()}


def _mlp_shapes(config):
    hidden, widths = config.hidden, {"mlp": config.intermediate}
    shapes = dict.fromkeys(("input_layernorm", "post_attention_layernorm"), (hidden,))
    if experts := config.options.get("experts"):
        widths = {f"mlp.experts.{i}": config.intermediate for i in range(experts)}
        widths["mlp.shared_expert"] = config.options["shared_width"]
        shapes |= {"mlp.gate": (experts, hidden), "mlp.shared_expert_gate": (1, hidden)}
    for mlp, inner in widths.items():
        shapes |= {f"{mlp}.{name}_proj": (inner, hidden) for name in ("gate", "up")}
        shapes[f"{mlp}.down_proj"] = (hidden, inner)
    return shapes


def convert_to_gguf(folder, path, *, types=None, keys=None, edit=None):
    """Does to a folder from `write_hybrid` what llama.cpp's converter does, with a draft head."""
    fields, config = json.loads((folder / "config.json").read_text()), read_config(folder)
    sizes, is_next = config.recurrent, config.architecture == "qwen3_next"
    architecture = "qwen3next" if is_next else "qwen35" + "moe" * ("experts" in config.options)
    known = {name: kind for kind, name in gguf.MODEL_ARCH_NAMES.items()}
    names = gguf.get_tensor_name_map(known[architecture], config.layers)
    values = sizes.value_heads * sizes.value_dim

    def tile(rows):
        """Reorders the value heads, which are the last rows."""
        last = rows[-values:]
        by_head = last.reshape(sizes.key_heads, sizes.value_heads // sizes.key_heads, -1)
        return np.concatenate([rows[:-values], by_head.swapaxes(0, 1).reshape(last.shape)])

    def convert(tensors):
        tensors.clear()
        saved = safetensors.numpy.load_file(folder / "model.safetensors")
        for name, tensor in stack_experts(dict(sorted(saved.items()))).items():
            tensor = -np.exp(tensor) if name.endswith("A_log") else tensor.squeeze()
            if name.endswith("norm.weight") and "linear_attn" not in name:
                tensor = tensor + 1
            elif "linear_attn" in name and "norm" not in name and not is_next:
                tensor = tile(tensor.T).T if "out_proj" in name else tile(tensor)
            own = names.get_name(name.replace("dt_bias", "dt_proj.bias"), (".weight", ".bias"))
            if "qkvz" in name:
                own = f"blk.{name.split('.')[2]}.ssm_in.weight"
            tensors[own] = tensor.copy()
        tensors[f"blk.{config.layers}.nextn.enorm.weight"] = np.ones(config.hidden, "f4")
        if edit:
            edit(tensors)

    own = {
        "block_count": config.layers + 1,
        "nextn_predict_layers": 1,
        "full_attention_interval": fields["full_attention_interval"],
        "rope.dimension_count": config.rope.dims,
        "ssm.conv_kernel": sizes.conv_width,
        "ssm.state_size": sizes.key_dim,
        "ssm.group_count": sizes.key_heads,
        "ssm.time_step_rank": sizes.value_heads,
        "ssm.inner_size": values,
    }
    if not is_next:
        own["rope.dimension_sections"] = [*_MROPE["mrope_section"], 0]
    if "experts" in config.options:
        own |= {"feed_forward_length": None, "expert_feed_forward_length": config.intermediate}
        own["expert_shared_feed_forward_length"] = config.options["shared_width"]
    keys = {f"{architecture}.{key}": value for key, value in (own | (keys or {})).items()}
    return write_gguf(path, architecture, edit=convert, keys=keys, types=types, **fields)

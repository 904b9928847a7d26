"""How each architecture's GGUF keys and tensor names map to those of transformers.

To add an architecture that models/arch computes, add a line to `ARCHITECTURES`, and any new keys
and tensors to the tables. A key or a tensor that no table has is refused by name.
"""

from collections.abc import Callable, Mapping
from typing import Annotated, Any, NamedTuple

from msgspec import Meta

from baton.model_files import Count, Positive
from baton.models.arch.experts import ExpertCount, any_of, stacked
from baton.models.gguf import qwen3_5
from baton.models.weights.views import NUMBER, View, Views

MAX_LAYERS = 1024

# By the key without its architecture's prefix: the field of config.json, and its type.
Keys = Mapping[str, tuple[str, Any]]

_KEYS: Keys = {
    "context_length": ("max_position_embeddings", Count),
    "embedding_length": ("hidden_size", Count),
    "feed_forward_length": ("intermediate_size", Count),
    "block_count": ("num_hidden_layers", Annotated[int, Meta(gt=0, le=MAX_LAYERS)]),
    "attention.head_count": ("num_attention_heads", Count),
    "attention.head_count_kv": ("num_key_value_heads", Count),
    "attention.key_length": ("head_dim", Count),
    "attention.layer_norm_rms_epsilon": ("rms_norm_eps", Positive),
    "rope.freq_base": ("rope_theta", Positive),
}
EXPERT_KEYS: Keys = {
    "expert_count": ("num_local_experts", ExpertCount),
    "expert_used_count": ("num_experts_per_tok", Count),
}
_GRANITE_KEYS: Keys = {
    **_KEYS,
    "embedding_scale": ("embedding_multiplier", Positive),
    "attention.scale": ("attention_multiplier", Positive),
    "residual_scale": ("residual_multiplier", Positive),
    "logit_scale": ("logits_scaling", Positive),
}
# A dense Granite 4 keeps the sizes of parts that it does not have. Their tensors would be refused.
_GRANITE_IGNORED = (
    "expert_shared_feed_forward_length",
    *("ssm.conv_kernel", "ssm.state_size", "ssm.group_count"),
    *("ssm.inner_size", "ssm.time_step_rank"),
)
# Keys that are accepted only with the value that turns them off.
NEUTRAL = {
    "attention.causal": True,
    "attention.clamp_kqv": 0,
    "attention.max_alibi_bias": 0,
    "attention.sliding_window": 0,
    "expert_count": 0,
    "expert_shared_feed_forward_length": 0,
    "expert_used_count": 0,
    "nextn_predict_layers": 0,
    "tensor_data_layout": "Meta AI original pth",
}
# Names are without `.weight` or `.bias`, and {} is a layer's number.
_TENSORS = {
    "token_embd": "model.embed_tokens",
    "output_norm": "model.norm",
    "output": "lm_head",
    "blk.{}.attn_norm": "model.layers.{}.input_layernorm",
    "blk.{}.attn_q": "model.layers.{}.self_attn.q_proj",
    "blk.{}.attn_k": "model.layers.{}.self_attn.k_proj",
    "blk.{}.attn_v": "model.layers.{}.self_attn.v_proj",
    "blk.{}.attn_q_norm": "model.layers.{}.self_attn.q_norm",
    "blk.{}.attn_k_norm": "model.layers.{}.self_attn.k_norm",
    "blk.{}.attn_output": "model.layers.{}.self_attn.o_proj",
    "blk.{}.ffn_norm": "model.layers.{}.post_attention_layernorm",
    "blk.{}.ffn_gate": "model.layers.{}.mlp.gate_proj",
    "blk.{}.ffn_up": "model.layers.{}.mlp.up_proj",
    "blk.{}.ffn_down": "model.layers.{}.mlp.down_proj",
    "blk.{}.ffn_gate_inp": "model.layers.{}.mlp.gate",
    "blk.{}.ffn_gate_exps": "model.layers.{}.mlp.experts.gate_proj",
    "blk.{}.ffn_up_exps": "model.layers.{}.mlp.experts.up_proj",
    "blk.{}.ffn_down_exps": "model.layers.{}.mlp.experts.down_proj",
}
# Each projection of a layer's experts is one stack.
_EXPERTS: Views = {
    f"model.layers.{{}}.mlp.experts.{{}}.{part}": [View(f"model.layers.{{}}.mlp.experts.{part}")]
    for projection in ("gate_proj", "up_proj", "down_proj")
    for part in (f"{projection}.weight", f"{projection}.bias")
}
# In some files, one stack has both the gates and the up projections.
_EITHER_EXPERTS = any_of(
    stacked("mlp.experts.gate_up_proj.weight", "mlp.experts.down_proj.weight"), _EXPERTS
)


class Architecture(NamedTuple):
    model_type: str
    # Tensors whose rows the converter has reordered within each head. llama.cpp rotates
    # neighbouring rows together for these models, and Baton rotates the head's two halves.
    interleaved: tuple[str, ...] = ()
    keys: Keys = _KEYS
    tensors: Mapping[str, str] = _TENSORS
    views: Views = _EXPERTS  # their sources have the names that `tensors` gives
    # More views, which depend on the sizes in config.json.
    sized_views: Callable[[Mapping[str, Any]], Views] = lambda _: {}
    with_experts: str = ""  # the model_type of a file whose expert_count is not 0
    ignored: tuple[str, ...] = ()  # keys that have no effect

    def usual_name(self, name: str) -> str | None:
        """transformers' name for one of the file's tensors."""
        return _translate(name, self.tensors)

    def gguf_name(self, name: str) -> str:
        return _translate(name, {usual: own for own, usual in self.tensors.items()}) or name

    def is_interleaved(self, usual_name: str) -> bool:
        return usual_name.rpartition(".")[0].endswith(self.interleaved)


_GRANITE = Architecture(
    "granite",
    interleaved=("q_proj", "k_proj"),
    keys=_GRANITE_KEYS,
    with_experts="granitemoe",
    ignored=_GRANITE_IGNORED,
)
_WINDOW_KEYS: Keys = {**_KEYS, "attention.sliding_window": ("sliding_window", int)}
_GEMMA3 = Architecture(
    "gemma3_text",
    keys={
        **_WINDOW_KEYS,
        "attention.sliding_window_pattern": ("sliding_window_pattern", Count),
        "final_logit_softcapping": ("final_logit_softcapping", Positive),
        "rope.freq_base_swa": ("rope_local_base_freq", Positive),
    },
    tensors={
        **_TENSORS,
        "blk.{}.post_attention_norm": "model.layers.{}.post_attention_layernorm",
        "blk.{}.ffn_norm": "model.layers.{}.pre_feedforward_layernorm",
        "blk.{}.post_ffw_norm": "model.layers.{}.post_feedforward_layernorm",
    },
    views={},  # the converter has already added one to each norm's weights
)
_GEMMA4 = Architecture(
    "gemma4_text",
    keys={
        **_WINDOW_KEYS,
        # These two may have a value for each layer.
        "feed_forward_length": ("intermediate_size", Count | list[Count]),
        "attention.head_count_kv": ("num_key_value_heads", Count | list[Count]),
        "attention.shared_kv_layers": ("num_kv_shared_layers", int),
        "embedding_length_per_layer_input": ("hidden_size_per_layer_input", int),
        "expert_count": ("num_experts", int),
        "expert_used_count": ("top_k_experts", int),
        "expert_feed_forward_length": ("moe_intermediate_size", int),
        "final_logit_softcapping": ("final_logit_softcapping", Positive),
    },
    tensors={
        **_GEMMA3.tensors,
        "per_layer_token_embd": "model.embed_tokens_per_layer",
        "per_layer_model_proj": "model.per_layer_model_projection",
        "per_layer_proj_norm": "model.per_layer_projection_norm",
        "blk.{}.inp_gate": "model.layers.{}.per_layer_input_gate",
        "blk.{}.proj": "model.layers.{}.per_layer_projection",
        "blk.{}.post_norm": "model.layers.{}.post_per_layer_input_norm",
        "blk.{}.layer_output_scale": "model.layers.{}.layer_scalar",
        "blk.{}.pre_ffw_norm_2": "model.layers.{}.pre_feedforward_layernorm_2",
        "blk.{}.post_ffw_norm_1": "model.layers.{}.post_feedforward_layernorm_1",
        "blk.{}.post_ffw_norm_2": "model.layers.{}.post_feedforward_layernorm_2",
        "blk.{}.ffn_gate_inp": "model.layers.{}.router.proj",
        "blk.{}.ffn_gate_up_exps": "model.layers.{}.mlp.experts.gate_up_proj",
    },
    views={
        **_EITHER_EXPERTS,
        "model.layers.{}.layer_scalar": [View("model.layers.{}.layer_scalar.weight")],
        "model.layers.{}.router.scale": [View("model.layers.{}.router.proj.scale")],
        "model.layers.{}.router.per_expert_scale": [
            View("model.layers.{}.mlp.experts.down_proj.scale")
        ],
    },
)
_GPT_OSS = Architecture(
    "gpt_oss",
    keys={**_WINDOW_KEYS, "expert_feed_forward_length": ("intermediate_size", Count)},
    tensors={
        **{own: usual for own, usual in _TENSORS.items() if own != "blk.{}.ffn_norm"},
        "blk.{}.attn_sinks": "model.layers.{}.self_attn.sinks",
        "blk.{}.post_attention_norm": "model.layers.{}.post_attention_layernorm",
        "blk.{}.ffn_gate_inp": "model.layers.{}.mlp.router",
    },
    views={
        **_EXPERTS,
        "model.layers.{}.self_attn.sinks": [View("model.layers.{}.self_attn.sinks.weight")],
    },
    with_experts="gpt_oss",
)
_QWEN3_5 = Architecture(
    "qwen3_5_text",
    keys={**_KEYS, **qwen3_5.KEYS},
    tensors={
        **{own: usual for own, usual in _TENSORS.items() if own != "blk.{}.ffn_norm"},
        **qwen3_5.TENSORS,
    },
    views=_EITHER_EXPERTS,
    sized_views=qwen3_5.views,
)
# By `general.architecture`. Mistral, Mixtral and SmolLM are saved as llama.
ARCHITECTURES = {
    "gemma3": _GEMMA3,
    "gemma4": _GEMMA4,
    "gpt-oss": _GPT_OSS,
    "granite": _GRANITE,
    "granitemoe": _GRANITE,
    "llama": Architecture("llama", interleaved=("q_proj", "k_proj"), with_experts="mixtral"),
    "qwen2": Architecture("qwen2"),
    "qwen3": Architecture("qwen3"),
    "qwen35": _QWEN3_5,
    "qwen35moe": _QWEN3_5._replace(with_experts="qwen3_5_moe_text"),
    "qwen3next": _QWEN3_5._replace(with_experts="qwen3_next"),
    "qwen3moe": Architecture(
        "qwen3",
        keys={**_KEYS, "expert_feed_forward_length": ("moe_intermediate_size", Count)},
        with_experts="qwen3_moe",
    ),
}


def _translate(name: str, table: Mapping[str, str]) -> str | None:
    """A few names have no ending, such as `.weight`."""
    stem = name if NUMBER.sub("{}", name) in table else name.rpartition(".")[0]
    found = None if "{" in stem else table.get(NUMBER.sub("{}", stem))
    return found and f"{found.format(*NUMBER.findall(stem))}{name.removeprefix(stem)}"

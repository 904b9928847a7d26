"""What llama.cpp's converter does to Qwen3.5 and Qwen3-Next, as keys, tensor names and views.

It adds one to the norms' weights, and saves -exp(A_log). For Qwen3.5 it also reorders DeltaNet's
value heads: first the first of every key head, then the second of every key head, and so on.
"""

from collections.abc import Mapping
from typing import Annotated, Any

from msgspec import Meta

from baton.model_files import Count
from baton.models.arch.experts import any_of
from baton.models.arch.qwen3_5 import ATTENTION, DELTA_NET, fused
from baton.models.weights.views import View, Views

_Heads = Annotated[int, Meta(gt=0, le=1024)]

KEYS: Mapping[str, tuple[str, Any]] = {
    "ssm.conv_kernel": ("linear_conv_kernel_dim", Count),
    "ssm.state_size": ("linear_key_head_dim", Count),
    "ssm.group_count": ("linear_num_key_heads", _Heads),
    "ssm.time_step_rank": ("linear_num_value_heads", _Heads),
    "full_attention_interval": ("full_attention_interval", Count),
    "expert_feed_forward_length": ("moe_intermediate_size", Count),
    "expert_shared_feed_forward_length": ("shared_expert_intermediate_size", Count),
}
REQUIRED = tuple(
    f"ssm.{key}"
    for key in ("conv_kernel", "state_size", "group_count", "time_step_rank", "inner_size")
)
TENSORS = {
    "blk.{}.post_attention_norm": "model.layers.{}.post_attention_layernorm",
    "blk.{}.attn_qkv": f"{DELTA_NET}.in_proj_qkv",
    "blk.{}.attn_gate": f"{DELTA_NET}.in_proj_z",
    "blk.{}.attn_qkv_gate": f"{DELTA_NET}.in_proj_qkv_z",
    "blk.{}.ssm_in": f"{DELTA_NET}.in_proj_qkvz",
    "blk.{}.ssm_beta": f"{DELTA_NET}.in_proj_b",
    "blk.{}.ssm_alpha": f"{DELTA_NET}.in_proj_a",
    "blk.{}.ssm_beta_alpha": f"{DELTA_NET}.in_proj_b_a",
    "blk.{}.ssm_ba": f"{DELTA_NET}.in_proj_ba",
    "blk.{}.ssm_conv1d": f"{DELTA_NET}.conv1d",
    "blk.{}.ssm_a": f"{DELTA_NET}.A",
    "blk.{}.ssm_dt": f"{DELTA_NET}.dt",
    "blk.{}.ssm_norm": f"{DELTA_NET}.norm",
    "blk.{}.ssm_out": f"{DELTA_NET}.out_proj",
    "blk.{}.ffn_gate_up_exps": "model.layers.{}.mlp.experts.gate_up_proj",
    "blk.{}.ffn_gate_inp_shexp": "model.layers.{}.mlp.shared_expert_gate",
    "blk.{}.ffn_gate_shexp": "model.layers.{}.mlp.shared_expert.gate_proj",
    "blk.{}.ffn_up_shexp": "model.layers.{}.mlp.shared_expert.up_proj",
    "blk.{}.ffn_down_shexp": "model.layers.{}.mlp.shared_expert.down_proj",
}


def views(fields: Mapping[str, Any]) -> Views:
    """Takes the fields of config.json. Versions of the converter fuse different projections."""
    key_heads, heads = fields["linear_num_key_heads"], fields["linear_num_value_heads"]
    keys = key_heads * fields["linear_key_head_dim"]
    values = heads * fields["linear_value_head_dim"]
    qkv = {"in_proj_q": keys, "in_proj_k": keys, "in_proj_v": values}
    qkvz, ba = qkv | {"in_proj_z": values}, {"in_proj_b": heads, "in_proj_a": heads}

    def by_key_head(parts: dict[str, int]) -> dict[str, int]:
        return {name: size // key_heads for name, size in parts.items()}

    def alone(name: str, source: str = "", **how: Any) -> Views:
        return {f"{DELTA_NET}.{name}": [View(f"{DELTA_NET}.{source or name}", **how)]}

    order: tuple[int, ...] = ()
    if fields["model_type"] != "qwen3_next" and heads > key_heads:
        order = tuple(i for first in range(key_heads) for i in range(first, heads, key_heads))
    found = any_of(
        fused(ATTENTION, "q_proj", dict.fromkeys(("q_proj", "gate_proj"), fields["head_dim"])),
        fused(DELTA_NET, "conv1d", {"conv1d_q": keys, "conv1d_k": keys, "conv1d_v": values}),
        fused(DELTA_NET, "in_proj_qkv", qkv),
        *(alone(f"in_proj_{name}.weight") for name in "zba"),
        fused(DELTA_NET, "in_proj_qkv_z", qkvz),
        fused(DELTA_NET, "in_proj_b_a", ba),
        fused(DELTA_NET, "in_proj_qkvz", by_key_head(qkvz)),
        fused(DELTA_NET, "in_proj_ba", by_key_head(ba)),
        alone("A_log", "A", minus_exp=True),
        alone("dt_bias", "dt.bias"),
        alone("out_proj.weight", column_order=order),
    )
    as_saved = ("q_proj", "gate_proj", "_q", "_k", "out_proj")  # their rows are not value heads
    return {
        name: each
        if name.removesuffix(".weight").endswith(as_saved)
        else [view._replace(row_order=order) for view in each]
        for name, each in found.items()
    }

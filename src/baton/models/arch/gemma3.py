"""Gemma 3's text model: mostly sliding windows, a GELU gate, and a norm on each side of a block.

The layers that have a window have rotary positions of their own.
"""

from typing import ClassVar

from msgspec import Struct
from msgspec.structs import replace

from baton.backends.ops import HeadNorms, Ops, Split, V, Weight
from baton.model_files import Count, Positive
from baton.models.arch.llama import Llama, full_every, sizes
from baton.models.rope_fields import RopeFields, Theta
from baton.models.weights.views import View, Views
from baton.protocol.model import ModelConfig, Options, Rope


def forward(config: ModelConfig, ops: Ops[V]) -> V:
    embedding = Weight("model.embed_tokens.weight", (config.vocab, config.hidden), "vocab")
    x = ops.scale(ops.embed(embedding), config.hidden**0.5)
    if config.media_depth:
        x = ops.merge_media(x, 0)
    for layer in range(config.layers):
        x = decoder_layer(config, ops, x, layer)
    return output_block(config, ops, x, embedding)


def output_block(config: ModelConfig, ops: Ops[V], x: V, embedding: Weight) -> V:
    x = ops.rms_norm(x, Weight("model.norm.weight", (config.hidden,)), config.norm_epsilon)
    x = ops.take_pooled(x)
    if not config.generates:
        return x
    head = embedding if config.tied else Weight("lm_head.weight", embedding.shape, "vocab")
    logits, cap = ops.linear(x, head), float(config.options["logit_cap"])
    return ops.softcap(logits, cap) if cap else logits


def decoder_layer(config: ModelConfig, ops: Ops[V], x: V, layer: int) -> V:
    def weight(name: str, split: Split, *shape: int) -> Weight:
        return Weight(f"model.layers.{layer}.{name}.weight", shape, split)

    def norm(name: str, value: V) -> V:
        return ops.rms_norm(value, weight(name, "whole", hidden), config.norm_epsilon)

    hidden, inner = config.hidden, config.intermediate
    queries, keys = config.heads * config.head_dim, config.kv_heads * config.head_dim

    qkv = ops.linear(
        norm("input_layernorm", x),
        weight("self_attn.q_proj", "heads", queries, hidden),
        weight("self_attn.k_proj", "heads", keys, hidden),
        weight("self_attn.v_proj", "heads", keys, hidden),
    )
    q_norm = weight("self_attn.q_norm", "whole", config.head_dim)
    k_norm = weight("self_attn.k_norm", "whole", config.head_dim)
    # Once the last layer has written its KV, only rows that need logits matter.
    last = layer == config.layers - 1
    attended = ops.attention(
        qkv,
        layer,
        wanted_only=last,
        norms=HeadNorms(q_norm, k_norm, config.norm_epsilon),
        scale=float(config.options["attention_scale"]),
    )
    if last:
        x = ops.keep_wanted(x)
    out = ops.linear(attended, weight("self_attn.o_proj", "columns", hidden, queries))
    x = ops.add(x, norm("post_attention_layernorm", out))

    gated = ops.glu(
        norm("pre_feedforward_layernorm", x),
        weight("mlp.gate_proj", "rows", inner, hidden),
        weight("mlp.up_proj", "rows", inner, hidden),
        "gelu",
    )
    out = ops.linear(gated, weight("mlp.down_proj", "columns", hidden, inner))
    return ops.add(x, norm("post_feedforward_layernorm", out))


# Every norm multiplies by one more than its saved weight.
_NORMS = (
    "model.norm.weight",
    "model.layers.{}.input_layernorm.weight",
    "model.layers.{}.self_attn.q_norm.weight",
    "model.layers.{}.self_attn.k_norm.weight",
    "model.layers.{}.post_attention_layernorm.weight",
    "model.layers.{}.pre_feedforward_layernorm.weight",
    "model.layers.{}.post_feedforward_layernorm.weight",
)
_VARIANTS: dict[str, object] = {
    "hidden_activation": "gelu_pytorch_tanh",
    "attention_bias": False,
    "attn_logit_softcapping": None,
}


class _RopeByLayerType(Struct, forbid_unknown_fields=True):
    full_attention: RopeFields | None = None
    sliding_attention: RopeFields | None = None


class Gemma3(Llama):
    num_key_value_heads: Count | None = 4
    head_dim: Count | None = 256
    max_position_embeddings: Count = 131072
    tie_word_embeddings: bool = True
    query_pre_attn_scalar: Positive = 256
    final_logit_softcapping: Positive | None = None
    sliding_window: int | None = 4096
    rope_parameters: _RopeByLayerType | None = None  # type: ignore[assignment]
    # Older configs have these two, `rope_theta` and `rope_scaling` in place of `layer_types` and
    # `rope_parameters`.
    sliding_window_pattern: Count | None = None
    rope_local_base_freq: Theta | None = None

    # transformers does not read `hidden_act` for this model.
    fixed: ClassVar[dict[str, object]] = _VARIANTS | {
        name: value for name, value in Llama.fixed.items() if name != "hidden_act"
    }
    left_to_transformers = tuple(_VARIANTS)
    headless = "Gemma3TextModel"
    nested_defaults = sizes(262208, 2304, 9216, 26, 8)
    views: ClassVar[Views] = {name: [View(name, plus_one=True)] for name in _NORMS}
    unused = ("vision_tower", "multi_modal_projector")

    @staticmethod
    def forward(config: ModelConfig, ops: Ops[V]) -> V:
        return forward(config, ops)

    def __post_init__(self) -> None:
        period = self.sliding_window_pattern or 6
        self.layer_types = self.layer_types or full_every(period, self.num_hidden_layers)

    def model_config(self) -> ModelConfig:
        config = super().model_config()
        fields = (self.rope_parameters or _RopeByLayerType()).sliding_attention
        rope = self._rope(fields, self.rope_local_base_freq or 1e4, config.head_dim)
        cache = [replace(group, rope=rope) if group.window else group for group in config.attention]
        return replace(config, cache=tuple(cache))

    def options(self) -> Options:
        return {
            "attention_scale": self.query_pre_attn_scalar**-0.5,
            "logit_cap": self.final_logit_softcapping or 0.0,
        }

    def sliding(self) -> tuple[int | None, int]:
        return self.sliding_window, 0

    def rope(self, head_dim: int) -> Rope:
        fields = (self.rope_parameters or _RopeByLayerType()).full_attention
        return self._rope(self.rope_scaling or fields, self.rope_theta or 1e6, head_dim)

    def _rope(self, fields: RopeFields | None, theta: float, head_dim: int) -> Rope:
        one_type = replace(self, rope_scaling=fields, rope_parameters=None, rope_theta=theta)
        return Llama.rope(one_type, head_dim)

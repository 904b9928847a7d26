"""Llama: RMSNorm, grouped-query attention with rotary positions, and a SwiGLU MLP.

Most other families subclass its config, and share its forward pass or its blocks.
"""

from collections.abc import Callable
from typing import ClassVar, Literal

from msgspec.structs import replace

from baton.backends.ops import HeadNorms, Ops, Split, V, Weight
from baton.errors import SetupError
from baton.model_files import Count, Positive
from baton.models.arch.base import Architecture
from baton.models.rope_fields import RopeFields, Theta
from baton.protocol.model import ModelConfig, Options, Rope, attention_groups

LayerType = Literal["full_attention", "sliding_attention"]


def attention_block(
    config: ModelConfig,
    ops: Ops[V],
    x: V,
    layer: int,
    prefix: str,
    factor: float = 1,
    scale: float | None = None,
) -> V:
    """x + factor * attention. `scale` replaces the usual multiplier of the scores."""

    def weight(name: str, split: Split, *shape: int) -> Weight:
        return Weight(f"{prefix}.{name}.weight", shape, split)

    def bias(name: str, width: int, split: Split = "heads") -> Weight:
        return Weight(f"{prefix}.self_attn.{name}.bias", (width,), split)

    hidden, options = config.hidden, config.options
    queries, keys = config.heads * config.head_dim, config.kv_heads * config.head_dim

    qkv_biases = bias("q_proj", queries), bias("k_proj", keys), bias("v_proj", keys)
    qkv = ops.linear(
        ops.rms_norm(x, weight("input_layernorm", "whole", hidden), config.norm_epsilon),
        weight("self_attn.q_proj", "heads", queries, hidden),
        weight("self_attn.k_proj", "heads", keys, hidden),
        weight("self_attn.v_proj", "heads", keys, hidden),
        biases=qkv_biases if options.get("qkv_bias") else (),
    )
    q_norm = weight("self_attn.q_norm", "whole", config.head_dim)
    k_norm = weight("self_attn.k_norm", "whole", config.head_dim)
    norms = HeadNorms(q_norm, k_norm, config.norm_epsilon) if options.get("qk_norm") else None
    # Once the last layer has written its KV, only rows that need logits matter.
    last = layer == config.layers - 1
    attended = ops.attention(qkv, layer, wanted_only=last, norms=norms, scale=scale)
    if last:
        x = ops.keep_wanted(x)
    o_proj = weight("self_attn.o_proj", "columns", hidden, queries)
    o_bias = [bias("o_proj", hidden, "whole")] if options.get("output_bias") else []
    if factor == 1:
        return ops.add_linear(x, attended, o_proj, o_bias)
    return ops.add(x, ops.linear(attended, o_proj, biases=o_bias), factor)


def mlp_block(config: ModelConfig, ops: Ops[V], x: V, prefix: str, factor: float = 1) -> V:
    """x + factor * MLP."""
    hidden, inner = config.hidden, config.intermediate
    norm = Weight(f"{prefix}.post_attention_layernorm.weight", (hidden,))
    gate = Weight(f"{prefix}.mlp.gate_proj.weight", (inner, hidden), "rows")
    up = Weight(f"{prefix}.mlp.up_proj.weight", (inner, hidden), "rows")
    down = Weight(f"{prefix}.mlp.down_proj.weight", (hidden, inner), "columns")
    gated = ops.glu(ops.rms_norm(x, norm, config.norm_epsilon), gate, up)
    if factor == 1:
        return ops.add_linear(x, gated, down)
    return ops.add(x, ops.linear(gated, down), factor)


def decoder_layer(config: ModelConfig, ops: Ops[V], x: V, layer: int, prefix: str) -> V:
    """`layer` is the layer's place in the KV cache, and `prefix` begins its tensors' names."""
    x = attention_block(config, ops, x, layer, prefix)
    return mlp_block(config, ops, x, prefix)


def forward(config: ModelConfig, ops: Ops[V], decoder_layer: Callable[..., V] = decoder_layer) -> V:
    x = ops.embed(embedding_of(config))
    for layer in range(config.layers):
        if layer < config.media_depth:
            x = ops.merge_media(x, layer)
        x = decoder_layer(config, ops, x, layer, f"model.layers.{layer}")
    return output_layer(config, ops, x)


def embedding_of(config: ModelConfig) -> Weight:
    return Weight("model.embed_tokens.weight", (config.vocab, config.hidden), "vocab")


def output_layer(config: ModelConfig, ops: Ops[V], x: V) -> V:
    embedding = embedding_of(config)
    x = ops.rms_norm(x, Weight("model.norm.weight", (config.hidden,)), config.norm_epsilon)
    x = ops.take_pooled(x)
    if not config.generates:
        return x
    head = embedding if config.tied else Weight("lm_head.weight", embedding.shape, "vocab")
    return ops.linear(x, head)


def sizes(*values: int) -> dict[str, int]:
    """Names the values of `Llama`'s required fields, given in their order."""
    names = "vocab_size hidden_size intermediate_size num_hidden_layers num_attention_heads"
    return dict(zip(names.split(), values, strict=True))


def full_every(period: int, layers: int) -> list[LayerType]:
    """The layers' types, if all but the last of each `period` layers have a window."""
    return ["sliding_attention" if (i + 1) % period else "full_attention" for i in range(layers)]


class Llama(Architecture):
    vocab_size: Count
    hidden_size: Count
    intermediate_size: Count
    num_hidden_layers: Count
    num_attention_heads: Count
    num_key_value_heads: Count | None = None
    head_dim: Count | None = None
    max_position_embeddings: Count = 2048
    original_max_position_embeddings: Count | None = None
    rms_norm_eps: Positive = 1e-6
    rope_theta: Theta | None = None
    rope_scaling: RopeFields | None = None
    rope_parameters: RopeFields | None = None
    tie_word_embeddings: bool = False
    attention_bias: bool | None = None
    sliding_window: int | None = None
    layer_types: list[LayerType] | None = None

    fixed: ClassVar[dict[str, object]] = {
        "hidden_act": "silu",
        "mlp_bias": False,
        "rope_interleaved": False,
        "rope_traditional": False,
        "logit_scale": 1.0,
        "partial_rotary_factor": 1.0,
        "use_mrope": False,
        "qk_layer_norms": False,
        "is_causal": True,
        "use_bidirectional_attention": False,
        "dual_chunk_attention_config": None,
        "attention_chunk_size": None,
        "per_layer_config": {},
    }
    left_to_transformers: ClassVar[tuple[str, ...]] = ("hidden_act", "mlp_bias")
    nested_defaults = sizes(32000, 4096, 11008, 32, 32)

    @staticmethod
    def forward(config: ModelConfig, ops: Ops[V]) -> V:
        return forward(config, ops)

    def model_config(self) -> ModelConfig:
        kv_heads = self.num_key_value_heads or self.num_attention_heads
        if self.num_attention_heads % kv_heads:
            raise SetupError("num_key_value_heads must divide num_attention_heads")
        head_dim = self.head_dim or self.hidden_size // self.num_attention_heads
        rope = self.rope(head_dim)
        # Qwen's recipe adds yarn to a config and leaves max_position_embeddings as it was.
        stretched = int(rope.factor * rope.original_positions) if rope.kind == "yarn" else 0
        return ModelConfig(
            vocab=self.vocab_size,
            hidden=self.hidden_size,
            intermediate=self.intermediate_size,
            layers=self.num_hidden_layers,
            heads=self.num_attention_heads,
            kv_heads=kv_heads,
            head_dim=head_dim,
            max_positions=max(self.max_position_embeddings, stretched),
            norm_epsilon=self.rms_norm_eps,
            rope=rope,
            tied=self.tie_word_embeddings,
            options=self.options(),
            cache=attention_groups(self._windows()),
        )

    def options(self) -> Options:
        return {"qkv_bias": bool(self.attention_bias), "output_bias": bool(self.attention_bias)}

    def rope(self, head_dim: int) -> Rope:
        fields = self.rope_scaling or self.rope_parameters or RopeFields()
        original = self.original_max_position_embeddings or fields.original_max_position_embeddings
        rope = fields.read(self.rope_theta or 10000.0, original or self.max_position_embeddings)
        if len(fields.rope_freqs) not in (0, head_dim // 2):
            raise SetupError(f"rope_freqs must have {head_dim // 2} values, half of head_dim")
        return replace(rope, divisors=fields.rope_freqs)

    def sliding(self) -> tuple[int | None, int]:
        """The window's size, and the first layer that has it unless `layer_types` is given."""
        if self.sliding_window is not None:
            name = type(self).__name__
            raise SetupError(f"sliding_window = {self.sliding_window} is not supported for {name}")
        return None, 0

    def _windows(self) -> list[int]:
        size, first = self.sliding()
        slides = [size is not None and i >= first for i in range(self.num_hidden_layers)]
        if self.layer_types is not None:
            slides = [kind == "sliding_attention" for kind in self.layer_types]
        if len(slides) != self.num_hidden_layers:
            raise SetupError("layer_types must have num_hidden_layers entries")
        if any(slides) and (size or 0) < 1:
            raise SetupError("there are sliding layers, but no positive sliding_window is in use")
        return [(size or 0) * each for each in slides]

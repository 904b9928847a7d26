"""The decoder of Llama, Mistral, Qwen2 and Qwen3."""

from baton.backends.ops import HeadNorms, Ops, V, Weight
from baton.protocol.model import ModelConfig


def forward(config: ModelConfig, ops: Ops[V]) -> V:
    """Logits for the rows that want them."""
    embedding = Weight("model.embed_tokens.weight", (config.vocab, config.hidden))
    x = ops.embed(embedding)
    for layer in range(config.layers):
        if layer < config.media_depth:
            x = ops.merge_media(x, layer)
        x = _layer(config, ops, x, layer)
    x = ops.rms_norm(x, Weight("model.norm.weight", (config.hidden,)), config.norm_epsilon)
    x = ops.take_pooled(x)
    if not config.generates:
        return x
    return ops.linear(x, embedding if config.tied else Weight("lm_head.weight", embedding.shape))


def _layer(config: ModelConfig, ops: Ops[V], x: V, layer: int) -> V:
    def weight(name: str, *shape: int) -> Weight:
        return Weight(f"model.layers.{layer}.{name}.weight", shape)

    def bias(name: str, width: int) -> Weight:
        return Weight(f"model.layers.{layer}.self_attn.{name}.bias", (width,))

    hidden, inner = config.hidden, config.intermediate
    queries, keys = config.heads * config.head_dim, config.kv_heads * config.head_dim

    qkv_biases = bias("q_proj", queries), bias("k_proj", keys), bias("v_proj", keys)
    qkv = ops.linear(
        ops.rms_norm(x, weight("input_layernorm", hidden), config.norm_epsilon),
        weight("self_attn.q_proj", queries, hidden),
        weight("self_attn.k_proj", keys, hidden),
        weight("self_attn.v_proj", keys, hidden),
        biases=qkv_biases if config.qkv_bias else (),
    )
    norms = HeadNorms(
        weight("self_attn.q_norm", config.head_dim),
        weight("self_attn.k_norm", config.head_dim),
        config.norm_epsilon,
    )
    # Once the last layer has written its KV, only rows that need logits matter.
    last = layer == config.layers - 1
    attended = ops.attention(
        qkv,
        layer,
        wanted_only=last,
        window=config.windows[layer] if config.windows else 0,
        norms=norms if config.qk_norm else None,
    )
    if last:
        x = ops.keep_wanted(x)
    output_bias = [bias("o_proj", hidden)] if config.output_bias else []
    x = ops.add_linear(x, attended, weight("self_attn.o_proj", hidden, queries), output_bias)

    gated = ops.swiglu(
        ops.rms_norm(x, weight("post_attention_layernorm", hidden), config.norm_epsilon),
        weight("mlp.gate_proj", inner, hidden),
        weight("mlp.up_proj", inner, hidden),
    )
    return ops.add_linear(x, gated, weight("mlp.down_proj", hidden, inner))

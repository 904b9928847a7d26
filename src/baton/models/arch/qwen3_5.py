"""Qwen3.5's text model: most layers have gated DeltaNet, and the others have gated attention.

Only the first quarter of a head is rotated. Later releases keep this `model_type`.
"""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal

from msgspec import Meta
from msgspec.structs import replace

from baton.backends.ops import DeltaNet, HeadNorms, Ops, Split, V, Weight
from baton.errors import SetupError
from baton.model_files import Count, convert
from baton.models.arch import llama
from baton.models.rope_fields import MRopeFields
from baton.models.weights.views import Part, View, Views
from baton.protocol.model import AttentionLayers, ModelConfig, RecurrentLayers, Rope


def delta_net_block(config: ModelConfig, ops: Ops[V], x: V, layer: int, prefix: str) -> V:
    sizes, hidden, module = config.recurrent, config.hidden, f"{prefix}.linear_attn"
    assert sizes

    def weight(name: str, *shape: int, small: bool = False) -> Weight:
        return Weight(f"{module}.{name}", shape, "heads", sizes.key_heads, small)

    def conv(name: str, channels: int) -> Weight:
        return weight(f"conv1d_{name}.weight", channels, sizes.conv_width, small=True)

    heads = sizes.value_heads
    keys, values = sizes.key_heads * sizes.key_dim, heads * sizes.value_dim

    normed = _input_norm(config, ops, x, prefix)
    qkv = ops.linear(
        normed,
        weight("in_proj_q.weight", keys, hidden),
        weight("in_proj_k.weight", keys, hidden),
        weight("in_proj_v.weight", values, hidden),
    )
    z = ops.linear(normed, weight("in_proj_z.weight", values, hidden))
    b = ops.linear(normed, weight("in_proj_b.weight", heads, hidden, small=True))
    a = ops.linear(normed, weight("in_proj_a.weight", heads, hidden, small=True))
    convs = conv("q", keys), conv("k", keys), conv("v", values)
    weights = DeltaNet(convs, weight("A_log", heads), weight("dt_bias", heads))
    mixed = ops.delta_net(qkv, b, a, layer, weights)

    norm = Weight(f"{module}.norm.weight", (sizes.value_dim,))
    gated = ops.gate(ops.rms_norm(mixed, norm, config.norm_epsilon), z, "silu")
    x = ops.add_linear(x, gated, Weight(f"{module}.out_proj.weight", (hidden, values), "columns"))
    return ops.keep_wanted(x) if layer == config.layers - 1 else x


def attention_block(config: ModelConfig, ops: Ops[V], x: V, layer: int, prefix: str) -> V:
    def weight(name: str, split: Split, *shape: int) -> Weight:
        return Weight(f"{prefix}.self_attn.{name}.weight", shape, split)

    hidden = config.hidden
    queries, keys = config.heads * config.head_dim, config.kv_heads * config.head_dim

    normed = _input_norm(config, ops, x, prefix)
    qkv = ops.linear(
        normed,
        weight("q_proj", "heads", queries, hidden),
        weight("k_proj", "heads", keys, hidden),
        weight("v_proj", "heads", keys, hidden),
    )
    q_norm, k_norm = (weight(name, "whole", config.head_dim) for name in ("q_norm", "k_norm"))
    norms = HeadNorms(q_norm, k_norm, config.norm_epsilon)
    # Once the last layer has written its KV, only rows that need logits matter.
    last = layer == config.layers - 1
    attended = ops.attention(qkv, layer, wanted_only=last, norms=norms)
    if last:
        x = ops.keep_wanted(x)
        normed = _input_norm(config, ops, x, prefix)
    gates = ops.linear(normed, weight("gate_proj", "heads", queries, hidden))
    gated = ops.gate(attended, gates, "sigmoid")
    return ops.add_linear(x, gated, weight("o_proj", "columns", hidden, queries))


def _input_norm(config: ModelConfig, ops: Ops[V], x: V, prefix: str) -> V:
    scale = Weight(f"{prefix}.input_layernorm.weight", (config.hidden,))
    return ops.rms_norm(x, scale, config.norm_epsilon)


def mixer_block(config: ModelConfig, ops: Ops[V], x: V, layer: int, prefix: str) -> V:
    is_recurrent = config.recurrent and layer in config.recurrent.layers
    return (delta_net_block if is_recurrent else attention_block)(config, ops, x, layer, prefix)


def decoder_layer(config: ModelConfig, ops: Ops[V], x: V, layer: int, prefix: str) -> V:
    return llama.mlp_block(config, ops, mixer_block(config, ops, x, layer, prefix), prefix)


def draft_forward(config: ModelConfig, ops: Ops[V], decoder_layer: Callable[..., V]) -> V:
    """The multi-token head. It takes a token, and the hidden state that it was drawn from."""

    def normed(x: V, name: str) -> V:
        scale = Weight(f"model.pre_fc_norm_{name}.weight", (config.hidden,))
        return ops.rms_norm(x, scale, config.norm_epsilon)

    embedding, square = llama.embedding_of(config), (config.hidden, config.hidden)
    tokens = normed(ops.embed(embedding), "embedding")
    states = normed(ops.merge_media(ops.embed(embedding), 0), "hidden")  # they replace every row
    x = ops.linear(tokens, Weight("model.fc_embedding.weight", square))
    x = ops.add_linear(x, states, Weight("model.fc_hidden.weight", square))
    return llama.output_layer(config, ops, decoder_layer(config, ops, x, 0, "model.layers.0"))


DELTA_NET, ATTENTION = "model.layers.{}.linear_attn", "model.layers.{}.self_attn"
# These multiply by one more than their saved weights. DeltaNet's own norm does not.
_NORMS = (
    "model.norm.weight",
    "model.pre_fc_norm_embedding.weight",
    "model.pre_fc_norm_hidden.weight",
    "model.layers.{}.input_layernorm.weight",
    "model.layers.{}.post_attention_layernorm.weight",
    f"{ATTENTION}.q_norm.weight",
    f"{ATTENTION}.k_norm.weight",
)


def fused(module: str, source: str, parts: Mapping[str, int], **how: Any) -> Views:
    """The rows of `source` hold so many of each of `parts` in turn, once or over and over."""
    sizes = tuple(parts.values())
    return {
        f"{module}.{name}.weight": [View(f"{module}.{source}.weight", rows=Part(sizes, i), **how)]
        for i, name in enumerate(parts)
    }


class Qwen3_5(llama.Llama):
    vocab_size: Count = 248320
    hidden_size: Count = 4096
    intermediate_size: Count = 12288
    num_hidden_layers: Count = 32
    num_attention_heads: Count = 16
    num_key_value_heads: Count | None = 4
    head_dim: Count = 256
    max_position_embeddings: Count = 32768
    rope_scaling: MRopeFields | None = None
    rope_parameters: MRopeFields | None = None
    partial_rotary_factor: Annotated[float, Meta(gt=0, le=1)] = 0.25
    linear_conv_kernel_dim: Count = 4
    linear_key_head_dim: Count = 128
    linear_value_head_dim: Count = 128
    linear_num_key_heads: Count = 16
    linear_num_value_heads: Count = 32
    layer_types: list[Literal["linear_attention", "full_attention"]] | None = None  # type: ignore[assignment]
    full_attention_interval: Count = 4  # used if there is no `layer_types`
    output_gate_type: Literal["silu", "swish"] | None = None  # two names for DeltaNet's gate

    fixed: ClassVar[dict[str, object]] = {
        **{name: v for name, v in llama.Llama.fixed.items() if name != "partial_rotary_factor"},
        "attention_bias": False,
        "attn_output_gate": True,
    }
    left_to_transformers = ()
    headless = "Qwen3_5TextModel"
    nested_defaults: ClassVar[dict[str, int]] = {}
    views: ClassVar[Views] = {name: [View(name, plus_one=True)] for name in _NORMS}
    unused: ClassVar[tuple[str, ...]] = ("visual", "mtp")

    @staticmethod
    def forward(config: ModelConfig, ops: Ops[V]) -> V:
        return llama.forward(config, ops, decoder_layer)

    @staticmethod
    def draft_forward(config: ModelConfig, ops: Ops[V]) -> V:
        return draft_forward(config, ops, decoder_layer)

    @classmethod
    def views_for(cls, fields: dict[str, Any], path: Path) -> Views:
        model = convert(fields, cls, path)
        head = {"q_proj": model.head_dim, "gate_proj": model.head_dim}
        return {
            **cls.views,
            **fused(ATTENTION, "q_proj", head),
            **fused(DELTA_NET, "conv1d", model.channels("conv1d"), squeezed=True),
            **model.projections(),
        }

    def projections(self) -> Views:
        return fused(DELTA_NET, "in_proj_qkv", self.channels("in_proj"))

    def channels(self, name: str) -> dict[str, int]:
        """The widths of DeltaNet's queries, keys and values."""
        keys = self.linear_num_key_heads * self.linear_key_head_dim
        values = self.linear_num_value_heads * self.linear_value_head_dim
        return {f"{name}_q": keys, f"{name}_k": keys, f"{name}_v": values}

    def model_config(self) -> ModelConfig:
        layers = range(self.num_hidden_layers)
        attends = [(i + 1) % self.full_attention_interval == 0 for i in layers]
        if self.layer_types is not None:
            attends = [kind == "full_attention" for kind in self.layer_types]
        if len(attends) != len(layers):
            raise SetupError("layer_types must have num_hidden_layers entries")
        if len(set(attends)) < 2:
            raise SetupError("layer_types must have both linear_attention and full_attention")
        if self.linear_num_value_heads % self.linear_num_key_heads:
            raise SetupError("linear_num_key_heads must divide linear_num_value_heads")
        recurrent = RecurrentLayers(
            tuple(i for i in layers if not attends[i]),
            key_heads=self.linear_num_key_heads,
            value_heads=self.linear_num_value_heads,
            key_dim=self.linear_key_head_dim,
            value_dim=self.linear_value_head_dim,
            conv_width=self.linear_conv_kernel_dim,
        )
        config = llama.Llama.model_config(replace(self, layer_types=None))
        attention = AttentionLayers(tuple(i for i in layers if attends[i]))
        return replace(config, cache=(attention, recurrent))

    def rope(self, head_dim: int) -> Rope:
        fields = self.rope_scaling or self.rope_parameters or MRopeFields()
        dims = int(head_dim * (fields.partial_rotary_factor or self.partial_rotary_factor))
        if dims % 2 or not 0 < dims <= head_dim:
            raise SetupError(f"partial_rotary_factor gives {dims} of {head_dim} dimensions to pair")
        whole = replace(self, rope_scaling=replace(fields, partial_rotary_factor=None))
        return replace(llama.Llama.rope(whole, dims), dims=dims, axes=self.axes(fields, dims))

    def axes(self, fields: MRopeFields, dims: int) -> tuple[int, ...]:
        """The axes take turns, and time has the pairs that height and width do not need."""
        section = fields.mrope_section or (11, 11, 10)
        return tuple(i % 3 if i // 3 < section[i % 3] else 0 for i in range(dims // 2))

"""Gemma 4's text model: Gemma 3's layers, with normalised values and wider heads in full attention.

The rest depends on the size:
- E2B and E4B give each layer an embedding of its own, and their later layers share earlier KV.
- 12B, 26B-A4B and 31B project keys and values by one matrix in full attention.
- 26B-A4B has a mixture of experts beside each MLP.
"""

from typing import Annotated, ClassVar, Literal

from msgspec import Meta, Struct
from msgspec.structs import replace

from baton.backends.ops import HeadNorms, Ops, Split, V, Weight
from baton.errors import SetupError
from baton.model_files import Count, Positive
from baton.models.arch import experts
from baton.models.arch.gemma3 import output_block
from baton.models.arch.llama import Llama, full_every, sizes
from baton.models.rope_fields import Theta
from baton.protocol.model import AttentionLayers, ModelConfig, Options, Rope


def forward(config: ModelConfig, ops: Ops[V]) -> V:
    embedding = Weight("model.embed_tokens.weight", (config.vocab, config.hidden), "vocab")
    x = ops.scale(ops.embed(embedding), config.hidden**0.5)
    width = int(config.options["per_layer_width"])
    if width:
        inputs = per_layer_inputs(config, ops, x, width)
    for layer in range(config.layers):
        prefix = f"model.layers.{layer}"
        x = attention_block(config, ops, x, layer)
        x = feed_forward_block(config, ops, x, layer)
        if width:
            if layer == _last_with_kv(config):
                inputs = ops.keep_wanted(inputs)
            own = ops.columns(inputs, layer * width, (layer + 1) * width)
            x = per_layer_block(config, ops, x, own, prefix)
        x = ops.scale(x, Weight(f"{prefix}.layer_scalar", (1,)))
    return output_block(config, ops, x, embedding)


def attention_block(config: ModelConfig, ops: Ops[V], x: V, layer: int) -> V:
    prefix, hidden = f"model.layers.{layer}", config.hidden
    source = _kv_source(config, layer)
    group, shares_kv = config.attention_of(source), source != layer

    def projection(name: str, heads: int) -> Weight:
        shape = heads * group.head_dim, hidden
        return Weight(f"{prefix}.self_attn.{name}.weight", shape, "heads", heads)

    q = projection("q_proj", config.heads)
    k, v = projection("k_proj", group.kv_heads), projection("v_proj", group.kv_heads)
    if config.options["k_eq_v"] and not group.window:
        v = k
    normed = _norm(config, ops, x, f"{prefix}.input_layernorm")
    qkv = ops.linear(normed, q) if shares_kv else ops.linear(normed, q, k, v)
    q_norm = Weight(f"{prefix}.self_attn.q_norm.weight", (group.head_dim,))
    k_norm = None if shares_kv else Weight(f"{prefix}.self_attn.k_norm.weight", (group.head_dim,))
    # Once all the KV is written, only rows that need logits matter.
    attended = ops.attention(
        qkv,
        source,
        wanted_only=layer >= _last_with_kv(config),
        norms=HeadNorms(q_norm, k_norm, config.norm_epsilon, values=not shares_kv),
        scale=1.0,
        shares_kv=shares_kv,
    )
    if layer == _last_with_kv(config):
        x = ops.keep_wanted(x)
    o_proj = Weight(f"{prefix}.self_attn.o_proj.weight", (hidden, q.shape[0]), "columns")
    out = ops.linear(attended, o_proj)
    return ops.add(x, _norm(config, ops, out, f"{prefix}.post_attention_layernorm"))


def feed_forward_block(config: ModelConfig, ops: Ops[V], x: V, layer: int) -> V:
    prefix, hidden, options = f"model.layers.{layer}", config.hidden, config.options

    def norm(name: str, value: V) -> V:
        return _norm(config, ops, value, f"{prefix}.{name}")

    def mlp(name: str, split: Split, *shape: int) -> Weight:
        return Weight(f"{prefix}.mlp.{name}_proj.weight", shape, split)

    is_wide = options["double_wide_mlp"] and layer > _last_with_kv(config)
    width = config.intermediate * (2 if is_wide else 1)
    gate, up = mlp("gate", "rows", width, hidden), mlp("up", "rows", width, hidden)
    gated = ops.glu(norm("pre_feedforward_layernorm", x), gate, up, "gelu")
    out = ops.linear(gated, mlp("down", "columns", hidden, width))
    if count := int(options.get("experts", 0)):
        out, inner = norm("post_feedforward_layernorm_1", out), int(options["expert_width"])
        normed = ops.rms_norm(x, Weight(f"{prefix}.router.scale", (hidden,)), config.norm_epsilon)
        scores = ops.linear(normed, Weight(f"{prefix}.router.proj.weight", (count, hidden)))
        mixed = ops.experts(
            norm("pre_feedforward_layernorm_2", x),
            ops.scale(scores, hidden**-0.5),
            experts.experts_of(prefix, count, hidden, inner),
            chosen=int(options["chosen"]),
            activation="gelu",
            scales=Weight(f"{prefix}.router.per_expert_scale", (count,)),
        )
        out = ops.add(out, norm("post_feedforward_layernorm_2", mixed))
    return ops.add(x, norm("post_feedforward_layernorm", out))


def per_layer_inputs(config: ModelConfig, ops: Ops[V], x: V, width: int) -> V:
    """`width` columns for each layer: a row of a second table, plus a projection of the first."""
    total = config.layers * width
    table = Weight("model.embed_tokens_per_layer.weight", (config.vocab, total), "vocab")
    projection = Weight("model.per_layer_model_projection.weight", (total, config.hidden))
    norm = Weight("model.per_layer_projection_norm.weight", (width,))
    projected = ops.scale(ops.linear(x, projection), config.hidden**-0.5)
    embedded = ops.scale(ops.embed(table), width**0.5)
    return ops.scale(ops.add(embedded, ops.rms_norm(projected, norm, config.norm_epsilon)), 2**-0.5)


def per_layer_block(config: ModelConfig, ops: Ops[V], x: V, own: V, prefix: str) -> V:
    """Gates a layer's own input by x, and adds the result to x."""
    hidden, width = config.hidden, int(config.options["per_layer_width"])
    gates = ops.linear(x, Weight(f"{prefix}.per_layer_input_gate.weight", (width, hidden)))
    gated = ops.gate(own, gates, "gelu")
    out = ops.linear(gated, Weight(f"{prefix}.per_layer_projection.weight", (hidden, width)))
    return ops.add(x, _norm(config, ops, out, f"{prefix}.post_per_layer_input_norm"))


def _norm(config: ModelConfig, ops: Ops[V], x: V, module: str) -> V:
    return ops.rms_norm(x, Weight(f"{module}.weight", (config.hidden,)), config.norm_epsilon)


def _last_with_kv(config: ModelConfig) -> int:
    return max(group.layers[-1] for group in config.cache)


def _kv_source(config: ModelConfig, layer: int) -> int:
    """The layer whose KV this one reads, which may be itself."""
    return int(str(config.options["kv_sources"]).split()[layer])


_Size = Annotated[int, Meta(ge=0)]
_LayerNumber = Annotated[str, Meta(pattern=r"^[0-9]{1,4}$")]


class _Rope(Struct, forbid_unknown_fields=True):
    rope_theta: Theta
    rope_type: Literal["default", "proportional"] = "default"
    partial_rotary_factor: Annotated[float, Meta(gt=0, le=1)] = 1.0
    factor: Positive = 1.0

    def read(self, head_dim: int) -> Rope:
        """A proportional rope has the frequencies of a whole head, but only the fastest turn."""
        if self.rope_type == "default":
            return Rope(self.rope_theta, dims=head_dim)
        if not (pairs := int(self.partial_rotary_factor * head_dim // 2)):
            raise SetupError(f"partial_rotary_factor turns none of a head's {head_dim} dimensions")
        return Rope(self.rope_theta, "linear", self.factor, dims=head_dim, turning_pairs=pairs)


class _RopeByLayerType(Struct):
    full_attention: _Rope
    sliding_attention: _Rope

    @classmethod
    def default(cls) -> "_RopeByLayerType":
        return cls(_Rope(1e6, "proportional", 0.25), _Rope(1e4))


class _Heads(Struct, forbid_unknown_fields=True):
    """How a layer differs from the model's own sizes."""

    head_dim: Count | None = None
    num_key_value_heads: Count | None = None


class Gemma4(Llama):
    num_key_value_heads: Count | None = 4
    head_dim: Count | None = 256
    max_position_embeddings: Count = 131072
    tie_word_embeddings: bool = True
    sliding_window: int | None = 512
    rope_parameters: _RopeByLayerType | None = None  # type: ignore[assignment]
    final_logit_softcapping: Positive | None = None
    attention_k_eq_v: bool = False
    num_kv_shared_layers: _Size = 0
    use_double_wide_mlp: bool = False
    hidden_size_per_layer_input: _Size | None = 256
    vocab_size_per_layer_input: _Size = 262144
    enable_moe_block: bool = False
    num_experts: experts.ExpertCount | None = None
    top_k_experts: Count | None = None
    moe_intermediate_size: Count | None = None
    # Google publishes the next two. transformers saves `per_layer_config` in their place.
    global_head_dim: Count = 512
    num_global_key_value_heads: Count | None = None
    per_layer_config: dict[_LayerNumber, _Heads] | None = None

    fixed: ClassVar[dict[str, object]] = {
        "hidden_activation": "gelu_pytorch_tanh",
        "attention_bias": False,
        "is_causal": True,
        "use_bidirectional_attention": "vision",  # which leaves text causal
        "rope_scaling": None,
    }
    left_to_transformers = ()
    headless = "Gemma4TextModel"
    nested_defaults = sizes(262144, 2304, 9216, 30, 8)
    views = experts.any_of(
        # As Google publishes it.
        experts.stacked("experts.gate_up_proj", "experts.down_proj"),
        # As quantizers save it.
        experts.separate("experts", gate="gate_proj", up="up_proj", down="down_proj"),
        experts.separate("moe.experts", gate="gate_proj", up="up_proj", down="down_proj"),
    )
    unused: ClassVar[tuple[str, ...]] = (
        *("vision_tower", "audio_tower"),
        *("embed_vision", "embed_audio", "vision_embedder"),
    )

    @staticmethod
    def forward(config: ModelConfig, ops: Ops[V]) -> V:
        return forward(config, ops)

    def __post_init__(self) -> None:
        kinds = self.layer_types or full_every(6, self.num_hidden_layers)
        self.layer_types = [*kinds[:-1], "full_attention"]  # as transformers insists

    def model_config(self) -> ModelConfig:
        config = super().model_config()
        if self.hidden_size_per_layer_input and self.vocab_size_per_layer_input != config.vocab:
            raise SetupError("vocab_size_per_layer_input must equal vocab_size")
        groups = [self._with_heads(config, group) for group in config.attention]
        first_shared = config.layers - self.num_kv_shared_layers
        sources, cache = list(range(config.layers)), []
        for group in groups:
            if not (writers := tuple(i for i in group.layers if i < first_shared)):
                raise SetupError("num_kv_shared_layers leaves a type of layer with no KV to share")
            for layer in group.layers[len(writers) :]:
                sources[layer] = writers[-1]
            cache.append(replace(group, layers=writers))
        options = config.options | {"kv_sources": " ".join(map(str, sources))}
        return replace(config, cache=tuple(cache), options=options)

    def options(self) -> Options:
        options: Options = {
            "per_layer_width": self.hidden_size_per_layer_input or 0,
            "k_eq_v": self.attention_k_eq_v,
            "double_wide_mlp": self.use_double_wide_mlp and self.num_kv_shared_layers > 0,
            "logit_cap": self.final_logit_softcapping or 0.0,
        }
        if not self.enable_moe_block:
            return options
        count, chosen, width = self.num_experts, self.top_k_experts, self.moe_intermediate_size
        if not (count and chosen and width and chosen <= count):
            raise SetupError(
                "enable_moe_block needs moe_intermediate_size, num_experts, and a top_k_experts "
                "that is at most num_experts"
            )
        return options | {"experts": count, "chosen": chosen, "expert_width": width}

    def sliding(self) -> tuple[int | None, int]:
        return self.sliding_window, 0

    def rope(self, head_dim: int, *, slides: bool = True) -> Rope:
        ropes = self.rope_parameters or _RopeByLayerType.default()
        return (ropes.sliding_attention if slides else ropes.full_attention).read(head_dim)

    def _with_heads(self, config: ModelConfig, group: AttentionLayers) -> AttentionLayers:
        """Gives all the layers of one type their heads' shape and their rope."""
        if self.per_layer_config is not None:
            by_layer = {int(layer): heads for layer, heads in self.per_layer_config.items()}
            each = [by_layer.get(layer, _Heads()) for layer in group.layers]
        elif group.window:
            each = [_Heads()]
        else:
            count = self.num_global_key_value_heads if self.attention_k_eq_v else None
            each = [_Heads(self.global_head_dim, count)]
        (head_dim, kv_heads), *others = {
            (h.head_dim or config.head_dim, h.num_key_value_heads or config.kv_heads) for h in each
        }
        if others:
            raise SetupError("per_layer_config must give layers of one type the same heads")
        if config.heads % kv_heads:
            raise SetupError(f"a layer's {kv_heads} KV heads must divide num_attention_heads")
        rope = self.rope(head_dim, slides=bool(group.window))
        return replace(group, kv_heads=kv_heads, head_dim=head_dim, rope=rope)


class Gemma4Unified(Gemma4):
    """The 12B model, which takes in media without towers. Its text model has other defaults."""

    max_position_embeddings: Count = 262144
    sliding_window: int | None = 1024
    hidden_size_per_layer_input: _Size | None = 0

    headless = "Gemma4UnifiedTextModel"

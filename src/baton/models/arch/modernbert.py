"""ModernBERT: rotary positions, a gated MLP, LayerNorm before each block, and mostly windows."""

from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, cast

from msgspec import Meta

from baton.backends.ops import Activation, Ops, Split, V, Weight
from baton.errors import SetupError
from baton.model_files import Count, Positive, convert
from baton.models.arch.bidirectional import Bidirectional, read_activation
from baton.models.arch.llama import LayerType
from baton.models.head_layers import Dense, HeadActivation, HeadLayer, LayerNorm
from baton.models.rope_fields import RopeFields, Theta
from baton.models.weights.views import Part, View, Views
from baton.protocol.defaults import PoolingMode
from baton.protocol.model import ModelConfig, Rope

_QKV = ("attn.Wq", "attn.Wk", "attn.Wv")  # saved as one matrix, attn.Wqkv


def _norm(config: ModelConfig, ops: Ops[V], x: V, module: str) -> V:
    bias = Weight(f"{module}.bias", (config.hidden,)) if config.options["norm_bias"] else None
    scale = Weight(f"{module}.weight", (config.hidden,))
    return ops.layer_norm(x, scale, bias, config.norm_epsilon)


def _layer(config: ModelConfig, ops: Ops[V], x: V, layer: int) -> V:
    prefix, options = f"layers.{layer}", config.options
    hidden, inner = config.hidden, config.intermediate

    def weight(name: str, split: Split, *shape: int) -> Weight:
        return Weight(f"{prefix}.{name}.weight", shape, split)

    def biases(split: Split, *names: str) -> list[Weight]:
        found = [Weight(f"{prefix}.{name}.bias", (hidden,), split) for name in names]
        return found if options["attention_bias"] else []

    qkv = ops.linear(
        _norm(config, ops, x, f"{prefix}.attn_norm") if layer else x,
        *(weight(name, "heads", hidden, hidden) for name in _QKV),
        biases=biases("heads", *_QKV),
    )
    rope, window = config.rope, 0
    if str(options["layer_types"])[layer] == "s":
        rope, window = Rope(float(options["sliding_theta"])), int(options["window"])
    last = layer == config.layers - 1
    attended = ops.bidirectional_attention(qkv, wanted_only=last, rope=rope, window=window)
    if last:
        x = ops.keep_wanted(x)
    output = weight("attn.Wo", "columns", hidden, hidden)
    x = ops.add_linear(x, attended, output, biases("whole", "attn.Wo"))

    gated = ops.glu(
        _norm(config, ops, x, f"{prefix}.mlp_norm"),
        weight("mlp.gate", "rows", inner, hidden),
        weight("mlp.up", "rows", inner, hidden),
        cast(Activation, options["activation"]),
    )
    return ops.add_linear(x, gated, weight("mlp.Wo", "columns", hidden, inner))


class ModernBert(Bidirectional):
    max_position_embeddings: Count = 8192
    hidden_activation: str = "gelu"
    norm_eps: Positive = 1e-5
    norm_bias: bool = False
    attention_bias: bool = False
    local_attention: Annotated[int, Meta(ge=2)] = 128  # a window's width, over both sides
    global_attn_every_n_layers: Count = 3
    layer_types: list[LayerType] | None = None
    global_rope_theta: Theta = 160000.0
    local_rope_theta: Theta | None = 10000.0  # None means the global one
    rope_parameters: dict[LayerType, RopeFields | None] | None = None
    classifier_pooling: Literal["cls", "mean"] = "cls"
    classifier_activation: str = "gelu"
    classifier_bias: bool = False

    fixed: ClassVar[dict[str, object]] = {
        "mlp_bias": False,
        "rope_scaling": {},
        "is_causal": False,
        "causal_mask": False,
    }
    prefix = "model."
    unused = ("head", "decoder")
    classifier_modules = ("head", "classifier")
    views: ClassVar[Views] = {
        "layers.{}.mlp.gate.weight": [View("layers.{}.mlp.Wi.weight", rows="first half")],
        "layers.{}.mlp.up.weight": [View("layers.{}.mlp.Wi.weight", rows="second half")],
    }

    @classmethod
    def views_for(cls, fields: dict[str, Any], path: Path) -> Views:
        sizes = (convert(fields, cls, path).hidden_size,) * 3
        return dict(cls.views) | {
            f"layers.{{}}.{name}.{kind}": [
                View(f"layers.{{}}.attn.Wqkv.{kind}", rows=Part(sizes, number))
            ]
            for number, name in enumerate(_QKV)
            for kind in ("weight", "bias")
        }

    @staticmethod
    def forward(config: ModelConfig, ops: Ops[V]) -> V:
        table = Weight("embeddings.tok_embeddings.weight", (config.vocab, config.hidden), "vocab")
        x = _norm(config, ops, ops.embed(table), "embeddings.norm")
        for layer in range(config.layers):
            x = _layer(config, ops, x, layer)
        return ops.take_pooled(_norm(config, ops, x, "final_norm"))

    def model_config(self) -> ModelConfig:
        period, layers = self.global_attn_every_n_layers, range(self.num_hidden_layers)
        kinds = self.layer_types or [
            "sliding_attention" if i % period else "full_attention" for i in layers
        ]
        if len(kinds) != len(layers):
            raise SetupError("layer_types must have num_hidden_layers entries")
        sliding = self._rope("sliding_attention", self.local_rope_theta or self.global_rope_theta)
        return self.sized_config(
            self.max_position_embeddings,
            self.norm_eps,
            self._rope("full_attention", self.global_rope_theta),
            {
                "activation": read_activation("hidden_activation", self.hidden_activation),
                "norm_bias": self.norm_bias,
                "attention_bias": self.attention_bias,
                "layer_types": "".join(kind[0] for kind in kinds),  # f for full, s for sliding
                "window": self.local_attention // 2,
                "sliding_theta": sliding.theta,
            },
        )

    def _rope(self, kind: LayerType, theta: float) -> Rope:
        fields = (self.rope_parameters or {}).get(kind) or RopeFields()
        rope = fields.read(theta, self.max_position_embeddings)
        if rope.kind != "default":
            raise SetupError(f"rope_type {rope.kind!r} is not supported for ModernBERT")
        return rope

    def classifier(self, labels: int) -> tuple[PoolingMode, list[HeadLayer]]:
        hidden = self.hidden_size
        activation = read_activation("classifier_activation", self.classifier_activation)
        return "mean" if self.classifier_pooling == "mean" else "first", [
            Dense(
                "head.dense", hidden, hidden, cast(HeadActivation, activation), self.classifier_bias
            ),
            LayerNorm("head.norm", hidden, self.norm_eps, self.norm_bias),
            Dense("classifier", hidden, labels),
        ]

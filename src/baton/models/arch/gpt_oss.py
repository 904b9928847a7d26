"""gpt-oss: attention with sinks, a window in every other layer, and experts with clamped gates.

Every projection has a bias.
"""

from functools import cache
from typing import ClassVar

from baton.backends.ops import Expert, Ops, Split, V, Weight
from baton.model_files import Count, Positive
from baton.models.arch import llama
from baton.models.arch.experts import ExpertCount, experts_of, routing
from baton.models.arch.llama import Llama
from baton.models.rope_fields import RopeFields, Theta
from baton.models.weights.views import View, Views
from baton.protocol.model import ModelConfig, Options


def biases(*weights: Weight) -> tuple[Weight, ...]:
    """A bias is divided among the ranks as its weight's outputs are."""

    def bias(weight: Weight) -> Weight:
        split = "whole" if weight.split == "columns" else weight.split
        return Weight(weight.name.removesuffix("weight") + "bias", weight.shape[:1], split)

    return tuple(map(bias, weights))


@cache
def biased_experts(prefix: str, count: int, hidden: int, inner: int) -> tuple[Expert, ...]:
    plain = experts_of(prefix, count, hidden, inner)
    return tuple(Expert(gate, up, down, biases(gate, up, down)) for gate, up, down, _ in plain)


def decoder_layer(config: ModelConfig, ops: Ops[V], x: V, layer: int, prefix: str) -> V:
    def weight(name: str, split: Split, *shape: int) -> Weight:
        return Weight(f"{prefix}.{name}.weight", shape, split)

    hidden, inner, count = config.hidden, config.intermediate, int(config.options["experts"])
    queries, keys = config.heads * config.head_dim, config.kv_heads * config.head_dim

    q_proj = weight("self_attn.q_proj", "heads", queries, hidden)
    k_proj = weight("self_attn.k_proj", "heads", keys, hidden)
    v_proj = weight("self_attn.v_proj", "heads", keys, hidden)
    o_proj = weight("self_attn.o_proj", "columns", hidden, queries)
    normed = ops.rms_norm(x, weight("input_layernorm", "whole", hidden), config.norm_epsilon)
    qkv = ops.linear(normed, q_proj, k_proj, v_proj, biases=biases(q_proj, k_proj, v_proj))
    sinks = Weight(f"{prefix}.self_attn.sinks", (config.heads,), "rows")
    # Once the last layer has written its KV, only rows that need logits matter.
    last = layer == config.layers - 1
    attended = ops.attention(qkv, layer, wanted_only=last, norms=None, sinks=sinks)
    if last:
        x = ops.keep_wanted(x)
    x = ops.add_linear(x, attended, o_proj, biases(o_proj))

    scale = weight("post_attention_layernorm", "whole", hidden)
    normed = ops.rms_norm(x, scale, config.norm_epsilon)
    router = weight("mlp.router", "whole", count, hidden)
    mixed = ops.experts(
        normed,
        ops.linear(normed, router, biases=biases(router)),
        biased_experts(prefix, count, hidden, inner),
        chosen=int(config.options["chosen"]),
        activation="clamped",
    )
    return ops.add(x, mixed)


# A layer's experts are saved as stacks, in which the rows of a gate and an up projection alternate.
# Each matrix is [inputs, outputs] in floats, and [outputs, inputs] in MXFP4.
_STACK = "model.layers.{}.mlp.experts."
_VIEWS: Views = {
    _STACK + "{}.gate_proj.weight": [
        View(_STACK + "gate_up_proj", transposed=True, rows="even"),
        View(_STACK + "gate_up_proj.weight", rows="even"),
    ],
    _STACK + "{}.up_proj.weight": [
        View(_STACK + "gate_up_proj", transposed=True, rows="odd"),
        View(_STACK + "gate_up_proj.weight", rows="odd"),
    ],
    _STACK + "{}.down_proj.weight": [
        View(_STACK + "down_proj", transposed=True),
        View(_STACK + "down_proj.weight"),
    ],
    _STACK + "{}.gate_proj.bias": [View(_STACK + "gate_up_proj_bias", rows="even")],
    _STACK + "{}.up_proj.bias": [View(_STACK + "gate_up_proj_bias", rows="odd")],
    _STACK + "{}.down_proj.bias": [View(_STACK + "down_proj_bias")],
}
_YARN = RopeFields("yarn", factor=32.0, original_max_position_embeddings=4096, truncate=False)


class GptOss(Llama):
    num_key_value_heads: Count | None = 8
    head_dim: Count | None = 64
    max_position_embeddings: Count = 131072
    rms_norm_eps: Positive = 1e-5
    rope_theta: Theta | None = 150000.0
    sliding_window: int | None = 128
    num_local_experts: ExpertCount = 128
    num_experts: ExpertCount | None = None  # another name for the same
    num_experts_per_tok: Count = 4

    fixed: ClassVar[dict[str, object]] = Llama.fixed | {
        "attention_bias": True,
        "swiglu_alpha": 1.702,
        "swiglu_limit": 7.0,
    }
    left_to_transformers = ()  # the paged attention that transformers is given has no sinks
    views = _VIEWS

    @staticmethod
    def forward(config: ModelConfig, ops: Ops[V]) -> V:
        return llama.forward(config, ops, decoder_layer)

    def __post_init__(self) -> None:
        self.layer_types = self.layer_types or llama.full_every(2, self.num_hidden_layers)
        self.rope_parameters = self.rope_parameters or _YARN  # `rope_scaling` comes before it

    def options(self) -> Options:
        return routing(self.num_experts or self.num_local_experts, self.num_experts_per_tok)

    def sliding(self) -> tuple[int | None, int]:
        return self.sliding_window, 0

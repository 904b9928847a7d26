"""Qwen3.5-MoE: Qwen3.5 with routed experts, and one gated expert that every token goes through."""

from typing import ClassVar

from msgspec.structs import replace

from baton.backends.ops import Ops, Split, V, Weight
from baton.model_files import Count
from baton.models.arch import experts, llama
from baton.models.arch.qwen3_5 import Qwen3_5, draft_forward, mixer_block
from baton.models.arch.qwen3_moe import Qwen3Moe
from baton.models.weights.views import Views
from baton.protocol.model import ModelConfig, Options


def decoder_layer(config: ModelConfig, ops: Ops[V], x: V, layer: int, prefix: str) -> V:
    def weight(name: str, split: Split, *shape: int) -> Weight:
        return Weight(f"{prefix}.{name}.weight", shape, split)

    hidden, inner = config.hidden, int(config.options["shared_width"])
    x = mixer_block(config, ops, x, layer, prefix)

    norm = weight("post_attention_layernorm", "whole", hidden)
    normed = ops.rms_norm(x, norm, config.norm_epsilon)
    routed = experts.routed_experts(config, ops, normed, prefix)
    gated = ops.glu(
        normed,
        weight("mlp.shared_expert.gate_proj", "rows", inner, hidden),
        weight("mlp.shared_expert.up_proj", "rows", inner, hidden),
    )
    shared = ops.linear(gated, weight("mlp.shared_expert.down_proj", "columns", hidden, inner))
    share = ops.linear(normed, weight("mlp.shared_expert_gate", "whole", 1, hidden))
    return ops.add(x, ops.add(routed, ops.gate(shared, share, "sigmoid")))


class Qwen3_5Moe(Qwen3_5):
    hidden_size: Count = 2048
    num_hidden_layers: Count = 40
    num_key_value_heads: Count | None = 2
    moe_intermediate_size: Count = 512
    shared_expert_intermediate_size: Count = 512
    num_experts: experts.ExpertCount = 256
    num_experts_per_tok: Count = 8

    headless = "Qwen3_5MoeTextModel"
    views: ClassVar[Views] = {**Qwen3_5.views, **Qwen3Moe.views}

    @staticmethod
    def forward(config: ModelConfig, ops: Ops[V]) -> V:
        return llama.forward(config, ops, decoder_layer)

    @staticmethod
    def draft_forward(config: ModelConfig, ops: Ops[V]) -> V:
        return draft_forward(config, ops, decoder_layer)

    def model_config(self) -> ModelConfig:
        return replace(super().model_config(), intermediate=self.moe_intermediate_size)

    def options(self) -> Options:
        routing = experts.routing(self.num_experts, self.num_experts_per_tok)
        return routing | {"shared_width": self.shared_expert_intermediate_size}

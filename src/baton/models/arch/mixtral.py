"""Mixtral: Mistral with a mixture of experts in place of each MLP."""

from baton.backends.ops import Ops, V
from baton.model_files import Count, Positive
from baton.models.arch import experts, llama
from baton.models.arch.mistral import Mistral
from baton.models.rope_fields import Theta
from baton.protocol.model import ModelConfig, Options


def decoder_layer(config: ModelConfig, ops: Ops[V], x: V, layer: int, prefix: str) -> V:
    x = llama.attention_block(config, ops, x, layer, prefix)
    return experts.experts_block(config, ops, x, prefix)


class Mixtral(Mistral):
    num_local_experts: experts.ExpertCount = 8
    num_experts_per_tok: Count = 2
    rms_norm_eps: Positive = 1e-5
    rope_theta: Theta | None = 1e6
    sliding_window: int | None = None

    views = experts.any_of(
        # As Mistral AI publishes it.
        experts.router("block_sparse_moe.gate.weight"),
        experts.separate("block_sparse_moe.experts", gate="w1", up="w3", down="w2"),
        # As transformers 5 holds it.
        experts.router("mlp.gate.weight"),
        experts.stacked("mlp.experts.gate_up_proj", "mlp.experts.down_proj"),
    )

    def __post_init__(self) -> None:
        self.layer_types = None  # transformers gives the window to every layer

    def options(self) -> Options:
        return experts.routing(self.num_local_experts, self.num_experts_per_tok)

    @staticmethod
    def forward(config: ModelConfig, ops: Ops[V]) -> V:
        return llama.forward(config, ops, decoder_layer)

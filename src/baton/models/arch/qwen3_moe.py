"""Qwen3-MoE: Qwen3's attention, and a mixture of experts in place of each MLP as in Mixtral."""

from typing import ClassVar

from msgspec.structs import replace

from baton.model_files import Count
from baton.models.arch import experts
from baton.models.arch.mixtral import Mixtral
from baton.models.arch.qwen3 import Qwen3
from baton.protocol.model import ModelConfig, Options


class Qwen3Moe(Qwen3):
    num_key_value_heads: Count | None = 4
    head_dim: Count | None = None
    moe_intermediate_size: Count = 768
    num_experts: experts.ExpertCount = 128
    num_local_experts: experts.ExpertCount | None = None  # transformers 5's name for the same
    num_experts_per_tok: Count = 8
    norm_topk_prob: bool = False

    # These two would give some layers a dense MLP, which no model of Qwen's has.
    fixed: ClassVar[dict[str, object]] = Qwen3.fixed | {
        "decoder_sparse_step": 1,
        "mlp_only_layers": [],
    }
    left_to_transformers = ("hidden_act", "decoder_sparse_step", "mlp_only_layers")
    views = experts.any_of(
        # As Qwen publishes it.
        experts.separate("mlp.experts", gate="gate_proj", up="up_proj", down="down_proj"),
        # As transformers 5 holds it.
        experts.stacked("mlp.experts.gate_up_proj", "mlp.experts.down_proj"),
    )
    forward = staticmethod(Mixtral.forward)

    def __post_init__(self) -> None:
        self.layer_types, self.max_window_layers = None, 0  # a window applies to every layer

    def model_config(self) -> ModelConfig:
        return replace(super().model_config(), intermediate=self.moe_intermediate_size)

    def options(self) -> Options:
        count, chosen = self.num_local_experts or self.num_experts, self.num_experts_per_tok
        return super().options() | experts.routing(count, chosen, renormalise=self.norm_topk_prob)

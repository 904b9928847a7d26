"""Qwen3-Next: the arithmetic of Qwen3.5-MoE, with DeltaNet's projections saved by key head."""

from typing import ClassVar

from baton.model_files import Count
from baton.models.arch import experts
from baton.models.arch.qwen3_5 import DELTA_NET, fused
from baton.models.arch.qwen3_5_moe import Qwen3_5Moe
from baton.models.rope_fields import MRopeFields
from baton.models.weights.views import Views
from baton.protocol.model import Options


class Qwen3Next(Qwen3_5Moe):
    vocab_size: Count = 151936
    num_hidden_layers: Count = 48
    num_experts: experts.ExpertCount = 512
    num_experts_per_tok: Count = 10
    norm_topk_prob: bool = True

    # These two would give some layers a dense MLP, which no model of Qwen's has.
    fixed: ClassVar[dict[str, object]] = Qwen3_5Moe.fixed | {
        "decoder_sparse_step": 1,
        "mlp_only_layers": [],
    }
    headless = "Qwen3NextModel"
    unused = ("mtp",)

    def projections(self) -> Views:
        heads = self.linear_num_value_heads // self.linear_num_key_heads  # for each key head
        keys, values = self.linear_key_head_dim, heads * self.linear_value_head_dim
        qkvz = {"in_proj_q": keys, "in_proj_k": keys, "in_proj_v": values, "in_proj_z": values}
        ba = {"in_proj_b": heads, "in_proj_a": heads}
        return {**fused(DELTA_NET, "in_proj_qkvz", qkvz), **fused(DELTA_NET, "in_proj_ba", ba)}

    def options(self) -> Options:
        return super().options() | {"renormalise": self.norm_topk_prob}

    def axes(self, fields: MRopeFields, dims: int) -> tuple[int, ...]:
        return ()  # it reads only text

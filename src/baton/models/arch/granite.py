"""Granite: Llama with multipliers on the embeddings, attention's scores, residuals and logits.

`Granite` and `GraniteMoe` are Granite 3. `GraniteMoeHybrid` is Granite 4, whose dense models
compute just what `Granite` does, from tensors that are saved differently.
"""

from collections.abc import Mapping
from typing import Any, ClassVar

from msgspec.structs import replace

from baton.backends.ops import Ops, V, Weight
from baton.model_files import Count, Positive
from baton.models.arch import experts
from baton.models.arch.llama import Llama, attention_block, mlp_block
from baton.models.weights.views import View, Views
from baton.protocol.model import ModelConfig, Options


def forward(config: ModelConfig, ops: Ops[V]) -> V:
    options = config.options
    scale, residual = float(options["attention_multiplier"]), float(options["residual_multiplier"])
    feed_forward = experts.experts_block if "experts" in options else mlp_block

    embedding = Weight("model.embed_tokens.weight", (config.vocab, config.hidden), "vocab")
    x = ops.scale(ops.embed(embedding), float(options["embedding_multiplier"]))
    for layer in range(config.layers):
        prefix = f"model.layers.{layer}"
        x = attention_block(config, ops, x, layer, prefix, residual, scale)
        x = feed_forward(config, ops, x, prefix, residual)
    x = ops.rms_norm(x, Weight("model.norm.weight", (config.hidden,)), config.norm_epsilon)
    x = ops.take_pooled(x)
    if not config.generates:
        return x
    head = embedding if config.tied else Weight("lm_head.weight", embedding.shape, "vocab")
    return ops.scale(ops.linear(x, head), 1 / float(options["logits_scaling"]))


class Granite(Llama):
    embedding_multiplier: Positive = 1.0
    attention_multiplier: Positive = 1.0
    residual_multiplier: Positive = 1.0
    logits_scaling: Positive = 1.0  # divides the logits

    @staticmethod
    def forward(config: ModelConfig, ops: Ops[V]) -> V:
        return forward(config, ops)

    def options(self) -> Options:
        return super().options() | {
            "embedding_multiplier": self.embedding_multiplier,
            "attention_multiplier": self.attention_multiplier,
            "residual_multiplier": self.residual_multiplier,
            "logits_scaling": self.logits_scaling,
        }


class GraniteMoe(Granite):
    num_local_experts: experts.ExpertCount = 8
    num_experts_per_tok: Count = 2

    left_to_transformers = ("hidden_act",)
    views = experts.any_of(
        # As IBM publishes it.
        experts.router("block_sparse_moe.router.layer.weight"),
        experts.stacked(
            "block_sparse_moe.input_linear.weight", "block_sparse_moe.output_linear.weight"
        ),
        # As transformers 5 holds it.
        experts.router("block_sparse_moe.router.weight"),
        experts.stacked(
            "block_sparse_moe.experts.gate_up_proj", "block_sparse_moe.experts.down_proj"
        ),
    )

    def options(self) -> Options:
        return super().options() | experts.routing(self.num_local_experts, self.num_experts_per_tok)


_MLP, _SHARED = "model.layers.{}.mlp", "model.layers.{}.shared_mlp"


class GraniteMoeHybrid(Granite):
    """models/unsupported.py has refused the models that have Mamba layers."""

    shared_intermediate_size: Count = 1024
    layer_types: Any = None

    left_to_transformers = ("hidden_act",)
    views: ClassVar[Views] = {
        f"{_MLP}.gate_proj.weight": [View(f"{_SHARED}.input_linear.weight", rows="first half")],
        f"{_MLP}.up_proj.weight": [View(f"{_SHARED}.input_linear.weight", rows="second half")],
        f"{_MLP}.down_proj.weight": [View(f"{_SHARED}.output_linear.weight")],
    }

    def __post_init__(self) -> None:
        self.layer_types = None  # they all have full attention, under either of its names

    @staticmethod
    def transformers_variant(fields: Mapping[str, Any]) -> str | None:
        # Without these fields a model has 8 experts, and no rotary positions.
        for name, supported in [("num_local_experts", 0), ("position_embedding_type", "rope")]:
            if fields.get(name) != supported:
                return f"{name} = {fields.get(name)!r}"
        return None

    def model_config(self) -> ModelConfig:
        return replace(super().model_config(), intermediate=self.shared_intermediate_size)

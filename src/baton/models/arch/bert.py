"""BERT: learnt positions and segments, attention in both directions, and LayerNorm after each sum.

RoBERTa and XLM-RoBERTa differ in where their positions start, and in their classifier's names.
"""

from typing import Annotated, ClassVar, cast

from msgspec import Meta

from baton.backends.ops import Activation, Ops, Split, V, Weight
from baton.errors import SetupError
from baton.model_files import Count, Positive
from baton.models.arch.bidirectional import Bidirectional, read_activation
from baton.models.head_layers import Dense, HeadLayer
from baton.protocol.defaults import PoolingMode
from baton.protocol.model import ModelConfig, Rope

_NO_ROPE = Rope(10000.0)  # a config has one, though nothing here is rotated


def _norm(config: ModelConfig, ops: Ops[V], x: V, module: str) -> V:
    scale = Weight(f"{module}.LayerNorm.weight", (config.hidden,))
    bias = Weight(f"{module}.LayerNorm.bias", (config.hidden,))
    return ops.layer_norm(x, scale, bias, config.norm_epsilon)


def _embeddings(config: ModelConfig, ops: Ops[V]) -> V:
    def table(name: str, rows: int, split: Split = "whole") -> Weight:
        return Weight(f"embeddings.{name}_embeddings.weight", (rows, config.hidden), split)

    offset, segments = int(config.options["first_position"]), int(config.options["segments"])
    x = ops.embed(table("word", config.vocab, "vocab"))
    x = ops.add(x, ops.embed_segments(table("token_type", segments)))
    x = ops.add(x, ops.embed_positions(table("position", offset + config.max_positions), offset))
    return _norm(config, ops, x, "embeddings")


def _layer(config: ModelConfig, ops: Ops[V], x: V, layer: int) -> V:
    prefix, hidden, inner = f"encoder.layer.{layer}", config.hidden, config.intermediate

    def weight(name: str, split: Split, *shape: int) -> Weight:
        return Weight(f"{prefix}.{name}.weight", shape, split)

    def bias(name: str, split: Split, width: int) -> Weight:
        return Weight(f"{prefix}.{name}.bias", (width,), split)

    parts = [f"attention.self.{name}" for name in ("query", "key", "value")]
    qkv = ops.linear(
        x,
        *(weight(part, "heads", hidden, hidden) for part in parts),
        biases=[bias(part, "heads", hidden) for part in parts],
    )
    last = layer == config.layers - 1
    attended = ops.bidirectional_attention(qkv, wanted_only=last, rope=None, window=0)
    if last:
        x = ops.keep_wanted(x)
    output = weight("attention.output.dense", "columns", hidden, hidden)
    x = ops.add_linear(x, attended, output, [bias("attention.output.dense", "whole", hidden)])
    x = _norm(config, ops, x, f"{prefix}.attention.output")

    up = weight("intermediate.dense", "rows", inner, hidden)
    activation = cast(Activation, config.options["activation"])
    raised = ops.activated_linear(x, up, [bias("intermediate.dense", "rows", inner)], activation)
    down = weight("output.dense", "columns", hidden, inner)
    x = ops.add_linear(x, raised, down, [bias("output.dense", "whole", hidden)])
    return _norm(config, ops, x, f"{prefix}.output")


class Bert(Bidirectional):
    max_position_embeddings: Count = 512
    type_vocab_size: Count = 2
    layer_norm_eps: Positive = 1e-12
    hidden_act: str = "gelu"

    fixed: ClassVar[dict[str, object]] = {
        "position_embedding_type": "absolute",
        "is_decoder": False,
        "add_cross_attention": False,
        "pruned_heads": {},
    }
    prefix = "bert."
    unused = ("pooler", "cls")
    classifier_modules: ClassVar[tuple[str, ...]] = ("pooler", "classifier")

    @staticmethod
    def forward(config: ModelConfig, ops: Ops[V]) -> V:
        x = _embeddings(config, ops)
        for layer in range(config.layers):
            x = _layer(config, ops, x, layer)
        return ops.take_pooled(x)

    def model_config(self) -> ModelConfig:
        positions = self.max_position_embeddings - self.first_position()
        if positions < 1:
            raise SetupError("pad_token_id leaves none of max_position_embeddings for tokens")
        return self.sized_config(
            positions,
            self.layer_norm_eps,
            _NO_ROPE,
            {
                "activation": read_activation("hidden_act", self.hidden_act),
                "first_position": self.first_position(),
                "segments": self.type_vocab_size,
            },
        )

    def first_position(self) -> int:
        return 0

    def classifier(self, labels: int) -> tuple[PoolingMode, list[HeadLayer]]:
        pooler = Dense("pooler.dense", self.hidden_size, self.hidden_size, "tanh")
        return "first", [pooler, Dense("classifier", self.hidden_size, labels)]


class Roberta(Bert):
    pad_token_id: Annotated[int, Meta(ge=0)] = 1

    prefix = "roberta."
    unused = ("pooler", "lm_head")
    classifier_modules = ("classifier",)

    def first_position(self) -> int:
        return self.pad_token_id + 1

    def classifier(self, labels: int) -> tuple[PoolingMode, list[HeadLayer]]:
        dense = Dense("classifier.dense", self.hidden_size, self.hidden_size, "tanh")
        return "first", [dense, Dense("classifier.out_proj", self.hidden_size, labels)]


class XLMRoberta(Roberta):
    pass

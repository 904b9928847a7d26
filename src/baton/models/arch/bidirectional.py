"""What the architectures that are not causal share. They embed or classify, and never generate."""

from collections.abc import Mapping
from typing import Any, ClassVar

from baton.backends.ops import Activation
from baton.errors import SetupError
from baton.model_files import Count
from baton.models.arch.base import Architecture
from baton.models.head_layers import HeadLayer
from baton.protocol.defaults import PoolingMode
from baton.protocol.model import ModelConfig, Options, Rope

_ACTIVATIONS: dict[str, Activation] = {
    "gelu": "gelu_erf",
    "gelu_python": "gelu_erf",
    "gelu_new": "gelu",
    "gelu_fast": "gelu",
    "gelu_pytorch_tanh": "gelu",
    "silu": "silu",
    "swish": "silu",
}
_OLD_NAMES = {"gamma": "weight", "beta": "bias"}  # of a LayerNorm that came from TensorFlow
_BUFFERS = ("embeddings.position_ids", "embeddings.token_type_ids")


def read_activation(field: str, name: str) -> Activation:
    if name not in _ACTIVATIONS:
        raise SetupError(f"{field} = {name!r} is not supported ({', '.join(_ACTIVATIONS)} are)")
    return _ACTIVATIONS[name]


def is_classifier(fields: Mapping[str, Any]) -> bool:
    """Takes the fields of config.json."""
    return "ForSequenceClassification" in str(fields.get("architectures"))


class Bidirectional(Architecture):
    """`forward` ends with the hidden states, and names its weights as the base model saves them.

    `unused` has the modules that only pretraining or a classifier needs.
    """

    vocab_size: Count
    hidden_size: Count
    intermediate_size: Count
    num_hidden_layers: Count
    num_attention_heads: Count

    # What a model with a head puts before the base model's tensor names.
    prefix: ClassVar[str]
    # The top-level modules of `classifier`'s layers.
    classifier_modules: ClassVar[tuple[str, ...]]
    # The endings of the names of transformers' classes that are served.
    kinds: ClassVar[tuple[str, ...]] = (
        *("Model", "ForMaskedLM", "ForPreTraining"),
        "ForSequenceClassification",
    )

    @classmethod
    def own_name(cls, saved: str) -> str | None:
        """A saved tensor's name in `forward` or `classifier`, or None for a constant buffer."""
        module, dot, part = saved.removeprefix(cls.prefix).rpartition(".")
        name = module + dot + _OLD_NAMES.get(part, part)
        return None if name in _BUFFERS else name

    def classifier(self, labels: int) -> tuple[PoolingMode, list[HeadLayer]]:
        """How a sequence classifier pools, and the layers from there to its logits."""
        raise NotImplementedError

    def sized_config(
        self, max_positions: int, epsilon: float, rope: Rope, options: Options
    ) -> ModelConfig:
        if self.hidden_size % self.num_attention_heads:
            raise SetupError("num_attention_heads must divide hidden_size")
        return ModelConfig(
            vocab=self.vocab_size,
            hidden=self.hidden_size,
            intermediate=self.intermediate_size,
            layers=self.num_hidden_layers,
            heads=self.num_attention_heads,
            kv_heads=self.num_attention_heads,
            head_dim=self.hidden_size // self.num_attention_heads,
            max_positions=max_positions,
            norm_epsilon=epsilon,
            rope=rope,
            tied=False,
            options=options,
            generates=False,
            causal=False,
        )

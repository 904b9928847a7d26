"""The interface that each architecture implements. llama.py is the example to follow."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar

from msgspec import Struct

from baton.backends.ops import Ops, V
from baton.models.weights.views import Views
from baton.protocol.model import ModelConfig


class Architecture(Struct):
    """A subclass's fields are read from config.json. Their defaults must be transformers'.

    The subclass has the name of transformers' classes: `Llama` serves `LlamaForCausalLM` and
    `LlamaModel`.
    """

    # Fields of config.json that change the arithmetic, each with the one value that is supported.
    fixed: ClassVar[dict[str, object]] = {}
    # Any other value of these fixed fields sends the model to transformers, and is not refused.
    left_to_transformers: ClassVar[tuple[str, ...]] = ()
    # False for a language model that is served only as part of a multimodal model.
    standalone: ClassVar[bool] = True
    # transformers' class for the language model without its output layer, if not `<name>Model`.
    headless: ClassVar[str] = ""
    # The values of required fields that a multimodal model's `text_config` may leave out.
    nested_defaults: ClassVar[dict[str, int]] = {}
    # Where the weights that `forward` names are, if safetensors files have them in another form.
    views: ClassVar[Views] = {}
    # Top-level modules that a folder may hold beside the language model: towers and draft heads.
    # With any, `<name>ForConditionalGeneration` is served too, from its `text_config`. That model's
    # own model_type then needs a line in `ARCHITECTURES`, and in `OPTIONAL_TOWERS` to take media.
    unused: ClassVar[tuple[str, ...]] = ()

    @staticmethod
    def transformers_variant(fields: Mapping[str, Any]) -> str | None:
        """Names a setting that sends the model to transformers, where `fixed` cannot say it."""
        return None

    @classmethod
    def views_for(cls, fields: dict[str, Any], path: Path) -> Views:
        """`views`, and any that depend on the sizes in the language model's fields."""
        return cls.views

    def model_config(self) -> ModelConfig:
        """The model's sizes and cache groups, and in `options` whatever else `forward` reads.

        Raises SetupError, naming the field, for a model that `forward` would compute wrongly.
        """
        raise NotImplementedError

    @staticmethod
    def forward(config: ModelConfig, ops: Ops[V]) -> V:
        """Computes a step's logits. Each `Weight` that it names says how a slice splits it."""
        raise NotImplementedError

    @staticmethod
    def draft_forward(config: ModelConfig, ops: Ops[V]) -> V:
        """The multi-token head's pass, if `unused` has "mtp". See models/draft_head.py."""
        raise NotImplementedError

"""Finds which of a forward pass's matrices each of PEFT's modules stands for.

PEFT names transformers' modules. So it is always the architecture's views of a safetensors
checkpoint that apply, even over a GGUF: every `Checkpoint` gives its rows in the same order.
"""

from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

from baton.backends.ops import Weight, trace_weights
from baton.errors import SetupError
from baton.models.checkpoint import saved_views
from baton.models.config import forward_of
from baton.models.multimodal import decoder_name
from baton.models.weights.viewed import Rows, places_of
from baton.protocol.model import ModelConfig

_ADAPTED_OPS = ("linear", "add_linear", "glu")
# A model that was adapted without its output layer has names that lack the usual beginning.
_BARE = ("layers.", "language_model.layers.", "text_model.layers.")


class Target(NamedTuple):
    """One of transformers' linear modules."""

    shape: tuple[int, ...]
    rows: dict[str, Rows]  # by `Weight.name`, the module's outputs that each matrix has


def find_targets(config: ModelConfig, folder: Path) -> dict[str, Target]:
    """The modules that may be adapted, by `plain_name`."""
    if not config.causal:
        raise SetupError(f"LoRA is for causal models, and {config.architecture} is bidirectional")
    if not config.architecture:
        raise SetupError(
            "LoRA is for Baton's own architectures, and this model is computed by transformers "
            "or vLLM"
        )
    views = saved_views(folder)
    shapes: dict[str, tuple[int, ...]] = {}
    rows: defaultdict[str, dict[str, Rows]] = defaultdict(dict)
    for weight in _projections(config):
        for place in places_of(views, weight.name):
            module = place.source.removesuffix(".weight")
            shapes[module] = place.saved_shape(weight.shape)
            rows[module][weight.name] = place.rows(shapes[module][0])
    return {module: Target(shape, rows[module]) for module, shape in shapes.items()}


def plain_name(module: str) -> str:
    """A module's name in a model that has only the language model and its output layer."""
    return decoder_name(f"model.{module}" if module.startswith(_BARE) else module)


def _projections(config: ModelConfig) -> list[Weight]:
    weights = dict.fromkeys(trace_weights(forward_of(config), _ADAPTED_OPS))
    return [weight for weight in weights if len(weight.shape) == 2 and weight.split != "vocab"]

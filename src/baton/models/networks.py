"""Puts a folder's model on the torch back end. Importing this imports torch."""

from functools import partial
from pathlib import Path

from baton.backends.torch.backend import Build
from baton.backends.torch.ops import TorchOps
from baton.models import rotary
from baton.models.config import forward_of
from baton.models.weights.safetensors import Safetensors
from baton.protocol.model import ModelConfig


def builder(folder: Path, config: ModelConfig) -> Build:
    """What each rank calls, to get its part of the model."""
    if config.foreign:
        from baton.models.transformers.model import (
            TransformersModel,
        )  # transformers is slow to import

        return partial(TransformersModel, folder, config)
    frequencies = rotary.frequencies(config.rope, config.head_dim)
    checkpoint = Safetensors(folder)
    forward = forward_of(checkpoint.resolve_tie(config))
    return partial(TorchOps, config, forward, frequencies, checkpoint)

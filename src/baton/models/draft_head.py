"""Opens a checkpoint's multi-token head: one more layer, which guesses the token after the next.

The head is read as a model of one layer. Its embedding and output layer are the target's, which a
back end does not load again. The target's hidden states are given to it as media are to a model.
"""

import logging
import re
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from baton.backends.ops import Checkpoint, Forward, Weight, trace_weights
from baton.backends.quantized import Layout
from baton.errors import SetupError
from baton.models.arch import find_architecture
from baton.models.checkpoint import open_checkpoint
from baton.models.weights.safetensors import EMBEDDING, HEAD, Safetensors, tensor_names
from baton.models.weights.viewed import Viewed
from baton.protocol.model import AttentionLayers, ModelConfig

log = logging.getLogger(__name__)

# If a head has several layers, the first is used for every drafted token.
_SAVED = re.compile(r"(?:model\.)?mtp\.((?:layers\.0|fc|norm|pre_fc_norm_\w+)\..+)")
# One matrix is saved for an embedding and a hidden state side by side. These are its halves.
_JOINED, _HALVES = "model.fc.weight", ("model.fc_embedding.weight", "model.fc_hidden.weight")


class DraftHead(NamedTuple):
    config: ModelConfig
    forward: Forward
    checkpoint: Checkpoint

    @property
    def weights(self) -> set[Weight]:
        """Those that it does not share with the target."""
        return {weight for weight in trace_weights(self.forward) if weight.split != "vocab"}


def open_head(folder: Path, config: ModelConfig) -> DraftHead:
    """Raises SetupError if the model has none that Baton reads. It reads no weights."""
    if not _has_head(folder, config):
        raise SetupError(
            "Baton reads only the mtp tensors in Qwen3.5's or Qwen3-Next's safetensors"
        )
    target = open_checkpoint(folder)
    assert isinstance(target, Viewed)
    config = replace(
        target.resolve_tie(config),
        layers=1,
        cache=(AttentionLayers((0,)),),
        media_depth=1,
        layer_parameters=config.layer_parameters // config.layers + 2 * config.hidden**2,
    )
    forward = partial(find_architecture(config.architecture).draft_forward, config)
    checkpoint = _HeadCheckpoint(Safetensors(folder, rename=_rename), target)
    checkpoint.require({weight.name: weight.shape for weight in trace_weights(forward)})
    return DraftHead(config, forward, checkpoint)


def find_head(folder: Path, config: ModelConfig) -> DraftHead | None:
    """No answer needs the head, so one that cannot be read is left out."""
    try:
        return open_head(folder, config) if _has_head(folder, config) else None
    except SetupError as error:
        log.warning("the model's multi-token head is not used: %s", error)
        return None


def _has_head(folder: Path, config: ModelConfig) -> bool:
    is_known = config.architecture and "mtp" in find_architecture(config.architecture).unused
    return bool(is_known and config.generates) and any(map(_rename, tensor_names(folder)))


def _rename(name: str) -> str | None:
    return f"model.{found[1]}" if (found := _SAVED.fullmatch(name)) else None


class _HeadCheckpoint(Viewed):
    def __init__(self, saved: Safetensors, target: Viewed) -> None:
        saved.name = f"the multi-token head of {target.name}"
        super().__init__(saved, target.views)
        self._target = target

    def require(self, shapes: Mapping[str, tuple[int, ...]]) -> None:
        own = {n: shape for n, shape in shapes.items() if n not in (EMBEDDING, HEAD, *_HALVES)}
        outputs, inputs = shapes[_HALVES[0]]
        super().require(own | {_JOINED: (outputs, 2 * inputs)})

    def layout(self, name: str) -> Layout | None:
        if name in (EMBEDDING, HEAD):
            return self._target.layout(name)
        return None if name in _HALVES else super().layout(name)

    def read(self, name: str, start: int, stop: int) -> NDArray[np.float32]:
        if name not in _HALVES:
            return super().read(name, start, stop)
        return np.hsplit(super().read(_JOINED, start, stop), 2)[_HALVES.index(name)].copy()

    def mapped(self, name: str) -> tuple[NDArray[Any], str]:
        if name not in _HALVES:
            return super().mapped(name)
        return self.read(name, 0, self.saved.shapes[_JOINED][0]), "F32"

    def confirm(self, name: str) -> None:
        super().confirm(_JOINED if name in _HALVES else name)

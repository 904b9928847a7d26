"""Opens a model's weights, whichever format they are in."""

from pathlib import Path

from baton.models.gguf.checkpoint import Gguf, is_gguf
from baton.models.weights.safetensors import Safetensors


def open_checkpoint(folder: Path) -> Safetensors | Gguf:
    return Gguf(folder) if is_gguf(folder) else Safetensors(folder)

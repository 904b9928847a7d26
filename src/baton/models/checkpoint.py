"""Opens a model's weights, whichever format they are in."""

from pathlib import Path

from baton.models.arch import ARCHITECTURES, find_architecture
from baton.models.gguf.checkpoint import Gguf, is_gguf
from baton.models.multimodal import read_fields
from baton.models.weights.safetensors import Safetensors
from baton.models.weights.viewed import Viewed


def open_checkpoint(folder: Path) -> Safetensors | Gguf | Viewed:
    saved: Safetensors | Gguf
    if is_gguf(folder):
        saved = Gguf(folder)
        views = saved.views
    elif (model_type := str(read_fields(folder).get("model_type"))) in ARCHITECTURES:
        architecture = find_architecture(model_type)
        saved, views = Safetensors(folder, architecture.unused), architecture.views
    else:
        return Safetensors(folder)
    return Viewed(saved, views) if views else saved

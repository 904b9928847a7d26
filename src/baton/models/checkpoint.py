"""Opens a model's weights, whichever format they are in."""

from pathlib import Path

from baton.models.arch import ARCHITECTURES, find_architecture
from baton.models.gguf.checkpoint import Gguf, is_gguf
from baton.models.multimodal import read_fields
from baton.models.rope_fields import Fields, gather_rope
from baton.models.weights.safetensors import Safetensors
from baton.models.weights.viewed import Viewed


def open_checkpoint(folder: Path) -> Safetensors | Gguf | Viewed:
    saved: Safetensors | Gguf
    path = folder / "config.json"
    if is_gguf(folder):
        saved = Gguf(folder)
        views = saved.views
    elif (model_type := str((fields := read_fields(folder)).get("model_type"))) in ARCHITECTURES:
        architecture = find_architecture(model_type)
        saved = Safetensors(folder, architecture.unused)
        views = architecture.views_for(_text_fields(fields, path), path)
    else:
        return Safetensors(folder)
    return Viewed(saved, views) if views else saved


def _text_fields(fields: Fields, path: Path) -> Fields:
    fields = gather_rope(fields, path)
    return fields.get("text_config") or fields

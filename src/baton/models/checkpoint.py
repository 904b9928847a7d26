"""Opens a model's weights, whichever format they are in."""

from pathlib import Path

from baton.models.arch import ARCHITECTURES, find_architecture
from baton.models.arch.base import Architecture
from baton.models.arch.bidirectional import Bidirectional, is_classifier
from baton.models.gguf.checkpoint import Gguf, is_gguf
from baton.models.multimodal import read_fields, top_module
from baton.models.rope_fields import Fields, gather_rope
from baton.models.weights.safetensors import Safetensors
from baton.models.weights.viewed import Viewed
from baton.models.weights.views import Views


def open_checkpoint(folder: Path) -> Safetensors | Gguf | Viewed:
    saved: Safetensors | Gguf
    if is_gguf(folder):
        saved = Gguf(folder)
        views = saved.views
    else:
        saved, views = _open_safetensors(folder), saved_views(folder)
    return Viewed(saved, views) if views else saved


def saved_views(folder: Path) -> Views:
    """Where the forward pass's weights are among the tensors that transformers saves."""
    path, fields = folder / "config.json", read_fields(folder)
    if not (architecture := _architecture_of(fields)):
        return {}
    fields = gather_rope(fields, path)
    return architecture.views_for(fields.get("text_config") or fields, path)


def open_classifier(folder: Path) -> Safetensors:
    """The tensors of a sequence classifier's head, which `open_checkpoint` leaves out."""
    fields = read_fields(folder)
    return Safetensors(folder, rename=lambda name: classifier_name(fields, name))


def classifier_name(fields: Fields, saved: str) -> str | None:
    """A saved tensor's name in a classifier's head, or None if it is not in one."""
    if not (is_classifier(fields) and (architecture := bidirectional_of(fields))):
        return None
    name = architecture.own_name(saved)
    return name if name and top_module(name) in architecture.classifier_modules else None


def bidirectional_of(fields: Fields) -> type[Bidirectional] | None:
    """Takes the fields of config.json."""
    architecture = _architecture_of(fields)
    return architecture if architecture and issubclass(architecture, Bidirectional) else None


def _architecture_of(fields: Fields) -> type[Architecture] | None:
    model_type = str(fields.get("model_type"))
    return find_architecture(model_type) if model_type in ARCHITECTURES else None


def _open_safetensors(folder: Path) -> Safetensors:
    fields = read_fields(folder)
    if bidirectional := bidirectional_of(fields):
        head = bidirectional.classifier_modules if is_classifier(fields) else ()
        return Safetensors(folder, bidirectional.unused + head, bidirectional.own_name)
    architecture = _architecture_of(fields)
    return Safetensors(folder, architecture.unused if architecture else ())

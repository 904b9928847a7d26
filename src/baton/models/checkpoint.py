"""Opens a model's weights, whichever format they are in."""

from pathlib import Path

from baton.models.arch import ARCHITECTURES, find_architecture
from baton.models.arch.bidirectional import Bidirectional, is_classifier
from baton.models.gguf.checkpoint import Gguf, is_gguf
from baton.models.multimodal import read_fields, top_module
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
        if issubclass(architecture, Bidirectional):
            head = architecture.classifier_modules if is_classifier(fields) else ()
            saved = Safetensors(folder, architecture.unused + head, architecture.own_name)
        else:
            saved = Safetensors(folder, architecture.unused)
        views = architecture.views_for(_text_fields(fields, path), path)
    else:
        return Safetensors(folder)
    return Viewed(saved, views) if views else saved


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
    if (model_type := str(fields.get("model_type"))) not in ARCHITECTURES:
        return None
    architecture = find_architecture(model_type)
    return architecture if issubclass(architecture, Bidirectional) else None


def _text_fields(fields: Fields, path: Path) -> Fields:
    fields = gather_rope(fields, path)
    return fields.get("text_config") or fields

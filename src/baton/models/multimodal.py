"""Finds the language model inside a multimodal model's config.json and tensors."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from baton.model_files import read_loose_json


class Family(NamedTuple):
    stem: str  # transformers' class is this, followed by ForConditionalGeneration
    text: str  # the language model's model_type, if its config gives none
    towers: tuple[str, ...]  # the modules that encode media


FAMILIES = {
    "idefics3": Family("Idefics3", "llama", ("vision_model", "connector")),
    "smolvlm": Family("SmolVLM", "llama", ("vision_model", "connector")),
    "llava": Family("Llava", "llama", ("vision_tower", "multi_modal_projector")),
    "qwen2_vl": Family("Qwen2VL", "qwen2_vl_text", ("visual",)),
    "qwen2_5_vl": Family("Qwen2_5_VL", "qwen2_5_vl_text", ("visual",)),
    "qwen3_vl": Family("Qwen3VL", "qwen3_vl_text", ("visual",)),
    "qwen2_audio": Family("Qwen2Audio", "qwen2", ("audio_tower", "multi_modal_projector")),
}
# The model types whose forward pass takes media embeddings.
LANGUAGE_MODELS = (
    *("llama", "mistral", "qwen2", "qwen3"),
    *("qwen2_vl_text", "qwen2_5_vl_text", "qwen3_vl_text"),
)

# Maps the tensor names of a nested language model to a plain one's. The first match counts.
_PREFIXES = {
    "model.text_model.": "model.",
    "model.language_model.": "model.",
    "language_model.model.": "model.",
    "language_model.lm_head.": "lm_head.",
}


def family_of(fields: Mapping[str, Any]) -> Family | None:
    """Takes the fields of config.json. Returns None for a model that reads only text."""
    return FAMILIES.get(str(fields.get("model_type")))


def read_fields(folder: Path) -> dict[str, Any]:
    return read_loose_json(folder / "config.json")


def in_tower(family: Family, name: str) -> bool:
    return top_module(name) in family.towers


def top_module(name: str) -> str:
    return name.removeprefix("model.").partition(".")[0]


def decoder_name(name: str) -> str:
    for saved, plain in _PREFIXES.items():
        if name.startswith(saved):
            return plain + name.removeprefix(saved)
    return name

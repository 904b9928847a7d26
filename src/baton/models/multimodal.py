"""Finds the language model inside a multimodal model's config.json and tensors."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from baton.model_files import read_loose_json
from baton.protocol.media import Modality
from baton.protocol.model import ModelConfig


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


class OptionalTower(NamedTuple):
    """The tower of a model that is often used for text alone, and so is served without it too.

    The model's media tokens are listed here, so that a text prompt needs no media processor.
    """

    towers: tuple[str, ...]  # the modules that encode media; the architecture has them as `unused`
    placeholders: dict[Modality, str]  # what the chat template writes for a part
    reserved: tuple[str, ...]  # every token that has to do with media
    bidirectional: bool = False  # see `ModelConfig.bidirectional_media`


_QWEN3_5 = OptionalTower(
    ("visual",),
    {"image": "<|image_pad|>", "video": "<|vision_start|><|video_pad|><|vision_end|>"},
    ("<|vision_start|>", "<|vision_end|>", "<|vision_pad|>", "<|image_pad|>", "<|video_pad|>"),
)
OPTIONAL_TOWERS = {
    "gemma3": OptionalTower(
        ("vision_tower", "multi_modal_projector"),
        {"image": "<start_of_image>"},
        ("<start_of_image>", "<end_of_image>", "<image_soft_token>"),
        bidirectional=True,
    ),
    "qwen3_5": _QWEN3_5,
    "qwen3_5_moe": _QWEN3_5,
}

# Maps the tensor names of a nested language model to a plain one's. The first match counts.
_PREFIXES = {
    "model.text_model.": "model.",
    "model.language_model.": "model.",
    "language_model.model.": "model.",
    "language_model.lm_head.": "lm_head.",
}


def family_of(fields: Mapping[str, Any]) -> Family | None:
    """Takes the fields of config.json. Returns None for a model that needs no tower."""
    return FAMILIES.get(str(fields.get("model_type")))


def optional_tower_of(fields: Mapping[str, Any]) -> OptionalTower | None:
    """Takes the fields of config.json."""
    is_nested = "text_config" in fields and "vision_config" in fields
    return OPTIONAL_TOWERS.get(str(fields.get("model_type"))) if is_nested else None


def optional_tower(config: ModelConfig) -> OptionalTower | None:
    return OPTIONAL_TOWERS.get(config.architecture) if config.media_depth else None


def read_fields(folder: Path) -> dict[str, Any]:
    return read_loose_json(folder / "config.json")


def in_tower(family: Family | OptionalTower, name: str) -> bool:
    return top_module(name) in family.towers


def top_module(name: str) -> str:
    return name.removeprefix("model.").partition(".")[0]


def decoder_name(name: str) -> str:
    for saved, plain in _PREFIXES.items():
        if name.startswith(saved):
            return plain + name.removeprefix(saved)
    return name

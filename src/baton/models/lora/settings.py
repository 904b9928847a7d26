"""Reads PEFT's adapter_config.json, and refuses by name whatever is not plain LoRA."""

import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, TypeVar

from msgspec import Meta, Struct

from baton.errors import SetupError
from baton.model_files import Count, convert, read_loose_json

T = TypeVar("T")
_Alpha = Annotated[float, Meta(ge=-1e30, le=1e30)]
_Few = Meta(max_length=4096)  # each module's name is compared with every pattern

# Settings that matter only in training, or only beside a setting that is refused.
_HARMLESS = {
    *("peft_version", "revision", "auto_mapping", "inference_mode", "runtime_config"),
    *("lora_dropout", "fan_in_fan_out", "merge_weights", "ensure_weight_tying"),
    *("megatron_core", "qalora_group_size", "layers_pattern"),
    *("eva_config", "loftq_config", "corda_config", "astra_config", "lora_ga_config"),
}
# Besides these, any setting may be off or empty, even one that Baton does not know.
_ALLOWED: dict[str, tuple[object, ...]] = {
    "peft_type": ("LORA",),
    "task_type": ("CAUSAL_LM", "FEATURE_EXTRACTION"),
    "bias": ("none",),
    "init_lora_weights": (True, "gaussian", "eva", "orthogonal", "nora"),
}
_MEANINGS = {
    "use_dora": "DoRA",
    "alora_invocation_tokens": "aLoRA",
    "lora_bias": "a trained bias",
    "layer_replication": "repeated layers",
    "modules_to_save": "whole modules that replace the model's",
    "trainable_token_indices": "trained embeddings",
    "target_parameters": "LoRA on experts, or on other bare parameters",
    "init_lora_weights": "a start that may change the base model's weights too",
}
MERGE = "Merge the adapter into its base model (merge_and_unload in PEFT), and serve that."


class LoraSettings(Struct):
    r: Count = 8
    lora_alpha: _Alpha = 8
    use_rslora: bool | None = None
    rank_pattern: Annotated[dict[str, Count], _Few] | None = None
    alpha_pattern: Annotated[dict[str, _Alpha], _Few] | None = None
    target_modules: str | list[str] | None = None
    exclude_modules: str | list[str] | None = None
    layers_to_transform: int | list[int] | None = None
    base_model_name_or_path: str | None = None

    @property
    def layers(self) -> list[int]:
        """The layers that are adapted. Empty means all."""
        layers = self.layers_to_transform
        return [layers] if isinstance(layers, int) else layers or []

    def ranks_and_scales(self, modules: list[str]) -> dict[str, tuple[int, float]]:
        """By module, as PEFT names it."""
        ranks = _by_pattern(self.rank_pattern or {}, modules, self.r)
        alphas = _by_pattern(self.alpha_pattern or {}, modules, self.lora_alpha)
        return {
            module: (rank, alpha / (math.sqrt(rank) if self.use_rslora else rank))
            for module, rank, alpha in zip(modules, ranks, alphas, strict=True)
        }


def read_settings(path: Path) -> LoraSettings:
    fields = read_loose_json(path)
    for name in sorted(fields, key=lambda name: name != "peft_type"):
        if _changes_answer(name, fields[name]):
            raise SetupError(f"{path}: {_refusal(name, fields[name])}")
    return convert(fields, LoraSettings, path)


def _changes_answer(name: str, value: Any) -> bool:
    if name in _HARMLESS or name in LoraSettings.__struct_fields__:
        return False
    return bool(value) and value not in _ALLOWED.get(name, ())


def _refusal(name: str, value: Any) -> str:
    setting = f"{name:.200} = {value!r:.200}"
    if name in _MEANINGS:
        return f"{setting} ({_MEANINGS[name]}) is not supported. {MERGE}"
    if name in _ALLOWED:
        return f"{setting} is not supported. {MERGE}"
    return (
        f"{setting} is a setting that Baton does not know. If PEFT does not know it either, "
        f"remove it. Otherwise it may change the answers. {MERGE}"
    )


def _may_be_slow(pattern: str) -> bool:
    """Matching cannot be interrupted, and its time can grow exponentially with these."""
    repeats, choices = (sum(map(pattern.count, signs)) for signs in ("*+{", "(?"))
    return repeats > 3 or choices > 8 or bool(re.search(r"\)[*+{]", pattern))


def _by_pattern(values: Mapping[str, T], modules: list[str], default: T) -> list[T]:
    """As in PEFT, the first pattern counts that matches a module's whole name or its last parts."""
    for key in filter(_may_be_slow, values):
        raise SetupError(
            f"the pattern {key!r:.200} is too complex. A key of rank_pattern or alpha_pattern may "
            "have 3 repeats and 8 groups or optional parts, and may not repeat a group"
        )
    try:
        patterns = [(re.compile(rf"(.*\.)?({key})"), value) for key, value in values.items()]
    except re.error as error:
        raise SetupError(f"a key of rank_pattern or alpha_pattern is not valid: {error}") from error
    return [next((v for p, v in patterns if p.fullmatch(name)), default) for name in modules]

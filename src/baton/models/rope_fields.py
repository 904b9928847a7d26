"""Reads the rotary settings of a config.json.

They may be in `rope_parameters`, as transformers 5 saves them, or in the older `rope_scaling` and
`rope_theta`. A long-context recipe adds `rope_scaling` to either kind, and transformers would let
that replace all of `rope_parameters`, the base frequency included. So `gather_rope` merges the
settings before anything reads them.
"""

import math
from pathlib import Path
from typing import Annotated, Any

from msgspec import Meta, Struct

from baton.errors import SetupError
from baton.model_files import Count, Positive
from baton.protocol.model import Rope

Theta = Annotated[float, Meta(gt=1)]
Fields = dict[str, Any]

# These fields describe the model itself, so they are kept when a scaling is added.
_KEPT = ("rope_theta", "partial_rotary_factor", "mrope_section", "mrope_interleaved")


class RopeFields(Struct, forbid_unknown_fields=True):
    """The contents of `rope_parameters` or `rope_scaling`."""

    rope_type: str | None = None
    type: str | None = None
    rope_theta: Theta | None = None
    factor: Positive | None = None
    low_freq_factor: Positive | None = None
    high_freq_factor: Positive | None = None
    original_max_position_embeddings: Count | None = None
    partial_rotary_factor: Positive | None = None
    attention_factor: Positive | None = None
    beta_fast: Positive | None = None
    beta_slow: Positive | None = None
    mscale: float | None = None
    mscale_all_dim: float | None = None
    truncate: bool = True
    finetuned: bool | None = None  # has no effect
    rope_freqs: tuple[Positive, ...] = ()  # from a GGUF: a divisor for each frequency

    def read(self, default_theta: float, original_positions: int) -> Rope:
        kind, theta = self.rope_type or self.type, self.rope_theta or default_theta
        if self.partial_rotary_factor not in (None, 1):
            raise SetupError("partial_rotary_factor is not supported")

        def needed(field: str) -> Any:
            if (value := getattr(self, field)) is None:
                raise SetupError(f"rope_type {kind!r} needs {field}")
            return value

        if not kind and self.factor not in (None, 1):
            raise SetupError(f"the rotary factor {self.factor} needs a rope_type")
        if not kind or kind == "default" or (kind == "mrope" and isinstance(self, MRopeFields)):
            return Rope(theta)
        if kind == "linear":
            return Rope(theta, kind, needed("factor"))
        if kind == "llama3":
            factors = needed("factor"), needed("low_freq_factor"), needed("high_freq_factor")
            return Rope(theta, kind, *factors, original_positions)
        if kind == "yarn":
            factors = needed("factor"), self.beta_slow or 1.0, self.beta_fast or 32.0
            usual = _yarn_amplitude(needed("factor"), self.mscale, self.mscale_all_dim)
            amplitude = self.attention_factor or usual
            return Rope(theta, kind, *factors, original_positions, amplitude, self.truncate)
        raise SetupError(
            f"rope_type {kind!r} is not supported (default, linear, llama3 and yarn are)"
        )


class MRopeFields(RopeFields):
    """For multimodal models whose positions have three axes: time, height and width."""

    mrope_section: tuple[Count, Count, Count] | None = None
    mrope_interleaved: bool | None = None  # has no effect: the architecture decides

    def section(self, head_dim: int, default: tuple[int, int, int]) -> tuple[int, int, int]:
        """How many pairs of a head's dimensions turn with each axis."""
        if sum(section := self.mrope_section or default) != head_dim // 2:
            raise SetupError(f"mrope_section {list(section)} must add up to {head_dim // 2}")
        return section


def gather_rope(fields: Fields, path: Path) -> Fields:
    """Copies the fields, with `rope_scaling` or `rope_parameters` but not both, at each level."""
    if isinstance(text := fields.get("text_config"), dict) and text:
        outer, inner = fields.get("rope_scaling"), text.get("rope_scaling")
        if _is_scaled(outer) and not _is_scaled(inner):
            text = text | {"rope_scaling": _add_scaling(inner, fields["rope_scaling"])}
        return fields | {"text_config": gather_rope(text, path)}
    saved, added = fields.get("rope_parameters"), fields.get("rope_scaling")
    if not isinstance(saved or {}, dict) or not isinstance(added or {}, dict):
        return fields  # the wrong type is reported when the fields are parsed
    name, rope = ("rope_parameters", saved) if saved else ("rope_scaling", added)
    if not rope:
        return fields
    if saved and added and added != saved:
        if "full_attention" in saved:  # settings by layer type; sliding layers need no scaling
            rope = saved | {"full_attention": _add_scaling(saved["full_attention"], added)}
        else:
            rope = _add_scaling(saved, added)
    inner, outer = rope.get("rope_theta"), fields.get("rope_theta")
    if inner and outer and inner != outer:
        raise SetupError(
            f"{path}: rope_theta is {outer}, but {inner} in {name}; remove the one that is wrong"
        )
    others = {key: value for key, value in fields.items() if key != "rope_scaling"}
    return others | {name: _fold_attn_factor(rope, path)}


def _yarn_amplitude(factor: float, mscale: float | None, mscale_all_dim: float | None) -> float:
    """The default of `attention_factor`, which multiplies the cosines and sines."""
    growth = 0.1 * math.log(max(factor, 1))
    if mscale and mscale_all_dim:
        return (1 + growth * mscale) / (1 + growth * mscale_all_dim)
    return 1 + growth


def rope_type(rope: Any) -> Any:
    return rope.get("rope_type") or rope.get("type") if isinstance(rope, dict) else None


def _is_scaled(rope: Any) -> bool:
    return rope_type(rope) not in (None, "default", "mrope")


def _add_scaling(saved: Any, scaling: Fields) -> Fields:
    kept = saved.items() if isinstance(saved, dict) else ()
    return {key: value for key, value in kept if key in _KEPT} | scaling


def _fold_attn_factor(rope: Fields, path: Path) -> Fields:
    """YaRN's `attn_factor` multiplies the usual amplitude, which `attention_factor` replaces."""
    rest = {
        key: _fold_attn_factor(value, path) if isinstance(value, dict) else value  # by layer type
        for key, value in rope.items()
        if key != "attn_factor"
    }
    is_yarn = rope_type(rope) == "yarn"
    if rope.get("attn_factor") is None or (is_yarn and rope.get("attention_factor")):
        return rest
    if not is_yarn:
        raise SetupError(f"{path}: attn_factor is supported only with the rope_type 'yarn'")
    try:
        usual = _yarn_amplitude(rope["factor"], rope.get("mscale"), rope.get("mscale_all_dim"))
        return rest | {"attention_factor": usual * rope["attn_factor"]}
    except (KeyError, TypeError) as error:
        raise SetupError(f"{path}: yarn's factor and attn_factor must be numbers") from error

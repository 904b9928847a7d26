"""Gathers the rotary settings of a config.json in one place, before anything reads them.

They may be in `rope_parameters`, as transformers 5 saves them, or in the older `rope_scaling` and
`rope_theta`. A long-context recipe adds `rope_scaling` to either kind. transformers would let it
replace all of `rope_parameters`, the base frequency included.
"""

import math
from pathlib import Path
from typing import Any

from baton.errors import SetupError

Fields = dict[str, Any]

# These describe the model, so they stay when a scaling is added.
_KEPT = ("rope_theta", "partial_rotary_factor", "mrope_section", "mrope_interleaved")


def gather_rope(fields: Fields, path: Path) -> Fields:
    """A copy with `rope_scaling` or `rope_parameters` but not both, in `text_config` too."""
    if isinstance(text := fields.get("text_config"), dict) and text:
        if _is_scaled(fields.get("rope_scaling")) and not _is_scaled(text.get("rope_scaling")):
            text = text | {"rope_scaling": _add(text.get("rope_scaling"), fields["rope_scaling"])}
        return fields | {"text_config": gather_rope(text, path)}
    saved, added = fields.get("rope_parameters"), fields.get("rope_scaling")
    if not isinstance(saved or {}, dict) or not isinstance(added or {}, dict):
        return fields  # whoever reads them names the wrong type
    name, rope = ("rope_parameters", saved) if saved else ("rope_scaling", added)
    if not rope:
        return fields
    if saved and added and added != saved:
        if "full_attention" in saved:  # each kind of layer has its own, and windows need no scaling
            rope = saved | {"full_attention": _add(saved["full_attention"], added)}
        else:
            rope = _add(saved, added)
    inner, outer = rope.get("rope_theta"), fields.get("rope_theta")
    if inner and outer and inner != outer:
        raise SetupError(
            f"{path}: rope_theta is {outer}, but {inner} in {name}; remove the one that is wrong"
        )
    others = {key: value for key, value in fields.items() if key != "rope_scaling"}
    return others | {name: _fold_attn_factor(rope, path)}


def yarn_amplitude(factor: float, mscale: float | None, mscale_all_dim: float | None) -> float:
    """What multiplies the cosines and sines, where `attention_factor` does not say."""
    growth = 0.1 * math.log(max(factor, 1))
    if mscale and mscale_all_dim:
        return (1 + growth * mscale) / (1 + growth * mscale_all_dim)
    return 1 + growth


def _kind(rope: Any) -> Any:
    return rope.get("rope_type") or rope.get("type") if isinstance(rope, dict) else None


def _is_scaled(rope: Any) -> bool:
    return _kind(rope) not in (None, "default", "mrope")


def _add(saved: Any, scaling: Fields) -> Fields:
    kept = saved.items() if isinstance(saved, dict) else ()
    return {key: value for key, value in kept if key in _KEPT} | scaling


def _fold_attn_factor(rope: Fields, path: Path) -> Fields:
    """YaRN's `attn_factor` multiplies the usual amplitude, which `attention_factor` replaces."""
    rest = {
        key: _fold_attn_factor(value, path) if isinstance(value, dict) else value  # by layer type
        for key, value in rope.items()
        if key != "attn_factor"
    }
    if rope.get("attn_factor") is None or (_kind(rope) == "yarn" and rope.get("attention_factor")):
        return rest
    if _kind(rope) != "yarn":
        raise SetupError(f"{path}: attn_factor is supported only with the rope_type 'yarn'")
    try:
        usual = yarn_amplitude(rope["factor"], rope.get("mscale"), rope.get("mscale_all_dim"))
        return rest | {"attention_factor": usual * rope["attn_factor"]}
    except (KeyError, TypeError) as error:
        raise SetupError(f"{path}: yarn's factor and attn_factor must be numbers") from error

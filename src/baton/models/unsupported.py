"""Well-known families that Baton cannot compute: what each has, and what to run instead.

They are refused from their config alone, without torch. For any other family that Baton lacks,
transformers/probe.py finds the reason.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple


class Unsupported(NamedTuple):
    feature: str
    relative: str  # the nearest family that Baton computes

    def explain(self, other_engine: str) -> str:
        return (
            f"has {self.feature}, which Baton lacks. Serve it with {other_engine}, "
            f"or use {self.relative}."
        )


_MAMBA = Unsupported(
    "Mamba (state-space) layers",
    "a model that has only attention, such as Granite 3, or Granite 4 without -h- in its name",
)
_QWEN4 = Unsupported("sparse attention with an indexer, and gated residual streams", "Qwen3.5")
# Each has its values of `model_type`, and then any others of a GGUF's `general.architecture`.
_NAMES = {
    _QWEN4: "qwen4 qwen4_text qwen4_moe qwen4_moe_text qwen4_exp qwen4_exp_text qwen4exp",
    _MAMBA: (
        "mamba mamba2 falcon_mamba jamba bamba zamba zamba2 falcon_h1 nemotron_h "
        "falcon-h1 nemotron_h_moe granitehybrid"
    ),
}
UNSUPPORTED = {name: family for family, names in _NAMES.items() for name in names.split()}


def find_unsupported(fields: Mapping[str, Any]) -> Unsupported | None:
    """Takes the fields of config.json."""
    if (model_type := str(fields.get("model_type"))) != "granitemoehybrid":
        return UNSUPPORTED.get(model_type)
    # Granite 4's dense models have the same model_type. By default, every layer is Mamba.
    kinds = fields.get("layer_types") or fields.get("layers_block_type")
    attends = isinstance(kinds, list) and all(k in ("attention", "full_attention") for k in kinds)
    return None if attends else _MAMBA

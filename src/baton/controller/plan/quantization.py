"""Checks `--quantization` against the model's files, and logs the weights' types and size."""

import logging
import math
from pathlib import Path

from baton.backends.quantized import Layout
from baton.config.settings import Settings
from baton.errors import SetupError
from baton.models.gguf.checkpoint import Gguf, is_gguf
from baton.models.multimodal import read_fields
from baton.models.sizes import WeightSizes
from baton.models.weights.quantized.methods import read_quantization

log = logging.getLogger(__name__)


def check_quantization(settings: Settings, folder: Path) -> None:
    method: str | None
    if is_gguf(folder):
        method, packed_as = "gguf", Gguf(folder).quantized_type()
    elif saved := read_quantization(folder, read_fields(folder)):
        method, packed_as = saved.method, saved.method if saved.schemes else None
    else:
        method = packed_as = None
    if settings.quant_method not in (None, method):
        found = f"{method} weights" if method else "weights that are not quantized"
        other = "" if packed_as else ", or give int8 or int4 to quantize them at load"
        raise SetupError(
            f"--quantization asks for {settings.quant_method}, but {settings.model} has {found}. "
            f"Leave the flag out{other}."
        )
    if settings.quantization != "none" and packed_as:
        raise SetupError(
            f"--quantization {settings.quantization} is for 16-bit weights, and {settings.model} "
            f"is already quantized ({packed_as}). Leave the flag out, or give the original."
        )


def mention_weights(settings: Settings, folder: Path, sizes: WeightSizes) -> None:
    """Logs the weights' size and types. A type that holds under 0.5% of the values is left out."""
    least = sizes.values.total() / 200
    layouts = [layout for layout, count in sizes.values.most_common() if count >= least]
    types = ", ".join(dict.fromkeys(map(_type_name, layouts)))
    if is_gguf(folder):
        checkpoint = Gguf(folder)
        types += f" (from GGUF's {', '.join(checkpoint.types())})"
        _mention_expanded(settings, checkpoint)
    elif saved := read_quantization(folder, read_fields(folder)):
        types += f" (from {saved.method})"
    bits = 8 * sizes.bytes_per_value
    log.info("the weights are %s: %.2f GB, %.1f bits each", types, sizes.total_bytes() / 1e9, bits)


def _mention_expanded(settings: Settings, checkpoint: Gguf) -> None:
    if not (tensors := checkpoint.expanded()):
        return
    types = ", ".join(sorted({tensor.dtype for tensor in tensors}))
    if settings.quantization != "none":
        log.warning("%s is rounded again to %s, which loses accuracy", types, settings.quantization)
        return
    log.warning(
        "Baton has no kernel for %s, so those tensors are expanded from %.2f GB to %.2f GB of "
        "bf16, and decoding slows in proportion. Q2_K to Q6_K and IQ4_XS stay as they are.",
        types,
        sum(tensor.size for tensor in tensors) / 1e9,
        sum(2 * math.prod(tensor.shape) for tensor in tensors) / 1e9,
    )


def _type_name(layout: Layout | None) -> str:
    if not layout:
        return "bf16"
    return f"int{layout.bits}" if layout.codes == "int" else layout.codes

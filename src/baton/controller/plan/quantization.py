"""Checks `--quantization` against the format that the model's files are in."""

from pathlib import Path

from baton.config.settings import Settings
from baton.errors import SetupError
from baton.models.multimodal import read_fields
from baton.models.weights.quantized.methods import read_quantization


def check_quantization(settings: Settings, folder: Path) -> None:
    saved = read_quantization(folder, read_fields(folder))
    if settings.quant_method not in (None, saved and saved.method):
        found = f"{saved.method} weights" if saved else "weights that are not quantized"
        other = "" if saved else ", or give int8 or int4 to quantize them at load"
        raise SetupError(
            f"--quantization asks for {settings.quant_method}, but {settings.model} has {found}. "
            f"Leave the flag out{other}."
        )
    if settings.quantization != "none" and saved and saved.schemes:
        raise SetupError(
            f"--quantization {settings.quantization} is for 16-bit weights, and {settings.model} "
            f"is already quantized ({saved.method}). Leave the flag out, or give the original."
        )

"""Reads a folder's quantization config, and finds the quantized matrices among its tensors."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
from numpy.typing import NDArray

from baton.errors import SetupError
from baton.model_files import read_loose_json
from baton.models.weights.formats import ADVICE
from baton.models.weights.quantized import awq, compressed_tensors, fp8, gptq, mxfp4
from baton.models.weights.quantized.matrix import Parts, SavedMatrix, Scheme, Unsupported
from baton.models.weights.tensor_files import Tensor


class _Method(NamedTuple):
    read_schemes: Callable[[dict[str, Any]], list[Scheme]]
    matrix: type[SavedMatrix]


_METHODS = {
    "awq": _Method(awq.read_schemes, awq.AwqMatrix),
    "gptq": _Method(gptq.read_schemes, gptq.GptqMatrix),
    "compressed-tensors": _Method(
        compressed_tensors.read_schemes, compressed_tensors.CompressedMatrix
    ),
    "fp8": _Method(fp8.read_schemes, fp8.Fp8Matrix),
    "mxfp4": _Method(mxfp4.read_schemes, mxfp4.Mxfp4Matrix),
}
# The files in which AutoGPTQ and AutoAWQ save their settings, with the method that each implies.
CONFIG_FILES = {"quantize_config.json": "gptq", "quant_config.json": "awq"}


class QuantizationConfig(NamedTuple):
    method: str  # as quant_method spells it
    schemes: tuple[Scheme, ...]

    def find_matrices(
        self, tensors: Mapping[str, Tensor], mapped: Callable[[str], NDArray[Any]]
    ) -> dict[str, SavedMatrix]:
        """Gives each matrix the name that it had before it was quantized."""
        kind = _METHODS[self.method].matrix
        modules: dict[str, dict[str, Tensor]] = defaultdict(dict)
        for name, tensor in tensors.items():
            module, _, part = name.rpartition(kind.SEPARATOR)
            if part in kind.PARTS:
                modules[module][part] = tensor
        return {
            f"{module}.weight": self._matrix(kind, Parts(module, parts, mapped, kind.SEPARATOR))
            for module, parts in modules.items()
            if self.schemes and kind.is_quantized(parts)
        }

    def _matrix(self, kind: type[SavedMatrix], parts: Parts) -> SavedMatrix:
        """A config may have several schemes. The tensors' shapes show which one a module has."""
        errors = []
        for scheme in self.schemes:
            try:
                return kind(parts, scheme)
            except SetupError as error:
                errors.append(error)
        raise errors[0]


def read_quantization(folder: Path, config: dict[str, Any]) -> QuantizationConfig | None:
    """Takes the fields of config.json. Returns None for a model that is not quantized."""
    if not (found := _find_settings(folder, config)):
        return None
    path, fields = found
    method = str(fields.get("quant_method", "")).lower()
    if fields.get("load_in_4bit") or fields.get("load_in_8bit"):
        method = "bitsandbytes"
    if method not in _METHODS:
        weights = f"{method} weights" if method else "quantized weights with no quant_method"
        raise SetupError(f"{path} describes {weights}, which Baton does not read. {ADVICE}")
    try:
        schemes = _METHODS[method].read_schemes(fields)
    except msgspec.ValidationError as error:
        raise SetupError(f"{path}: in the {method} settings: {error}") from error
    except Unsupported as error:
        raise SetupError(
            f"{path} describes {method} weights with {error}, which Baton does not read. {ADVICE}"
        ) from error
    return QuantizationConfig(method, tuple(dict.fromkeys(schemes)))


def _find_settings(folder: Path, config: dict[str, Any]) -> tuple[Path, dict[str, Any]] | None:
    """config.json comes first. A method's own file fills in what it lacks."""
    files = {method: folder / name for name, method in CONFIG_FILES.items()}
    files = {method: path for method, path in files.items() if path.exists()}
    for outer in (config, config.get("text_config")):
        for field in ("quantization_config", "compression_config", "quantization"):
            if isinstance(outer, dict) and (fields := outer.get(field)) is not None:
                fields = fields if isinstance(fields, dict) else {}
                own = files.get(str(fields.get("quant_method")))
                return folder / "config.json", (read_loose_json(own) if own else {}) | fields
    for method, path in files.items():
        return path, {"quant_method": method} | read_loose_json(path)
    return None

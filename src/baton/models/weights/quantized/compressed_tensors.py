"""compressed-tensors, as llm-compressor saves it.

weight             [outputs, inputs], int8 or fp8
weight_packed      [outputs, inputs * bits / 32], in place of weight, with weight_shape
weight_scale       [outputs / height, groups]
weight_zero_point  as the scales, in int8, or packed along the outputs
weight_g_idx       [inputs], each input's group

An int8 is signed. Packing adds half of the range, which makes a code unsigned.
"""

from typing import Any

import msgspec
import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from baton.backends.quantized import Layout
from baton.errors import SetupError
from baton.models.weights.quantized.bits import covering, unpack
from baton.models.weights.quantized.matrix import (
    ALL,
    SCALE_TYPES,
    SavedMatrix,
    Scheme,
    Unsupported,
    divide_up,
)
from baton.models.weights.tensor_files import Tensor

_FORMATS = ("pack-quantized", "int-quantized", "float-quantized", "naive-quantized")


class _Weights(msgspec.Struct):
    num_bits: int = 8
    type: str = "int"
    symmetric: bool = True
    strategy: str | None = None
    group_size: int | None = None
    block_structure: tuple[int, int] | None = None


class _Group(msgspec.Struct):
    weights: _Weights | None = None
    format: str | None = None


class _Config(msgspec.Struct):
    config_groups: dict[str, _Group] | None = None
    format: str | None = None
    sparsity_config: dict[str, Any] | None = None
    moe_sparsity_config: Any = None
    transform_config: Any = None


def read_schemes(fields: dict[str, Any]) -> list[Scheme]:
    config = msgspec.convert(fields, _Config)
    # A sparse model in the "dense" format is saved with its zeros, like any other.
    if (sparse := (config.sparsity_config or {}).get("format", "dense")) != "dense":
        raise Unsupported(f"sparsity ({sparse!r})")
    if config.transform_config or config.moe_sparsity_config:
        raise Unsupported("transforms" if config.transform_config else "sparse experts")
    schemes = []
    for group in (config.config_groups or {}).values():
        if group.weights:
            if (form := group.format or config.format) not in _FORMATS:
                raise Unsupported(f"the format {form!r}")
            schemes.append(_scheme(group.weights))
    return schemes


def _scheme(weights: _Weights) -> Scheme:
    size = weights.group_size or 0
    strategy = weights.strategy or {0: "tensor", -1: "channel"}.get(size, "group")
    blocks = {"tensor": (ALL, ALL), "channel": (1, ALL), "group": (1, size)}
    if not (block := weights.block_structure if strategy == "block" else blocks.get(strategy)):
        raise Unsupported(f"the strategy {strategy!r}")
    height, group = block
    match weights.type, weights.num_bits:
        case "int", 2 | 3 | 4 | 5 | 6 | 8 as bits:
            return Scheme("int", bits, group, height, needs_zero_points=not weights.symmetric)
        case "float", 8 if weights.symmetric:
            return Scheme("fp8", 8, group, height)
    kind = "asymmetric " * (not weights.symmetric) + weights.type
    raise Unsupported(f"{weights.num_bits}-bit {kind} values")


class CompressedMatrix(SavedMatrix):
    PARTS: tuple[str, ...] = (
        *("weight", "weight_packed", "weight_shape"),
        *("weight_scale", "weight_zero_point", "weight_g_idx"),
    )
    _scale = "weight_scale"

    @staticmethod
    def is_quantized(tensors: dict[str, Tensor]) -> bool:
        weight = tensors.get("weight")
        return "weight_packed" in tensors or bool(weight and weight.dtype not in SCALE_TYPES)

    def _check(self) -> tuple[tuple[int, int], Layout]:
        outputs, inputs = shape = self._check_codes()
        scheme = self.scheme
        self._blocks = divide_up(outputs, scheme.height), divide_up(inputs, scheme.group)
        self.parts.require(self._scale, SCALE_TYPES, self._blocks)
        self._check_group_index("weight_g_idx", inputs)
        return shape, self._layout(self._scale, has_zero_points=self._check_zero_points())

    def _check_codes(self) -> tuple[int, int]:
        parts, scheme = self.parts, self.scheme
        if scheme.codes == "fp8":
            return parts.matrix_shape("weight", "F8_E4M3")
        if "weight" in parts.tensors:
            self.scheme = replace(scheme, bits=8)  # unpacked codes take a byte, whatever they need
            return parts.matrix_shape("weight", "I8")
        outputs, words = parts.matrix_shape("weight_packed", "I32")
        shape = outputs, words * 32 // scheme.bits
        parts.require("weight_shape", ("I64", "I32"), (2,))
        if not parts.equals("weight_shape", np.array(shape)):
            raise SetupError(
                f"{parts.module}.weight_shape is not {shape}, "
                f"which is what weight_packed holds in {scheme.bits} bits"
            )
        return shape

    def _check_zero_points(self) -> bool:
        """Returns whether there are any. Older symmetric models save them, as zeros."""
        parts, scheme, part = self.parts, self.scheme, "weight_zero_point"
        if part not in parts.tensors and not scheme.needs_zero_points:
            return False
        tensor = parts.tensors.get(part)
        if tensor and tensor.dtype == "I32" and "weight_packed" in parts.tensors:
            rows, groups = self._blocks
            parts.require(part, ["I32"], (divide_up(rows * scheme.bits, 32), groups))
        elif tensor and tensor.repeats(b"\0"):
            return False
        elif scheme.codes == "fp8":
            raise SetupError(f"{parts.module} has zero points, and Baton reads FP8 without them")
        else:
            parts.require(part, ["I8"], self._blocks)
        return True

    def _codes(self, start: int, stop: int) -> NDArray[np.uint8]:
        if "weight" not in self.parts.tensors:
            return unpack(self.parts.array("weight_packed")[start:stop], self.scheme.bits)
        codes = self.parts.array("weight")[start:stop]
        return codes.copy() if self.scheme.codes == "fp8" else self._unsigned(codes)

    def _scales(self, start: int, stop: int) -> NDArray[Any]:
        rows = np.arange(start, stop) // self.scheme.height
        return self.parts.array(self._scale).reshape(self._blocks).take(rows, axis=0)

    def _zero_points(self, start: int, stop: int) -> NDArray[np.uint8]:
        bits, rows = self.scheme.bits, np.arange(start, stop) // self.scheme.height
        saved = self.parts.array("weight_zero_point").reshape(-1, self._blocks[1])
        if saved.dtype == np.int8:
            return self._unsigned(saved.take(rows, axis=0))
        words, wanted = covering(bits, rows[0], rows[-1] + 1)
        return np.asarray(unpack(saved[words].T, bits)[:, wanted].T[rows - rows[0]])

    def _unsigned(self, signed: NDArray[np.int8]) -> NDArray[np.uint8]:
        return signed.view(np.uint8) + np.uint8(1 << self.scheme.bits - 1)

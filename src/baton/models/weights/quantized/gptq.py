"""GPTQ, as AutoGPTQ, GPTQModel and optimum save it.

qweight  [inputs * bits / 32, outputs]
qzeros   [groups, outputs * bits / 32]
scales   [groups, outputs]
g_idx    [inputs], each input's group
"""

from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from baton.backends.quantized import Layout
from baton.models.weights.quantized.bits import covering, repeated, unpack
from baton.models.weights.quantized.matrix import (
    ALL,
    SCALE_TYPES,
    SavedMatrix,
    Scheme,
    Unsupported,
    divide_up,
)
from baton.models.weights.tensor_files import Tensor


class _Override(msgspec.Struct):
    bits: int | None = None
    group_size: int | None = None


class _Config(msgspec.Struct):
    bits: int
    group_size: int = -1
    checkpoint_format: str | None = None
    format: str | None = None  # GPTQModel's newer name for the same field
    is_marlin_format: bool = False
    pack_dtype: str = "int32"
    rotation: str | None = None
    adapter: Any = None
    dynamic: dict[str, _Override | bool] | None = None  # other settings for some of the modules


def read_schemes(fields: dict[str, Any]) -> list[Scheme]:
    config = msgspec.convert(fields, _Config)
    form = "marlin" if config.is_marlin_format else config.checkpoint_format or config.format
    if form not in (None, "gptq", "gptq_v2"):
        raise Unsupported(f"the format {form!r}")
    if config.pack_dtype != "int32":
        raise Unsupported(f"pack_dtype {config.pack_dtype!r}")
    if config.rotation or config.adapter:
        raise Unsupported("a rotation" if config.rotation else "an adapter")
    overrides = [each for each in (config.dynamic or {}).values() if isinstance(each, _Override)]
    schemes = []
    for override in (_Override(), *overrides):
        bits, group = override.bits or config.bits, override.group_size or config.group_size
        if bits not in (2, 3, 4, 8):
            raise Unsupported(f"{bits} bits")
        group = ALL if group == -1 else group
        schemes.append(Scheme("int", bits, group, zero_points_less_one=form != "gptq_v2"))
    return schemes


class GptqMatrix(SavedMatrix):
    PARTS: tuple[str, ...] = ("qweight", "qzeros", "scales", "g_idx")

    @staticmethod
    def is_quantized(tensors: dict[str, Tensor]) -> bool:
        return "qweight" in tensors

    def _check(self) -> tuple[tuple[int, int], Layout]:
        words, outputs = self.parts.matrix_shape("qweight", "I32")
        return self._check_groups(outputs, words * 32 // self.scheme.bits)

    def _check_groups(self, outputs: int, inputs: int) -> tuple[tuple[int, int], Layout]:
        parts, bits = self.parts, self.scheme.bits
        groups = divide_up(inputs, self.scheme.group)
        parts.require("qzeros", ["I32"], (groups, divide_up(outputs * bits, 32)))
        parts.require("scales", SCALE_TYPES, (groups, outputs))
        self._check_group_index("g_idx", inputs)
        # A symmetric model saves zero points too, all of them the middle code.
        middle = (1 << bits - 1) - self.scheme.zero_points_less_one
        is_symmetric = parts.tensors["qzeros"].repeats(repeated(middle, bits))
        return (outputs, inputs), self._layout("scales", has_zero_points=not is_symmetric)

    def _codes(self, start: int, stop: int) -> NDArray[np.uint8]:
        return unpack(self.parts.array("qweight")[:, start:stop].T, self.scheme.bits)

    def _scales(self, start: int, stop: int) -> NDArray[Any]:
        return self.parts.array("scales").reshape(-1, self.shape[0])[:, start:stop].T

    def _zero_points(self, start: int, stop: int) -> NDArray[np.uint8]:
        bits = self.scheme.bits
        words, wanted = covering(bits, start, stop)
        packed = self._packed_zero_points()[:, words]
        if not self.scheme.zero_points_less_one:
            return unpack(packed, bits)[:, wanted].T
        if bits == 3:
            return (unpack(packed, bits)[:, wanted].T + np.uint8(1)) & np.uint8(7)
        # GPTQModel subtracts from whole words, so a zero point of 0 has borrowed from the next.
        ones = np.uint32(0xFFFFFFFF // ((1 << bits) - 1))
        return unpack(packed.view(np.uint32) + ones, bits)[:, wanted].T

    def _packed_zero_points(self) -> NDArray[np.int32]:
        groups = divide_up(self.shape[1], self.scheme.group)
        return self.parts.array("qzeros").reshape(groups, -1)

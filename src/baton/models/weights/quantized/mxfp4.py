"""`quant_method: mxfp4`, as gpt-oss is published: each stack of experts is two tensors of bytes.

- NAME_blocks is [experts, outputs, groups, 16]. A byte has two e2m1 codes, low half first.
- NAME_scales is [experts, outputs, groups]. A group's scale is 2 ** (byte - 127).
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from baton.backends.quantized import Layout
from baton.errors import SetupError
from baton.models.weights.quantized.bits import unpack
from baton.models.weights.quantized.matrix import SavedMatrix, Scheme
from baton.models.weights.tensor_files import Tensor

_DOUBLED = (0, 1, 2, 3, 4, 6, 8, 12)  # e2m1's magnitudes times 2, which makes them integers
_LEVELS = tuple(12 + sign * value for sign in (1, -1) for value in _DOUBLED)
MXFP4 = Layout("int", 4, 32, "bf16", zero=12, levels=_LEVELS)
_LARGEST_EXPONENT = 252  # above it, values overflow fp32, and 255 means NaN


def scales_of(exponents: NDArray[np.uint8]) -> NDArray[np.uint16]:
    """2 ** (exponent - 128), since the levels are doubled. bf16 holds it exactly."""
    scales = np.ldexp(np.float32(1), exponents.astype(np.int32) - 128)
    return np.asarray(scales.view(np.uint32) >> 16, np.uint16)


def read_schemes(fields: dict[str, Any]) -> list[Scheme]:
    return [Scheme("int", MXFP4.bits, MXFP4.group)]


class Mxfp4Matrix(SavedMatrix):
    PARTS = ("blocks", "scales")
    SEPARATOR = "_"

    @staticmethod
    def is_quantized(tensors: dict[str, Tensor]) -> bool:
        return True

    def _check(self) -> tuple[tuple[int, ...], Layout]:
        shape = self.parts.tensor("blocks", ["U8"]).shape
        if len(shape) != 4 or shape[3] != 16 or 0 in shape:
            raise SetupError(
                f"{self.parts.name('blocks')} has shape {shape}, "
                "and should be [experts, outputs, groups, 16]"
            )
        self.parts.require("scales", ["U8"], shape[:3])
        return (*shape[:2], shape[2] * MXFP4.group), MXFP4

    def _codes(self, start: int, stop: int) -> NDArray[np.uint8]:
        pairs = self.parts.array("blocks").reshape(-1, self.shape[-1] // 2)[start:stop]
        return unpack(pairs.view("<u4"), 4)

    def _scales(self, start: int, stop: int) -> NDArray[Any]:
        groups = self.shape[-1] // MXFP4.group
        exponents = self.parts.array("scales").reshape(-1, groups)[start:stop]
        if exponents.max() > _LARGEST_EXPONENT:
            raise SetupError(f"{self.parts.name('scales')} holds a NaN or an infinity")
        return scales_of(exponents)

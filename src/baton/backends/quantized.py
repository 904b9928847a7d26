"""The one form in which every quantized file format reaches the back ends.

A reader repacks its format into this without loss, so kernels go by layout and not by file. A
matrix is [outputs, inputs], and each row's inputs are cut into groups. With integer codes, in fp32,

    value = scale * (level - zero) - offset

where a code's level is the code itself, or its entry in a table. With fp8, value = scale * code.
"""

from typing import Any, Literal, NamedTuple

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

GROUPS = (16, 32, 64, 128)  # a file's larger group is repeated as several of these
ONLY_GROUP = {5: 32, 6: 16}  # by the codes' bits: these two have kernels only for GGUF's group
SUPER_GROUP = 256  # the inputs that share a scale of scales
_SCALE_BYTES = {"f32": 4, "f16": 2, "bf16": 2, "int8": 1}


class Layout(Struct, frozen=True):
    """How a matrix is stored, if it is not bf16 or fp32."""

    # "int" is 2, 3, 4, 5, 6 or 8 bits, unsigned. "fp8" is e4m3, with fp32 scales in groups of 128.
    # "f16" is 16 bits, and has no scales.
    codes: Literal["int", "fp8", "f16"]
    bits: int
    # One of GROUPS, or that in ONLY_GROUP, or 32 with `levels`. A row's last group may be shorter.
    group: int = 128
    # "int8" scales are signed, and are multiplied by an f16 for each super group. Only GGUF has
    # them, and its rows are whole super groups.
    scales: Literal["f32", "f16", "bf16", "int8"] = "f32"
    # "stored" offsets are of the scales' type. "zero_points" are int8, and are multiplied by the
    # group's scale.
    offsets: Literal["none", "stored", "zero_points"] = "none"
    zero: int = 0  # 128 if any level is above 127
    levels: tuple[int, ...] = ()  # for 4-bit codes that are not evenly spaced: 16, from 0 to 255
    # Whether the columns are stored in another order than the inputs, as GPTQ's activation order
    # has them. `Checkpoint.input_order` gives that order.
    reordered: bool = False

    @property
    def bytes_per_value(self) -> float:
        if self.codes == "f16":
            return 2
        scale = _SCALE_BYTES[self.scales] / self.group + 2 * (self.scales == "int8") / SUPER_GROUP
        offset = {"none": 0, "stored": scale, "zero_points": 1 / self.group}[self.offsets]
        return self.bits / 8 + scale + offset


F16 = Layout("f16", 16)
FP8 = Layout("fp8", 8)


class Quantized(NamedTuple):
    """Some rows of a matrix. NumPy has no bf16, so such scales are their bits, as uint16."""

    layout: Layout
    codes: NDArray[Any]  # [rows, inputs]: uint8, one code in each, or float16
    scales: NDArray[Any] | None = None  # [rows, groups]
    offsets: NDArray[Any] | None = None  # [rows, groups]
    super_scales: NDArray[np.float16] | None = None  # [rows, super groups], for int8 scales
    super_offsets: NDArray[np.float16] | None = None  # likewise, for stored int8 offsets

    def values(self) -> NDArray[np.float32]:
        """The rows in fp32, with their columns in the order that they are stored in."""
        layout = self.layout
        if self.scales is None:
            return self.codes.astype(np.float32)
        scales = self._for_each_input(self.scales, self.super_scales)
        if layout.codes == "fp8":
            return np.asarray(_FP8_VALUES[self.codes] * scales)
        levels = np.array(layout.levels or range(256), np.float32) - layout.zero
        values: NDArray[np.float32] = levels[self.codes] * scales
        if self.offsets is not None:
            offsets = self._for_each_input(self.offsets, self.super_offsets)
            values -= offsets * scales if layout.offsets == "zero_points" else offsets
        return values

    def _for_each_input(self, stored: NDArray[Any], supers: NDArray[Any] | None) -> NDArray[Any]:
        group, inputs = self.layout.group, self.codes.shape[1]
        factors = from_bf16(stored) if stored.dtype == np.uint16 else stored.astype(np.float32)
        if supers is not None:
            factors *= supers.astype(np.float32).repeat(SUPER_GROUP // group, axis=1)
        return factors.repeat(group, axis=1)[:, :inputs]


def from_bf16(bits: NDArray[np.uint16]) -> NDArray[np.float32]:
    return (bits.astype(np.uint32) << 16).view(np.float32)


def _fp8_values() -> NDArray[np.float32]:
    """e4m3 is an f16 with fewer bits and a smaller bias. It has no infinity, and one NaN."""
    codes = np.arange(256, dtype=np.uint16)
    values = ((codes & 0x80) << 8 | (codes & 0x7F) << 7).view(np.float16).astype(np.float32) * 256
    return np.where(codes & 0x7F == 0x7F, np.float32("nan"), values)


_FP8_VALUES = _fp8_values()

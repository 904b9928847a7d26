"""What all methods share: a matrix that is saved as codes, scales and perhaps zero points.

A matrix's shape and layout come from the files' headers and the tensors' digests alone. A worker
that finds the weights already packed must be able to start after the files were overwritten.
"""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection
from typing import Any, Literal, NamedTuple

import numpy as np
from msgspec import Struct
from msgspec.structs import replace
from numpy.typing import NDArray

from baton.backends.quantized import FP8, GROUPS, ONLY_GROUP, Layout, Quantized, from_bf16
from baton.errors import SetupError
from baton.models.weights.tensor_files import NUMPY_TYPES, Tensor, digest_of

SCALE_TYPES: dict[str, Literal["f32", "f16", "bf16"]] = {"F32": "f32", "F16": "f16", "BF16": "bf16"}
ALL = 1 << 40  # as a group's size or a block's height: the whole row or column


class Unsupported(Exception):
    """Names something in a quantization config that Baton does not read."""


class Scheme(Struct, frozen=True):
    """How the config says that some of the matrices were quantized."""

    codes: Literal["int", "fp8"]
    bits: int
    group: int  # the inputs that share a scale
    height: int = 1  # the outputs that share a scale
    needs_zero_points: bool = False
    zero_points_less_one: bool = False  # as in GPTQ's first format

    def __post_init__(self) -> None:
        multiple = FP8.group if self.codes == "fp8" else min(GROUPS)
        if self.group <= 0 or self.group % multiple or self.height <= 0:
            size = self.group if self.height == 1 else f"{self.height}x{self.group}"
            raise Unsupported(f"groups of {size} (Baton reads multiples of {multiple})")


class Parts(NamedTuple):
    """The tensors of one module, each by the last part of its name."""

    module: str
    tensors: dict[str, Tensor]
    mapped: Callable[[str], NDArray[Any]]  # maps a tensor into memory, given its whole name
    separator: str  # between the module's name and the part's

    def name(self, part: str) -> str:
        return self.module + self.separator + part

    @property
    def names(self) -> list[str]:
        return [self.name(part) for part in self.tensors]

    def array(self, part: str) -> NDArray[Any]:
        return self.mapped(self.name(part))

    def tensor(self, part: str, dtypes: Collection[str]) -> Tensor:
        if not (tensor := self.tensors.get(part)):
            raise SetupError(f"the tensor {self.name(part)} is missing")
        if tensor.dtype not in dtypes:
            raise SetupError(f"{self.name(part)} is {tensor.dtype}, not {' or '.join(dtypes)}")
        return tensor

    def matrix_shape(self, part: str, dtype: str) -> tuple[int, int]:
        shape = self.tensor(part, [dtype]).shape
        if len(shape) != 2 or 0 in shape:
            raise SetupError(f"{self.name(part)} has shape {shape}, and should be a matrix")
        return shape

    def require(self, part: str, dtypes: Collection[str], shape: tuple[int, ...]) -> None:
        """Axes of length 1 are ignored, since tools differ in whether they save them."""
        saved = self.tensor(part, dtypes).shape
        if [n for n in saved if n != 1] != [n for n in shape if n != 1]:
            raise SetupError(
                f"{self.name(part)} has shape {saved}; the quantization config implies {shape}"
            )

    def equals(self, part: str, values: NDArray[Any]) -> bool:
        tensor = self.tensors[part]
        return tensor.digest == digest_of(values.astype(NUMPY_TYPES[tensor.dtype]).tobytes())


class SavedMatrix(ABC):
    """A subclass is made from `Parts` and a `Scheme`, and raises SetupError if they disagree.

    Its codes and zero points are unsigned, and value = scale * (code - zero point). Without zero
    points, the middle code stands for zero.
    """

    PARTS: tuple[str, ...]  # every tensor that it may use
    SEPARATOR = "."

    def __init__(self, parts: Parts, scheme: Scheme) -> None:
        self.parts, self.scheme = parts, scheme
        self._group_index: str | None = None
        self.shape, self.layout = self._check()

    @staticmethod
    @abstractmethod
    def is_quantized(tensors: dict[str, Tensor]) -> bool:
        """Whether a module with these tensors was quantized."""

    @abstractmethod
    def _check(self) -> tuple[tuple[int, ...], Layout]:
        """Checks the tensors' types and shapes. Returns (outputs, inputs), and the layout.

        A stack of matrices has one more axis in front, and is read as if it were one tall matrix.
        """

    @abstractmethod
    def _codes(self, start: int, stop: int) -> NDArray[np.uint8]:
        """[rows, inputs], in the order of the inputs."""

    @abstractmethod
    def _scales(self, start: int, stop: int) -> NDArray[Any]:
        """[rows, the file's groups]"""

    def _zero_points(self, start: int, stop: int) -> NDArray[np.uint8]:
        """[rows, the file's groups], if the layout has them."""
        raise NotImplementedError

    def read(self, start: int, stop: int) -> Quantized:
        layout, module = self.layout, self.parts.module
        codes, scales = self._codes(start, stop), self._scales(start, stop)
        factors = from_bf16(scales) if scales.dtype == np.uint16 else scales
        is_fp8 = layout.codes == "fp8"
        if not np.isfinite(factors).all() or (is_fp8 and (codes & 0x7F == 0x7F).any()):
            raise SetupError(f"{module} holds a NaN or an infinity")
        if is_fp8:
            scales = factors.astype(np.float32)
        if layout.reordered:
            codes = codes.take(self.input_order, axis=1)
        # A file's group may span several of the layout's.
        groups = np.arange(0, self.shape[-1], layout.group) // self.scheme.group
        offsets = None
        if layout.offsets == "zero_points":
            centred = self._zero_points(start, stop) - np.uint8(layout.zero)
            offsets = centred.view(np.int8).take(groups, axis=1)
        return Quantized(layout, np.ascontiguousarray(codes), scales.take(groups, axis=1), offsets)

    @functools.cached_property
    def input_order(self) -> NDArray[np.int32]:
        """The inputs, sorted by their groups."""
        inputs = np.arange(self.shape[1], dtype=np.int32)
        if not self._group_index:
            return inputs
        groups = self.parts.array(self._group_index).ravel()
        order = np.argsort(groups, kind="stable")
        if not np.array_equal(groups[order], _groups_in_order(len(inputs), self.scheme)):
            raise SetupError(
                f"{self.parts.module}.{self._group_index} does not put "
                f"{min(self.scheme.group, len(inputs))} inputs into each group"
            )
        return inputs[order]

    def _check_group_index(self, part: str, inputs: int) -> None:
        """With activation order, a tensor gives each input's group. Call before `_layout`."""
        if part in self.parts.tensors:
            self.parts.require(part, ("I32", "I64"), (inputs,))
            in_order, unset = _groups_in_order(inputs, self.scheme), np.full(inputs, -1)
            if not (self.parts.equals(part, in_order) or self.parts.equals(part, unset)):
                self._group_index = part

    def _layout(self, scales: str, *, has_zero_points: bool) -> Layout:
        scheme, reordered = self.scheme, bool(self._group_index)
        if scheme.codes == "fp8":
            return replace(FP8, reordered=reordered)
        # 5-bit codes in groups that are too small for their kernel are widened by a bit.
        bits = 6 if scheme.bits == 5 and scheme.group % ONLY_GROUP[5] else scheme.bits
        return Layout(
            "int",
            bits,
            ONLY_GROUP.get(bits) or max(group for group in GROUPS if scheme.group % group == 0),
            SCALE_TYPES[self.parts.tensors[scales].dtype],
            "zero_points" if has_zero_points else "none",
            zero=1 << scheme.bits - 1,
            reordered=reordered,
        )


def _groups_in_order(inputs: int, scheme: Scheme) -> NDArray[np.int64]:
    return np.arange(inputs, dtype=np.int64) // scheme.group


def divide_up(count: int, size: int) -> int:
    return -(-count // size)

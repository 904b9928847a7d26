"""Parses a GGUF file's header: its metadata, and where each tensor is.

The gguf package's reader takes many seconds on a large vocabulary, and believes every count. Here
each count is checked against the file's size and the limits below before anything is allocated.
"""

import math
import os
import struct
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from baton.errors import SetupError
from baton.models.weights.tensor_files import Tensor

MAGIC = b"GGUF"
# Each is several times what the largest published models need.
MAX_HEADER_BYTES = 128 << 20
MAX_ARRAY_VALUES = 1 << 22  # in all the arrays together
MAX_ENTRIES = 1 << 16  # of metadata, and of tensors

_STRING, _ARRAY = 8, 9
# The other types of value, by their number in the file, as NumPy's type codes.
_NUMBERS = dict(enumerate(["u1", "i1", "<u2", "<i2", "<u4", "<i4", "<f4", "?"]))
_NUMBERS |= {10: "<u8", 11: "<i8", 12: "<f8"}
_MAX_DIMENSIONS = 4
_MAX_NAME_BYTES = 1024


class Header(NamedTuple):
    metadata: dict[str, Any]  # plain Python values
    tensors: dict[str, Tensor]  # in file order, without digests; a matrix is [outputs, inputs]


def has_magic(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            return file.read(len(MAGIC)) == MAGIC
    except OSError:
        return False


def read_header(path: Path) -> Header:
    try:
        with path.open("rb") as file:
            return _Parser(file, str(path), os.fstat(file.fileno()).st_size).header()
    except OSError as error:
        raise SetupError(f"cannot read {path}: {error.strerror}") from error


class _Parser:
    def __init__(self, file: BinaryIO, source: str, size: int) -> None:
        self._file, self._source, self._size = file, source, size
        self._position = self._array_values = 0
        self._subject = "the header"  # what is being read, for errors

    def header(self) -> Header:
        self._check_version()
        tensor_count, key_count = self._count("tensors"), self._count("metadata keys")
        metadata: dict[str, Any] = {}
        for number in range(key_count):
            key = self._name(f"metadata key {number}", metadata)
            metadata[key] = self._value(key)
        listed: dict[str, Tensor] = {}
        for number in range(tensor_count):
            name = self._name(f"the name of tensor {number}", listed)
            listed[name] = self._tensor()
        return Header(metadata, self._place(listed, metadata.get("general.alignment", 32)))

    def _check_version(self) -> None:
        if (magic := self._take(4)) != MAGIC:
            if magic + self._file.read(20) == b"version https://git-lfs.":
                raise self._error("is a git-lfs pointer, not weights; run `git lfs pull`")
            raise self._error(f"is not a GGUF file: it begins with {magic!r}")
        version = self._integer(4)
        if version in (2 << 24, 3 << 24):
            raise self._error("is a big-endian GGUF, which Baton does not read")
        if version not in (2, 3):
            raise self._error(f"has GGUF version {version}; Baton reads versions 2 and 3")

    def _count(self, what: str) -> int:
        if (count := self._integer(8)) > MAX_ENTRIES:
            raise self._error(f"is damaged: it claims {count} {what}; the limit is {MAX_ENTRIES}")
        return count

    def _name(self, subject: str, earlier: dict[str, Any]) -> str:
        self._subject = subject
        if (length := self._integer(8)) > _MAX_NAME_BYTES:
            raise self._damage(f"claims {length} bytes")
        name = self._take(length).decode(errors="replace")
        if not (name and name.isprintable()):
            raise self._damage("is not text")
        self._subject = name
        if name in earlier:
            raise self._damage("is listed twice")
        return name

    def _value(self, key: str) -> Any:
        kind, count = self._integer(4), 1
        if is_array := kind == _ARRAY:
            kind, count = self._integer(4), self._integer(8)
            self._array_values += count
            if self._array_values > MAX_ARRAY_VALUES:
                raise self._damage(f"claims {count} values; arrays may hold {MAX_ARRAY_VALUES}")
        values: list[Any]
        if kind == _STRING:
            # A stray byte in a description is harmless, but one in a token is not.
            errors = "strict" if key.startswith("tokenizer.") else "replace"
            try:
                values = [self._take(self._integer(8)).decode(errors=errors) for _ in range(count)]
            except UnicodeDecodeError:
                raise self._damage("holds text that is not UTF-8") from None
        elif kind in _NUMBERS:
            dtype = np.dtype(_NUMBERS[kind])
            numbers = np.frombuffer(self._take(count * dtype.itemsize), dtype)
            # The shortest decimal gives back the number in the model's config, such as 1e-05.
            is_rounded = dtype == np.float32 and not is_array
            values = [float(str(numbers[0]))] if is_rounded else numbers.tolist()
        else:
            raise self._damage(f"has the unknown value type {kind}")
        return values if is_array else values[0]

    def _tensor(self) -> Tensor:
        # The package is slow to import, and a second start does not need it.
        from gguf.constants import GGML_QUANT_SIZES, GGMLQuantizationType

        if not 1 <= (dimensions := self._integer(4)) <= _MAX_DIMENSIONS:
            raise self._damage(f"has {dimensions} dimensions")
        shape = struct.unpack(f"<{dimensions}Q", self._take(8 * dimensions))[::-1]
        number, offset = self._integer(4), self._integer(8)
        if number not in GGML_QUANT_SIZES:
            raise self._error(f"stores {self._subject} in type {number}, which Baton does not know")
        kind = GGMLQuantizationType(number)
        values, size = GGML_QUANT_SIZES[kind]
        if 0 in shape or shape[-1] % values:
            raise self._damage(f"has shape {shape}, and {kind.name} has blocks of {values}")
        return Tensor(offset, math.prod(shape) // values * size, kind.name, shape)

    def _place(self, listed: dict[str, Tensor], alignment: Any) -> dict[str, Tensor]:
        """Makes the offsets absolute. As in llama.cpp, each tensor must follow the one before."""
        if type(alignment) is not int or alignment < 1 or alignment & (alignment - 1):
            raise self._error("is damaged: general.alignment is not a power of 2")
        start = self._position + -self._position % alignment
        placed, end = {}, 0
        for name, tensor in listed.items():
            self._subject, end = name, end + -end % alignment
            if tensor.offset != end:
                raise self._damage(f"is at offset {tensor.offset}, and should be at {end}")
            placed[name] = Tensor(start + end, tensor.size, tensor.dtype, tensor.shape)
            end += tensor.size
        if listed and start + end > self._size:
            raise self._error(
                f"is truncated: its tensors need {start + end} bytes, and it has {self._size}. "
                "Download it again."
            )
        return placed

    def _integer(self, size: int) -> int:
        return int.from_bytes(self._take(size), "little")

    def _take(self, size: int) -> bytes:
        self._position += size
        if self._position <= self._size:
            if self._position > MAX_HEADER_BYTES:
                raise self._damage(f"takes the header past {MAX_HEADER_BYTES >> 20} MiB")
            if len(content := self._file.read(size)) == size:
                return content
        raise self._error(f"is truncated or damaged: it ends within {self._subject}")

    def _damage(self, problem: str) -> SetupError:
        return self._error(f"is damaged: {self._subject} {problem}")

    def _error(self, problem: str) -> SetupError:
        return SetupError(f"{self._source} {problem}")

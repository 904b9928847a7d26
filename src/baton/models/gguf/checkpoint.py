"""Reads a GGUF's tensors a few rows at a time, by transformers' names and in its order of rows."""

import hashlib
import math
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from baton.backends.quantized import Layout, Quantized, from_bf16
from baton.errors import SetupError
from baton.models.gguf.architectures import ARCHITECTURES
from baton.models.gguf.blocks import BLOCK_TYPES
from baton.models.gguf.config import ARCHITECTURE_FIELD
from baton.models.multimodal import read_fields
from baton.models.weights.safetensors import is_spare_kv
from baton.models.weights.tensor_files import MANIFEST, Stamp, Tensor, read_manifest, stamp_of
from baton.models.weights.views import Views
from baton.progress import Progress
from baton.protocol.model import ModelConfig

_PLAIN = {"BF16": "<u2", "F16": "<f2", "F32": "<f4"}
_LARGEST_SCALE = float(np.finfo(np.float32).max) / 128  # any level times this is finite


def is_gguf(folder: Path) -> bool:
    """Whether folder.py wrote this folder, or it is a snapshot of one that it wrote."""
    return (folder / MANIFEST).exists() and ARCHITECTURE_FIELD in read_fields(folder)


def is_expanded(dtype: str) -> bool:
    """Whether no layout holds this quantized type, so that the gguf package must dequantize it."""
    return dtype not in BLOCK_TYPES and dtype not in _PLAIN


class Gguf:
    """Implements `Checkpoint`, for a folder that `is_gguf`."""

    tower, tower_parameters = "", 0

    def __init__(self, folder: Path) -> None:
        manifest, fields = read_manifest(folder), read_fields(folder)
        assert manifest
        self.name, self._files = manifest.source, manifest.files
        self._architecture = ARCHITECTURES[fields[ARCHITECTURE_FIELD]]
        self._head_dim: int = fields["head_dim"]
        self._tensors = {name: t for file in self._files for name, t in file.tensors.items()}
        self.shapes = {name: tensor.shape for name, tensor in self._tensors.items()}
        self.views: Views = {**self._architecture.views, **self._architecture.sized_views(fields)}
        self._file_of = {name: n for n, file in enumerate(self._files) for name in file.tensors}
        self._found: dict[int, tuple[str, Stamp]] = {}  # by the file's number
        self.parameters = sum(math.prod(tensor.shape) for tensor in self._tensors.values())
        # The order of the rows that are read depends on the first two.
        covered = [self._architecture.interleaved, self._head_dim] + [
            (name, t.dtype, t.shape, t.digest) for name, t in sorted(self._tensors.items())
        ]
        self.digest = hashlib.sha256(repr(covered).encode()).hexdigest()
        size = sum(tensor.size for tensor in self._tensors.values())
        self._progress = Progress("loading the weights", size)

    def types(self) -> list[str]:
        """The types of the matrices, beginning with the one that holds the most values."""
        values: Counter[str] = Counter()
        for tensor in self._tensors.values():
            if len(tensor.shape) > 1:
                values[tensor.dtype] += math.prod(tensor.shape)
        return [dtype for dtype, _ in values.most_common()]

    def quantized_type(self) -> str | None:
        """The main type, if it stays packed. A file that is mainly floats or expanded has none."""
        main = self.types()[0]
        return main if main in BLOCK_TYPES and main not in _PLAIN else None

    def expanded(self) -> list[Tensor]:
        return [tensor for tensor in self._tensors.values() if is_expanded(tensor.dtype)]

    def resolve_tie(self, config: ModelConfig) -> ModelConfig:
        """A GGUF is tied exactly if it has no output tensor, so the config is already right."""
        return config

    def require(self, shapes: Mapping[str, tuple[int, ...]]) -> None:
        own = self._architecture.gguf_name
        for name, shape in shapes.items():
            if name not in self._tensors:
                raise SetupError(f"{self.name} lacks the tensor {own(name)}")
            if (found := self._tensors[name].shape) != shape:
                raise SetupError(
                    f"{self.name}: {own(name)} has shape {found}; the metadata implies {shape}"
                )
        for name in self._tensors:
            if name not in shapes and not is_spare_kv(name, shapes):
                raise unused_tensor(self.name, own(name))

    def layout(self, name: str) -> Layout | None:
        kind = BLOCK_TYPES.get(self._tensors[name].dtype)
        return kind.layout if kind else None

    def read_quantized(self, name: str, start: int, stop: int) -> Quantized:
        rows = BLOCK_TYPES[self._tensors[name].dtype].repack(self._rows(name, start, stop))
        fields: tuple[NDArray[Any] | None, ...] = rows[1:]
        for field in fields:
            if field is not None and field.dtype.itemsize > 1:
                is_bf16 = field.dtype == np.uint16
                fine = from_bf16(field) <= _LARGEST_SCALE if is_bf16 else np.isfinite(field)
                if not fine.all():
                    raise self._not_finite(name)
        return rows

    def read(self, name: str, start: int, stop: int) -> NDArray[np.float32]:
        tensor = self._tensors[name]
        if tensor.dtype in BLOCK_TYPES:
            return self.read_quantized(name, start, stop).values().reshape(-1, *tensor.row_shape)
        values = dequantize(self._rows(name, start, stop), tensor.dtype)
        if not np.isfinite(values).all():
            raise self._not_finite(name)
        return values.reshape(-1, *tensor.row_shape)

    def input_order(self, name: str) -> NDArray[np.int32]:
        return np.arange(self._tensors[name].shape[-1], dtype=np.int32)

    def mapped(self, name: str, rows: slice | None = None) -> tuple[NDArray[Any], str]:
        """A tensor that is quantized, or whose rows must be reordered, is read instead."""
        tensor = self._tensors[name]
        rows = rows or slice(0, _row_count(tensor))
        if tensor.dtype not in _PLAIN:
            return self.read(name, rows.start, rows.stop), "F32"
        kind = _PLAIN[tensor.dtype]
        if self._architecture.is_interleaved(name):
            values = self._rows(name, rows.start, rows.stop).view(kind)
            return values.reshape(-1, *tensor.row_shape), tensor.dtype
        path, _ = self._find(name)
        shape = _row_count(tensor), *tensor.row_shape
        values = np.memmap(path, kind, "c", tensor.offset, shape)[rows]
        self._progress.add(values.nbytes)
        return values, tensor.dtype

    def confirm(self, name: str) -> None:
        path, before = self._find(name)
        if not ((now := stamp_of(path)) and now.is_unwritten_since(before)):
            raise self._files[self._file_of[name]].overwritten()

    def check_unwritten(self) -> None:
        """Raises if the model could no longer be read. It reads no weights."""
        for file in self._files:
            file.check_unwritten()

    def _rows(self, name: str, start: int, stop: int) -> NDArray[np.uint8]:
        """The bytes of each row. An interleaved tensor is read in whole heads."""
        tensor = self._tensors[name]
        width = tensor.size // _row_count(tensor)
        head = self._head_dim if self._architecture.is_interleaved(name) else 1
        first, last = start - start % head, stop + -stop % head
        path, _ = self._find(name)
        offset = tensor.offset + first * width
        rows = np.fromfile(path, np.uint8, (last - first) * width, offset=offset)
        self.confirm(name)
        self._progress.add((stop - start) * width)
        if head > 1:
            rows = rows.reshape(-1, head // 2, 2, width).swapaxes(1, 2)
        return np.ascontiguousarray(rows).reshape(-1, width)[start - first : stop - first]

    def _find(self, name: str) -> tuple[str, Stamp]:
        if (file := self._file_of[name]) not in self._found:
            self._found[file] = self._files[file].find()
        return self._found[file]

    def _not_finite(self, name: str) -> SetupError:
        own = self._architecture.gguf_name(name)
        return SetupError(f"{own} in {self.name} holds a NaN or an infinity")


def _row_count(tensor: Tensor) -> int:
    return math.prod(tensor.shape) // math.prod(tensor.row_shape)


def unused_tensor(source: str, name: str) -> SetupError:
    return SetupError(f"{source} has a tensor that the model does not use: {name}")


def dequantize(rows: NDArray[np.uint8], dtype: str) -> NDArray[np.float32]:
    """For the types that have no layout. Raises NotImplementedError if the gguf package does."""
    if dtype == "BF16":
        return from_bf16(rows.view("<u2"))
    if dtype == "F32":
        return rows.view("<f4")
    import gguf  # slow to import, and only rare types need it

    with np.errstate(all="ignore"):  # the caller reports values that are not finite
        return np.asarray(gguf.dequantize(rows, gguf.GGMLQuantizationType[dtype]), np.float32)

"""A folder's safetensors files, read a few rows at a time.

The safetensors library checks each file. It cannot hand NumPy a bf16 tensor, so the rows are read
from the offsets in the header.
"""

import hashlib
import math
from collections.abc import Container, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import numpy as np
import safetensors
from numpy.typing import NDArray

from baton.models.multimodal import decoder_name, family_of, in_tower, read_fields
from baton.protocol.errors import SetupError
from baton.protocol.files import INDEX, SINGLE, read_index, weight_files

HEAD = "lm_head.weight"

_TYPES = {"BF16": "<u2", "F16": "<f2", "F32": "<f4"}
_SAMPLES, _SAMPLE_BYTES = 4, 256  # of each tensor, for a digest


class _Tensor(NamedTuple):
    file: Path
    offset: int
    size: int
    dtype: str
    shape: tuple[int, ...]


def tensor_names(folder: Path) -> set[str]:
    """As saved. Empty if neither the weights nor their index is there yet."""
    if (folder / SINGLE).exists():
        return set(_read_header(folder / SINGLE))
    return set(read_index(folder)) if (folder / INDEX).exists() else set()


def is_bare(names: Container[str]) -> bool:
    """Whether the decoder was saved alone, as embedding models are, without the `model.` prefix."""
    return "embed_tokens.weight" in names


class Safetensors:
    """Implements `Checkpoint`, for the language model. A tower's tensors are set aside."""

    def __init__(self, folder: Path) -> None:
        files = weight_files(folder)
        self._tensors = {name: t for file in files for name, t in _read_header(file).items()}
        self._fields = read_fields(folder)
        self._tower: dict[str, _Tensor] = {}
        if family := family_of(self._fields):
            saved, self._tensors = self._tensors, {}
            for name, tensor in saved.items():
                if in_tower(family, name):
                    self._tower[name] = tensor
                elif self._tensors.setdefault(decoder_name(name), tensor) is not tensor:
                    raise SetupError(f"{folder} has {decoder_name(name)} under two names")
            if not self._tower:
                raise SetupError(f"{folder} lacks the tensors of {' and '.join(family.towers)}")
        elif is_bare(self._tensors):
            self._tensors = {
                name if name == HEAD else f"model.{name}": t for name, t in self._tensors.items()
            }
        self.name = str(folder)
        stats = [file.stat() for file in files]
        self.stamp = repr([(stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for stat in stats])

    @cached_property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {name: tensor.shape for name, tensor in self._tensors.items()}

    @property
    def parameters(self) -> int:
        return sum(math.prod(tensor.shape) for tensor in self._tensors.values())

    @property
    def tower_parameters(self) -> int:
        return sum(math.prod(tensor.shape) for tensor in self._tower.values())

    @cached_property
    def tower(self) -> str:
        """Of the tower's settings and samples of each tensor, which training cannot leave alike."""
        if not self._tower:
            return ""
        unrelated = ("text_config", "transformers_version", "_name_or_path")
        settings = {name: value for name, value in self._fields.items() if name not in unrelated}
        return _digest(self._tower, msgspec.json.encode(settings, order="sorted"))

    @cached_property
    def sample(self) -> str:
        """A digest of some of each of the language model's tensors."""
        return _digest(self._tensors)

    def require(self, shapes: Mapping[str, tuple[int, ...]]) -> None:
        for name, shape in shapes.items():
            if (tensor := self._tensors.get(name)) is None:
                raise SetupError(f"{self.name} lacks the tensor {name}")
            if tensor.shape != shape:
                raise SetupError(f"{name} has shape {tensor.shape}; config.json implies {shape}")
            _check_type(name, tensor.dtype)
        for name in self._tensors:
            if name not in shapes and not self._is_redundant(name):
                raise SetupError(f"{self.name} has a tensor that the model does not use: {name}")

    def read(self, name: str, start: int, stop: int) -> NDArray[np.float32]:
        file, offset, _, dtype, shape = self._tensors[name]
        row = math.prod(shape[1:])
        offset += start * row * np.dtype(_TYPES[dtype]).itemsize
        values: NDArray[Any] = np.fromfile(file, _TYPES[dtype], (stop - start) * row, offset=offset)
        if dtype == "BF16":
            values = (values.astype(np.uint32) << 16).view(np.float32)
        if not np.isfinite(values).all():
            raise SetupError(f"{name} in {file} holds a NaN or an infinity")
        return values.astype(np.float32, copy=False).reshape(-1, *shape[1:])

    def mapped(self, name: str) -> tuple[NDArray[Any], str]:
        file, offset, _, dtype, shape = self._tensors[name]
        _check_type(name, dtype)
        return np.memmap(file, _TYPES[dtype], "c", offset, shape), dtype

    def _is_redundant(self, name: str) -> bool:
        """Older checkpoints store rotary frequencies, and a copy of a tied embedding."""
        if name == HEAD:
            return np.array_equal(
                self.read(name, 0, 8), self.read("model.embed_tokens.weight", 0, 8)
            )
        return name.endswith("rotary_emb.inv_freq")


def _check_type(name: str, dtype: str) -> None:
    if dtype not in _TYPES:
        raise SetupError(f"{name} is {dtype}; Baton reads {', '.join(_TYPES)}")


def _digest(tensors: Mapping[str, _Tensor], settings: bytes = b"") -> str:
    digest = hashlib.sha256(settings)
    for name, tensor in sorted(tensors.items()):
        digest.update(repr((name, tensor.dtype, tensor.shape)).encode() + _sample(tensor))
    return digest.hexdigest()


def _sample(tensor: _Tensor) -> bytes:
    length = min(tensor.size, _SAMPLE_BYTES)
    pieces = []
    with tensor.file.open("rb", buffering=0) as file:
        for i in range(_SAMPLES):
            file.seek(tensor.offset + (tensor.size - length) * i // (_SAMPLES - 1))
            pieces.append(file.read(length))
    return b"".join(pieces)


def _read_header(path: Path) -> dict[str, _Tensor]:
    try:
        with path.open("rb") as file:
            if file.read(24) == b"version https://git-lfs.":
                raise SetupError(f"{path} is a git-lfs pointer, not weights; run `git lfs pull`")
            safetensors.safe_open(path, "numpy")
            file.seek(0)
            length = int.from_bytes(file.read(8), "little")
            header = msgspec.json.decode(file.read(length))
    except OSError as error:
        raise SetupError(f"cannot read weights from {path}: {error.strerror}") from error
    except safetensors.SafetensorError as error:
        raise SetupError(f"{path} is damaged or half downloaded ({error})") from error
    header.pop("__metadata__", None)
    tensors = {}
    for name, t in header.items():
        start, end = t["data_offsets"]
        tensors[name] = _Tensor(
            path, 8 + length + start, end - start, t["dtype"], tuple(t["shape"])
        )
    return tensors

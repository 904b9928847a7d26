"""Reads a folder's safetensors files, a few rows at a time.

The safetensors library cannot hand NumPy a bf16 tensor, so the rows are read from the offsets in
the header.
"""

import hashlib
import math
import re
from collections.abc import Callable, Collection, Container, Mapping
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from baton.backends.quantized import F16, Layout, Quantized
from baton.errors import SetupError
from baton.model_files import INDEX, SINGLE, read_index, weight_files
from baton.models.multimodal import (
    decoder_name,
    family_of,
    in_tower,
    optional_tower_of,
    read_fields,
    top_module,
)
from baton.models.weights.quantized.matrix import SavedMatrix
from baton.models.weights.quantized.methods import QuantizationConfig, read_quantization
from baton.models.weights.tensor_files import (
    NUMPY_TYPES,
    Stamp,
    Tensor,
    read_header,
    read_manifest,
    scan,
    stamp_of,
)
from baton.progress import Progress
from baton.protocol.model import ModelConfig

HEAD, EMBEDDING = "lm_head.weight", "model.embed_tokens.weight"
_COMPILED = "_orig_mod."  # torch.compile puts this before every name

_TYPES = {name: NUMPY_TYPES[name] for name in ("BF16", "F16", "F32")}
# Tensors that training tools save, and that no forward pass to logits uses.
_LEFTOVER = re.compile(
    r"""(^|\.)(
        rotary_emb\.((original_)?inv_freq|cos_cached|sin_cached)  # tables that the config implies
        | (attn|attention)\.(masked_)?bias                        # causal masks
        | _extra_state                                            # Transformer Engine's statistics
        | (v_head\.summary|value_head)\.(weight|bias)             # the value head of PPO training
    )$""",
    re.VERBOSE,
)
# A quantized model's scales for activations and KV. Baton works out its own as it computes.
_ACTIVATION_SCALE = re.compile(r"\.(input|output|activation|q|k|v|kv|prob)_(scale|zero_point)$")


def is_leftover(name: str) -> bool:
    return bool(_LEFTOVER.search(name))


def is_spare_kv(name: str, used: Container[str]) -> bool:
    """Whether it would make keys or values in a layer that shares another's, as Gemma 4 saves."""
    attention, _, module = name.removesuffix(".weight").rpartition(".")
    shares = f"{attention}.q_proj.weight" in used and f"{attention}.k_proj.weight" not in used
    return shares and module in ("k_proj", "v_proj", "k_norm")


def has_weights(folder: Path) -> bool:
    if manifest := read_manifest(folder):
        return bool(manifest.files)
    return all(file.exists() for file in weight_files(folder))


def tensor_names(folder: Path) -> set[str]:
    """The names as they were saved. Empty if neither the weights nor their index is there yet."""
    if (manifest := read_manifest(folder)) and manifest.files:
        return {name for file in manifest.files for name in file.tensors}
    if (folder / SINGLE).exists():
        return set(read_header(folder / SINGLE))
    return set(read_index(folder)) if (folder / INDEX).exists() else set()


def is_bare(names: Container[str]) -> bool:
    """Whether the decoder was saved alone, as embedding models are, without the `model.` prefix."""
    return "embed_tokens.weight" in names


class _Saved(NamedTuple):
    tensor: Tensor
    file: int  # an index into the checkpoint's files


class Safetensors:
    """Implements `Checkpoint`, for the language model. A tower's tensors are set aside."""

    def __init__(
        self, folder: Path, unused: Collection[str] = (), rename: Callable[[str], str | None] = str
    ) -> None:
        """`unused` are top-level modules to ignore. So is a tensor that `rename` gives no name."""
        manifest = read_manifest(folder)
        self.name = manifest.source if manifest else str(folder)
        self._files = (manifest and manifest.files) or list(map(scan, weight_files(folder)))
        self._found: dict[int, tuple[str, Stamp]] = {}  # by the file's number
        self._tensors = {
            own: _Saved(tensor, number)
            for number, file in enumerate(self._files)
            for name, tensor in file.tensors.items()
            if (own := rename(name.removeprefix(_COMPILED))) and top_module(own) not in unused
        }
        self._fields = read_fields(folder)
        self._tower: dict[str, _Saved] = {}
        family = family_of(self._fields)
        if family or (unused and not is_bare(self._tensors)):
            saved, self._tensors = self._tensors, {}
            for name, tensor in saved.items():
                if family and in_tower(family, name):
                    self._tower[name] = tensor
                elif self._tensors.setdefault(decoder_name(name), tensor) is not tensor:
                    raise SetupError(f"{self.name} has {decoder_name(name)} under two names")
            if family and not self._tower:
                raise SetupError(f"{self.name} lacks the tensors of {' and '.join(family.towers)}")
        elif is_bare(self._tensors):
            self._tensors = {
                name if name == HEAD else f"model.{name}": t for name, t in self._tensors.items()
            }
        quantization = read_quantization(folder, self._fields)
        settings = msgspec.json.encode(quantization) if quantization else b""
        self.digest = _digest(self._tensors, settings)
        size = sum(saved.tensor.size for saved in self._tensors.values())
        self._progress = Progress("loading the weights", size)
        self._matrices: dict[str, SavedMatrix] = {}  # those that are quantized
        self._parts: dict[str, _Saved] = {}  # their tensors, which are then not in `_tensors`
        # A range of rows may touch every page of a tensor, so recent mappings are kept.
        self._map_part = lru_cache(maxsize=12)(
            lambda name: np.asarray(self._map(self._parts[name]))
        )
        if quantization:
            self._gather_matrices(quantization)
        if optional := optional_tower_of(self._fields):
            tower = {
                name: _Saved(tensor, number)
                for number, file in enumerate(self._files)
                for name, tensor in file.tensors.items()
                if in_tower(optional, name)
            }
            # A quantized tower cannot be run, and is no reason to refuse the text.
            if all(saved.tensor.dtype in _TYPES for saved in tower.values()):
                self._tower = tower

    def _gather_matrices(self, quantization: QuantizationConfig) -> None:
        def find(among: Mapping[str, _Saved]) -> dict[str, SavedMatrix]:
            tensors = {name: saved.tensor for name, saved in among.items()}
            try:
                return quantization.find_matrices(tensors, self._map_part)
            except SetupError as error:
                raise SetupError(f"{self.name}: {error}") from error

        if quantized := find(self._tower):
            raise SetupError(f"{self.name} has {min(quantized)} quantized, and a tower cannot be")
        self._matrices = find(self._tensors)
        for matrix in self._matrices.values():
            for name in matrix.parts.names:
                self._parts[name] = self._tensors.pop(name)
        self._tensors = {n: t for n, t in self._tensors.items() if not _ACTIVATION_SCALE.search(n)}

    @cached_property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        plain = {name: saved.tensor.shape for name, saved in self._tensors.items()}
        return plain | {name: matrix.shape for name, matrix in self._matrices.items()}

    @property
    def parameters(self) -> int:
        plain = sum(math.prod(saved.tensor.shape) for saved in self._tensors.values())
        return plain + sum(math.prod(matrix.shape) for matrix in self._matrices.values())

    @property
    def tower_parameters(self) -> int:
        return sum(math.prod(saved.tensor.shape) for saved in self._tower.values())

    @cached_property
    def tower(self) -> str:
        """A digest of the settings and tensors that encode media."""
        if not self._tower:
            return ""
        unrelated = ("text_config", "transformers_version", "_name_or_path")
        settings = {name: value for name, value in self._fields.items() if name not in unrelated}
        return _digest(self._tower, msgspec.json.encode(settings, order="sorted"))

    def resolve_tie(self, config: ModelConfig) -> ModelConfig:
        """The config that Baton's decoder is to compute with, given what was saved.

        A tied model may have saved its table under either name, or under both. If the two differ,
        they were trained separately, and both are used.
        """
        if not config.tied or not (HEAD in self._tensors or HEAD in self._matrices):
            return config
        if HEAD in self._matrices or EMBEDDING in self._matrices:
            return replace(config, tied=False)
        head = self._tensors[HEAD]
        embedding = self._tensors.setdefault(EMBEDDING, head)
        if replace(head.tensor, offset=0) != replace(embedding.tensor, offset=0):
            return replace(config, tied=False)
        del self._tensors[HEAD]
        return config

    def require(self, shapes: Mapping[str, tuple[int, ...]]) -> None:
        for name, shape in shapes.items():
            if name not in self._tensors and name not in self._matrices:
                raise SetupError(f"{self.name} lacks the tensor {name}")
            saved = self._matrices.get(name) or self._tensors[name].tensor
            if saved.shape != shape:
                raise SetupError(f"{name} has shape {saved.shape}; config.json implies {shape}")
            if isinstance(saved, Tensor):
                _check_type(name, saved.dtype)
        for name in (*self._tensors, *self._matrices):
            is_twice = name in self._tensors and name in self._matrices
            is_spare = is_leftover(name) or is_spare_kv(name, shapes) or self._is_empty_bias(name)
            if is_twice or not (name in shapes or is_spare):
                raise SetupError(f"{self.name} has a tensor that the model does not use: {name}")

    def _is_empty_bias(self, name: str) -> bool:
        """AutoGPTQ saves a bias of zeros for a module that has none."""
        module, _, part = name.rpartition(".")
        is_bias = part == "bias" and f"{module}.weight" in self._matrices
        return is_bias and self._tensors[name].tensor.repeats(b"\0")

    def read(self, name: str, start: int, stop: int) -> NDArray[np.float32]:
        if name in self._matrices:
            rows = self.read_quantized(name, start, stop)
            if rows.layout.reordered:
                return rows.values().take(np.argsort(self.input_order(name)), axis=1)
            return rows.values()
        tensor, file = self._tensors[name]
        row, kind = math.prod(tensor.row_shape), np.dtype(_TYPES[tensor.dtype])
        offset = tensor.offset + start * row * kind.itemsize
        path, _ = self._find(file)
        values: NDArray[Any] = np.fromfile(path, kind, (stop - start) * row, offset=offset)
        self.confirm(name)
        self._progress.add(values.nbytes)
        if tensor.dtype == "BF16":
            values = (values.astype(np.uint32) << 16).view(np.float32)
        if not np.isfinite(values).all():
            raise SetupError(f"{name} in {self.name} holds a NaN or an infinity")
        return values.astype(np.float32, copy=False).reshape(-1, *tensor.row_shape)

    def layout(self, name: str) -> Layout | None:
        if matrix := self._matrices.get(name):
            return matrix.layout
        return F16 if self._tensors[name].tensor.dtype == "F16" else None

    def read_quantized(self, name: str, start: int, stop: int) -> Quantized:
        if not (matrix := self._matrices.get(name)):
            return Quantized(F16, self.read(name, start, stop).astype(np.float16))
        self.confirm(name)  # reading a mapping past the end of a shortened file is fatal
        rows = matrix.read(start, stop)
        self.confirm(name)
        size = sum(tensor.size for tensor in matrix.parts.tensors.values())
        self._progress.add(size * (stop - start) // math.prod(matrix.shape[:-1]))
        return rows

    def input_order(self, name: str) -> NDArray[np.int32]:
        self.confirm(name)
        return self._matrices[name].input_order

    def mapped(self, name: str, rows: slice | None = None) -> tuple[NDArray[Any], str]:
        tensor = self._tensors[name].tensor
        _check_type(name, tensor.dtype)
        values = self._map(self._tensors[name])
        if rows:
            values = values.reshape(-1, *tensor.row_shape)[rows]
        self._progress.add(values.nbytes)
        return values, tensor.dtype

    def _map(self, saved: _Saved) -> NDArray[Any]:
        tensor, (path, _) = saved.tensor, self._find(saved.file)
        return np.memmap(path, NUMPY_TYPES[tensor.dtype], "c", tensor.offset, tensor.shape)

    def confirm(self, name: str) -> None:
        if matrix := self._matrices.get(name):
            files = {self._parts[part].file for part in matrix.parts.names}
        else:
            files = {self._tensors[name].file}
        for file in files:
            path, before = self._find(file)
            if not ((now := stamp_of(path)) and now.is_unwritten_since(before)):
                raise self._files[file].overwritten()

    def check_unwritten(self) -> None:
        """Raises if the language model could no longer be read. It reads no weights."""
        for file in {saved.file for saved in (self._tensors | self._parts).values()}:
            self._files[file].check_unwritten()

    def _find(self, file: int) -> tuple[str, Stamp]:
        if file not in self._found:
            self._found[file] = self._files[file].find()
        return self._found[file]


def _check_type(name: str, dtype: str) -> None:
    if dtype not in _TYPES:
        raise SetupError(f"{name} is {dtype}; Baton reads {', '.join(_TYPES)}")


def _digest(tensors: Mapping[str, _Saved], settings: bytes = b"") -> str:
    """Covers every byte of the tensors, and not how they are spread over files."""
    digest = hashlib.sha256(settings)
    for name in sorted(tensors):
        tensor = tensors[name].tensor
        digest.update(repr((name, tensor.dtype, tensor.shape)).encode() + tensor.digest)
    return digest.hexdigest()

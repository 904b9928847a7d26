"""Derives an ordinary model folder from a GGUF, so that the rest of Baton need not know the format.

The folder is in the cache. It has config.json, the tokeniser's files and so on, and in place of
weights a manifest that says where each tensor is in the GGUF. A checksum covers its files, the
GGUF's stamps and the code that derived it. If any of those has changed, it is derived again.
"""

import contextlib
import os
import shutil
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import xxhash
from msgspec.structs import replace

from baton.errors import SetupError
from baton.models.gguf.architectures import MAX_LAYERS, Architecture
from baton.models.gguf.checkpoint import dequantize, is_expanded, unused_tensor
from baton.models.gguf.config import ROPE_FREQS, architecture_of, config_files, generation_config
from baton.models.gguf.header import Header, read_header
from baton.models.gguf.names import parts_of
from baton.models.gguf.tokenizer import stop_ids, tokenizer_files
from baton.models.weights.tensor_files import (
    MANIFEST,
    Manifest,
    Stamp,
    Tensor,
    WeightFile,
    stamp_of,
    with_digests,
)

FORMAT_VERSION = 1
_CHECKSUM = "checksum"
_MAX_ROPE_FREQS = 1024


def derive_folder(path: Path, cache_dir: Path, check: Callable[[Path], None]) -> Path:
    """`path` is any part of the GGUF. `check` sees a new folder before the weights are read."""
    parts = _stamped_parts(path)
    first = next(iter(parts))
    name = f"{first.stem[:100]}-{xxhash.xxh3_64_hexdigest(os.fsencode(first))}.v{FORMAT_VERSION}"
    folder = cache_dir.absolute() / "gguf" / name
    if _is_intact(folder, parts):
        return folder
    from filelock import FileLock  # slow to import, and a second start does not need it

    partial = folder.with_suffix(".partial")
    try:
        folder.parent.mkdir(0o700, parents=True, exist_ok=True)
        with FileLock(folder.with_suffix(".lock")), contextlib.ExitStack() as cleanup:
            if not _is_intact(folder, parts):  # another process may have derived it meanwhile
                cleanup.callback(shutil.rmtree, partial, ignore_errors=True)
                shutil.rmtree(partial, ignore_errors=True)
                _fill(partial, parts, check)
                shutil.rmtree(folder, ignore_errors=True)
                partial.rename(folder)
    except OSError as error:
        raise SetupError(
            f"cannot keep the config and tokeniser of {first} in {cache_dir}: {error}. "
            "--cache-dir chooses another folder."
        ) from error
    return folder


def _stamped_parts(path: Path) -> dict[Path, Stamp]:
    parts = {}
    for part in map(path.with_name, parts_of(path.name)):
        if not (stamp := stamp_of(part)):
            raise SetupError(f"{path} is one part of a split GGUF, and {part.name} is missing")
        parts[part] = stamp
    return parts


def _is_intact(folder: Path, parts: Mapping[Path, Stamp]) -> bool:
    try:
        return (folder / _CHECKSUM).read_bytes() == _checksum(folder, parts)
    except OSError:
        return False


def _checksum(folder: Path, parts: Mapping[Path, Stamp]) -> bytes:
    checksum = xxhash.xxh3_128(os.fsencode(repr(parts)))
    for file in [*sorted(Path(__file__).parent.glob("*.py")), *sorted(folder.rglob("*"))]:
        if file.is_file() and file.name != _CHECKSUM:
            checksum.update(os.fsencode(file.name) + xxhash.xxh3_128_digest(file.read_bytes()))
    return checksum.digest()


def _fill(folder: Path, parts: Mapping[Path, Stamp], check: Callable[[Path], None]) -> None:
    """Does the quick checks first. Only the last step reads the weights."""
    source = str(next(iter(parts)))
    metadata, listed = _read_parts(list(parts))
    architecture = architecture_of(metadata, source)
    _drop_draft_layers(metadata, listed)
    rope_freqs = _take_rope_freqs(listed)
    tensors = {name: tensor for part in listed.values() for name, tensor in part.items()}
    _write(folder, config_files(metadata, tensors, rope_freqs, source))
    _check_types(tensors, source)
    files = [
        WeightFile((str(path),), stamp, _renamed(listed[path], architecture, source))
        for path, stamp in parts.items()
    ]
    (folder / MANIFEST).write_bytes(msgspec.json.encode(Manifest(source, files)))
    try:
        check(folder)
    except SetupError as error:
        raise SetupError(str(error).replace(str(folder / "config.json"), source)) from error
    _write(folder, tokenizer_files(metadata, source))
    generation = generation_config(metadata, stop_ids(metadata), source)
    _write(folder, {"generation_config.json": generation})
    files = [with_digests(Path(file.paths[0]), file.stamp, file.tensors) for file in files]
    (folder / MANIFEST).write_bytes(msgspec.json.encode(Manifest(source, files)))
    (folder / _CHECKSUM).write_bytes(_checksum(folder, parts))


def _write(folder: Path, files: Mapping[str, str]) -> None:
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text, encoding="utf-8")


def _read_parts(paths: list[Path]) -> tuple[dict[str, Any], dict[Path, dict[str, Tensor]]]:
    """The metadata, which the first part has, and each part's tensors."""
    metadata: dict[str, Any] = {}
    listed, seen = {}, set[str]()
    for number, path in enumerate(paths):
        header = read_header(path)
        _check_place(path, header, number, len(paths))
        if twice := seen & header.tensors.keys():
            raise SetupError(f"{path} has the tensor {min(twice)}, which an earlier part has too")
        metadata, listed[path] = metadata or header.metadata, header.tensors
        seen |= header.tensors.keys()
    if (expected := metadata.get("split.tensors.count", len(seen))) != len(seen):
        raise SetupError(f"{paths[0]} should have {expected!r:.20} tensors, and has {len(seen)}")
    return metadata, listed


def _check_place(path: Path, header: Header, number: int, count: int) -> None:
    # A file that llama-gguf-split has merged again has a count of 0.
    stated = header.metadata.get("split.no", 0), header.metadata.get("split.count") or 1
    if stated != (number, count):
        raise SetupError(
            f"by its name, {path} is part {number + 1} of {count}, but it has split.no = "
            f"{stated[0]!r:.20} and split.count = {stated[1]!r:.20}. The parts of a split GGUF "
            "must keep their names, which end like -00001-of-00003.gguf."
        )


def _drop_draft_layers(metadata: dict[str, Any], listed: Mapping[Path, dict[str, Tensor]]) -> None:
    """A head that drafts tokens for speculative decoding is saved as the model's last layers."""
    prefix = metadata["general.architecture"]
    drafts, total = f"{prefix}.nextn_predict_layers", f"{prefix}.block_count"
    count, layers = metadata.get(drafts), metadata.get(total)
    if isinstance(count, int) and isinstance(layers, int) and 0 < count < layers <= MAX_LAYERS:
        metadata |= {drafts: 0, total: layers - count}
        dropped = tuple(f"blk.{layer}." for layer in range(layers - count, layers))
        for tensors in listed.values():
            for name in [name for name in tensors if name.startswith(dropped)]:
                del tensors[name]


def _take_rope_freqs(listed: Mapping[Path, dict[str, Tensor]]) -> list[float]:
    """Removes that tensor from the list and reads it, since it belongs in the config."""
    for path, tensors in listed.items():
        if tensor := tensors.pop(ROPE_FREQS, None):
            if tensor.dtype != "F32" or tensor.size > 4 * _MAX_ROPE_FREQS:
                raise SetupError(f"{path}: {ROPE_FREQS} is {tensor.dtype} of shape {tensor.shape}")
            values = np.fromfile(path, "<f4", tensor.size // 4, offset=tensor.offset)
            if not (np.isfinite(values) & (values > 0)).all():
                raise SetupError(f"{path}: {ROPE_FREQS} must hold positive numbers")
            return [float(value) for value in values]
    return []


def _check_types(tensors: Mapping[str, Tensor], source: str) -> None:
    from gguf.constants import GGML_QUANT_SIZES, GGMLQuantizationType

    usable = set[str]()
    for name, tensor in tensors.items():
        values, size = GGML_QUANT_SIZES[GGMLQuantizationType[tensor.dtype]]
        if len(tensor.shape) == 1 and values > 1:
            raise SetupError(f"{source}: {name} is a vector in {tensor.dtype}, and must be floats")
        if is_expanded(tensor.dtype) and tensor.dtype not in usable:
            try:
                dequantize(np.zeros((1, size), np.uint8), tensor.dtype)
            except NotImplementedError:
                raise SetupError(
                    f"{source} stores {name} in {tensor.dtype}, which Baton does not read"
                ) from None
            usable.add(tensor.dtype)


def _renamed(
    tensors: Mapping[str, Tensor], architecture: Architecture, source: str
) -> dict[str, Tensor]:
    renamed = {}
    for name, tensor in tensors.items():
        if not (usual := architecture.usual_name(name)):
            raise unused_tensor(source, name)
        if usual.endswith("shared_expert_gate.weight") and len(tensor.shape) == 1:
            tensor = replace(tensor, shape=(1, *tensor.shape))  # llama-quantize drops the one
        renamed[usual] = tensor
    return renamed

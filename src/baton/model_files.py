"""Reads the JSON files of a model's folder into types, and finds its weight files."""

import json
import os
from pathlib import Path
from typing import Annotated, Any, TypeVar

import msgspec

from baton.errors import SetupError

T = TypeVar("T")
Count = Annotated[int, msgspec.Meta(gt=0)]
Positive = Annotated[float, msgspec.Meta(gt=0)]

SINGLE = "model.safetensors"
INDEX = "model.safetensors.index.json"


class _Index(msgspec.Struct):
    weight_map: dict[str, str]


def default_cache_dir() -> Path:
    """Where the files that are derived from a model's are kept."""
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "baton"


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise SetupError(f"cannot read {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise SetupError(f"{path} is not UTF-8 text") from error


def read_json(path: Path, shape: type[T]) -> T:
    try:
        return msgspec.json.decode(read_text(path), type=shape)
    except msgspec.DecodeError as error:
        raise SetupError(f"{path}: {error}") from error


def read_loose_json(path: Path) -> dict[str, Any]:
    """Reads a JSON object that may hold Infinity and NaN, which transformers accepts."""
    try:
        fields = json.loads(read_text(path))
    except (ValueError, RecursionError) as error:
        raise SetupError(f"{path}: {error}") from error
    if not isinstance(fields, dict):
        raise SetupError(f"{path} does not hold a JSON object")
    return fields


def convert(fields: dict[str, Any], shape: type[T], path: Path) -> T:
    """Checks the fields that were read from `path` against a type."""
    try:
        return msgspec.convert(fields, shape)
    except msgspec.ValidationError as error:
        raise SetupError(f"{path}: {error}") from error


def read_index(folder: Path) -> dict[str, str]:
    """Maps each tensor to its file, for weights that are saved in several files."""
    return read_json(folder / INDEX, _Index).weight_map


def weight_files(folder: Path) -> list[Path]:
    """The files that the weights should be in. Any others in the folder are not the model's."""
    if (folder / SINGLE).exists() or not (folder / INDEX).exists():
        return [folder / SINGLE]
    return [folder / name for name in sorted(set(read_index(folder).values()))]

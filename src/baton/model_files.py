"""A model folder's files: typed reading of its JSON, and where its weights are."""

import json
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from baton.errors import SetupError

T = TypeVar("T")

SINGLE = "model.safetensors"
INDEX = "model.safetensors.index.json"


class _Index(msgspec.Struct):
    weight_map: dict[str, str]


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
    """As transformers does, it takes Infinity and NaN."""
    try:
        fields = json.loads(read_text(path))
    except (ValueError, RecursionError) as error:
        raise SetupError(f"{path}: {error}") from error
    if not isinstance(fields, dict):
        raise SetupError(f"{path} does not hold a JSON object")
    return fields


def read_index(folder: Path) -> dict[str, str]:
    """The file of each tensor, where the weights are in several."""
    return read_json(folder / INDEX, _Index).weight_map


def weight_files(folder: Path) -> list[Path]:
    """The files that the weights should be in. Any others in the folder are not the model's."""
    if (folder / SINGLE).exists() or not (folder / INDEX).exists():
        return [folder / SINGLE]
    return [folder / name for name in sorted(set(read_index(folder).values()))]

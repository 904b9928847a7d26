"""Typed reading of a model folder's JSON files."""

import json
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from baton.protocol.errors import SetupError

T = TypeVar("T")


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

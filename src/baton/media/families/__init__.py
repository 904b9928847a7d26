"""The model families that take media. Each module has a `Family` and a `Network`."""

import importlib
from pathlib import Path
from types import ModuleType
from typing import Any

from transformers import AutoConfig

from baton.errors import SetupError

MODULES = {  # by model_type
    "idefics3": "smolvlm",
    "smolvlm": "smolvlm",
    "llava": "llava",
    "qwen2_vl": "qwen2_vl",
    "qwen2_5_vl": "qwen2_5_vl",
    "qwen3_vl": "qwen3_vl",
    "qwen2_audio": "qwen2_audio",
}


def read_pretrained(auto: Any, folder: Path, **more: Any) -> Any:
    """Has one of transformers' Auto classes read the folder, and fetch or run nothing."""
    try:
        return auto.from_pretrained(
            folder, local_files_only=True, trust_remote_code=False, use_kernels=False, **more
        )
    except Exception as error:  # a damaged folder raises errors of many types
        raise SetupError(f"transformers' {auto.__name__} cannot read {folder}: {error}") from error


def find_family(folder: Path) -> tuple[ModuleType, Any]:
    """The folder's module, and its config as transformers reads it."""
    config = read_pretrained(AutoConfig, folder, attn_implementation="sdpa")
    if config.model_type not in MODULES:
        raise SetupError(
            f"media is not supported for model_type {config.model_type!r}, "
            f"only for {', '.join(MODULES)}"
        )
    return importlib.import_module(f"{__name__}.{MODULES[config.model_type]}"), config

"""The model families that take media. base.py says what each module defines."""

import importlib
import pkgutil
from pathlib import Path
from types import ModuleType
from typing import Any

from transformers import AutoConfig

from baton.errors import SetupError

# A family's module has the name of its model_type, except for these.
_ALIASES = {"idefics3": "smolvlm", "qwen3_5_moe": "qwen3_5"}


def read_pretrained(auto: Any, folder: Path, **more: Any) -> Any:
    """Reads the folder with an Auto class of transformers, without downloads or remote code."""
    try:
        return auto.from_pretrained(
            folder, local_files_only=True, trust_remote_code=False, use_kernels=False, **more
        )
    except Exception as error:  # a damaged folder raises errors of many types
        raise SetupError(f"transformers' {auto.__name__} cannot read {folder}: {error}") from error


def find_family(folder: Path) -> tuple[ModuleType, Any]:
    """Returns the module of the folder's family, and the config as transformers reads it."""
    config = read_pretrained(AutoConfig, folder, attn_implementation="sdpa")
    kind = config.model_type
    known = [*_ALIASES, *(m.name for m in pkgutil.iter_modules(__path__) if m.name != "base")]
    if kind not in known:
        raise SetupError(
            f"media is not supported for model_type {kind!r}, only for {', '.join(known)}"
        )
    return importlib.import_module(f"{__name__}.{_ALIASES.get(kind, kind)}"), config

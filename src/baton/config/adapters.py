"""Reads `--lora-modules`."""

import re
from typing import Any, NamedTuple

import msgspec

from baton.errors import SetupError

_FORMS = '--lora-modules takes NAME=PATH, or {"name": "NAME", "path": "PATH"}'


class LoraModule(NamedTuple):
    name: str  # a request gives it as its `model`
    path: str  # a PEFT folder, or an id on the hub


class _VllmModule(msgspec.Struct, forbid_unknown_fields=True):
    name: str
    path: str
    base_model_name: str | None = None  # no effect: the base is the model that has the setting


def read_lora_modules(value: Any) -> tuple[LoraModule, ...]:
    """Takes vLLM's two forms, a mapping from names to paths, or a list of any of these."""
    items = value if isinstance(value, list | tuple) else [value]
    modules = tuple(module for item in items for module in _read(item))
    for name, path in modules:
        if not (name and path):
            raise SetupError(f"{_FORMS}, and {'a name' if path else 'a path'} is empty")
    return modules


def _read(item: Any) -> list[LoraModule]:
    if isinstance(item, LoraModule):
        return [item]
    try:
        if isinstance(item, str) and re.match(r"\s*[\[{]", item):
            item = msgspec.json.decode(item, type=list[dict[str, Any]] | dict[str, Any])
            if isinstance(item, list):
                return [module for each in item for module in _read(each)]
        if isinstance(item, str):
            name, equals, path = item.partition("=")
            if not equals:
                raise SetupError(f"{_FORMS}, not {item[:200]!r}")
            return [LoraModule(name.strip(), path.strip())]
        if isinstance(item, dict) and not item.keys() & {"name", "path"}:
            return [LoraModule(*pair) for pair in msgspec.convert(item, dict[str, str]).items()]
        module = msgspec.convert(item, _VllmModule)
    except (msgspec.DecodeError, RecursionError, UnicodeError) as error:
        raise SetupError(f"{_FORMS}: {error}") from None
    return [LoraModule(module.name, module.path)]

"""Turns flags or keywords, in Baton's spelling or vLLM's, into checked settings."""

import contextlib
import difflib
import math
import os
import re
import shlex
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

import msgspec

from baton.config.adapters import read_lora_modules
from baton.config.groups import SERVER_SETTINGS
from baton.config.schema import SETTINGS
from baton.config.settings import Settings
from baton.config.vllm_flags import (
    LEFT_TO_VLLM,
    QUANT_METHODS,
    RULES,
    misplaced,
    names_torch,
    spell,
    translate,
)
from baton.config.vllm_settings import POOL_ARGUMENTS, check_engine
from baton.errors import SetupError

_SHELL_WORDS = ("vllm_command", *POOL_ARGUMENTS.values())
# No field of these objects takes text, so text that spells a number is read as that number.
# YAML reads 5e-2 as text, and some tools quote every number.
_WITHOUT_TEXT = ("override_generation_config", "mm_processor_kwargs")
_ADVICE = {
    "generation_config": "--override-generation-config sets other defaults",
    "quantization": f"it may also name the files' format: {', '.join(QUANT_METHODS)}",
    "reasoning_parser": "auto finds the markers from the chat template",
    "tool_call_parser": "auto finds the format from the chat template",
}


def read_settings(options: dict[str, Any], more_models: Sequence[dict[str, Any]] = ()) -> Settings:
    """`options` are the server's and its first model's. `more_models` has each other model's."""
    first = _read_model(options, others_use_torch=any(map(names_torch, more_models)))
    others = []
    for each in more_models:
        try:
            for name in filter(is_for_whole_server, each):
                raise SetupError(f"{spell(name)} is a setting of the whole server")
            others.append(_read_model(each))
        except SetupError as error:
            raise SetupError(f"{each.get('model')}: {error}") from None
    return replace(first, more_models=tuple(others))


def is_for_whole_server(name: str) -> bool:
    """`name` is in Baton's spelling or vLLM's."""
    return (RULES[name].setting if name in RULES else name) in SERVER_SETTINGS


def _read_model(options: dict[str, Any], *, others_use_torch: bool = False) -> Settings:
    if options.get("engine") == "vllm":
        for name, value in options.items():
            is_ours = name not in LEFT_TO_VLLM and (name in SETTINGS or name in RULES)
            if (
                not is_ours
                and value not in (None, ())
                and (name, value) != ("quantization", "none")
            ):
                raise misplaced(spell(name))
    for name in options.keys() - SETTINGS.keys() - RULES.keys():
        close = difflib.get_close_matches(name, [*SETTINGS, *RULES], 1)
        raise SetupError(f"there is no setting {name}" + (f"; try {close[0]}" if close else ""))
    ours = translate(options, others_use_torch=others_use_torch)
    if method := QUANT_METHODS.get(str(ours.get("quantization")).lower()):
        del ours["quantization"]
    values = {name: _read(name, value) for name, value in ours.items()}
    check_engine(settings := Settings(**values, quant_method=method, given=frozenset(values)))
    return settings


def _read(name: str, value: Any) -> Any:
    if name == "lora_modules":
        return read_lora_modules(value)
    setting = SETTINGS[name]
    kind = setting.kind
    value = os.fspath(value) if isinstance(value, os.PathLike) else value
    try:
        if kind is Path:
            if value == "" and setting.default is None:  # as from an unset shell variable
                raise SetupError(f"{spell(name)} may not be empty")
            return Path(msgspec.convert(value, str)).expanduser()
        if name == "vllm_args" and isinstance(value, str):
            value = shlex.split(value)
        if name in _SHELL_WORDS and isinstance(value, list | tuple):
            value = shlex.join(value)
        if get_origin(kind) is tuple and isinstance(value, str):
            value = [value]
        if name == "allowed_origins" and value and str(value[0]).startswith("["):
            [value] = map(msgspec.json.decode, value)
        if get_origin(kind) is dict and isinstance(value, str):
            value = msgspec.json.decode(value)
        if name in _WITHOUT_TEXT:
            value = _with_numbers(value)
        if get_origin(kind) is Literal and setting.default and isinstance(value, str):
            value = value.lower()
        return msgspec.convert(value, setting.annotation, strict=False)
    except (TypeError, ValueError, msgspec.DecodeError) as error:
        if get_origin(kind) is Literal:
            advice = f"; {_ADVICE[name]}" if name in _ADVICE else ""
            message = f"{spell(name)} takes {', '.join(get_args(kind))}, not {value!r}{advice}"
            raise SetupError(message) from None
        if number := re.fullmatch(r"Expected `(int|float)( \| null)?`, got `str`", str(error)):
            wanted = "a whole number" if number[1] == "int" else "a number"
            raise SetupError(f"{spell(name)} takes {wanted}, not {value!r}") from None
        raise SetupError(f"{spell(name)}: {error}") from None


def _with_numbers(value: Any) -> Any:
    """Replaces each text that spells a number with that number, as an int if it is whole."""
    if isinstance(value, dict):
        return {key: _with_numbers(each) for key, each in value.items()}
    if isinstance(value, str | float):
        with contextlib.suppress(ValueError):
            if math.isfinite(number := float(value)):
                return int(number) if number.is_integer() else number
    return value

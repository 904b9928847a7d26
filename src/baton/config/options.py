"""From flags or keywords, in Baton's spelling or vLLM's, to checked settings."""

import contextlib
import difflib
import math
import os
import re
import shlex
from pathlib import Path
from typing import Any, Literal, get_args, get_origin, get_type_hints

import msgspec

from baton.config.settings import Settings
from baton.config.vllm_flags import RULES, SERVERS_OWN, misplaced, spell, translate
from baton.config.vllm_settings import POOL_ARGUMENTS
from baton.errors import SetupError
from baton.protocol.workers import BackendName

_KINDS = get_type_hints(Settings, include_extras=True)
del _KINDS["given"]
_SHELL_WORDS = ("vllm_command", *POOL_ARGUMENTS.values())
# No field of these takes text. YAML reads 5e-2 as text, and some tools quote every number.
_WITHOUT_TEXT = ("override_generation_config", "mm_processor_kwargs")
_ADVICE = {
    "generation_config": "--override-generation-config sets other defaults",
    "quantization": "give the original model, with --quantization int8 if memory is short",
    "reasoning_parser": "auto finds <think> tags by itself",
    "tool_call_parser": "auto finds the format from the chat template",
}


def read_settings(options: dict[str, Any]) -> Settings:
    if options.get("engine") == "vllm":
        for name, value in options.items():
            is_ours = name not in SERVERS_OWN and (name in _KINDS or name in RULES)
            if not is_ours and value is not None and (name, value) != ("quantization", "none"):
                raise misplaced(spell(name))
    for name in options.keys() - _KINDS.keys() - RULES.keys():
        close = difflib.get_close_matches(name, [*_KINDS, *RULES], 1)
        raise SetupError(f"there is no setting {name}" + (f"; try {close[0]}" if close else ""))
    values = {name: _read(name, value) for name, value in translate(options).items()}
    return Settings(**values, given=frozenset(values))


def _read(name: str, value: Any) -> Any:
    kind = _KINDS[name]
    value = os.fspath(value) if isinstance(value, os.PathLike) else value
    try:
        if kind is Path:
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
        if get_origin(kind) is Literal and isinstance(value, str):
            value = value.lower()
        return msgspec.convert(value, kind, strict=False)
    except (TypeError, ValueError, msgspec.DecodeError) as error:
        if name.endswith("backend"):
            kind = BackendName  # without None
        if (choices := get_args(kind)) and all(isinstance(choice, str) for choice in choices):
            advice = f"; {_ADVICE[name]}" if name in _ADVICE else ""
            message = f"{spell(name)} takes {', '.join(choices)}, not {value!r}{advice}"
            raise SetupError(message) from None
        if number := re.fullmatch(r"Expected `(int|float)( \| null)?`, got `str`", str(error)):
            wanted = "a whole number" if number[1] == "int" else "a number"
            raise SetupError(f"{spell(name)} takes {wanted}, not {value!r}") from None
        raise SetupError(f"{spell(name)}: {error}") from None


def _with_numbers(value: Any) -> Any:
    """The same value, with a number for each text that spells one, and an int if it is whole."""
    if isinstance(value, dict):
        return {key: _with_numbers(each) for key, each in value.items()}
    if isinstance(value, str | float):
        with contextlib.suppress(ValueError):
            if math.isfinite(number := float(value)):
                return int(number) if number.is_integer() else number
    return value

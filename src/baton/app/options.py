"""From flags or keywords, in Baton's spelling or vLLM's, to checked settings."""

import difflib
import os
from pathlib import Path
from typing import Any, get_args, get_origin, get_type_hints

import msgspec

from baton.app.settings import Settings
from baton.app.vllm_flags import RULES, spell, translate
from baton.protocol.errors import SetupError

_KINDS = get_type_hints(Settings, include_extras=True)
_ADVICE = {
    "generation_config": "--override-generation-config sets other defaults",
    "quantization": "give the original model, with --quantization int8 if memory is short",
    "reasoning_parser": "auto finds <think> tags by itself",
    "tool_call_parser": "auto finds the format from the chat template",
}


def read_settings(options: dict[str, Any]) -> Settings:
    for name in options.keys() - _KINDS.keys() - RULES.keys():
        close = difflib.get_close_matches(name, [*_KINDS, *RULES], 1)
        raise SetupError(f"there is no setting {name}" + (f"; try {close[0]}" if close else ""))
    return Settings(**{name: _read(name, value) for name, value in translate(options).items()})


def _read(name: str, value: Any) -> Any:
    kind = _KINDS[name]
    value = os.fspath(value) if isinstance(value, os.PathLike) else value
    try:
        if kind is Path:
            return Path(msgspec.convert(value, str)).expanduser()
        if get_origin(kind) is tuple and isinstance(value, str):
            value = [value]
        if name == "allowed_origins" and value and str(value[0]).startswith("["):
            [value] = map(msgspec.json.decode, value)
        if get_origin(kind) is dict and isinstance(value, str):
            value = msgspec.json.decode(value)
        return msgspec.convert(value, kind, strict=False)
    except (TypeError, ValueError, msgspec.DecodeError) as error:
        if (choices := get_args(kind)) and all(isinstance(choice, str) for choice in choices):
            advice = f"; {_ADVICE[name]}" if name in _ADVICE else ""
            message = f"{spell(name)} takes {', '.join(choices)}, not {value!r}{advice}"
            raise SetupError(message) from None
        raise SetupError(f"{spell(name)}: {error}") from None

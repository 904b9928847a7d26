"""Reads a folder's tokeniser files.

tokenizer.json alone says how text is split. tokenizer_config.json gives tokens their roles, such as
`eos_token`, and may add tokens that tokenizer.json lacks.
"""

from pathlib import Path
from typing import Any, NamedTuple

import msgspec
from msgspec import Raw, Struct

from baton.errors import SetupError
from baton.model_files import read_json, read_loose_json

Stage = dict[str, Any]


class _Added(Struct):
    content: str
    id: int = 0
    single_word: bool = False
    lstrip: bool = False
    rstrip: bool = False
    normalized: bool | None = None
    special: bool = False


class _File(Struct):
    """Leaves out `truncation` and `padding`, which are settings saved from a training run."""

    model: dict[str, Raw]  # the vocabulary and merges are large, and pass through unparsed
    added_tokens: list[_Added] = []
    normalizer: Stage | None = None
    pre_tokenizer: Stage | None = None
    post_processor: Stage | None = None
    decoder: Stage | None = None


class TokenizerSpec(NamedTuple):
    json: str  # for the tokenizers library
    decoders: list[Stage]
    config: dict[str, Any]
    special_tokens: dict[str, str]  # by role, such as eos_token


def read_spec(folder: Path) -> TokenizerSpec:
    file = read_json(folder / "tokenizer.json", _File)
    config = _optional(folder / "tokenizer_config.json")
    if "added_tokens_decoder" not in config:
        config |= _optional(folder / "special_tokens_map.json")
    try:
        named = _add_tokens(file, config)
    except msgspec.ValidationError as error:
        raise SetupError(f"{folder}: a token in the tokeniser's config: {error}") from error
    return TokenizerSpec(msgspec.json.encode(file).decode(), _steps(file.decoder), config, named)


def _optional(path: Path) -> dict[str, Any]:
    return read_loose_json(path) if path.exists() else {}


def _steps(stage: Stage | None) -> list[Stage]:
    if stage and stage.get("type") == "Sequence":
        return [step for part in stage.get("decoders", ()) for step in _steps(part)]
    return [stage] if stage else []


def _add_tokens(file: _File, config: dict[str, Any]) -> dict[str, str]:
    """Adds the tokens that the config lists or gives a role, and returns those with a role."""
    added = {token.content: token for token in file.added_tokens}
    listed = config.get("added_tokens_decoder") or {}
    for _, token in sorted(msgspec.convert(listed, dict[int, _Added], str_keys=True).items()):
        added.setdefault(token.content, token).special |= token.special

    def include(value: object) -> _Added:
        token = msgspec.convert({"content": value} if isinstance(value, str) else value, _Added)
        token.special = True
        return added.setdefault(token.content, token)

    extra = config.get("extra_special_tokens") or config.get("additional_special_tokens") or []
    named = {}
    for name, value in (config | extra if isinstance(extra, dict) else config).items():
        if name.endswith("_token") and value and isinstance(value, str | dict):
            token = include(value)
            token.special, named[name] = True, token.content
    for value in extra if isinstance(extra, list) else ():
        include(value)
    for token in added.values():
        if token.normalized is None:
            token.normalized = not token.special
    file.added_tokens = list(added.values())
    return named

"""Reads a folder's tokeniser files.

tokenizer.json says how text is split. tokenizer_config.json gives tokens their roles, such as
`eos_token`, and may add tokens that tokenizer.json lacks. For BERT's and XLM-RoBERTa's classes it
also overrides a part of tokenizer.json, as it does in transformers.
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

    @property
    def has_token_types(self) -> bool:
        """Whether transformers passes a pair's token types on to the model."""
        if isinstance(inputs := self.config.get("model_input_names"), list):
            return "token_type_ids" in inputs
        return "Roberta" not in _class_name(self.config)


def read_spec(folder: Path) -> TokenizerSpec:
    file = read_json(folder / "tokenizer.json", _File)
    config = _optional(folder / "tokenizer_config.json")
    if "added_tokens_decoder" not in config:
        config |= _optional(folder / "special_tokens_map.json")
    try:
        named = _add_tokens(file, config)
    except msgspec.ValidationError as error:
        raise SetupError(f"{folder}: a token in the tokeniser's config: {error}") from error
    _apply_class(file, config)
    return TokenizerSpec(msgspec.json.encode(file).decode(), _steps(file.decoder), config, named)


def _optional(path: Path) -> dict[str, Any]:
    return read_loose_json(path) if path.exists() else {}


def _class_name(config: dict[str, Any]) -> str:
    return str(config.get("tokenizer_class")).removesuffix("Fast")


def _apply_class(file: _File, config: dict[str, Any]) -> None:
    name, normalizer = _class_name(config), file.normalizer or {}
    if name == "BertTokenizer" and normalizer.get("type") == "BertNormalizer":
        normalizer["lowercase"] = bool(config.get("do_lower_case", True))
        normalizer["strip_accents"] = config.get("strip_accents")
        normalizer["handle_chinese_chars"] = bool(config.get("tokenize_chinese_chars", True))
    if name == "XLMRobertaTokenizer" and (file.pre_tokenizer or {}).get("type") == "Metaspace":
        # Without this, a space at the end of a text would be a token.
        steps = [{"type": "WhitespaceSplit"}, file.pre_tokenizer]
        file.pre_tokenizer = {"type": "Sequence", "pretokenizers": steps}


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

"""Puts together a folder's tokeniser files, so that token ids are those of transformers 5.

For a few classes, transformers takes the vocabulary, merges and post-processor from tokenizer.json
and supplies the other stages itself. The result differs from the file's for some whitespace.
"""

from pathlib import Path
from typing import Any, NamedTuple

import msgspec
from msgspec import Raw, Struct

from baton.protocol.errors import SetupError
from baton.protocol.files import read_json, read_loose_json

SPACE = "\N{LOWER ONE EIGHTH BLOCK}"  # as SentencePiece writes it
Stage = dict[str, Any]

_END = "<|endoftext|>"
_DEFAULT_TOKENS = {
    "LlamaTokenizer": {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"},
    "Qwen2Tokenizer": {"eos_token": _END, "unk_token": _END, "pad_token": _END},
    "GPT2Tokenizer": {"bos_token": _END, "eos_token": _END, "unk_token": _END},
}
# The model types whose tokenizer.json transformers takes as it is, whatever class is named.
_AS_WRITTEN = (
    "beam ernie4_5 ernie4_5_moe flex_olmo glm glm4 glm4_moe glm4_moe_lite gpt_bigcode granite "
    "granitemoe granitemoeshared hyperclovax internlm3 iquestcoder minimax_m2 ministral ministral3 "
    "mistral mixtral modernbert-decoder nemotron olmo2 olmo3 persimmon phi3 phimoe stablelm"
)
_QWEN_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)


class _Added(Struct):
    content: str
    id: int = 0
    single_word: bool = False
    lstrip: bool = False
    rstrip: bool = False
    normalized: bool | None = None
    special: bool = False


class _File(Struct):
    model: dict[str, Raw]  # the vocabulary and merges are large, and pass through unparsed
    added_tokens: list[_Added] = []
    normalizer: Stage | None = None
    pre_tokenizer: Stage | None = None
    post_processor: Stage | None = None
    decoder: Stage | None = None


class Spec(NamedTuple):
    json: str  # for the tokenizers library
    decoders: list[Stage]
    config: dict[str, Any]
    special_tokens: dict[str, str]  # by role, such as eos_token


def read_spec(folder: Path) -> Spec:
    file = read_json(folder / "tokenizer.json", _File)
    config = _optional(folder / "tokenizer_config.json")
    if "added_tokens_decoder" not in config:
        config |= _optional(folder / "special_tokens_map.json")
    kind = _class(file, config, _optional(folder / "config.json"))
    if kind in _DEFAULT_TOKENS:
        config = _DEFAULT_TOKENS[kind] | config
        _rebuild(file, kind, config)
    try:
        named = _add_tokens(file, config)
    except msgspec.ValidationError as error:
        raise SetupError(f"{folder}: a token in the tokeniser's config: {error}") from error
    return Spec(msgspec.json.encode(file).decode(), _steps(file.decoder), config, named)


def _optional(path: Path) -> dict[str, Any]:
    return read_loose_json(path) if path.exists() else {}


def _steps(stage: Stage | None) -> list[Stage]:
    if stage and stage.get("type") == "Sequence":
        return [step for part in stage.get("decoders", ()) for step in _steps(part)]
    return [stage] if stage else []


def _class(file: _File, config: dict[str, Any], model: dict[str, Any]) -> str | None:
    """None leaves the file as it is, as does a class that does not suit the vocabulary."""
    family = model.get("model_type")
    kind = str(config.get("tokenizer_class") or model.get("tokenizer_class") or "")
    if family == "qwen2" or (family in ("qwen3", "qwen2_moe", "qwen3_moe") and not kind):
        kind = "Qwen2Tokenizer"
    kind = kind.removesuffix("Fast")
    byte_level = any(step.get("type") == "ByteLevel" for step in _steps(file.decoder))
    suits = "merges" in file.model and byte_level != (kind == "LlamaTokenizer")
    return kind if suits and family not in _AS_WRITTEN.split() else None


def _rebuild(file: _File, kind: str, config: dict[str, Any]) -> None:
    prefix = config.get("add_prefix_space")
    file.model = {"type": Raw(b'"BPE"')} | {
        name: value for name, value in file.model.items() if name in ("vocab", "merges")
    }
    file.normalizer = None
    if kind == "LlamaTokenizer":
        scheme = "never" if prefix is False else "always" if config.get("legacy") else "first"
        file.model["byte_fallback"] = Raw(b"true")
        file.pre_tokenizer = {
            "type": "Metaspace",
            "replacement": SPACE,
            "prepend_scheme": scheme,
            "split": False,
        }
        steps = [{"type": "ByteFallback"}, file.pre_tokenizer]
        file.decoder = {"type": "Sequence", "decoders": steps}
        return
    to_bytes = {"type": "ByteLevel", "add_prefix_space": bool(prefix), "trim_offsets": True}
    file.pre_tokenizer = to_bytes
    if kind == "Qwen2Tokenizer":
        words = {"pattern": {"Regex": _QWEN_WORDS}, "behavior": "Isolated", "invert": False}
        steps = [{"type": "Split"} | words, to_bytes | {"use_regex": False}]
        file.normalizer = {"type": "NFC"}
        file.pre_tokenizer = {"type": "Sequence", "pretokenizers": steps}


def _add_tokens(file: _File, config: dict[str, Any]) -> dict[str, str]:
    """Adds the tokens that the config lists or gives a role, and returns those with a role."""
    added = {token.content: token for token in file.added_tokens}
    listed = config.get("added_tokens_decoder") or {}
    for _, token in sorted(msgspec.convert(listed, dict[int, _Added], str_keys=True).items()):
        added[token.content] = token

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

"""Reads how a sentence-transformers folder turns hidden states into an embedding."""

from pathlib import Path
from typing import Any

from msgspec import Struct

from baton.errors import SetupError
from baton.model_files import Count, convert, read_json, read_loose_json
from baton.protocol.defaults import STANDARD_PROMPTS, Pooling, PoolingMode

_MODULES = "modules.json"
_TRANSFORMER = "sentence_bert_config.json"
_PROMPTS = "config_sentence_transformers.json"
POOLING_FILES = [_MODULES, _TRANSFORMER, _PROMPTS]

# Newer configs name a mode. Older ones have a flag for each, `pooling_mode_` and one of these.
_MODES: dict[str, PoolingMode] = {
    "lasttoken": "last",
    "cls": "first",
    "cls_token": "first",
    "mean": "mean",
    "mean_tokens": "mean",
    "weightedmean": "weighted_mean",
    "weightedmean_tokens": "weighted_mean",
    "mean_sqrt_len_tokens": "mean_sqrt_length",
    "max": "max",
    "max_tokens": "max",
}

_HARMLESS_ARGUMENTS = (
    "padding_side",
    "trust_remote_code",
    "use_fast",
)  # arguments of the tokeniser


class _Transformer(Struct):
    """sentence_bert_config.json."""

    max_seq_length: Count | None = None
    do_lower_case: bool | None = None
    modality_config: dict[str, Any] | None = None
    processing_kwargs: dict[str, Any] | None = None
    processor_kwargs: dict[str, Any] | None = None
    tokenizer_args: dict[str, Any] | None = None  # the older name of `processor_kwargs`
    query_length: int | None = None
    document_length: int | None = None


class _Prompts(Struct):
    """config_sentence_transformers.json."""

    prompts: dict[str, str | None] | None = None
    default_prompt_name: str | None = None
    truncate_dim: Count | None = None


class _Module(Struct):
    type: str
    path: str = ""

    @property
    def kind(self) -> str:
        """A class of sentence-transformers without its module, which varies by version."""
        ours = self.type.startswith("sentence_transformers.")
        return self.type.rpartition(".")[2] if ours else self.type


def read_pooling(folder: Path) -> Pooling:
    """A bad file only makes Baton refuse embeddings, since the model may still generate."""
    try:
        return _read(folder)
    except SetupError as error:
        return Pooling(refusal=str(error).replace(f"{folder}/", ""))


def module_files(folder: Path) -> list[str]:
    """The files that modules.json leads to, and that `read_pooling` needs."""
    try:
        modules = read_json(folder / _MODULES, list[_Module])
    except SetupError:
        return []
    return [f"{module.path}/config.json" for module in modules if module.kind == "Pooling"]


def _read(folder: Path) -> Pooling:
    model = _optional(folder / "config.json")
    if model.get("is_causal") is False:
        raise SetupError("the model uses bidirectional attention (is_causal is false)")
    if not (folder / _MODULES).exists():
        return Pooling()
    modules = read_json(folder / _MODULES, list[_Module])
    kinds = [module.kind for module in modules]
    if kinds not in (["Transformer", "Pooling"], ["Transformer", "Pooling", "Normalize"]):
        raise SetupError(
            f"{_MODULES} lists {', '.join(kinds) or 'nothing'}; "
            "Baton runs Transformer, Pooling and optionally Normalize"
        )
    if "AutoModel" in (model.get("auto_map") or ()):
        raise SetupError("the model embeds with code of its own (auto_map), which is not run")
    path = folder / modules[1].path / "config.json"
    config = read_json(path, dict[str, Any])
    named = convert(_optional(folder / _PROMPTS), _Prompts, folder / _PROMPTS)
    prompts = {name: text or "" for name, text in (named.prompts or {}).items()}
    if (default := named.default_prompt_name) and default not in STANDARD_PROMPTS | prompts:
        raise SetupError(f"{_PROMPTS} has the default_prompt_name {default!r}, but no such prompt")
    return Pooling(
        _mode(config, path),
        normalize="Normalize" in kinds,
        prompts=prompts,
        default_prompt=default or "",
        include_prompt=config.get("include_prompt") is not False,
        max_length=_max_length(folder, _read_transformer(folder)),
        dimensions=named.truncate_dim,
    )


def _read_transformer(folder: Path) -> _Transformer:
    """Refuses settings that would tokenise a text differently from Baton."""
    settings = convert(_optional(folder / _TRANSFORMER), _Transformer, folder / _TRANSFORMER)
    arguments = (settings.tokenizer_args or {}) | (settings.processor_kwargs or {})
    unsupported = {
        "do_lower_case": settings.do_lower_case,
        "the message modality": "message" in (settings.modality_config or ()),
        "processing_kwargs": settings.processing_kwargs,
        "query_length": settings.query_length,
        "document_length": settings.document_length,
    } | {f"the tokeniser's {name}": True for name in arguments if name not in _HARMLESS_ARGUMENTS}
    for name, value in unsupported.items():
        if value:
            raise SetupError(f"{_TRANSFORMER} sets {name}, which is not supported")
    return settings


def _max_length(folder: Path, settings: _Transformer) -> int | None:
    """Newer versions of the library save `max_seq_length` in the tokeniser's config."""
    length = _optional(folder / "tokenizer_config.json").get("model_max_length")
    is_limit = isinstance(length, int) and 0 < length < 2**31  # "no limit" is saved as 10**30
    return settings.max_seq_length or (length if is_limit else None)


def _mode(config: dict[str, Any], path: Path) -> PoolingMode:
    flags = {"pooling_mode_mean_tokens": True} | config  # the library's default
    prefix = "pooling_mode_"
    flagged = [n.removeprefix(prefix) for n, on in flags.items() if on and n.startswith(prefix)]
    match config.get("pooling_mode") or flagged:
        case str(name) | [str(name)] if name in _MODES:
            return _MODES[name]
        case other:
            raise SetupError(f"{path} asks for the pooling {other}; Baton takes one known mode")


def _optional(path: Path) -> dict[str, Any]:
    return read_loose_json(path) if path.exists() else {}

"""Reads how a sentence-transformers folder turns hidden states into an embedding."""

from pathlib import Path
from typing import Any

from msgspec import Struct

from baton.protocol.defaults import Pooling, PoolingMode
from baton.protocol.errors import SetupError
from baton.protocol.files import read_json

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


class _Module(Struct):
    type: str
    path: str = ""

    @property
    def kind(self) -> str:
        """The library has moved its classes about. Anyone else's keep their whole name."""
        ours = self.type.startswith("sentence_transformers.")
        return self.type.rpartition(".")[2] if ours else self.type


def read_pooling(folder: Path) -> Pooling:
    """A fault in these files refuses embeddings only: the model may still generate."""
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
    if _optional(folder / _TRANSFORMER).get("do_lower_case"):
        raise SetupError(f"{_TRANSFORMER} sets do_lower_case, which is not supported")
    path = folder / modules[1].path / "config.json"
    config = read_json(path, dict[str, Any])
    if config.get("include_prompt") is False and _optional(folder / _PROMPTS).get("prompts"):
        raise SetupError(f"{path} leaves prompts out (include_prompt), which is not supported")
    return Pooling(_mode(config, path), normalize="Normalize" in kinds)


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
    return read_json(path, dict[str, Any]) if path.exists() else {}

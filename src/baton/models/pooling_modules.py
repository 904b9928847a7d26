"""Reads the modules that a sentence-transformers folder lists in its modules.json."""

from pathlib import Path, PurePosixPath
from typing import Any

from msgspec import Struct

from baton.errors import SetupError
from baton.model_files import SINGLE, Count, read_json
from baton.models.head_layers import Dense, HeadActivation, HeadLayer, LayerNorm, Normalize
from baton.models.weights.tensor_files import read_header
from baton.protocol.defaults import PoolingMode

MODULES = "modules.json"
_EMBEDDING, _SCORES = "sentence_embedding", "scores"  # what a module reads and writes
_AFTER_POOLING = ("Dense", "LayerNorm", "Dropout", "Normalize")
_FILES = {
    "Pooling": ["config.json"],
    "Dense": ["config.json", SINGLE],
    "LayerNorm": ["config.json", SINGLE],
}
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
_ACTIVATIONS: dict[str, HeadActivation] = {
    "Identity": "identity",
    "Tanh": "tanh",
    "ReLU": "relu",
    "Sigmoid": "sigmoid",
    "SiLU": "silu",
    "GELU": "gelu_erf",
}


class _Module(Struct):
    type: str
    path: str = ""

    @property
    def kind(self) -> str:
        """A class of sentence-transformers without its module, which varies by version."""
        ours = self.type.startswith("sentence_transformers.")
        return self.type.rpartition(".")[2] if ours else self.type

    @property
    def is_subfolder(self) -> bool:
        path = PurePosixPath(self.path)
        return len(path.parts) == 1 and path.name not in ("", "..")


class _Dense(Struct):
    in_features: Count
    out_features: Count
    bias: bool = True
    activation_function: str = "torch.nn.Tanh"
    use_residual: bool = False
    module_input_name: str = _EMBEDDING
    module_output_name: str | None = None


class _LayerNorm(Struct):
    dimension: Count


class Modules(Struct):
    """What follows the Transformer module."""

    mode: PoolingMode
    include_prompt: bool = True
    layers: list[HeadLayer] = []
    normalize: bool = False  # whether a Normalize comes last; it is not among the layers
    gives_scores: bool = False  # whether the last layer gives a CrossEncoder's logits


def module_files(folder: Path) -> list[str]:
    """The files that modules.json leads to, and that `read_modules` and a head need."""
    try:
        modules = read_json(folder / MODULES, list[_Module])
    except SetupError:
        return []
    inside = [module for module in modules if module.is_subfolder]
    return [f"{each.path}/{name}" for each in inside for name in _FILES.get(each.kind, ())]


def read_modules(folder: Path, *, has_classifier: bool) -> Modules | None:
    """None if there is no list, or if it has only a Transformer whose own classifier pools."""
    if not (folder / MODULES).exists():
        return None
    modules = read_json(folder / MODULES, list[_Module])
    kinds = [module.kind for module in modules]
    if has_classifier and kinds == ["Transformer"]:
        return None
    if kinds[:2] != ["Transformer", "Pooling"] or set(kinds[2:]) - set(_AFTER_POOLING):
        raise SetupError(
            f"{MODULES} lists {', '.join(kinds) or 'nothing'}; "
            f"Baton runs Transformer, Pooling and then any of {', '.join(_AFTER_POOLING)}"
        )
    for module in modules:
        if module.kind in _FILES and not module.is_subfolder:
            raise SetupError(f"{MODULES} has the path {module.path!r}, which is not a subfolder")
    path = folder / modules[1].path / "config.json"
    config = read_json(path, dict[str, Any])
    found = Modules(_mode(config, path), config.get("include_prompt") is not False)
    following = [module for module in modules[2:] if module.kind != "Dropout"]
    if following and following[-1].kind == "Normalize":
        found.normalize = bool(following.pop())
    for module in following:
        is_last = module is modules[-1]
        layer, found.gives_scores = _read_layer(folder, module, is_last)
        found.layers.append(layer)
    return found


def torch_class(name: str) -> str:
    """The class of an activation such as torch.nn.modules.activation.Tanh. Others stay whole."""
    return name.rpartition(".")[2] if name.startswith("torch.nn.") else name


def _mode(config: dict[str, Any], path: Path) -> PoolingMode:
    prefix = "pooling_mode_"
    flagged = [n.removeprefix(prefix) for n, on in config.items() if on and n.startswith(prefix)]
    match config.get("pooling_mode") or flagged or "mean":
        case str(name) | [str(name)] if name in _MODES:
            return _MODES[name]
        case other:
            raise SetupError(f"{path} asks for the pooling {other}; Baton takes one known mode")


def _read_layer(folder: Path, module: _Module, is_last: bool) -> tuple[HeadLayer, bool]:
    """Also says whether the layer gives scores."""
    if module.kind == "Normalize":
        return Normalize(), False
    path = folder / module.path / "config.json"
    if module.kind == "LayerNorm":
        width = read_json(path, _LayerNorm).dimension
        return _checked(folder, LayerNorm("norm", width, 1e-5, folder=module.path)), False
    dense = read_json(path, _Dense)
    activation = _ACTIVATIONS.get(torch_class(dense.activation_function))
    outputs = (None, _EMBEDDING, _SCORES) if is_last else (None, _EMBEDDING)
    for name, is_supported in [
        ("activation_function", activation),
        ("use_residual", not dense.use_residual),
        ("module_input_name", dense.module_input_name == _EMBEDDING),
        ("module_output_name", dense.module_output_name in outputs),
    ]:
        if not is_supported:
            raise SetupError(f"{path}: {name} = {getattr(dense, name)!r} is not supported")
    assert activation
    sizes = dense.in_features, dense.out_features
    layer = Dense("linear", *sizes, activation, dense.bias, module.path)
    return _checked(folder, layer), dense.module_output_name == _SCORES


def _checked(folder: Path, layer: Dense | LayerNorm) -> HeadLayer:
    if not (file := folder / layer.folder / SINGLE).exists():
        raise SetupError(
            f"{file} is missing, and pytorch_model.bin is not read. Load the model in "
            "sentence-transformers, and serve the folder that save_pretrained writes."
        )
    if (saved := {name: t.shape for name, t in read_header(file).items()}) != layer.shapes:
        raise SetupError(f"{file} holds {saved}, where its config.json implies {layer.shapes}")
    return layer

"""Reads a PEFT folder, checks it against a model, and packs it into the bytes that workers get.

The bytes hold only what decides the answer, in a fixed order. So two folders with the same
matrices and scales have the same digest, and share their cached pages.
"""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

import msgspec
import numpy as np
import safetensors
from msgspec import Struct
from numpy.typing import NDArray

from baton.backends.ops import Lora
from baton.backends.quantized import from_bf16
from baton.errors import SetupError
from baton.models.arch import find_architecture
from baton.models.hub import find_files
from baton.models.lora.settings import MERGE, LoraSettings, read_settings
from baton.models.lora.targets import Target, find_targets, plain_name
from baton.models.multimodal import family_of, read_fields, top_module
from baton.models.weights.safetensors import is_spare_kv
from baton.models.weights.tensor_files import read_header, stamp_of
from baton.models.weights.views import NUMBER
from baton.protocol.adapters import Adapter, adapter_digest
from baton.protocol.model import ModelConfig

SETTINGS, TENSORS = "adapter_config.json", "adapter_model.safetensors"
MAX_RANK = 512
MAX_BYTES = {SETTINGS: 1 << 20, TENSORS: 1 << 31}

_TYPES = {"BF16": "<u2", "F16": "<f2", "F32": "<f4", "F64": "<f8"}
# A state dict that was saved without PEFT's help has the adapter's name in it too.
_TENSOR = re.compile(r"(?:base_model\.model\.)?(.{1,300})\.lora_([AB])(?:\.[^.]+)?\.weight")


class _Matrix(Struct, array_like=True):
    dtype: str
    shape: tuple[int, int]
    data: bytes

    def values(self) -> NDArray[np.float32]:
        saved: NDArray[Any] = np.frombuffer(self.data, _TYPES[self.dtype]).reshape(self.shape)
        return from_bf16(saved) if self.dtype == "BF16" else saved.astype(np.float32)


class _Module(Struct, array_like=True):
    a: _Matrix
    b: _Matrix
    scale: float


class _Packed(Struct):
    version: Literal[1]
    modules: dict[str, _Module]  # by `plain_name`


def read_adapter(path: str, config: ModelConfig, model_folder: Path) -> Adapter:
    """`path` is a PEFT folder or a hub id. Raises SetupError unless the adapter fits the model."""
    targets = find_targets(config, model_folder)
    folder = find_files(path, [SETTINGS, TENSORS])
    settings = read_settings(_checked_file(path, folder, SETTINGS))
    tensors = _read_tensors(_checked_file(path, folder, TENSORS))
    try:
        modules = _pair(tensors, settings)
        family = family_of(read_fields(model_folder))
        towers = family.towers if family else find_architecture(config.architecture).unused
        modules = _drop_unused(modules, targets, towers, bool(config.media_depth))
        _check_fit(modules, targets, settings)
    except SetupError as error:
        raise SetupError(f"{path}: {error}") from error
    data = msgspec.msgpack.encode(_Packed(1, dict(sorted(modules.items()))))
    return Adapter(adapter_digest(data), data, max(each.a.shape[0] for each in modules.values()))


def adapter_weights(data: bytes, config: ModelConfig, model_folder: Path) -> dict[str, Lora]:
    """By `Weight.name`. `data` is what `read_adapter` gave for a model of the same shape."""
    try:
        modules = msgspec.msgpack.decode(data, type=_Packed).modules
    except msgspec.DecodeError as error:
        raise SetupError(f"the adapter's data cannot be read: {error}") from error
    targets = find_targets(config, model_folder)
    _check_fit(modules, targets, LoraSettings())
    weights: dict[str, Lora] = {}
    for name, module in modules.items():
        a, b = module.a.values(), module.b.values()
        weights |= {own: Lora(a, b[rows], module.scale) for own, rows in targets[name].rows.items()}
    return weights


def _checked_file(path: str, folder: Path, name: str) -> Path:
    if not (file := folder / name).is_file():
        if name == SETTINGS:
            raise SetupError(f"{path} is not a PEFT adapter: it has no {SETTINGS}")
        raise SetupError(
            f"{path} has no {TENSORS}, and an adapter_model.bin is not read. Load the adapter in "
            "PEFT, and give the folder that save_pretrained writes."
        )
    if file.stat().st_size > MAX_BYTES[name]:
        raise SetupError(f"{file} is over the limit of {MAX_BYTES[name] >> 20} MiB")
    return file


def _read_tensors(file: Path) -> dict[str, dict[str, Any]]:
    """Each has its dtype, shape and data."""
    stamp = stamp_of(file)
    read_header(file)  # for its explanations of a bad file
    try:
        tensors = dict(safetensors.deserialize(file.read_bytes()))  # type: ignore[no-untyped-call]
    except (OSError, safetensors.SafetensorError) as error:
        raise SetupError(f"cannot read {file}: {error}") from error
    if stamp != stamp_of(file):
        raise SetupError(f"{file} is being written; load it again when it is complete")
    return tensors


def _pair(tensors: Mapping[str, dict[str, Any]], settings: LoraSettings) -> dict[str, _Module]:
    halves: dict[str, dict[str, _Matrix]] = {}
    for name, tensor in sorted(tensors.items()):
        if not (match := _TENSOR.fullmatch(name.replace("_orig_mod.", ""))):
            raise SetupError(f"{name} is {_describe(name)}, which is not supported. {MERGE}")
        if tensor["dtype"] not in _TYPES or len(tensor["shape"]) != 2:
            found = f"{tensor['dtype']} of shape {tuple(tensor['shape'])}"
            raise SetupError(f"{name} is {found}; Baton reads matrices of {', '.join(_TYPES)}")
        matrix = _Matrix(tensor["dtype"], tuple(tensor["shape"]), tensor["data"])
        if not np.isfinite(matrix.values()).all():
            raise SetupError(f"{name} holds a NaN or an infinity")
        if halves.setdefault(match[1], {}).setdefault(match[2], matrix) is not matrix:
            raise SetupError(f"{match[1]} has several adapters; save one of them alone")
    modules: dict[str, _Module] = {}
    for name, (rank, scale) in settings.ranks_and_scales(list(halves)).items():
        if len(halves[name]) < 2:
            raise SetupError(f"{name} needs both a lora_A and a lora_B")
        a, b = halves[name]["A"], halves[name]["B"]
        if "experts" in name.split("."):
            raise SetupError(f"{name} is {_describe(name)}, which is not supported. {MERGE}")
        if (a.shape[0], b.shape[1]) != (rank, rank):
            found = f"matrices of shapes {a.shape} and {b.shape}"
            raise SetupError(f"{name} has {found}, but {SETTINGS} gives it rank {rank}")
        if rank > MAX_RANK:
            raise SetupError(f"{name} has rank {rank}, and the limit is {MAX_RANK}")
        if plain_name(name) in modules:
            raise SetupError(f"{plain_name(name)} is saved under two names")
        modules[plain_name(name)] = _Module(a, b, scale)
    return modules


def _describe(name: str) -> str:
    kinds = {
        "lora_magnitude_vector": "a part of DoRA",
        "embed_tokens": "a change to the embeddings",
        "lm_head": "a change to the output layer",
        ".experts": "LoRA on an expert",
        ".bias": "a trained bias",
    }
    return next((kind for part, kind in kinds.items() if part in name), "not a LoRA matrix")


def _drop_unused(
    modules: dict[str, _Module],
    targets: Mapping[str, Target],
    towers: tuple[str, ...],
    takes_media: bool,
) -> dict[str, _Module]:
    """Drops the modules that cannot change an answer.

    A target such as q_proj matches a tower's modules too. Training on text leaves their B at zero.
    """
    kept, computed = {}, {f"{name}.weight" for name in targets}
    for name, module in modules.items():
        if top_module(name) in towers:
            if takes_media and module.b.values().any():
                raise SetupError(f"{name} is LoRA on a tower, which is not supported. {MERGE}")
        elif not is_spare_kv(f"{name}.weight", computed):
            kept[name] = module
    if not kept:
        raise SetupError("it has no LoRA matrices for a language model")
    return kept


def _check_fit(
    modules: Mapping[str, _Module], targets: Mapping[str, Target], settings: LoraSettings
) -> None:
    def other_model(problem: str) -> SetupError:
        base = settings.base_model_name_or_path
        trained_on = f" Its base_model_name_or_path is {base}." if base else ""
        return SetupError(f"the adapter is for another model: {problem}.{trained_on}")

    for name, module in modules.items():
        if name.endswith("lm_head"):
            raise SetupError(f"{name} is {_describe(name)}, which is not supported. {MERGE}")
        if name not in targets:
            raise other_model(f"it changes {name}, which this model lacks")
        if (shape := (module.b.shape[0], module.a.shape[1])) != targets[name].shape:
            raise other_model(f"its {name} has shape {shape}, and not {targets[name].shape}")
        if not _in_layers(name, settings.layers):
            raise SetupError(f"it has matrices for {name}, which layers_to_transform leaves out")
    if isinstance(settings.target_modules, list) and not settings.exclude_modules:
        endings = tuple(f".{ending}" for ending in settings.target_modules)
        adapted = {weight for name in modules for weight in targets[name].rows}
        # The adapter of a shallower model of the same width passes the checks above.
        for name, target in targets.items():
            is_named = name.endswith(endings) and _in_layers(name, settings.layers)
            if is_named and adapted.isdisjoint(target.rows):
                raise other_model(f"its target_modules include {name}, but it has no such matrices")


def _in_layers(name: str, layers: list[int]) -> bool:
    return not layers or any(int(number) in layers for number in NUMBER.findall(name)[:1])

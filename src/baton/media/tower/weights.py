"""Fills a tower from a model's safetensors files, and reads none of the language model."""

from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import nn

from baton.errors import SetupError
from baton.model_files import weight_files


def _canonical(name: str) -> str:
    """Gives a tensor the same name whether it was saved by an old transformers or by version 5."""
    return name.removeprefix("model.").replace("vision_tower.vision_model.", "vision_tower.")


def load_weights(network: nn.Module, folder: Path) -> None:
    wanted = {_canonical(name): tensor for name, tensor in network.state_dict().items()}
    derived = {_canonical(name) for name, _ in network.named_buffers()}  # older files have them
    parts = tuple(f"{name}." for name, _ in network.named_children())
    for path in weight_files(folder):
        try:
            with safe_open(path, framework="pt") as file:
                for saved in file.offset_keys():
                    name = _canonical(saved)
                    if name in wanted:
                        _fill(wanted.pop(name), file.get_tensor(saved), saved)
                    elif name.startswith(parts) and name not in derived:
                        raise SetupError(f"{path}: the tensor {saved} is not used")
        except (OSError, SafetensorError) as error:
            raise SetupError(f"cannot read {path}: {error}") from error
    if wanted:
        raise SetupError(f"{folder}: the tensor {next(iter(wanted))} is missing")


def _fill(target: torch.Tensor, source: torch.Tensor, name: str) -> None:
    if source.shape != target.shape:
        raise SetupError(f"the tensor {name} is {list(source.shape)}, not {list(target.shape)}")
    if source.dtype not in (torch.float32, torch.float16, torch.bfloat16):
        raise SetupError(f"the tensor {name} is {source.dtype}; a tower cannot be quantized")
    target.copy_(source)

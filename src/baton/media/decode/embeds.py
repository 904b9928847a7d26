"""Reads embeddings that the client computed from a safetensors file. Errors are ValueErrors."""

import safetensors.torch
import torch
from torch import Tensor

from baton.media.payload import EMBEDS, Tensors

_FLOATS = (torch.float32, torch.float16, torch.bfloat16)
_INTEGERS = (torch.int32, torch.int64)
_LARGEST = 65504.0  # fp16's maximum: far above any tower's output, and far from overflowing a norm


def read_embeds(data: bytes, width: int, companions: tuple[str, ...]) -> tuple[Tensor, Tensors]:
    """The embeddings as [rows, width], and the file's other tensors, which `companions` lists."""
    try:
        tensors = safetensors.torch.load(data)
    except (safetensors.SafetensorError, KeyError, ValueError, RuntimeError, TypeError) as error:
        raise ValueError(
            f"it is not a usable safetensors file ({error}); write it with safetensors, "
            "not with torch.save or numpy.save"
        ) from error
    if EMBEDS not in tensors:
        raise ValueError(f"it has no tensor named {EMBEDS}")
    embeds = tensors.pop(EMBEDS)
    if unknown := sorted(tensors.keys() - set(companions)):
        takes = ", ".join((EMBEDS, *companions))
        raise ValueError(f"the tensor {unknown[0][:80]!r} is not used; this model takes {takes}")
    if embeds.dtype not in _FLOATS:
        raise ValueError(f"{EMBEDS} must be float32, float16 or bfloat16, not {embeds.dtype}")
    if embeds.ndim not in (2, 3) or embeds.shape[-1] != width:
        raise ValueError(f"{EMBEDS} must be [rows, {width}], not {list(embeds.shape[:8])}")
    if not (embeds.abs() <= _LARGEST).all():
        raise ValueError(f"{EMBEDS} must be finite, and at most {_LARGEST:.0f} in size")
    return embeds.flatten(0, -2), tensors


def whole_numbers(tensors: Tensors, name: str, count: int) -> list[int]:
    tensor = tensors.get(name)
    if tensor is None or tensor.dtype not in _INTEGERS or tensor.numel() != count:
        raise ValueError(f"it needs a tensor {name} of {count} int32 or int64")
    return tensor.flatten().tolist()

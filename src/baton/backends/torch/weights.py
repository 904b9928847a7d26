"""Reads a rank's shard of a tensor onto its device."""

import torch
from torch import Tensor

from baton.backends.ops import Checkpoint
from baton.backends.torch.rank import Rank
from baton.errors import SetupError

_TYPES = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32}


def read_shard(
    checkpoint: Checkpoint, name: str, rank: Rank, part: range | None = None, axis: int = 0
) -> Tensor:
    """Only that `part` of the file is touched."""
    return read_stored(checkpoint, name, rank, part, axis).to(rank.dtype)


def read_stored(
    checkpoint: Checkpoint, name: str, rank: Rank, part: range | None = None, axis: int = 0
) -> Tensor:
    """The same, in the type that it was saved in."""
    mapped, kind = checkpoint.mapped(name)
    if part is not None:
        mapped = mapped[(*[slice(None)] * axis, slice(part.start, part.stop))]
    stored = torch.from_numpy(mapped).view(_TYPES[kind])
    shard = stored.to(rank.device, copy=True).contiguous()
    checkpoint.confirm(name)
    if not all(extreme.isfinite() for extreme in shard.aminmax()):
        raise SetupError(f"{name} in {checkpoint.name} holds a NaN or an infinity")
    return shard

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
    """Reads only `part` of the tensor along `axis`, and keeps the dtype that it was saved in."""
    mapped, kind = checkpoint.mapped(name)
    if part is not None:
        mapped = mapped[(*[slice(None)] * axis, slice(part.start, part.stop))]
    stored = torch.from_numpy(mapped).view(_TYPES[kind])
    shard = stored.to(rank.device, copy=True).contiguous()
    checkpoint.confirm(name)
    if not all(extreme.isfinite() for extreme in shard.aminmax()):
        raise SetupError(f"{name} in {checkpoint.name} holds a NaN or an infinity")
    return shard

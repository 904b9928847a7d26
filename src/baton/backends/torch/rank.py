"""One rank of a tensor-parallel slice: its device, its share of the model, and collectives."""

import contextlib
import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, distributed
from torch.nn import functional

from baton.backends.sharding import kv_heads_of, share
from baton.backends.torch import reference
from baton.errors import SetupError


@contextlib.contextmanager
def reporting_lost_ranks() -> Iterator[None]:
    """Reports a failed collective as a lost rank. gloo has no narrower error for that."""
    try:
        yield
    except (OSError, RuntimeError) as error:
        cause = str(error).partition("\n")[0][:300]
        raise SetupError(f"a rank of its slice was lost: {cause}") from error


@dataclass
class Rank:
    device: torch.device
    number: int = 0
    count: int = 1
    group: Any = None  # the gloo or NCCL process group, or None for a single rank
    dtype: torch.dtype = field(init=False)  # of weights and activations
    kernels: ModuleType = field(init=False)  # a module with the same functions as `reference`
    beats: int = 0  # incremented in every layer, to show that a long step is making progress

    def __post_init__(self) -> None:
        # Few CPUs multiply bf16 quickly.
        self.dtype, self.kernels = torch.float32, reference
        is_gpu = self.device.type == "cuda"
        if is_gpu and torch.cuda.get_device_capability(self.device) < (8, 0):
            name = torch.cuda.get_device_name(self.device)
            raise SetupError(f"{name} has no bf16; it takes compute capability 8.0 or later")
        if is_gpu or os.environ.get("TRITON_INTERPRET") == "1":
            from baton.backends.torch import kernels

            self.dtype, self.kernels = torch.bfloat16, kernels

    @property
    def uses_triton(self) -> bool:
        """On a GPU, and on a CPU that stands in for one with Triton's interpreter."""
        return self.kernels is not reference

    def share(self, size: int) -> range:
        return share(size, self.number, self.count)

    def kv_heads(self, total: int) -> range:
        return kv_heads_of(total, self.number, self.count)

    def head_rows(self, rows: int, head_dim: int) -> range:
        """This rank's rows of a query, key or value projection."""
        heads = self.kv_heads(rows // head_dim)
        return range(heads.start * head_dim, heads.stop * head_dim)

    def add_up(self, x: Tensor) -> Tensor:
        """All-reduces x in place. The order of the sum may vary with x's size."""
        if self.group and x.numel():
            with reporting_lost_ranks():
                self.group.allreduce([x]).wait()
        return x

    def least(self, number: int) -> int:
        """The least of every rank's number. It waits for the device."""
        if not self.group:
            return number
        return int(self.all_gather(torch.tensor([number], device=self.device)).min())

    def broadcast(self, x: Tensor) -> None:
        """Overwrites x with rank 0's."""
        if self.group:
            with reporting_lost_ranks():
                self.group.broadcast([x]).wait()

    def all_gather(self, x: Tensor) -> Tensor:
        """Concatenates every rank's x, in the order of the ranks."""
        joined = x.new_empty((self.count * len(x), *x.shape[1:]))
        if x.numel():
            with reporting_lost_ranks():
                self.group._allgather_base(joined, x).wait()
        return joined

    def all_to_all(self, x: Tensor) -> Tensor:
        """Sends x[n] to rank n. Row n of the result is what rank n has sent."""
        received = torch.empty_like(x)
        with reporting_lost_ranks():
            self.group.alltoall_base(received, x, [], []).wait()
        return received

    def add_parts_by_rows(self, total: Tensor, parts: Tensor) -> Tensor:
        """`total` plus every rank's parts, in order. To save traffic, each sums some rows."""
        rows, padding = len(total), (0, 0, 0, -len(total) % self.count)
        by_rank = functional.pad(parts, padding).unflatten(1, (self.count, -1)).transpose(0, 1)
        own = functional.pad(total, padding).chunk(self.count)[self.number].clone()
        self.kernels.add_parts(own, self.all_to_all(by_rank.contiguous()).flatten(0, 1))
        return self.all_gather(own)[:rows]

    def gather(self, x: Tensor) -> list[Tensor]:
        """Returns every rank's x on rank 0, and nothing on the others. The shapes must match."""
        if not self.group:
            return [x]
        parts = [torch.empty_like(x) for _ in range(self.count * (self.number == 0))]
        options = distributed.GatherOptions()
        options.rootRank = 0
        with reporting_lost_ranks():
            self.group.gather([parts] if parts else [], [x], options).wait()
        return parts

    def scatter(self, own: Tensor, parts: list[Tensor]) -> None:
        """Fills `own` with this rank's entry of the `parts` that rank 0 gives."""
        options = distributed.ScatterOptions()
        options.rootRank = 0
        with reporting_lost_ranks():
            self.group.scatter([own], [parts] if parts else [], options).wait()

    def gather_columns(self, x: Tensor, width: int) -> Tensor:
        """Joins each rank's `share` of `width` columns. Only rank 0's result is whole."""
        if not (self.group and len(x)):
            return x
        widths = [len(share(width, number, self.count)) for number in range(self.count)]
        padded = functional.pad(x, (0, max(widths) - x.shape[1])).contiguous()
        parts = [part[:, :n] for part, n in zip(self.gather(padded), widths, strict=False)]
        return torch.cat(parts, dim=1) if parts else x

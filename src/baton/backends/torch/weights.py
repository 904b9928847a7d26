"""Reads a rank's shards of the weights onto its device. Quantized matrices stay packed."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import accumulate, groupby
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from baton.backends.ops import Checkpoint, Expert, Weight
from baton.backends.quantize import layout_of, read_as
from baton.backends.quantized import F16, Layout, Quantized, from_bf16
from baton.backends.torch.packed import Matrix, Packed, slabs
from baton.backends.torch.rank import Rank
from baton.errors import SetupError
from baton.protocol.model import Quantization

_TYPES = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32}
_MOST_THREADS = 16  # each holds one slab


class Fused(NamedTuple):
    """Neighbouring weights that are stored alike, as one matrix."""

    matrix: Matrix
    pieces: int  # how many weights it holds
    order: Tensor | None  # the input that each column is for, if they are not in order


class Stack(NamedTuple):
    """The same projection of each of a rank's experts, as one matrix."""

    matrix: Matrix
    bias: Tensor | None
    orders: Tensor | None  # [experts, inputs]: each one's `Fused.order`


class Shards:
    """Each weight is read once, when it is first asked for."""

    def __init__(
        self, checkpoint: Checkpoint, rank: Rank, head_dim: int, quantization: Quantization
    ) -> None:
        self._checkpoint, self._rank = checkpoint, rank
        self._head_dim, self._quantization = head_dim, quantization
        self._tensors: dict[tuple[Weight, ...], Tensor] = {}
        self._floats: dict[tuple[Weight, ...], Tensor] = {}
        self._matrices: dict[tuple[Weight, ...], list[Fused]] = {}
        self._stacks: dict[Expert, list[Stack]] = {}

    def check(self, weight: Weight) -> None:
        """Refuses a weight that this slice cannot divide."""
        ranks, is_uneven = self._rank.count, weight.shape[-1] % self._rank.count
        if weight.split == "columns" and is_uneven and self._storage(weight)[1]:
            raise SetupError(
                f"a slice of {ranks} does not fit {weight.name}, which is stored in activation "
                f"order; the slice's size must divide its {weight.shape[1]} inputs"
            )

    def tensor(self, *weights: Weight) -> Tensor:
        """The shards of weights that are not quantized, concatenated."""
        if (tensor := self._tensors.get(weights)) is None:
            shards = [self._read(weight).to(self._rank.dtype) for weight in weights]
            tensor = self._tensors[weights] = torch.cat(shards) if len(shards) > 1 else shards[0]
        return tensor

    def floats(self, *weights: Weight) -> Tensor:
        """As `tensor`, but in fp32, for small weights that bf16 would round too much."""
        if (tensor := self._floats.get(weights)) is None:
            tensor = self._floats[weights] = torch.cat([self._read(w).float() for w in weights])
        return tensor

    def matrices(self, *weights: Weight) -> list[Fused]:
        """The shards of matrices that have the same inputs, in as few matrices as can be."""
        if (found := self._matrices.get(weights)) is None:
            runs = groupby(weights, self._storage)
            found = self._matrices[weights] = [self._fuse(list(run), *key) for key, run in runs]
        return found

    def share(self, weight: Weight, owner: "Shards") -> None:
        """Uses the owner's copy of a matrix."""
        self._matrices[weight,] = owner.matrices(weight)

    def stacks(self, experts: Sequence[Expert]) -> list[Stack]:
        """Gate, up and down. If the first two are stored alike, each up follows its gate in one."""
        if (found := self._stacks.get(experts[0])) is None:
            alike = all(self._storage(each.gate) == self._storage(each.up) for each in experts)
            kinds = [slice(0, 2)] if alike else [slice(0, 1), slice(1, 2)]
            found = [self._stack(experts, kind) for kind in (*kinds, slice(2, 3))]
            self._stacks[experts[0]] = found
        return found

    def range_of(self, weight: Weight, axis: int) -> range:
        """This rank's part of one axis of a weight."""
        size = weight.shape[axis]
        if weight.split in ("whole", "expert") or axis != (weight.split == "columns"):
            return range(size)
        if weight.split == "heads":
            return self._rank.head_rows(
                size, size // weight.heads if weight.heads else self._head_dim
            )
        return self._rank.share(size)

    def _stack(self, experts: Sequence[Expert], kinds: slice) -> Stack:
        """`kinds` picks from an expert's gate, up and down."""
        matrices = [[each.gate, each.up, each.down][kinds] for each in experts]
        layouts, orders = zip(*(self._storage(own[0]) for own in matrices), strict=True)
        for own, layout in zip(matrices, layouts, strict=True):
            if layout != layouts[0]:
                raise SetupError(
                    f"{own[0].name} is not stored like {matrices[0][0].name}; the torch back end "
                    "needs one format for all of a layer's experts"
                )
        biases = [bias for each in experts for bias in each.biases[kinds]]
        inputs = np.frombuffer(b"".join(orders), np.int32).reshape(len(experts), -1)
        return Stack(
            self._fuse([weight for own in matrices for weight in own], layouts[0], b"").matrix,
            self.tensor(*biases) if biases else None,
            torch.tensor(inputs).long().to(self._rank.device) if orders[0] else None,
        )

    def _storage(self, weight: Weight) -> tuple[Layout | None, bytes]:
        """A matrix's layout, and the order of its columns if it has one."""
        layout = layout_of(self._checkpoint, weight, self._quantization)
        if layout == F16:  # like bf16, it is converted once to the rank's type
            return None, b""
        if layout and layout.reordered:
            return layout, self._checkpoint.input_order(weight.name).astype(np.int32).tobytes()
        return layout, b""

    def _fuse(self, weights: list[Weight], layout: Layout | None, order: bytes) -> Fused:
        if not layout:
            return Fused(self.tensor(*weights), len(weights), None)
        rank, columns = self._rank, self.range_of(weights[0], 1)
        packed = Packed(
            layout, sum(len(self.range_of(w, 0)) for w in weights), columns, rank.device
        )
        self._fill(packed, weights)
        inputs = np.frombuffer(order, np.int32)[columns.start : columns.stop]
        return Fused(packed, len(weights), torch.tensor(inputs).to(rank.device) if order else None)

    def _read(self, weight: Weight) -> Tensor:
        axis = int(weight.split == "columns")
        return read_shard(
            self._checkpoint, weight.name, self._rank, self.range_of(weight, axis), axis
        )

    def _fill(self, packed: Packed, weights: list[Weight]) -> None:
        """Every rank quantizes whole rows, so the values do not depend on the slice's size."""
        checkpoint = self._checkpoint
        pieces = [
            (w.name, slab) for w in weights for slab in slabs(self.range_of(w, 0), w.shape[1])
        ]
        first_rows = accumulate((slab.stop - slab.start for _, slab in pieces), initial=0)

        @torch.inference_mode()
        def fill(piece: tuple[str, slice], first_row: int) -> None:
            name, slab = piece
            found = read_as(checkpoint, name, packed.layout, slab.start, slab.stop)
            if not _is_finite(found):
                raise _not_finite(checkpoint, name)
            packed.write(first_row, found)

        with ThreadPoolExecutor(min(torch.get_num_threads(), _MOST_THREADS)) as threads:
            list(threads.map(fill, pieces, first_rows))
        for weight in weights:
            checkpoint.confirm(weight.name)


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
        raise _not_finite(checkpoint, name)
    return shard


def _is_finite(rows: Quantized) -> bool:
    if rows.layout.codes == "fp8" and (rows.codes & 0x7F == 0x7F).any():
        return False
    floats: list[NDArray[Any]] = [a for a in rows[1:] if a is not None and a.itemsize > 1]
    return all(np.isfinite(from_bf16(a) if a.dtype == np.uint16 else a).all() for a in floats)


def _not_finite(checkpoint: Checkpoint, name: str) -> SetupError:
    return SetupError(f"{name} in {checkpoint.name} holds a NaN or an infinity")

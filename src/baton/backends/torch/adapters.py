"""The LoRA adapters that a rank holds, each in a numbered slot.

An adapter's matrices take only the memory that their own rank needs. Kernels find them through
tables of addresses, which are changed in place, so a CUDA graph serves adapters that come later.
"""

from collections.abc import Mapping
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch
from msgspec import Struct
from torch.nn import functional

from baton.backends.ops import Lora, Weight
from baton.backends.torch.loras import RANK_TILE, Entry, Loras, Pair
from baton.backends.torch.rank import Rank
from baton.backends.torch.weights import Shards
from baton.errors import SetupError


class SentLora(Struct, frozen=True, array_like=True):
    """A `Lora` as every rank of a slice gets it: in fp32, with its scale multiplied into `b`."""

    rank: int
    a: memoryview
    b: memoryview

    @classmethod
    def of(cls, lora: Lora) -> "SentLora":
        a, b = (np.ascontiguousarray(m, np.float32) for m in (lora.a, lora.b * lora.scale))
        return cls(len(a), a.data.cast("B"), b.data.cast("B"))


class Extent(NamedTuple):
    """What decides the kernels that a step launches, and their shapes. It only grows."""

    slots: int = 0
    rank: int = 0
    names: frozenset[str] = frozenset()


class Adapters:
    def __init__(self, weights: list[Weight], shards: Shards, rank: Rank) -> None:
        self._weights = {w.name: w for w in weights if len(w.shape) == 2 and w.split != "expert"}
        self._shards, self._rank = shards, rank
        self._slots: dict[int, dict[str, Pair]] = {}
        self._products: dict[tuple[Weight, ...], Loras] = {}
        self.extent = Extent()

    def check(self, loras: Mapping[str, Lora]) -> None:
        """A kernel would read past the end of a matrix of the wrong shape."""
        for name, (a, b, _) in loras.items():
            if name not in self._weights:
                raise SetupError(f"the torch back end cannot apply an adapter to {name}")
            outputs, inputs = self._weights[name].shape
            if (a.shape, b.shape) != ((len(a), inputs), (outputs, len(a))):
                raise SetupError(f"the adapter's matrices do not have the shape of {name}")

    def bytes_with(self, slot: int, loras: Mapping[str, SentLora]) -> int:
        """What this rank's adapters would take, with these in that slot."""
        kept = (own.values() for number, own in self._slots.items() if number != slot)
        values = sum(
            _padded(lora.rank) * len(self._shards.range_of(self._weights[name], axis))
            for name, lora in loras.items()
            for axis in (0, 1)
        )
        others = sum(pair.a.nbytes + pair.b.nbytes for pairs in kept for pair in pairs)
        return others + values * self._rank.dtype.itemsize

    def row_bytes(self) -> int:
        """The most that adapters add to a step's memory for each row, logits aside.

        They keep a gate's and an up's products in fp32, or else all the parts of a product.
        """
        layers = [weight for weight in self._weights.values() if weight.split != "vocab"]
        widest = max(len(self._shards.range_of(weight, 0)) for weight in layers)
        return widest * max(2 * 4, self._rank.kernels.PARTS * self._rank.dtype.itemsize)

    def upload(self, loras: Mapping[str, SentLora]) -> dict[str, Pair]:
        return {name: self._shard(self._weights[name], lora) for name, lora in loras.items()}

    def put(self, slot: int, pairs: dict[str, Pair]) -> None:
        """If `extent` grows, the tables move, and no graph that has used them may be replayed."""
        self._slots[slot], before = pairs, self.extent
        self.extent = Extent(
            max(before.slots, 1 << slot.bit_length()),
            max([before.rank, *(len(pair.a) for pair in pairs.values())]),
            before.names.union(pairs),
        )
        if self.extent != before:
            self._products.clear()
        for weights, loras in self._products.items():
            self._fill(loras, weights, slot)

    def of(self, weights: tuple[Weight, ...]) -> Loras | None:
        """None if no adapter has ever changed any of these weights."""
        slots, rank, names = self.extent
        if weights not in self._products and any(weight.name in names for weight in weights):
            shape = slots, len(weights), len(Entry._fields)
            table = torch.zeros(shape, dtype=torch.int64, device=self._rank.device)
            widths = [len(self._shards.range_of(weight, 0)) for weight in weights]
            self._products[weights] = Loras([[] for _ in range(slots)], table, widths, rank)
            for slot in self._slots:
                self._fill(self._products[weights], weights, slot)
        return self._products.get(weights)

    def _fill(self, loras: Loras, weights: tuple[Weight, ...], slot: int) -> None:
        pairs = loras.pairs[slot] = [self._slots[slot].get(weight.name) for weight in weights]
        places = zip(accumulate(loras.widths, initial=0), loras.widths, strict=False)
        entries = [
            Entry(pair.a.data_ptr(), pair.b.data_ptr(), len(pair.a) // RANK_TILE, *place)
            if pair
            else Entry(0, 0, 0, *place)
            for pair, place in zip(pairs, places, strict=True)
        ]
        loras.table[slot].copy_(torch.tensor(entries))

    def _shard(self, weight: Weight, lora: SentLora) -> Pair:
        outputs, inputs = (self._shards.range_of(weight, axis) for axis in (0, 1))
        a = np.frombuffer(lora.a, np.float32).reshape(lora.rank, -1)[:, inputs.start : inputs.stop]
        b = np.frombuffer(lora.b, np.float32).reshape(-1, lora.rank)[outputs.start : outputs.stop]
        zeros, rank = _padded(lora.rank) - lora.rank, self._rank
        padded = (
            functional.pad(torch.tensor(a), (0, 0, 0, zeros)),
            functional.pad(torch.tensor(b), (0, zeros)),
        )
        return Pair(*(matrix.contiguous().to(rank.device, rank.dtype) for matrix in padded))


def _padded(rank: int) -> int:
    return -(-rank // RANK_TILE) * RANK_TILE

"""What a kernel is given of the loaded adapters, for one product."""

from typing import NamedTuple

from torch import Tensor

RANK_TILE = 16  # ranks are padded with zeros to a multiple of this


class Pair(NamedTuple):
    """A rank's shard of a `Lora`."""

    a: Tensor  # [padded rank, inputs]
    b: Tensor  # [outputs, padded rank], scaled


class Entry(NamedTuple):
    """Where a kernel finds the `Pair` of one slot and weight, and that weight's outputs."""

    a: int
    b: int
    rank_tiles: int  # 0 if the adapter leaves this weight alone
    first_output: int
    outputs: int


class Loras(NamedTuple):
    """Every slot's changes to weights whose products are concatenated."""

    pairs: list[list[Pair | None]]  # [slots, weights]
    table: Tensor  # int64 [slots, weights, the fields of an `Entry`]
    widths: list[int]  # each weight's outputs on this rank
    most_rank: int  # no pair's padded rank is higher

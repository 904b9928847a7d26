"""The part of a lease that is ready for the taker to read."""

from msgspec import Struct


class Extent(Struct, frozen=True, tag=True):
    """Blocks that are ready, from the one that was asked for on."""

    blocks: list[int]
    filled: int  # how far the whole lease is ready, in the lease's own unit: tokens, for KV
    final: bool  # nothing will follow

"""The part of a lease that a taker wants, and the part that is ready for it to read."""

from msgspec import Struct


class Selection(Struct, frozen=True, array_like=True):
    """The KV that a taker lacks. Its pages are numbered from 0, in `CacheShape.pull_order`."""

    tokens: int  # the position up to which it is wanted
    firsts: tuple[int, ...]  # the first page that is wanted of each group; groups may be left off
    state: bool = False  # whether the recurrent state at `tokens` is wanted too


class Extent(Struct, frozen=True, tag=True):
    """Blocks that are ready, from the one that was asked for on."""

    blocks: list[int]
    filled: int  # how far the whole lease is ready, in rows; a page of KV always counts as full
    final: bool  # nothing will follow

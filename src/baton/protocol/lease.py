"""The part of a lease that a taker wants, and the part that is ready for it to read."""

from typing import Annotated

from msgspec import Meta, Struct

_Position = Annotated[int, Meta(ge=0, lt=2**25)]  # beyond any model's context


class Selection(Struct, frozen=True, array_like=True):
    """The KV that a taker lacks. Its pages are numbered from 0, in `CacheShape.pull_order`."""

    tokens: _Position  # the position up to which it is wanted
    firsts: tuple[_Position, ...]  # the first page wanted of each group; later groups may be absent
    state: bool = False  # whether the recurrent state at `tokens` is wanted too


class Extent(Struct, frozen=True, tag=True):
    """Blocks that are ready, from the one that was asked for on."""

    blocks: list[int]
    filled: int  # how far the whole lease is ready, in rows; a page of KV always counts as full
    final: bool  # nothing will follow

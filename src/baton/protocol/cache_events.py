"""Changes to a worker's prefix cache, with each page named by its `short_key`.

They are only hints for routing. A wrong one costs time, and never changes an answer.
"""

from msgspec import Struct

from baton.protocol.sequence import Scope


class _Event(Struct, frozen=True, tag=True, array_like=True, gc=False):
    pass


class Stored(_Event, frozen=True):
    key: int
    parent: int | None  # None for a sequence's first page
    tokens: tuple[int, ...]
    scope: Scope | None = None  # of a first page
    media: tuple[bytes, ...] = ()  # the keys of the items that it has rows of


class Removed(_Event, frozen=True):
    key: int


class PartStored(_Event, frozen=True):
    """`Stored` is about a page's first block. This is about another: a window's, or a snapshot."""

    key: int


class PartRemoved(_Event, frozen=True):
    key: int


class Cleared(_Event, frozen=True):
    pass


CacheEvent = Stored | Removed | PartStored | PartRemoved | Cleared

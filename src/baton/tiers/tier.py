"""The interface of a tier: a bounded store of blocks by key, which evicts the least recently used.

Any call may fail with OSError, or never return. Any thread may `expect` and `read`, and one
thread calls the rest.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, Protocol

from baton.protocol.cache_shape import CacheShape

READERS = (
    4  # threads for each of a worker's tiers. They and the one that writes have a buffer each.
)
_BUFFER_BYTES = 16 << 20


def largest_block_pages(shape: CacheShape) -> int:
    return max(shape.state_pages, *(group.width for group in shape.groups))


def buffer_pages(shape: CacheShape) -> int:
    return max(largest_block_pages(shape), _BUFFER_BYTES // shape.page_bytes)


class Changes(NamedTuple):
    """How a tier's keys have changed, whoever changed them. No key is in both lists."""

    stored: Sequence[bytes] = ()
    removed: Sequence[bytes] = ()
    cleared: bool = False  # all keys that were reported earlier are gone
    has_more: bool = False  # further changes are ready now

    @classmethod
    def of(cls, is_stored: Mapping[bytes, bool]) -> "Changes":
        stored = [key for key in is_stored if is_stored[key]]
        return cls(stored, [key for key in is_stored if not is_stored[key]])


class Tier(Protocol):
    capacity_bytes: int
    used_bytes: int

    def expect(self, keys: Sequence[bytes]) -> None:
        """A hint that these blocks will soon be read."""

    def read(self, key: bytes, target: memoryview) -> bool:
        """Fills `target` with the block. False if there is none, and OSError if it is damaged."""

    def write(self, blocks: Sequence[tuple[bytes, memoryview]]) -> None:
        """Stores the blocks, as far as they fit. The first becomes the most recently used."""

    def touch(self, keys: Sequence[bytes]) -> None:
        """Marks these as used, one after another."""

    def remove(self, keys: Sequence[bytes]) -> None: ...

    def clear(self) -> None: ...

    def changes(self) -> Changes:
        """What has changed since the last call. The first calls list what was there already."""

    def close(self) -> None: ...

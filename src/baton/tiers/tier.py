"""The interface of a tier: a bounded store of blocks by key, which evicts the least recently used.

Any call may fail with OSError, or never return. Any thread may `read`, and one calls the rest.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, Protocol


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

    def read(self, key: bytes, target: memoryview) -> bool:
        """Fills `target` with the block. False if there is none, and OSError if it is damaged."""

    def write(self, blocks: Sequence[tuple[bytes, memoryview]]) -> None:
        """Stores the blocks, as far as they fit. The first becomes the most recently used."""

    def touch(self, keys: Sequence[bytes]) -> None:
        """Marks these as used, the first most recently, so that a chain loses its tail first."""

    def remove(self, keys: Sequence[bytes]) -> None: ...

    def clear(self) -> None: ...

    def changes(self) -> Changes:
        """What has changed since the last call. The first calls list what was there already."""

"""Which workers have which blocks in one kind of tier, such as a disk.

A block has one entry however many workers can read it, so a disk that they share is indexed once.
When there are too many entries, only a sample of the pages is kept. A prefix then ends at the last
page of the sample that the tier has.
"""

from collections.abc import Iterable

from baton.protocol.tiers import TierChange

MOST_BLOCKS = 1 << 19  # about 40 MB of entries
_PART_BITS = 8  # a page's blocks differ only in these bits of the key, and are sampled together


class TierIndex:
    def __init__(self, most_blocks: int = MOST_BLOCKS) -> None:
        self.holders: dict[int, int] = {}  # by key, a bit set of workers
        self._most_blocks = most_blocks
        self._mask = 0  # a key is in the sample if it has none of these bits
        self._workers = 0  # those that may have entries

    def tracks(self, key: int) -> bool:
        return not key & self._mask

    def apply(self, bit: int, change: TierChange) -> None:
        if change.is_whole:
            self.remove(bit)
        self._drop(bit, change.removed)
        for key in change.stored:
            if not key & self._mask:
                self._workers |= bit
                self.holders[key] = self.holders.get(key, 0) | bit
                while len(self.holders) > self._most_blocks:
                    self._halve()

    def remove(self, bit: int) -> None:
        if self._workers & bit:
            self._workers ^= bit
            self.holders = {
                key: rest for key, bits in self.holders.items() if (rest := bits & ~bit)
            }
        if not self.holders:
            self._mask = 0

    def _drop(self, bit: int, keys: Iterable[int]) -> None:
        for key in keys:
            if rest := self.holders.pop(key, 0) & ~bit:
                self.holders[key] = rest

    def _halve(self) -> None:
        self._mask = mask = self._mask << 1 | 1 << _PART_BITS
        self.holders = {key: bits for key, bits in self.holders.items() if not key & mask}

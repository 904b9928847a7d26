"""A sequence's blocks for one group of page tables."""

from baton.engine.memory.pool import Block
from baton.protocol.cache_shape import PageGroup


class BlockTable:
    """It has the blocks from page `first` to page `stop`. Those before `filled` are complete."""

    __slots__ = ("blocks", "columns", "filled", "first", "group", "part")

    def __init__(self, part: int, group: PageGroup) -> None:
        self.part, self.group = part, group
        self.first = self.filled = 0
        self.blocks: list[Block] = []
        # The same pages by table, so that a step's list of pages is made of slices.
        self.columns: list[list[int]] = [[] for _ in group.tables]

    @property
    def stop(self) -> int:
        return self.first + len(self.blocks)

    def __getitem__(self, page: int) -> Block:
        assert page >= self.first
        return self.blocks[page - self.first]

    def append(self, blocks: list[Block]) -> None:
        self._replace(self.stop, blocks)

    def adopt(self, blocks: list[Block]) -> list[Block]:
        """Takes complete blocks as its next ones. Returns those that they replace."""
        replaced = self._replace(self.filled, blocks)
        self.filled += len(blocks)
        return replaced

    def drop_before(self, page: int) -> list[Block]:
        """Returns the blocks that it gives up, of which the first was at `first`."""
        if (count := page - self.first) <= 0:
            return []
        dropped = self.blocks[:count]
        del self.blocks[:count]
        for column in self.columns:
            del column[:count]
        self.first, self.filled = page, max(page, self.filled)
        return dropped

    def _replace(self, page: int, blocks: list[Block]) -> list[Block]:
        place = slice(page - self.first, page - self.first + len(blocks))
        replaced, self.blocks[place] = self.blocks[place], blocks
        for number, column in enumerate(self.columns):
            column[place] = [block.pages[number] for block in blocks]
        return replaced

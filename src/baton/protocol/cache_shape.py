"""Which pages a sequence needs, and where it can resume. Workers and routers share this arithmetic.

The page tables that have the same window form a group, whose pages come and go together. A block is
a group's pages for the same 32 tokens, or the pages of one recurrent state. The prefix cache names
a block by its page's key and its part: the group's number, or `state_part`.
"""

import bisect
from collections.abc import Callable
from typing import NamedTuple

from baton.protocol.lease import Selection
from baton.protocol.model import PAGE_TOKENS, ModelConfig
from baton.protocol.page_layout import page_layout
from baton.protocol.pages import pages_for
from baton.protocol.workers import Limits

# A window is sure of pages for this many tokens of a prompt at a time, or for its size if less.
_LOOKAHEAD = 256
_LEAST_SNAPSHOT_PAGES = 2


class PageGroup(NamedTuple):
    window: int  # in tokens; 0 for full attention
    tables: tuple[int, ...]  # their numbers in `PageLayout.tables`

    @property
    def width(self) -> int:
        """The pages in one of its blocks."""
        return len(self.tables)

    def first_read(self, position: int) -> int:
        """The first page that the token at `position` reads."""
        return max(0, position + 1 - self.window) // PAGE_TOKENS if self.window else 0

    def first_kept(self, position: int) -> int:
        """A sequence at `position` keeps enough to resume at the start of its last page."""
        return self.first_read(position - position % PAGE_TOKENS)

    def blocks(self, tokens: int, longest_chunk: int = 0) -> int:
        """The most blocks that a sequence of this length needs at once."""
        if not self.window:
            return pages_for(tokens)
        ahead = max(min(self.window, _LOOKAHEAD), longest_chunk)
        return min(pages_for(tokens), pages_for(self.window) + 1 + pages_for(ahead))


class CacheShape:
    def __init__(self, config: ModelConfig) -> None:
        layout = page_layout(config)
        windows = [table.window for table in layout.tables]
        self.groups = [  # full attention first, and then the widest window
            PageGroup(window, tuple(i for i, each in enumerate(windows) if each == window))
            for window in sorted(set(windows), key=lambda size: (size > 0, -size))
        ]
        self.width = len(windows)  # the pages that 32 more tokens take
        self.page_bytes = layout.page_bytes
        self.state_pages = layout.state_pages
        self.state_part = len(self.groups)
        self.has_full_attention = 0 in windows
        self.has_windows = any(windows)
        # Whether a sequence can resume wherever it has every earlier page.
        self.is_plain = not (self.has_windows or self.state_pages)
        # Regular snapshots take no more memory than the KV between them.
        pages = max(_LEAST_SNAPSHOT_PAGES, -(-self.state_pages // max(1, self.width)))
        self.snapshot_interval = PAGE_TOKENS << (pages - 1).bit_length()
        self._max_positions = config.max_positions

    # Sizes

    def block_pages(self, part: int) -> int:
        return self.state_pages if part == self.state_part else self.groups[part].width

    def pool_pages(self, tokens: int) -> int:
        """The size of a pool that keeps every layer's KV for `tokens` tokens, as --kv-tokens asks.

        It has room for one sequence's state too. A step may need the old state and the new.
        """
        return pages_for(tokens) * self.width + 2 * self.state_pages

    def pool_tokens(self, pages: int) -> int:
        """The inverse of `pool_pages`."""
        return max(0, pages - 2 * self.state_pages) // max(1, self.width) * PAGE_TOKENS

    def most_pages(self, tokens: int, longest_chunk: int = 0) -> int:
        """The most that one sequence needs at once. `longest_chunk` is one that cannot be cut."""
        kv = sum(group.width * group.blocks(tokens, longest_chunk) for group in self.groups)
        return kv + 2 * self.state_pages

    def capacity(self, pages: int, longest_chunk: int = 0) -> int:
        """The longest sequence that fits a pool. Windows make it longer than `pool_tokens`."""
        if not self.width:  # the model keeps no KV
            return self._max_positions
        longest = pages if self.has_full_attention else max(pages, pages_for(self._max_positions))
        lengths = range(PAGE_TOKENS, (longest + 1) * PAGE_TOKENS, PAGE_TOKENS)
        fitting = bisect.bisect(lengths, pages, key=lambda n: self.most_pages(n, longest_chunk))
        return fitting * PAGE_TOKENS

    def worker_capacity(self, limits: Limits) -> int:
        """The longest sequence that a worker takes. With no KV, only its own limit counts."""
        capacity = self.capacity(limits.pages)
        return capacity if self.width else min(capacity, limits.max_length or capacity)

    def usual_pages(self, sequences: int, tokens: int) -> float:
        """About what decoding sequences hold, if their lengths are alike and add up to `tokens`."""
        pages: float = sequences * self.state_pages
        for window, tables in self.groups:
            kept = min(tokens, sequences * (window + PAGE_TOKENS)) if window else tokens
            pages += len(tables) * kept / PAGE_TOKENS
        return pages

    # Resuming

    def resume_page(self, has: Callable[[int, int], bool], stop: int, first: int = 0) -> int:
        """The last page, up to `stop`, at whose start a sequence can resume.

        `has(part, page)` says whether a block is cached, where a page's snapshot is the state at
        its end. The sequence has what it needs of the pages before `first`. Full attention's blocks
        must all be there up to `stop`.
        """
        page = stop
        while page > first and (gap := self._gap(has, page, first)) is not None:
            page = gap
        return page

    def _gap(self, has: Callable[[int, int], bool], page: int, first: int) -> int | None:
        """A page before `page` that lacks a block which is needed to resume there."""
        if self.state_pages and not has(self.state_part, page - 1):
            return page - 1
        for part, group in enumerate(self.groups):
            if group.window:
                needed = range(max(first, group.first_read(page * PAGE_TOKENS)), page)
                for number in reversed(needed):
                    if not has(part, number):
                        return number
        return None

    def pull_order(self, selection: Selection) -> list[tuple[int, int]]:
        """The part and page of each block of a pull, in the order in which a prompt fills them."""
        firsts, stop = selection.firsts[: len(self.groups)], pages_for(selection.tokens)
        numbers = range(min(firsts, default=stop), stop)
        order = [(part, n) for n in numbers for part, first in enumerate(firsts) if n >= first]
        return order + [(self.state_part, stop - 1)] * selection.state

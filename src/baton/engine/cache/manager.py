"""Gives sequences their KV pages, and says where each can resume.

Only this class changes a sequence's `pages`, or moves its `computed` count. The scheduler decides
who gets memory, and never which pages.

A model's cache groups (`ModelConfig.cache`) all share one page for now, so one pool serves them
all, and every group can resume at the end of any full page.
"""

from collections import Counter
from collections.abc import Collection, Iterable

from baton.engine.cache.leases import Leases
from baton.engine.cache.pages import PagePool
from baton.engine.cache.pulls import Fetch, Pulls
from baton.engine.state import SequenceState
from baton.protocol.model import PAGE_TOKENS
from baton.protocol.pages import pages_for, whole_pages


class KVCacheManager:
    def __init__(self, pages: int) -> None:
        self.pool = PagePool(pages)
        self.leases = Leases(self.pool)
        self.pulls = Pulls(self.pool)

    def match(self, seq: SequenceState) -> int:
        """The furthest position that the sequence could resume from, using the prefix cache."""
        return PAGE_TOKENS * len(self._cached_pages(seq))

    def spare_after(self, seq: SequenceState, victims: Collection[SequenceState] = ()) -> int:
        """The pages that would be left after allocating for `seq`, if `victims` were released."""
        hits = self._cached_pages(seq)
        needed = pages_for(len(seq.tokens)) - len(hits) + self.pool.unpinned(hits)
        freed = self.pool.freed_by(Counter(page for each in victims for page in each.pages))
        return self.pool.available + len(freed.difference(hits)) - needed

    def allocate(self, seq: SequenceState) -> None:
        """Gives a sequence that has no pages enough for its tokens, cached ones first."""
        self.skip_cached(seq)
        self.grow(seq)

    def grow(self, seq: SequenceState) -> bool:
        """Adds the pages that its tokens lack. False, and no change, if there are too few."""
        missing = pages_for(seq.length) - len(seq.pages)
        if can_grow := missing <= self.pool.available:
            seq.pages += self.pool.allocate(missing)
        return can_grow

    def skip_cached(self, seq: SequenceState) -> bool:
        """Moves the sequence past any of its next pages that the prefix cache has by now.

        False if there are some, but it cannot give up its own until its step in flight is recorded.
        """
        first = seq.scheduled // PAGE_TOKENS
        if hits := self._cached_pages(seq, first):
            if seq.in_flight:
                return False
            end = first + len(hits)
            self.pool.hold(hits)
            self.pool.release(seq.pages[first:end])
            seq.pages[first:end] = hits
            seq.computed = end * PAGE_TOKENS
        return True

    def fork(self, seq: SequenceState, parent: SequenceState) -> int | None:
        """Resumes a prompt's later choice at its last token. Returns the page to copy, if it can.

        The prefix cache has only full pages, so the last, partial one comes from the first choice.
        """
        shared = len(seq.tokens) - 1
        if parent.computed < shared or seq.reusable != shared:
            return None
        if not seq.computed == whole_pages(shared) < shared:
            return None
        if seq.media and seq.media[-1].end > shared:  # the last token would wait for an encoder
            return None
        seq.computed = shared
        return parent.pages[shared // PAGE_TOKENS]

    def skip_media_tail(self, seq: SequenceState) -> int | None:
        """Resumes past the end of an image, if a cached partial page covers that.

        The image then need not be encoded again. Returns the page to copy.
        """
        number, offset = divmod(seq.computed, PAGE_TOKENS)
        if offset or seq.needs_prompt_outputs or not (tail := seq.tail(number, seq.reusable)):
            return None
        end, page = tail[0], self.pool.find_tail(tail[1])
        # The copy is made in a step, so there must be a token that can be computed at once.
        is_stuck = end + seq.mask_is_late == len(seq.tokens)
        if page is None or is_stuck or any(span.start == end for span in seq.media):
            return None
        self.pool.hold([page])
        seq.copy_sources.append(page)
        if seq.cached == seq.computed:
            seq.cached = end
        seq.computed = end
        return page

    def start_pull(self, seq: SequenceState) -> Fetch | None:
        """A fetch of what the sequence lacks and its source has, if there is any."""
        tokens = min(seq.pull_to, seq.reusable)
        if seq.source is None or seq.pull_failed or seq.computed >= tokens:
            return None
        # A partial page is overwritten whole, so it no longer counts.
        seq.fetched -= seq.computed % PAGE_TOKENS
        seq.computed = whole_pages(seq.computed)
        first = seq.computed // PAGE_TOKENS
        fetch = Fetch(seq, seq.source, first, seq.pages[first : pages_for(tokens)], tokens)
        self.pulls.start(fetch)
        return fetch

    def commit(self, seq: SequenceState, computed: int) -> None:
        """The sequence's KV is now valid up to `computed`. Its full pages join the prefix cache."""
        for page in range(seq.computed // PAGE_TOKENS, computed // PAGE_TOKENS):
            if self.pool.publish(seq.pages[page], seq.key(page)):
                self.pool.events.append(seq.stored(page))
            self._publish_tail(seq, page, computed)
        seq.computed = computed
        if seq.copy_sources:
            self.pool.release([seq.copy_sources.pop()])

    def release(self, seq: SequenceState) -> Fetch | None:
        """Takes the sequence's pages back. Returns its pull, if any, which must be stopped."""
        pull = self.pulls.abandon(seq)
        if not pull and seq.computed % PAGE_TOKENS:
            self._publish_tail(seq, seq.computed // PAGE_TOKENS, seq.computed)
        self.pool.release(seq.pages)
        seq.pages, seq.computed = [], 0
        return pull

    def audit(self, seqs: Iterable[SequenceState]) -> None:
        """Checks that these sequences, the leases and the pulls account for every pinned page."""
        held = [page for seq in seqs for page in seq.pages + seq.copy_sources]
        self.pool.audit(held + self.leases.held_pages() + self.pulls.held_pages())

    def _cached_pages(self, seq: SequenceState, first: int = 0) -> list[int]:
        return self.pool.find(map(seq.key, range(first, seq.reusable // PAGE_TOKENS)))

    def _publish_tail(self, seq: SequenceState, page: int, computed: int) -> None:
        if seq.media and (tail := seq.tail(page, computed)):
            self.pool.publish_tail(seq.pages[page], tail[1])

"""What a worker knows about one leg."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from enum import Enum, auto

from baton.backends.batch import Chunk, LogprobsRequest, PoolRequest, SampleRequest
from baton.protocol.cache_events import Stored
from baton.protocol.media import Span, page_marks
from baton.protocol.messages import Source
from baton.protocol.model import PAGE_TOKENS
from baton.protocol.pages import page_keys, pages_for, short_key, tail_key
from baton.protocol.sequence import Finish, LegId, Logprobs, Sampling, Scope, TokenCounts

RequestKey = str | LegId


class SequenceStatus(Enum):
    WAITING = auto()  # holds no pages
    RESERVED = auto()  # holds pages, and is waiting for a pull or for the word to run
    RUNNING = auto()
    ENDED = auto()


_MOVES = {
    SequenceStatus.WAITING: {SequenceStatus.RESERVED, SequenceStatus.ENDED},
    SequenceStatus.RESERVED: {SequenceStatus.RUNNING, SequenceStatus.WAITING, SequenceStatus.ENDED},
    SequenceStatus.RUNNING: {SequenceStatus.WAITING, SequenceStatus.ENDED},
    SequenceStatus.ENDED: set(),
}


class Mode(Enum):
    """What the frontend last asked for."""

    RESERVE = auto()
    RUN = auto()
    HAND_OFF = auto()  # run for one token, under a lease


@dataclass(eq=False, slots=True)
class SequenceState:
    leg: LegId
    tokens: list[int]
    prompt_length: int
    sampling: Sampling
    mode: Mode
    keys: list[bytes]  # the root, and then each page's key as far as they have been needed
    scope: Scope = field(default_factory=Scope)
    request: str = ""
    user: str = ""
    media: tuple[Span, ...] = ()
    marks: Mapping[int, bytes] | None = None  # of its pages
    awaits_media: bool = False  # when it came, its cached pages did not cover its media
    copied: list[int] = field(default_factory=list)  # a page that it holds for one step's copy
    priority: float = 0  # prompts are served in this order
    stepped: int = 0  # when it last decoded in a step that had no room for every stream
    passed: "SequenceState | None" = None  # the larger one that it was admitted ahead of
    status: SequenceStatus = SequenceStatus.WAITING
    pages: list[int] = field(default_factory=list)
    computed: int = 0  # tokens whose KV is in `pages`
    announced: bool = False
    offered: bool = False
    crowded: bool = False  # its frontend has been asked to move it
    isolated: bool = False
    source: Source | None = None
    pull_to: int = 0  # how many tokens the source can supply
    pull_failed: bool = False
    hits: int | None = None  # at first admission
    fetched: int = 0
    computed_prompt: int = 0
    pull_seconds: float = 0.0
    reported: TokenCounts | None = None
    fork_of: "SequenceState | None" = None
    # What has been gathered from the prompt's first `gathered` rows, for the first token to carry.
    gathered: int = 0
    prompt_logprobs: list[Logprobs] = field(default_factory=list)
    pooled: bytes = b""
    mask: bytes | None = None  # what its grammar allows next
    mask_is_late: bool = False  # a step has had to go on without it

    def move(self, status: SequenceStatus) -> None:
        if status not in _MOVES[self.status]:
            raise ValueError(f"{self.leg} cannot go from {self.status.name} to {status.name}")
        self.status = status

    @property
    def request_key(self) -> RequestKey:
        return self.request or self.leg

    @property
    def needs_prompt_outputs(self) -> bool:
        return len(self.tokens) == self.prompt_length and self.sampling.needs_prompt_outputs

    @property
    def decodes(self) -> bool:
        return self.prompt_length <= self.computed == len(self.tokens) - 1

    @property
    def reusable(self) -> int:
        """How many tokens may come from a cache or a peer: none whose output is owed."""
        if self.mode is Mode.RESERVE:
            return len(self.tokens)
        return self.gathered if self.needs_prompt_outputs else len(self.tokens) - 1

    def chunk(
        self, end: int, copy_from: int | None, embeddings: Mapping[bytes, memoryview] | None
    ) -> Chunk:
        """The tokens from `computed` to `end`, and what is asked of them."""
        s, tokens, start = self.sampling, self.tokens, self.computed
        sample = logprobs = pool = None
        owed = max(start, self.reusable)
        if s.reduction:
            pool = PoolRequest(s.reduction, end - owed, self.pooled) if end > owed else None
        else:
            if end == len(tokens):
                sample = SampleRequest(s, end, self.prompt_length, tokens)
            if s.prompt_logprobs is not None and (targets := tokens[owed + 1 : end + 1]):
                logprobs = LogprobsRequest(targets, s.prompt_logprobs, s.vocab)
        pages = self.pages[: pages_for(end)]
        return Chunk(
            tokens[start:end],
            start,
            pages,
            sample,
            logprobs,
            pool,
            copy_from,
            self.media,
            embeddings,
        )

    def begins(self, other: "SequenceState") -> bool:
        """Whether its KV begins with all of the other's."""
        is_alike = self.keys[0] == other.keys[0] and self.media == other.media
        return is_alike and self.tokens[: len(other.tokens)] == other.tokens

    def key(self, page: int) -> bytes:
        if len(self.keys) <= page + 1:
            first = len(self.keys) - 1
            rest = self.tokens[first * PAGE_TOKENS :]
            self.keys += page_keys(self.keys[-1], rest, self.marks, first)
        return self.keys[page + 1]

    def tail(self, page: int, limit: int) -> tuple[int, bytes] | None:
        """Where the last item to end inside the page and by `limit` does, and that tail's key."""
        start = page * PAGE_TOKENS
        limit = min(limit, start + PAGE_TOKENS - 1)
        spans = [span for span in self.media if start < span.end <= limit]
        while spans and spans[-1].first + spans[-1].stretch.rows < spans[-1].total:
            spans.pop()
        if not spans:
            return None
        end = spans[-1].end
        return end, tail_key(self.key(page - 1), self.tokens[start:end], page_marks(spans)[page])

    def reusable_keys(self, first: int = 0) -> Iterator[bytes]:
        return map(self.key, range(first, self.reusable // PAGE_TOKENS))

    def stored(self, page: int) -> Stored:
        start, end = page * PAGE_TOKENS, (page + 1) * PAGE_TOKENS
        key, tokens = short_key(self.key(page)), tuple(self.tokens[start:end])
        media = tuple(span.key for span in self.media if span.start < end and start < span.end)
        if page == 0:
            return Stored(key, None, tokens, self.scope, media)
        return Stored(key, short_key(self.key(page - 1)), tokens, media=media)

    def finish(self) -> Finish | None:
        """Why the latest token ends the sequence, if it does."""
        if self.tokens[-1] in self.sampling.stop_ids:
            return "stop"
        if len(self.tokens) - self.prompt_length >= self.sampling.max_tokens:
            return "length"
        return None

    def new_counts(self) -> TokenCounts | None:
        counts = TokenCounts(self.hits or 0, self.fetched, self.computed_prompt, self.pull_seconds)
        if counts == self.reported:
            return None
        self.reported = counts
        return counts

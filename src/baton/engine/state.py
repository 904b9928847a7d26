"""A worker's state for one leg of a sequence."""

from collections import Counter
from collections.abc import Mapping
from collections.abc import Sequence as Tokens
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Self

from baton.backends.batch import Chunk, LogprobsRequest, PoolRequest, SampleRequest
from baton.engine.memory.pool import Block
from baton.engine.memory.recurrent import RecurrentState
from baton.engine.memory.tables import BlockTable
from baton.engine.speculation.drafts import Drafts, DraftSource
from baton.engine.speculation.matching import TextMatch
from baton.protocol.cache_events import Stored
from baton.protocol.media import Span, page_marks
from baton.protocol.messages import Command, Source
from baton.protocol.model import PAGE_TOKENS
from baton.protocol.pages import page_keys, short_key, tail_key
from baton.protocol.sequence import Finish, LegId, Logprobs, Sampling, Scope, Sequence, TokenCounts
from baton.protocol.tiers import TierName

RequestKey = str | LegId


class SequenceStatus(Enum):
    WAITING = auto()  # holds no pages
    RESERVED = auto()  # holds pages, and waits for a pull to end or for a `Run` command
    RUNNING = auto()
    STOPPED = auto()  # has sent its last token, and holds pages for a step that is still in flight
    ENDED = auto()


_MOVES = {
    SequenceStatus.WAITING: {SequenceStatus.RESERVED, SequenceStatus.ENDED},
    SequenceStatus.RESERVED: {SequenceStatus.RUNNING, SequenceStatus.WAITING, SequenceStatus.ENDED},
    SequenceStatus.RUNNING: {SequenceStatus.WAITING, SequenceStatus.STOPPED, SequenceStatus.ENDED},
    SequenceStatus.STOPPED: {SequenceStatus.ENDED},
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
    keys: list[bytes]  # the root key, and then each page's key as far as they have been needed
    scope: Scope
    request: str
    user: str
    media: tuple[Span, ...]
    marks: Mapping[int, bytes]  # what the media add to each page's key
    longest_span: int  # of media whose rows see each other, and so need one chunk; otherwise 0
    drafts: Drafts
    second_segment: int  # these two are as in `Sequence`
    unpooled: int

    # Scheduling
    status: SequenceStatus = SequenceStatus.WAITING
    priority: float = 0  # among one user's prompts, the lowest goes first
    last_turn: int = 0  # when it last decoded in a step that had no room for every stream
    passed: frozenset["SequenceState"] = frozenset()  # longer ones that it was admitted ahead of
    awaits_media: bool = False  # when it arrived, the prefix cache did not cover its media
    isolated: bool = False  # it may be what crashes workers, so it shares no step until a token
    announced: bool = False  # `Computing` has been sent
    adapter_slot: int = -1  # once its adapter is loaded, if it has one
    asked_to_move: bool = False  # `LowOnPages` has been sent

    # Steps that have been planned and not yet recorded
    in_flight: int = 0  # how many tokens they compute, after `computed`
    placeholder: int = 0  # if negative, it stands for the next token, which is being sampled
    deferred: list[Command] = field(default_factory=list)  # they wait until none is in flight

    # KV, which only the cache manager changes
    tables: list[BlockTable] = field(default_factory=list)  # one for each group, once admitted
    state: RecurrentState | None = None
    computed: int = 0  # tokens whose KV it has
    awaited: int = 0  # if not 0, its windows and state are yet to be pulled, for this position
    room: int = 0  # the position up to which it has pages to compute
    checkpoints: set[int] = field(default_factory=set)  # see `PrefixCache.checkpoints`
    passing_snapshot: Block | None = None  # one that its next snapshot makes needless
    fork_of: "SequenceState | None" = None  # its prompt's first choice, until its first step
    copy_sources: list[Block] = field(default_factory=list)  # pinned for one step's copy

    # Hand-offs
    offered: bool = False  # its lease has been opened
    source: Source | None = None
    pull_to: int = 0  # how many tokens the source can supply
    source_goes_on: bool = False  # see `Pull.goes_on`
    pull_failed: bool = False

    # Tiers
    failed_tiers: frozenset[TierName] = frozenset()  # it does not read from these again
    # With either of these, the KV that it holds is not saved.
    is_mixed: bool = False  # some may be another arithmetic class's, or be computed from such KV
    predates_reset: bool = False

    # Where its KV came from, in tokens, and what the frontend was last told of that
    cached: int | None = None  # None until it is first admitted
    fetched: int = 0
    computed_prompt: int = 0
    pull_seconds: float = 0.0
    drafted: Counter[DraftSource] = field(default_factory=Counter)
    accepted: Counter[DraftSource] = field(default_factory=Counter)
    reported: TokenCounts | None = None

    # The outputs of the prompt's first `output_rows` rows, which are sent with the first token
    output_rows: int = 0
    prompt_logprobs: list[Logprobs] = field(default_factory=list)
    pooled: bytearray = field(default_factory=bytearray)

    mask: bytes | None = None  # the tokens that its grammar allows next
    mask_is_late: bool = False  # a step has had to go on without the mask
    draft_masks: list[bytes] = field(default_factory=list)  # after each draft of its step in flight
    gets_draft_masks: bool = True  # if not, its drafts could not be accepted

    @classmethod
    def of(cls, leg: LegId, s: Sequence, root_key: bytes, longest_span: int = 0) -> Self:
        start = leg, list(s.prompt), len(s.prompt), s.sampling, Mode.RESERVE, [root_key]
        media = s.media, page_marks(s.media), longest_span
        predicting = [TextMatch(s.prediction, len(s.prompt))] if s.prediction else []
        drafts, pooling = Drafts([*predicting, TextMatch()]), (s.second_segment, s.unpooled)
        return cls(*start, s.scope, s.request, s.user, *media, drafts, *pooling)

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
    def pooled_rows(self) -> int:
        return self.prompt_length - self.unpooled

    @property
    def is_taker(self) -> bool:
        return self.mode is Mode.RESERVE or self.source is not None

    @property
    def may_discard_steps(self) -> bool:
        """Whether a step's last row may have to be computed again, as when a mask is late."""
        return self.sampling.grammar is not None

    @property
    def pages(self) -> int:
        return sum(len(block.pages) for block in self.blocks())

    def blocks(self) -> list[Block]:
        kv = [block for table in self.tables for block in table.blocks]
        return kv + self.state.blocks() if self.state else kv

    @property
    def length(self) -> int:
        """Its tokens, with the one that is being sampled if a step may be planned on that."""
        return len(self.tokens) + (self.placeholder < 0)

    @property
    def scheduled(self) -> int:
        """Where its next chunk starts."""
        return self.computed + self.in_flight

    @property
    def decodes(self) -> bool:
        is_last = self.computed + self.in_flight == len(self.tokens) - 1
        return self.placeholder < 0 or (is_last and len(self.tokens) > self.prompt_length)

    @property
    def may_continue(self) -> bool:
        """Whether it goes on here after its next token, unless that is a stop token."""
        has_room = len(self.tokens) + 1 - self.prompt_length < self.sampling.max_tokens
        return has_room and self.mode is Mode.RUN and self.status is SequenceStatus.RUNNING

    @property
    def reusable(self) -> int:
        """How many tokens may come from a cache or a peer. One whose output is needed may not."""
        if self.mode is Mode.RESERVE:
            return len(self.tokens)
        return self.output_rows if self.needs_prompt_outputs else len(self.tokens) - 1

    def span_around(self, position: int) -> Span | None:
        """The span that a chunk would cut by ending at `position`, if none may be cut."""
        spans = self.media if self.longest_span else ()
        return next((span for span in spans if span.start < position < span.end), None)

    def chunk(
        self,
        end: int,
        pages: list[int],
        embeddings: Mapping[bytes, memoryview] | None,
        drafts: Tokens[int] = (),
    ) -> Chunk:
        """The tokens from `scheduled` to `end` and then `drafts`, with the outputs that are needed.

        It shares `tokens` and `pooled`, which the step before it may yet add to.
        """
        s, tokens, start = self.sampling, self.tokens, self.scheduled
        sample = logprobs = pool = None
        if s.reduction:
            owed = max(start, self.reusable)
            pool = PoolRequest(s.reduction, end - owed, self.pooled) if end > owed else None
        else:
            if end >= len(tokens):
                sample = SampleRequest(s, end, self.prompt_length, tokens, drafts)
            if s.prompt_logprobs is not None:
                targets = tokens[max(start, self.reusable) + 1 : end + 1]
                logprobs = LogprobsRequest(targets, s.prompt_logprobs, s.vocab) if targets else None
        return Chunk(
            [*tokens[start:end], *drafts] or [self.placeholder],
            start,
            pages,
            sample,
            logprobs,
            pool,
            self._copies() if self.copy_sources and not self.in_flight else (),
            self.media,
            embeddings,
            adapter=self.adapter_slot,
        )

    def _copies(self) -> list[tuple[int, int]]:
        page = self.computed // PAGE_TOKENS
        pairs = zip(self.copy_sources, self.tables, strict=True)
        return [
            copy
            for source, own in pairs
            for copy in zip(source.pages, own[page].pages, strict=True)
        ]

    def starts_with(self, other: "SequenceState") -> bool:
        """Whether this sequence's KV starts with all of the other's."""
        is_alike = self.keys[0] == other.keys[0] and self.media == other.media
        return is_alike and self.tokens[: len(other.tokens)] == other.tokens

    def key(self, page: int) -> bytes:
        if len(self.keys) <= page + 1:
            first = len(self.keys) - 1
            rest = self.tokens[first * PAGE_TOKENS :]
            self.keys += page_keys(self.keys[-1], rest, self.marks, first)
        return self.keys[page + 1]

    def tail(self, page: int, limit: int) -> tuple[int, bytes] | None:
        """If a media item ends inside the page and by `limit`: where, and the key up to there."""
        start = page * PAGE_TOKENS
        limit = min(limit, start + PAGE_TOKENS - 1)
        spans = [span for span in self.media if start < span.end <= limit]
        while spans and spans[-1].first + spans[-1].stretch.rows < spans[-1].total:
            spans.pop()
        if not spans:
            return None
        end = spans[-1].end
        return end, tail_key(self.key(page - 1), self.tokens[start:end], page_marks(spans)[page])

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
        """None if the frontend already has them."""
        kv = self.cached or 0, self.fetched, self.computed_prompt, self.pull_seconds
        counts = TokenCounts(*kv)
        if self.drafted:
            predicted = self.drafted["prediction"], self.accepted["prediction"]
            counts = TokenCounts(*kv, 0, self.drafted.total(), self.accepted.total(), *predicted)
        if counts == self.reported:
            return None
        self.reported = counts
        return counts

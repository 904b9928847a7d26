"""What a worker knows about one leg."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from enum import Enum, auto

from baton.protocol.messages import Source
from baton.protocol.model import PAGE_TOKENS
from baton.protocol.pages import page_key
from baton.protocol.sequence import Finish, LegId, Sampling, Tally


class State(Enum):
    WAITING = auto()  # holds no pages
    RESERVED = auto()  # holds pages, and is waiting for a pull or for the word to run
    RUNNING = auto()
    ENDED = auto()


_MOVES = {
    State.WAITING: {State.RESERVED, State.ENDED},
    State.RESERVED: {State.RUNNING, State.WAITING, State.ENDED},
    State.RUNNING: {State.WAITING, State.ENDED},
    State.ENDED: set(),
}


class Order(Enum):
    """What the frontend last asked for."""

    RESERVE = auto()
    RUN = auto()
    HAND_OFF = auto()  # run for one token, under a lease


@dataclass(eq=False, slots=True)
class Slot:
    leg: LegId
    tokens: list[int]
    prompt_length: int
    sampling: Sampling
    order: Order
    keys: list[bytes]  # the root, and then each page's key as far as they have been needed
    state: State = State.WAITING
    pages: list[int] = field(default_factory=list)
    computed: int = 0  # tokens whose KV is in `pages`
    announced: bool = False
    offered: bool = False
    source: Source | None = None
    pull_to: int = 0  # how many tokens the source can supply
    pull_failed: bool = False
    hits: int | None = None  # at first admission
    fetched: int = 0
    computed_prompt: int = 0
    reported: Tally | None = None

    def move(self, state: State) -> None:
        if state not in _MOVES[self.state]:
            raise ValueError(f"{self.leg} cannot go from {self.state.name} to {state.name}")
        self.state = state

    @property
    def reusable(self) -> int:
        """How many tokens may come from a cache or a peer: not the one whose output is owed."""
        return len(self.tokens) - (self.order is not Order.RESERVE)

    def key(self, page: int) -> bytes:
        while len(self.keys) <= page + 1:
            start = (len(self.keys) - 1) * PAGE_TOKENS
            self.keys.append(page_key(self.keys[-1], self.tokens[start : start + PAGE_TOKENS]))
        return self.keys[page + 1]

    def reusable_keys(self) -> Iterator[bytes]:
        return map(self.key, range(self.reusable // PAGE_TOKENS))

    def finish(self) -> Finish | None:
        """Why the latest token ends the sequence, if it does."""
        if self.tokens[-1] in self.sampling.stop_ids:
            return "stop"
        if len(self.tokens) - self.prompt_length >= self.sampling.max_tokens:
            return "length"
        return None

    def new_tally(self) -> Tally | None:
        tally = Tally(self.hits or 0, self.fetched, self.computed_prompt)
        if tally == self.reported:
            return None
        self.reported = tally
        return tally

"""A worker as the router sees it. Its load is counted as legs are routed, so a burst spreads."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from baton.protocol.messages import Source
from baton.protocol.model import PAGE_TOKENS
from baton.protocol.sequence import LegId, Sequence, TokenCounts
from baton.protocol.workers import Ability, Load, WorkerInfo

Stage = Literal["encode", "prefill", "decode", "both"]
# Why a leg is where it is, in a word. Metrics count by these.
Cause = Literal[
    "policy",
    "one_token",
    "no_pool",
    "short",
    "quicker",
    "no_stall",
    "choice",
    "resumed",
    "drain",
    "role",
    "memory",
    "balance",
    "media",
]

# How long an answer is taken to be, since `max_tokens` says little.
USUAL_ANSWER = 128
# How much work that is over weighs against work that is queued. It evens out workers that are idle.
_FAIRNESS = 0.02
_HALF_LIFE_SECONDS = 300.0


class Reason(NamedTuple):
    cause: Cause
    text: str
    ttft: float | None = None  # as predicted


@dataclass(eq=False)
class Leg:
    id: LegId
    worker: "WorkerState"
    stage: Stage
    reason: Reason
    opened: float
    length: int  # of the sequence, when it opened; or the rows of the item that it encodes
    started: float | None = None
    computing: float | None = None  # since when; only then can it be what ended its worker
    first_token: float | None = None
    closed: float | None = None
    borrows: bool = False  # what it fetches is a peer's cached prefix, and not a hand-off
    crowded: bool = False  # its worker has asked for it to be moved
    tokens: int = 0
    handover: bytes = b""
    counts: TokenCounts = field(default_factory=TokenCounts)

    @property
    def cached_tokens(self) -> int:
        return self.counts.cached + self.counts.fetched * self.borrows

    def source(self) -> Source:
        return Source(self.worker.info.endpoint, self.id, self.handover)


class WorkerState:
    def __init__(self, info: WorkerInfo, bit: int) -> None:
        self.info = info
        self.bit = bit
        self.fingerprint = info.fingerprint.digest()
        self.role = info.role
        self.draining = False
        self.is_drained = False  # nothing needs it any more
        self.is_restarting = False  # it is draining, and a successor will take its place
        self.guests = 0  # if this frontend keeps it, how many others it serves
        self.others_streams = self.others_tokens = 0  # their load, as last reported
        self.threads = 1
        self.neighbourhood: str | None = None
        self.commands = self.reports = 0  # sent and received so far
        self.leases: set[Leg] = set()  # whose pages another worker may still pull
        self.capacity = info.limits.pages * PAGE_TOKENS
        self.costs = info.costs
        self.load = Load()  # as last reported
        self.neighbours: list[WorkerState] = []  # whose cores it borrows while they are idle
        self.legs: set[Leg] = set()
        self.streams: set[Leg] = set()  # those that decode here, or will
        self.keys = 0  # their tokens, those generated here included
        self.prompts: dict[Leg, float] = {}  # the seconds of prefill that each still needs
        self.backlog = 0.0  # their sum
        self.embeddings: set[int] = set()  # the short keys of the items that it has cached
        self.row_seconds = 0.0  # to encode one, once that has been seen
        self.encoding: dict[Leg, bytes] = {}  # and the keys of those that it has yet to encode
        self.recent = 0.0  # seconds of prefill that it has been given, fading
        self.rank = 0.0  # what one more request would pay for all of the above, in seconds

    def can(self, ability: Ability) -> bool:
        return ability in self.info.abilities

    def hands_off(self, sequence: Sequence) -> bool:
        """Whether a taker would be spared its work on this prompt."""
        if self.can("stream_pages"):
            return True
        # Prompt logprobs come with the first token, which is then the taker's.
        return self.can("hand_over") and not sequence.needs_prompt_outputs

    def fits(self, tokens: int) -> bool:
        return tokens <= self.capacity

    @property
    def rows_to_encode(self) -> int:
        return sum({key: leg.length for leg, key in self.encoding.items()}.values())

    @property
    def decode_seconds(self) -> float:
        """Of one step."""
        running = min(len(self.streams) + self.others_streams, self.info.limits.max_num_seqs)
        return self.costs.decode(running, min(self.keys, self.capacity))

    def wait_for_room(self, tokens: int) -> float:
        crowd = (
            (self.keys + tokens) / (self.capacity or 1),
            (len(self.streams) + 1) / self.info.limits.max_num_seqs,
        )
        return max(0, max(crowd) - 1) * USUAL_ANSWER * self.decode_seconds

    def open(self, leg: Leg) -> None:
        self.legs.add(leg)
        if leg.stage in ("decode", "both") and leg not in self.streams:
            self.streams.add(leg)
            self.keys += leg.length + leg.tokens
        self.refresh()

    def expect(self, leg: Leg, computed: int) -> None:
        """Notes how much of its prompt the leg is past."""
        seconds = self.costs.prefill(min(computed, leg.length), leg.length)
        if leg not in self.prompts:
            self.recent += seconds
        self.backlog += seconds - self.prompts.get(leg, 0)
        self.prompts[leg] = seconds
        self.refresh()

    def generated(self, leg: Leg) -> None:
        """Counts one more token. `rank` follows with the worker's next status."""
        leg.tokens += 1
        self.keys += leg in self.streams

    def prefilled(self, leg: Leg) -> None:
        seconds = self.prompts.pop(leg, 0)
        self.backlog = self.backlog - seconds if self.prompts else 0.0
        self.refresh()

    def close(self, leg: Leg) -> None:
        self.legs.remove(leg)
        self.encoding.pop(leg, None)
        if leg in self.streams:
            self.streams.remove(leg)
            self.keys -= leg.length + leg.tokens
        self.prefilled(leg)

    def fade(self, seconds: float) -> None:
        self.recent *= 0.5 ** (seconds / _HALF_LIFE_SECONDS)
        self.refresh()

    def refresh(self) -> None:
        # Each token waits for the others' streams, and makes them wait as long.
        crowding = 2 * USUAL_ANSWER * (self.decode_seconds - self.costs.step)
        backlog = self.backlog + self.others_tokens * self.costs.token
        self.rank = backlog + crowding + self.wait_for_room(0) + _FAIRNESS * self.recent

"""The control messages between a frontend and a worker.

A hand-off, in order:

    frontend -> taker    Reserve         taker -> frontend    Reserved, or Refused
    frontend -> holder   Offer           holder -> frontend   Offered
    frontend -> taker    Pull            taker -> frontend    CaughtUp
    frontend -> holder   Release         holder -> frontend   Released
    frontend -> taker    Run             taker -> frontend    Token ...
    frontend -> holder   Cancel, which ends the lease

For a prefill, `Run(hand_off=True)` stands for both Offer and Release. A holder that can only
"hand_over" answers it with Released alone. A message about a leg that has ended is ignored, by
either side.

A prefix that a peer has cached is fetched the same way: Lend, Offered, and a Run that names the
lease as its source. So are the embeddings of an item of media:

    holder -> frontend   Needs
    frontend -> encoder  Encode          encoder -> frontend  Offered, Computing, Encoded
    frontend -> holder   Supply          holder -> frontend   Supplied
    frontend -> encoder  Cancel
"""

from typing import Literal

from msgspec import Struct

from baton.protocol.cache_events import CacheEvent
from baton.protocol.costs import Costs
from baton.protocol.joining import FrontendAddress
from baton.protocol.media import Span
from baton.protocol.sequence import Finish, LegId, Logprobs, Reply, Scope, Sequence, TokenCounts
from baton.protocol.workers import Endpoint, Load, Placement, Role, WorkerInfo

HEARTBEAT_SECONDS = 1.0  # at the longest
AdminAction = Literal[
    "reset_prefix_cache",
    "reset_mm_cache",
    "start_profile",
    "stop_profile",
    "load_lora_adapter",
    "unload_lora_adapter",
]


class _Message(Struct, frozen=True, tag=True, array_like=True):
    pass


class Source(Struct, frozen=True):
    endpoint: Endpoint
    lease: LegId
    handover: bytes = b""  # as the holder gave it. It may be used only once.


class Reserve(_Message, frozen=True):
    """Set pages aside for this sequence, and compute nothing yet."""

    leg: LegId
    sequence: Sequence
    files: dict[bytes, bytes] = {}  # its items' payloads by key, for a worker that reads "files"


class Run(_Message, frozen=True):
    """Continue this sequence, in the leg's reservation if it has one."""

    leg: LegId
    sequence: Sequence
    source: Source | None = None
    hand_off: bool = False  # offer the pages as they fill, and release after one token
    fork_of: LegId | None = None  # another choice with this prompt, whose last page it may copy
    isolated: bool = (
        False  # it may be what kills workers, so no other shares its steps until a token
    )
    files: dict[bytes, bytes] = {}  # as in Reserve, unless they came with that


class Offer(_Message, frozen=True):
    """Open a lease on the leg's pages."""

    leg: LegId


class Lend(_Message, frozen=True):
    """Open a lease on what the prefix cache has of these tokens."""

    leg: LegId
    tokens: tuple[int, ...]
    scope: Scope
    request: str
    media: tuple[Span, ...] = ()


class Encode(_Message, frozen=True):
    """Open a lease on an item's embeddings, and make them unless they are cached."""

    leg: LegId
    key: bytes
    rows: int
    payload: bytes | None  # None if they should be cached; if they are not, the answer is Dropped
    request: str = ""
    isolated: bool = False  # it may be what kills workers, so no other is encoded meanwhile


class Supply(_Message, frozen=True):
    """Pull an item's embeddings from here. With no source, make them from its file."""

    leg: LegId
    key: bytes
    source: Source | None


class Pull(_Message, frozen=True):
    """Fetch what the reservation lacks of the first `tokens` tokens."""

    leg: LegId
    source: Source
    tokens: int


class Release(_Message, frozen=True):
    """Stop computing, and leave the pages to the lease."""

    leg: LegId


class Cancel(_Message, frozen=True):
    """Forget the leg and its lease."""

    leg: LegId


class Reserved(_Message, frozen=True):
    leg: LegId


class Refused(_Message, frozen=True):
    """This worker could never serve the leg, or take it any further."""

    leg: LegId
    reason: str
    status: int = 400


class Computing(_Message, frozen=True):
    """The leg is about to be in a step for the first time, or with more of its prompt."""

    leg: LegId
    position: int


class Offered(_Message, frozen=True):
    leg: LegId


class NeedEmbeddings(_Message, frozen=True):
    """All the items whose embeddings the leg lacks."""

    leg: LegId
    keys: list[bytes]


class Encoded(_Message, frozen=True):
    leg: LegId
    cached: bool


class Supplied(_Message, frozen=True):
    """The leg has no more use for this lease. Unless `whole`, it needs another."""

    leg: LegId
    lease: LegId
    whole: bool


class CaughtUp(_Message, frozen=True):
    """The taker has all that it could pull. It will compute the rest."""

    leg: LegId


class Released(_Message, frozen=True):
    leg: LegId
    length: int
    handover: bytes = b""  # what a taker needs to pull from a holder that can only "hand_over"
    counts: TokenCounts | None = None


class Dropped(_Message, frozen=True):
    """The worker gave the leg up, because its frontend or its taker had gone silent."""

    leg: LegId


class LowOnPages(_Message, frozen=True):
    """Pages are running out, and this leg would be the one to be preempted."""

    leg: LegId


class Token(_Message, frozen=True, gc=False, omit_defaults=True):
    leg: LegId
    position: int
    id: int
    finish: Finish | None = None
    logprobs: Logprobs | None = None
    counts: TokenCounts | None = None  # sent when it has changed
    prompt_logprobs: list[Logprobs] | None = None  # of each prompt token but the first
    reduced: bytes | None = None  # the prompt's hidden states as one, in float64
    reply: Reply | None = None  # for a Forward, whose ids have no meaning


class Hello(_Message, frozen=True):
    token: str
    info: WorkerInfo


class Welcome(_Message, frozen=True):
    frontend: str


class Rejected(_Message, frozen=True):
    reason: str


class Ready(_Message, frozen=True):
    pass


class Heartbeat(_Message, frozen=True):
    pass


class AskLoad(_Message, frozen=True):
    number: int


class LoadReport(_Message, frozen=True):
    number: int
    load: Load


class AdminRequest(_Message, frozen=True):
    """For a worker that runs "errands": have its server do this. The answer is `AdminResult`."""

    number: int
    name: AdminAction
    body: bytes = b""  # JSON


class AdminResult(_Message, frozen=True):
    number: int
    status: int = 200
    problem: str = ""


class Status(_Message, frozen=True):
    """Sent unasked: often while a worker is busy, and with every heartbeat."""

    load: Load
    costs: Costs
    next_events: int  # the number that its next CacheEvents will have
    progress: int | None = None  # changes as the step under way goes on; None between steps
    threads: int = 1
    neighbourhood: str | None = None  # workers of one lend each other their cores
    guests: int = 0  # told to its keeper: the other frontends that it serves
    others_streams: int = 0  # other frontends' sequences that it has
    others_tokens: int = 0  # and how much of their prompts is yet to be computed
    prefills: int = 0  # how many it has been given to hand off, so far


class Leaving(_Message, frozen=True):
    """The worker has been asked to stop, and waits to be drained."""

    for_good: bool = False  # it is not to be replaced


class Leave(_Message, frozen=True):
    """Have every frontend drain you."""


class SetRole(_Message, frozen=True):
    role: Role


class RoleChanged(_Message, frozen=True):
    """Told to every frontend, since any may have changed the worker's role."""

    role: Role


class AttachFrontends(_Message, frozen=True):
    """From a worker's keeper: the other frontends that it should serve."""

    frontends: list[FrontendAddress]


class AttachRefused(_Message, frozen=True):
    """To its keeper: one of those has rejected it."""

    address: str
    reason: str


class Dismissed(_Message, frozen=True):
    """The frontend has no more use for the worker, and ignores it from now on."""

    reason: str


class SetPlacement(_Message, frozen=True):
    """Run on these cores from the next step on."""

    placement: Placement


class Count(_Message, frozen=True):
    """How many commands a frontend has sent so far. The answer is `Counted`.

    If either side finds that it has missed a message, all the legs between them start afresh.
    """

    frontend: str
    commands: int


class Counted(_Message, frozen=True):
    frontend: str
    reports: int
    whole: bool  # no command was missed


class CacheEvents(_Message, frozen=True):
    number: int
    events: list[CacheEvent]
    everything: list[int] | None = None  # all that it has after them, if that was asked for


class CachedMedia(_Message, frozen=True):
    """The `short_key` of every item whose embeddings it has. Sent when that changes."""

    keys: list[int]


class AskCache(_Message, frozen=True):
    """Send CacheEvents with `everything`, and CachedMedia."""


class ClearMedia(_Message, frozen=True):
    """Forget every item's embeddings."""


class ClearCache(_Message, frozen=True):
    """Forget every prefix. Pages that are in use stay with their users."""


Command = Reserve | Run | Offer | Lend | Pull | Release | Cancel | Encode | Supply
_OnPages = Reserved | Offered | CaughtUp | Released | LowOnPages
Report = Token | Computing | Refused | Dropped | _OnPages | NeedEmbeddings | Encoded | Supplied
# What is about no one leg.
Directive = AskCache | ClearCache | ClearMedia | Count
Notice = Status | CacheEvents | CachedMedia | Counted | Leaving | RoleChanged | AttachRefused
WorkerCommand = (
    SetPlacement | Leave | SetRole | AttachFrontends
)  # to the worker, and not to its engine
Question = AskLoad | AdminRequest
Answer = LoadReport | AdminResult
ToWorker = (
    Command | Directive | WorkerCommand | Question | Dismissed | Welcome | Rejected | Heartbeat
)
ToFrontend = Report | Notice | Answer | Hello | Ready

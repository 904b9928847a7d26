"""The control messages between a frontend and a worker.

In a hand-off, a sequence moves from its holder to a taker. The messages, in order:

    frontend -> taker    Reserve         taker -> frontend    Reserved, or Refused
    frontend -> holder   Offer           holder -> frontend   Offered
    frontend -> taker    Pull            taker -> frontend    CaughtUp
    frontend -> holder   Release         holder -> frontend   Released
    frontend -> taker    Run             taker -> frontend    Token ...
    frontend -> holder   Cancel, which ends the lease

For a prefill, `Run(hand_off=True)` stands for both Offer and Release. A vLLM worker cannot stream
pages, so it answers that with Released only. Both sides ignore a message about an ended leg.

A prefix that a peer has cached is fetched the same way: Lend, Offered, and a Run that names the
lease as its source. So are the embeddings of an item of media:

    holder -> frontend   NeedEmbeddings
    frontend -> encoder  Encode          encoder -> frontend  Offered, Computing, Encoded
    frontend -> holder   Supply          holder -> frontend   Supplied
    frontend -> encoder  Cancel

A worker that lacks a leg's adapter sends NeedAdapter and gets an AdapterPiece, until it has it all.
"""

from typing import Literal

from msgspec import Struct

from baton.protocol.cache_events import CacheEvent
from baton.protocol.costs import Costs
from baton.protocol.joining import FrontendAddress
from baton.protocol.media import Span
from baton.protocol.sequence import Finish, LegId, Logprobs, Reply, Scope, Sequence, TokenCounts
from baton.protocol.tiers import TierChange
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
    handover: bytes = b""  # a vLLM holder's transfer parameters, which may be used only once
    tokens: int | None = None  # where the lease ends, if it has stopped growing
    is_mixed: bool = False  # another arithmetic class may have computed some of it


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
    fork_of: LegId | None = None  # the prompt's first choice, whose last page it may copy
    isolated: bool = False  # it may be what crashes workers, so it runs alone until a token
    files: dict[bytes, bytes] = {}  # as in Reserve, unless a Reserve has brought them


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
    isolated: bool = False  # it may be what crashes workers, so nothing else is encoded meanwhile


class Supply(_Message, frozen=True):
    """Pull an item's embeddings from here. With no source, make them from its file."""

    leg: LegId
    key: bytes
    source: Source | None


class AdapterPiece(_Message, frozen=True):
    """The answer to `NeedAdapter`."""

    leg: LegId
    digest: str
    offset: int
    data: bytes
    is_last: bool


class Pull(_Message, frozen=True):
    """Fetch what the reservation lacks of the first `tokens` tokens."""

    leg: LegId
    source: Source
    tokens: int
    goes_on: bool = False  # the holder is decoding, so its windows and state must wait for `Run`


class Release(_Message, frozen=True):
    """Stop computing, and leave the pages to the lease."""

    leg: LegId


class Cancel(_Message, frozen=True):
    """Forget the leg and its lease."""

    leg: LegId


class Reserved(_Message, frozen=True):
    leg: LegId


class Refused(_Message, frozen=True):
    """This worker can never serve the leg, so the request fails."""

    leg: LegId
    reason: str
    status: int = 400


class Computing(_Message, frozen=True):
    """The leg is about to be in a step for the first time, or with more of its prompt."""

    leg: LegId
    position: int


class Offered(_Message, frozen=True):
    leg: LegId
    lent: int | None = None  # in answer to `Lend`, the tokens that the lease has


class NeedEmbeddings(_Message, frozen=True):
    """All the items whose embeddings the leg lacks."""

    leg: LegId
    keys: list[bytes]


class NeedAdapter(_Message, frozen=True):
    """Asks for the next piece of the leg's adapter, from this byte on."""

    leg: LegId
    offset: int


class Encoded(_Message, frozen=True):
    leg: LegId
    cached: bool


class Supplied(_Message, frozen=True):
    """The leg has finished with this lease on embeddings. Unless `whole`, it needs another."""

    leg: LegId
    lease: LegId
    whole: bool


class CaughtUp(_Message, frozen=True):
    """The taker has pulled all that it could, and will compute the rest."""

    leg: LegId


class Released(_Message, frozen=True):
    leg: LegId
    length: int
    handover: bytes = b""  # what a taker needs to pull from a holder that can only "hand_over"
    counts: TokenCounts | None = None
    lent: int | None = None  # the tokens that its lease has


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
    frontend: str = ""  # the name under which the frontend was listed; its port may have several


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
    """Has a vLLM worker's server do this, or confirms a reset of a disk. See `AdminResult`."""

    number: int
    name: AdminAction
    body: bytes = b""  # JSON


class AdminResult(_Message, frozen=True):
    number: int
    status: int = 200
    problem: str = ""


class Status(_Message, frozen=True):
    """A worker's load. It is sent with every heartbeat, and more often while it is busy."""

    load: Load
    costs: Costs
    next_events: int  # the number that its next CacheEvents will have
    progress: int | None = None  # a counter that grows during a step; None between steps
    threads: int = 1
    neighbourhood: str | None = None  # workers with the same one lend each other idle cores
    num_attached: int = 0  # how many other frontends it serves; told only to its owner
    others_streams: int = 0  # the sequences that it has from other frontends
    others_tokens: int = 0  # their prompt tokens that are not yet computed
    prefills: int = 0  # the prompts that it has been given to prefill and hand off, in total
    adapters: tuple[str, ...] = ()  # the digests of those that it has, or is loading
    adapters_full: bool = False  # another adapter would wait for a slot


class Leaving(_Message, frozen=True):
    """The worker has been asked to stop, and waits to be drained."""

    for_good: bool = False  # it is not to be replaced


class Leave(_Message, frozen=True):
    """Asks a worker to tell all its frontends that it is leaving, so that they drain it."""


class SetRole(_Message, frozen=True):
    role: Role


class RoleChanged(_Message, frozen=True):
    """Sent to every frontend, since any one of them may have changed the worker's role."""

    role: Role


class AttachFrontends(_Message, frozen=True):
    """From the process that started a worker: the other frontends that it should serve."""

    frontends: list[FrontendAddress]


class AttachRefused(_Message, frozen=True):
    """To the process that started a worker: another frontend has rejected the worker."""

    address: str
    reason: str


class Dismissed(_Message, frozen=True):
    """The frontend has removed the worker, and ignores it from now on."""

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
    everything: list[int] | None = None  # every cached key after these events, if requested
    tiers: list[TierChange] = []  # with `everything`, each tier's whole list too


class CachedMedia(_Message, frozen=True):
    """The `short_key` of every item in a worker's encoder cache. Sent when that changes."""

    keys: list[int]


class AskCache(_Message, frozen=True):
    """Send CacheEvents with `everything`, and CachedMedia."""


class ClearMedia(_Message, frozen=True):
    """Forget every item's embeddings."""


class ClearCache(_Message, frozen=True):
    """Empty the prefix cache and its tiers. Running sequences keep their pages."""


class LendCores(_Message, frozen=True):
    """For this long, decode only as often as the gap target asks, and lend the cores in between."""

    seconds: float  # 0 ends it


Command = Reserve | Run | Offer | Lend | Pull | Release | Cancel | Encode | Supply | AdapterPiece
_OnPages = Reserved | Offered | CaughtUp | Released | LowOnPages
_OnMedia = NeedEmbeddings | Encoded | Supplied
Report = Token | Computing | Refused | Dropped | _OnPages | _OnMedia | NeedAdapter
# Messages that are not about one leg.
Directive = AskCache | ClearCache | ClearMedia | Count | LendCores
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

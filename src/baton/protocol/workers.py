"""What a worker is told when it starts, and what it says about itself."""

from typing import Literal

from msgspec import Struct

from baton.protocol.costs import Costs
from baton.protocol.model import Fingerprint, Quantization

Role = Literal["both", "prefill", "decode", "encode"]
Transfer = Literal["shm", "tcp", "nixl"]
Split = Literal["auto", "always", "never"]
RouterName = Literal["kv", "least-loaded", "round-robin"]
LogFormat = Literal["text", "json"]
Ability = Literal["reserve", "stream_pages", "encode"]

# Shorter prompts may go ahead of one for this many times as long as it takes itself.
OVERTAKING = 8
# A worker with fewer spare pages than this for each running sequence asks for one to be moved.
CROWDED_PAGES = 2


class Limits(Struct, frozen=True):
    pages: int
    step_tokens: int
    max_num_seqs: int
    gap_target: float | None = None  # in seconds; see costs.prompt_allowance
    embedding_blocks: int = 0


class Placement(Struct, frozen=True):
    threads: int
    cpus: tuple[int, ...] = ()  # empty: not pinned
    node: int = 0
    # The file in which a node's workers mark the cores that they are using, and the others' cores.
    board: str | None = None
    borrowed: tuple[int, ...] = ()
    idle: tuple[int, ...] = ()  # others' cores, shared or not, which may encode when they are idle


class WorkerSpec(Struct, frozen=True):
    id: str
    role: Role
    folder: str
    cache_dir: str
    frontends: tuple[str, ...]  # its keeper's control address
    token: str
    transfer: Transfer | None  # None: the best that each pair has
    limits: Limits
    placement: Placement
    quantization: Quantization = "none"
    log_format: LogFormat = "text"
    log_requests: bool = False
    encodes: bool = False  # it loads the tower at once, and not only if it comes to need it
    bind_host: str = "127.0.0.1"  # of its data port
    advertise_host: str = "127.0.0.1"


class Endpoint(Struct, frozen=True):
    """Where one incarnation of a worker serves its pages."""

    transfer: Transfer  # the best that it offers
    address: str  # of its data port, which tcp and nixl use; empty if it has none
    incarnation: str
    socket: str = ""  # the name of the local socket that shm uses; empty if it has none


class WorkerInfo(Struct, frozen=True):
    id: str
    role: Role
    pid: int
    host: str
    backend: str
    arithmetic: str  # workers of one class give the same bits
    abilities: frozenset[Ability]
    fingerprint: Fingerprint
    limits: Limits
    endpoint: Endpoint
    costs: Costs
    isa: str = ""
    cpus: tuple[int, ...] = ()


class PageCounts(Struct, frozen=True):
    total: int = 0
    pinned: int = 0  # held by a sequence, a lease or a pull
    cached: int = 0  # held by nobody, and kept for a prefix hit


class Load(Struct, frozen=True):
    running: int = 0
    waiting: int = 0
    leases: int = 0
    preemptions: int = 0
    pages: PageCounts = PageCounts()
    embeddings: PageCounts = PageCounts()  # in blocks


class WorkerStatus(Load, frozen=True, kw_only=True):
    id: str
    role: Role
    state: Literal["starting", "ready", "draining"]
    pid: int
    host: str
    backend: str
    isa: str
    cpus: tuple[int, ...]
    threads: int

"""A worker's settings at start (`WorkerSpec`), and its description of itself (`WorkerInfo`)."""

from typing import Literal

from msgspec import Struct

from baton.protocol.adapters import DEFAULT_MAX_LORAS
from baton.protocol.costs import Costs
from baton.protocol.model import Fingerprint, KvType, Quantization
from baton.protocol.tiers import TierStatus

Role = Literal["both", "prefill", "decode", "encode"]
Transfer = Literal["shm", "tcp", "nixl"]
TransportName = Literal[Transfer, "ipc"]  # CUDA IPC, which only the default --transfer uses
Split = Literal["auto", "always", "never"]
RouterName = Literal["kv", "least-loaded", "round-robin"]
LogFormat = Literal["text", "json"]
BackendName = Literal["native", "torch"]
Platform = Literal["cpu", "cuda", "rocm", "xpu", "tpu"]
Ability = Literal[
    "reserve",  # it can be the taker in a hand-off
    "stream_pages",  # it lends pages under a lease, as they fill
    "hand_over",  # it lends a prompt's KV only whole, and leaves the first token to the taker
    "recall",  # it can rebuild grammar and penalty state from a sequence's output so far
    "share",  # it preempts a large request for a small one; see engine/fairness.py
    "encode",
    "files",  # it is sent media as files, which it can encode itself
    "forward",  # see Forward
    "adapters",  # it fetches a sequence's LoRA adapter from the frontend
    "admin",  # it takes an AdminRequest
    "disk",  # it has a disk tier, and an AdminRequest after ClearCache says if that was emptied
]

# Shorter prompts may overtake a prompt for at most this many times its own length.
OVERTAKING = 8
# A worker with fewer spare pages than this, for each table of each running sequence, asks for a
# sequence to be moved.
CROWDED_PAGES = 2
_DRAFTED_ROWS = 64  # drafts may fill a step up to this, even on a worker with fewer slots


class Limits(Struct, frozen=True):
    pages: int
    step_tokens: int
    max_num_seqs: int
    gap_target: float | None = None  # in seconds; see costs.prompt_allowance
    embedding_blocks: int = 0
    max_length: int | None = None  # of prompt and answer, if the worker has its own limit
    speculate: bool = False
    max_loras: int = DEFAULT_MAX_LORAS  # the adapters that it keeps loaded, and so a step may mix

    @property
    def decode_rows(self) -> int:
        """The most rows in a step with no prompt, drafts included. A GPU keeps memory for them."""
        return max(self.max_num_seqs, min(self.step_tokens, _DRAFTED_ROWS) * self.speculate)


class Placement(Struct, frozen=True):
    threads: int
    cpus: tuple[int, ...] = ()  # empty: not pinned
    node: int = 0
    # The shared file in which a NUMA node's workers mark the cores that they are using.
    board: str | None = None
    borrowed: tuple[int, ...] = ()  # other workers' cores, which it may use while they are idle
    idle: tuple[int, ...] = ()  # other workers' cores, on which it may encode while they are idle
    platform: Platform = "cpu"
    devices: tuple[str, ...] = ()  # as the platform's variable names them; none on a CPU
    workers_per_device: int = 1  # each may fill an equal part of --gpu-memory-utilization
    reserved_bytes: int = 0  # of each device's memory, kept for other models' workers


class VllmSpec(Struct, frozen=True):
    """A vLLM server, which its worker starts, or adopts if there is a `url`."""

    model: str  # as the operator gave it
    names: tuple[str, ...]  # that it is served under
    fingerprint: Fingerprint
    patience: float  # seconds for which it may show no sign of life
    url: str | None = None
    events: tuple[str, ...] = ()  # where an adopted one publishes KV events, and replays them
    command: tuple[str, ...] = ("vllm",)
    arguments: tuple[str, ...] = ()  # these override the ones that the worker adds
    connects: bool = False  # it gets the NIXL connector
    passthrough: bool = False
    encoder_cache: str | None = None  # the folder in which encoders leave embeddings
    kv_bytes: int | None = None  # for each rank, on a CPU
    stamp: str = ""  # of a local folder, as it was when the frontend started


class Part(Struct, frozen=True):
    """The ranks of a slice that are on one node. The first of them starts the others."""

    first: int
    count: int
    meeting: str  # HOST:PORT, where rank 0 waits for all others


class WorkerSpec(Struct, frozen=True):
    id: str
    role: Role
    folder: str
    cache_dir: str
    frontends: tuple[str, ...]  # the control address of the process that started it
    token: str
    transfer: Transfer | None  # None: the best that each pair has
    limits: Limits
    placement: Placement
    quantization: Quantization = "none"
    kv_type: KvType = "bfloat16"
    log_format: LogFormat = "text"
    log_requests: bool = False
    encodes: bool = False  # it is expected to encode media, and is not just a stand-in
    bind_host: str = "127.0.0.1"  # of its data port
    advertise_host: str = "127.0.0.1"
    data_ports: tuple[int, int] | None = None  # it takes a free one, from the first to the last
    ranks: int = 1  # the size of its slice
    vllm: VllmSpec | None = None
    backend: BackendName = "native"
    # On a GPU, the pool is what this share of its memory leaves, and `limits.pages` at most.
    gpu_memory_utilization: float = 0.9
    exact_pages: bool = False  # fewer than `limits.pages` is an error
    part: Part | None = None  # None: all of the slice is on this node
    rank: int = 0  # only rank 0 is a worker; the others run its commands
    # The model's id and commit on the hub, if `folder` has only the small files.
    download: tuple[str, str] | None = None
    draft_folder: str | None = None  # of --draft-model
    draft_head: bool = False  # it drafts with the model's multi-token head, if there is one
    model: str = ""  # its name in the API, which tells apart two models with the same weights
    kv_cache_dir: str | None = None  # of the disk tier
    kv_cache_bytes: int = 0  # for all the workers that share that folder
    kv_host_bytes: int = 0  # of a GPU worker's tier in host memory


class Endpoint(Struct, frozen=True):
    """Where one incarnation of a worker serves its pages."""

    transfer: TransportName  # the best that it offers
    address: str  # of its data port, which tcp and nixl use; empty if it has none
    incarnation: str
    socket: str = ""  # the name of the local socket that shm and ipc use; empty if it has none


class WorkerInfo(Struct, frozen=True):
    id: str
    role: Role
    pid: int
    host: str
    backend: str
    arithmetic: str  # workers of one class give the same bits; an encode worker has none
    abilities: frozenset[Ability]
    fingerprint: Fingerprint
    limits: Limits
    endpoint: Endpoint
    costs: Costs
    isa: str = ""
    cpus: tuple[int, ...] = ()
    url: str = ""  # of its server, if that is another program
    ranks: int = 1
    devices: tuple[str, ...] = ()  # on its first rank's node
    model: str = ""  # see `WorkerSpec.model`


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
    tiers: tuple[TierStatus, ...] = ()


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
    kv_tokens: int = 0  # the size of its pool, as --kv-tokens counts it
    ranks: int = 1
    devices: tuple[str, ...] = ()
    url: str = ""
    speculates: bool = False
    model: str = ""  # the name that its model is served under

"""What a worker is told when it starts, and what it says about itself."""

from typing import Literal

from msgspec import Struct

from baton.protocol.model import Fingerprint, Quantization

Role = Literal["both", "prefill", "decode"]
Transfer = Literal["shm", "tcp"]
Split = Literal["auto", "always", "never"]
Ability = Literal["reserve", "stream_pages"]


class Limits(Struct, frozen=True):
    pages: int
    step_tokens: int
    max_num_seqs: int


class Placement(Struct, frozen=True):
    threads: int
    cpus: tuple[int, ...] = ()  # empty: not pinned
    node: int = 0


class WorkerSpec(Struct, frozen=True):
    id: str
    role: Role
    folder: str
    cache_dir: str
    frontends: tuple[str, ...]  # control addresses
    token: str
    transfer: Transfer
    limits: Limits
    placement: Placement
    quantization: Quantization = "none"


class Endpoint(Struct, frozen=True):
    """Where one incarnation of a worker serves its pages."""

    transfer: Transfer
    address: str
    incarnation: str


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


class WorkerStatus(Load, frozen=True, kw_only=True):
    id: str
    role: Role
    state: Literal["starting", "ready"]
    pid: int
    host: str
    backend: str
    isa: str
    cpus: tuple[int, ...]
    threads: int

"""What a frontend, its Ray driver and the actors tell each other."""

from collections.abc import Mapping

import msgspec
from msgspec import Struct

from baton.cluster.ray.slices import Strategy
from baton.protocol.workers import WorkerSpec

_CARRIED = (
    *("BATON_", "HF_", "HUGGING_FACE_", "TRANSFORMERS_", "TOKENIZERS_"),
    *("UCX_", "NIXL_", "NCCL_", "FI_", "TORCH_", "PYTORCH_", "TRITON_", "VLLM_"),
)
_WITHHELD = ("BATON_API_KEY", "BATON_CLUSTER_TOKEN", "VLLM_API_KEY", "VLLM_HOST_IP")


class _Message(Struct, frozen=True, tag=True):
    def line(self) -> bytes:
        return msgspec.json.encode(self) + b"\n"


class Job(_Message, frozen=True):
    """The first that a driver is told."""

    address: str | None  # None: it starts a cluster
    local_cpus: int  # of that cluster
    strategy: Strategy
    cpus: int | None  # for each rank. None: as many as leave room for `most_slices`
    gpus: int  # for each rank
    uses_devices: bool  # with no `gpus`, a rank gets one accelerator if the cluster has any
    has_ranks: bool  # each rank is a process, which may be on any of its slice's nodes
    most_slices: list[int]
    arguments: list[str]  # for each node's own Python. The worker's Share is added to them.
    environment: dict[str, str]


class Reserve(_Message, frozen=True):
    slices: list[int]  # each worker's ranks


class Start(_Message, frozen=True):
    spec: WorkerSpec


class Stop(_Message, frozen=True):
    worker: str
    at_once: bool


class Connected(_Message, frozen=True):
    node_address: str


class Reserved(_Message, frozen=True):
    pass


class Refused(_Message, frozen=True):
    """The answer to a Job or a Reserve that cannot be had."""

    reason: str


class Started(_Message, frozen=True):
    worker: str
    pid: int


class Ended(_Message, frozen=True):
    worker: str
    how: str


class Note(_Message, frozen=True):
    """For the frontend's log."""

    level: int
    text: str


class Logged(_Message, frozen=True):
    """Whole lines of a worker's own log."""

    text: str


class Share(Struct, frozen=True):
    """What a worker has of one node."""

    address: str
    cpus: int
    node_cpus: int
    node_memory: int
    devices: int = 0


ToDriver = Reserve | Start | Stop
FromDriver = Connected | Reserved | Refused | Started | Ended | Note | Logged


def carried(environment: Mapping[str, str]) -> dict[str, str]:
    """The frontend's variables that workers get. Which devices they see is for Ray to say."""
    return {
        name: value
        for name, value in environment.items()
        if name.startswith(_CARRIED) and name not in _WITHHELD and "VISIBLE_" not in name
    }

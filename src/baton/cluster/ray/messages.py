"""The calls between a frontend and its Ray driver, and the values that they carry."""

from collections.abc import Mapping
from typing import Protocol

from msgspec import Struct

from baton.cluster.ray.slices import Strategy
from baton.protocol.workers import WorkerSpec

_CARRIED = (
    *("BATON_", "HF_", "HUGGING_FACE_", "TRANSFORMERS_", "TOKENIZERS_"),
    *("UCX_", "NIXL_", "NCCL_", "FI_", "TORCH_", "PYTORCH_", "TRITON_", "VLLM_"),
)
_WITHHELD = ("BATON_API_KEY", "BATON_CLUSTER_TOKEN", "VLLM_API_KEY", "VLLM_HOST_IP")


class Job(Struct, frozen=True):
    """What the frontend wants of Ray."""

    address: str | None  # None: the driver starts a local cluster
    local_cpus: int  # of that cluster
    strategy: Strategy
    cpus: int | None  # for each rank. None: as many as leave room for `most_slices`
    gpus: int  # for each rank
    uses_devices: bool  # with no `gpus`, a rank gets one accelerator if the cluster has any
    has_ranks: bool  # each rank is a process, which may be on any of its slice's nodes
    most_slices: list[int]
    arguments: list[str]  # for each node's own Python. The worker's Share is added to them.
    environment: dict[str, str]


class Share(Struct, frozen=True):
    """A worker's share of one node."""

    address: str
    cpus: int
    node_cpus: int
    node_memory: int
    devices: int = 0


class DriverCalls(Protocol):
    async def connect(self, job: Job, first: list[int]) -> None:
        """Joins or starts Ray, and reserves the `first` slices. Other calls wait for this one."""

    async def reserve(self, slices: list[int]) -> None:
        """Holds room for one worker with each of these numbers of ranks."""

    async def run_worker(self, spec: WorkerSpec) -> str:
        """Returns how the worker ended, once its placement group is free again."""

    async def stop_worker(self, worker: str, at_once: bool) -> None: ...


class LauncherCalls(Protocol):
    async def open_control_port(self, node_address: str) -> str: ...
    async def worker_started(self, worker: str, pid: int) -> None: ...
    async def log_message(self, level: int, text: str) -> None: ...
    async def print_worker_log(self, lines: str) -> None: ...


def carried(environment: Mapping[str, str]) -> dict[str, str]:
    """The frontend's environment variables that workers get. Ray sets the visible devices."""
    return {
        name: value
        for name, value in environment.items()
        if name.startswith(_CARRIED) and name not in _WITHHELD and "VISIBLE_" not in name
    }

"""Divides a host's memory and GPUs among several models, and finds room for a second copy of one.

Each model gets a fixed room, so that no KV pool depends on which worker loads first. New weights
get the room of the old ones.
"""

import subprocess
from collections.abc import Collection
from typing import NamedTuple

from baton.errors import SetupError

# A worker on a GPU keeps this much free, and that memory is not seen to be in use.
_GPU_SPARE_BYTES = 3 << 29
_QUERY_SECONDS = 20.0


class Needs(NamedTuple):
    """What a model's first workers need, whatever is left for them."""

    host_bytes: int = 0  # weights, processes, and KV pools whose size was given
    context_bytes: int = 0  # KV in the host's memory, for one whole context on each worker
    kv_gpus: int = 0  # ranks on GPUs that have a KV pool
    other_gpus: int = 0  # workers on GPUs that have none
    gpu_weight_bytes: int = 0  # one copy of the weights, if any worker is on a GPU


class Room(NamedTuple):
    host_bytes: int
    kv_gpus: int = 0  # the ranks of all the models that have a KV pool on a GPU
    other_gpus: int = 0  # the workers of all the models that are on a GPU without one
    reserved_gpu_bytes: int = 0  # what those take in all


def divide(free_bytes: int, needs: dict[str, Needs]) -> list[Room]:
    """Each model's room. The models that have KV get equal parts of what all the weights leave."""
    spare = free_bytes - sum(each.host_bytes for each in needs.values())
    if spare < 0:
        each_needs = ", ".join(f"{name} {n.host_bytes / 1e9:.1f} GB" for name, n in needs.items())
        raise SetupError(
            f"{free_bytes / 1e9:.1f} GB of memory is free, which is too little for all the models "
            f"({each_needs}). Use --quantization, a smaller --kv-tokens, or fewer models."
        )
    with_kv = sum(each.context_bytes > 0 for each in needs.values())
    kv_gpus = sum(each.kv_gpus for each in needs.values())
    other_gpus = sum(each.other_gpus for each in needs.values())
    # 2 GiB is for CUDA's context and a step's activations.
    reserved = sum(n.other_gpus * (n.gpu_weight_bytes + (2 << 30)) for n in needs.values())
    # KV takes only half of its part, so a model with none may grow into the other half.
    parts = [spare // with_kv if each.context_bytes else spare // 2 for each in needs.values()]
    return [
        Room(each.host_bytes + part, kv_gpus, other_gpus, reserved)
        for each, part in zip(needs.values(), parts, strict=True)
    ]


def gpus_hold_twice(devices: Collection[str], utilization: float, growth: int) -> bool:
    """Whether each GPU has room for all that it holds a second time, and `growth` bytes more.

    A new worker would then get as large a KV pool as the old. False if that cannot be found out.
    """
    query = ["--query-gpu=memory.total,memory.used", "--format=csv,noheader,nounits"]
    try:
        lines = subprocess.check_output(
            ["nvidia-smi", f"--id={','.join(devices)}", *query], text=True, timeout=_QUERY_SECONDS
        ).splitlines()
        sizes = [[int(mebibytes) << 20 for mebibytes in line.split(",")] for line in lines]
        return len(sizes) == len(devices) and all(
            2 * used + growth + _GPU_SPARE_BYTES <= total * utilization for total, used in sizes
        )
    except (OSError, ValueError, subprocess.SubprocessError):
        return False

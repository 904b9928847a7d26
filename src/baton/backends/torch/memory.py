"""Sizes the KV pool of a worker on a GPU, from what its trial steps needed."""

import torch
from torch import distributed

from baton.backends.torch.kv_cache import shard_bytes
from baton.backends.torch.rank import Rank
from baton.errors import SetupError
from baton.protocol.model import PAGE_TOKENS, ModelConfig
from baton.protocol.workers import WorkerSpec

# Kept free on each GPU, for pages in transit and for the allocator's fragmentation.
_SPARE_BYTES = 3 << 29
_TOWER_BYTES = 1 << 30  # for the activations of one tile


def room_for_kv(total: int, free: int, reserved: int, peak: int, utilization: float) -> int:
    """In bytes. torch holds `reserved` of a device now, and has held `peak`.

    What is neither free nor torch's is the context, NCCL's buffers, or another program's.
    """
    return int(total * utilization) - (total - free - reserved) - peak


def pages_that_fit(spec: WorkerSpec, config: ModelConfig, rank: Rank, trial_pool: int) -> int:
    """The pages that fit on the slice's fullest GPU. Every rank calls this after the trial steps.

    `trial_pool` is the size in bytes of the KV pool that those steps used, which will be freed.
    """
    free, total = torch.cuda.mem_get_info()
    reserved, peak = torch.cuda.memory_reserved(), torch.cuda.max_memory_reserved()
    room = room_for_kv(total, free, reserved, peak - trial_pool, spec.gpu_memory_utilization)
    spare = _SPARE_BYTES + _TOWER_BYTES * bool(spec.limits.embedding_blocks)
    least = torch.tensor([(room - spare) // shard_bytes(config, rank)], device=rank.device)
    if rank.group:
        options = distributed.AllreduceOptions()
        options.reduceOp = distributed.ReduceOp.MIN
        rank.group.allreduce([least], options).wait()
    return int(least)


def pool_size(spec: WorkerSpec, fitting: int) -> int:
    """The pool's size in pages, if `fitting` pages fit. Raises if that is too few."""
    if fitting < (spec.limits.pages if spec.exact_pages else 2):
        raise SetupError(
            f"there is room for {max(0, fitting) * PAGE_TOKENS} tokens of KV at "
            f"--gpu-memory-utilization {spec.gpu_memory_utilization}; raise that, use a larger "
            f"slice, or lower --step-tokens{' or --kv-tokens' * spec.exact_pages}"
        )
    return min(spec.limits.pages, fitting)

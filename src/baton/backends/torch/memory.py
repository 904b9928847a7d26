"""Sizes the KV pool of a worker on a GPU, from what its trial steps needed.

Workers that share a GPU load at the same time, and come and go. So none sizes its pool from what
the others hold at that moment: each has a fixed part of the GPU, whether or not the rest is in use.
"""

import torch

from baton.backends.torch.kv_cache import KVCache
from baton.backends.torch.rank import Rank
from baton.errors import SetupError
from baton.protocol.model import PAGE_TOKENS
from baton.protocol.page_layout import PageLayout
from baton.protocol.workers import WorkerSpec

# Kept free on each GPU, for pages in transit and for the allocator's fragmentation.
_SPARE_BYTES = 3 << 29
_TOWER_BYTES = 1 << 30  # for the activations of one tile
# For what a process holds outside torch: CUDA's context and code, and NCCL's buffers. On a shared
# GPU this cannot be measured, since CUDA reports only the total of all processes.
_CONTEXT_BYTES = 1 << 30


def room_for_kv(
    total: int,
    free: int,
    reserved: int,
    peak: int,
    utilization: float,
    workers: int = 1,
    kept: int = 0,
) -> int:
    """In bytes, for one of a device's `workers`. torch holds `reserved` now, and has held `peak`.

    What is neither free nor torch's is the context, NCCL's buffers, or another process's.
    `kept` is for the workers of models with no KV, which may or may not have loaded yet.
    """
    if workers == 1 and not kept:
        return int(total * utilization) - (total - free - reserved) - peak
    own = int((total * utilization - kept) / workers) - _CONTEXT_BYTES
    return min(own, free + reserved) - peak


def pages_that_fit(spec: WorkerSpec, rank: Rank, trial_pool: KVCache) -> int:
    """The pages that fit on the slice's fullest GPU. Every rank calls this after the trial steps.

    `trial_pool` is the pool that those steps used, which will be freed.
    """
    free, total = torch.cuda.mem_get_info()
    reserved, peak = torch.cuda.memory_reserved(), torch.cuda.max_memory_reserved()
    placement = spec.placement
    share = spec.gpu_memory_utilization, placement.workers_per_device, placement.reserved_bytes
    room = room_for_kv(total, free, reserved, peak - trial_pool.memory.nbytes, *share)
    spare = _SPARE_BYTES + _TOWER_BYTES * bool(spec.limits.embedding_blocks)
    return rank.least((room - spare) // trial_pool.shard_bytes)


def room_for_adapters(spec: WorkerSpec, rank: Rank) -> int | None:
    """The worker's part of what --gpu-memory-utilization leaves, or None on a CPU.

    Any server may be sent an adapter, and this way one that gets none gives up no KV for them.
    """
    if rank.device.type != "cuda":
        return None
    total = torch.cuda.get_device_properties(rank.device).total_memory
    return int(total * (1 - spec.gpu_memory_utilization) / spec.placement.workers_per_device)


def pool_size(spec: WorkerSpec, layout: PageLayout, fitting: int) -> int:
    """The pool's size in pages, if `fitting` pages fit. Raises if that is too few."""
    tables, state = len(layout.tables), 2 * layout.state_pages
    if fitting < (spec.limits.pages if spec.exact_pages else 2 * tables + state):
        workers = spec.placement.workers_per_device
        shared = f", divided among {workers} workers on each GPU" * (workers > 1)
        remedy = "use fewer workers or more GPUs" if workers > 1 else "use a larger slice"
        raise SetupError(
            f"there is room for {max(0, fitting - state) // tables * PAGE_TOKENS} tokens of KV at "
            f"--gpu-memory-utilization {spec.gpu_memory_utilization}{shared}; raise that, "
            f"{remedy}, or lower --step-tokens{' or --kv-tokens' * spec.exact_pages}"
        )
    return min(spec.limits.pages, fitting)

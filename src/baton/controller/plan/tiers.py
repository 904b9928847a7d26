"""Checks the settings of the KV tiers, and gives each worker its share of them."""

from msgspec.structs import replace

from baton.config.settings import Settings
from baton.errors import SetupError
from baton.protocol.cache_shape import CacheShape
from baton.protocol.model import ModelConfig
from baton.protocol.workers import WorkerSpec
from baton.tiers.tier import READERS, buffer_pages, largest_block_pages


def check_tiers(settings: Settings, config: ModelConfig, *, has_torch: bool) -> None:
    if not config.causal:
        return
    if settings.kv_offloading_size and not has_torch:
        raise SetupError(
            "--kv-offloading-size is for --backend torch. A native worker's KV is in host memory "
            "already: --kv-tokens sizes it, and --kv-cache-dir adds a disk"
        )
    shape = CacheShape(config)
    least = 2 * largest_block_pages(shape) * shape.page_bytes
    sizes = {
        "--kv-offloading-size": settings.kv_offloading_size,
        "--kv-cache-gb": settings.kv_cache_gb if settings.kv_cache_dir else None,
    }
    for flag, size in sizes.items():
        if size and _bytes(size) < least:
            raise SetupError(f"{flag} {size:g} is too small; this model needs {least / 2**30:.2g}")


def host_bytes(settings: Settings, config: ModelConfig, workers: int, torch_workers: int) -> int:
    """The memory that the tiers take: the host tiers, and every tier's buffers."""
    if not config.causal:
        return 0
    shape, size = CacheShape(config), _bytes(settings.kv_offloading_size)
    tiers = workers * bool(settings.kv_cache_dir) + torch_workers * bool(size)
    return torch_workers * size + tiers * (READERS + 1) * buffer_pages(shape) * shape.page_bytes


def check_fits(settings: Settings, tier_bytes: int, free_bytes: int) -> None:
    """`free_bytes` is what the weights leave."""
    if settings.kv_offloading_size and 0 < free_bytes < tier_bytes:
        raise SetupError(
            f"--kv-offloading-size {settings.kv_offloading_size:g} takes "
            f"{tier_bytes / 2**30:.1f} GiB for all the workers, and {free_bytes / 2**30:.1f} GiB "
            "of memory is free"
        )


def with_tiers(spec: WorkerSpec, settings: Settings) -> WorkerSpec:
    folder = settings.kv_cache_dir
    return replace(
        spec,
        kv_cache_dir=str(folder.absolute()) if folder else None,
        kv_cache_bytes=_bytes(settings.kv_cache_gb),
        kv_host_bytes=_bytes(settings.kv_offloading_size) * (spec.backend == "torch"),
    )


def _bytes(gibibytes: float | None) -> int:
    return int((gibibytes or 0) * 2**30)

"""Estimates workers' memory use, and sizes their KV pools from what is left."""

from baton.config.settings import Settings
from baton.errors import SetupError
from baton.models.sizes import WeightSizes
from baton.protocol.cache_shape import CacheShape
from baton.protocol.model import PAGE_TOKENS, ModelConfig
from baton.protocol.page_layout import page_layout
from baton.protocol.pages import pages_for
from baton.protocol.workers import Limits

# What a process needs besides weights and KV, with room to spare.
_PROCESS_BYTES = 150 << 20
_TORCH_BYTES = 500 << 20
_CUDA_BYTES = 2 << 30  # torch with CUDA's libraries, and pinned memory for transfers
# The prefix cache eventually fills any pool, so KV gets only half of the memory that is left.
_KV_SHARE = 0.5
_SERVER_BYTES = 2500 << 20  # what a vLLM server's processes need
_SERVER_KV_BYTES = 128 << 20, 4 << 30  # the least and the most KV that a server is given
# On a CPU, vLLM's blocks hold 128 tokens. It rounds down to whole blocks, and keeps one empty.
SERVER_SPARE_TOKENS = 256


def limits(settings: Settings, pages: int, embedding_blocks: int = 0) -> Limits:
    gap = settings.gap_seconds
    sizes = pages, settings.step_tokens, settings.max_num_seqs
    return Limits(*sizes, gap, embedding_blocks, max_loras=settings.max_loras)


def process_bytes(workers: int) -> int:
    """For the workers' processes, and the frontend's part in serving them."""
    return (workers + 1) * _PROCESS_BYTES


def encoder_bytes(settings: Settings, tower_parameters: int, cache_bytes: int) -> int:
    """The memory that encoding takes on this host. Each encoder holds the tower in fp32."""
    encoders = settings.encode or sum(role != "decode" for role in settings.roles)
    return encoders * (4 * tower_parameters + cache_bytes) + (encoders + 1) * _TORCH_BYTES


def torch_bytes(sizes: WeightSizes, ranks: int, *, on_cpu: bool, share: float = 1) -> int:
    """The host memory that a torch worker takes, besides KV. Torch workers share no weights.

    `share` is the part of the weights that these ranks hold, if the slice spans hosts.
    """
    if on_cpu:
        return int(share * sizes.total_bytes(float_bytes=4)) + ranks * _TORCH_BYTES
    return ranks * _CUDA_BYTES


def kv_copies(config: ModelConfig, ranks: int) -> int:
    """How many copies of each page a slice holds. Ranks beyond the KV heads duplicate them."""
    return max(1, *(ranks // group.kv_heads for group in config.attention))


def most_pages(settings: Settings, config: ModelConfig) -> int:
    """The most pages that a worker could use. A worker on a GPU takes as many as fit."""
    shape, length = CacheShape(config), settings.max_model_len or config.max_positions
    if settings.kv_tokens:
        return shape.pool_pages(settings.kv_tokens)
    return settings.max_num_seqs * shape.pool_pages(length + PAGE_TOKENS)


def check_weights_fit(weight_bytes: int, free_bytes: int, workers: int) -> None:
    """For a model that has no KV."""
    if weight_bytes + process_bytes(workers) > free_bytes:
        raise SetupError(
            f"{free_bytes / 1e9:.1f} GB of memory is free, which is too little for "
            f"{weight_bytes / 1e9:.1f} GB of weights and {workers} worker(s)"
        )


def kv_pages(
    settings: Settings,
    config: ModelConfig,
    weight_bytes: int,
    free_bytes: int,
    slices: list[int],
    is_quantized: bool = False,
) -> int:
    """Each worker's pages. `slices` has their ranks, and `weight_bytes` counts every copy."""
    workers, shape = len(slices), CacheShape(config)
    spare = free_bytes - weight_bytes - process_bytes(workers)
    fitting = (
        spare // sum(kv_copies(config, ranks) for ranks in slices) // page_layout(config).page_bytes
    )
    if fitting < (least := shape.pool_pages(2 * PAGE_TOKENS)):
        can_quantize = not (config.transformers_model or is_quantized)
        advice = ["--quantization int8"] if can_quantize else []
        advice += ["--quantization int4"] if settings.quantization == "int8" else []
        advice += ["fewer workers"] if workers > 1 and weight_bytes < free_bytes else []
        raise SetupError(
            f"{free_bytes / 1e9:.1f} GB of memory is free, which is too little for "
            f"{weight_bytes / 1e9:.1f} GB of weights and {workers} worker(s). "
            f"Use {' or '.join([*advice, 'a smaller model'])}."
        )
    if settings.kv_tokens is None:
        return min(max(least, int(fitting * _KV_SHARE)), most_pages(settings, config))
    if shape.pool_pages(settings.kv_tokens) > fitting:
        raise SetupError(
            f"--kv-tokens {settings.kv_tokens} does not fit in memory; "
            f"there is room for {shape.pool_tokens(fitting)} on each of {workers} worker(s)"
        )
    return shape.pool_pages(settings.kv_tokens)


def kv_pages_of_share(config: ModelConfig, spare_bytes: int, share: float) -> int:
    """The pages of a worker with this share of a host. `spare_bytes` excludes the weights."""
    return int((spare_bytes * share - _PROCESS_BYTES) * _KV_SHARE / page_layout(config).page_bytes)


def kv_pages_for_more(
    config: ModelConfig, spare_bytes: int, held: list[int], count: int, least: int
) -> int:
    """The pages for each of `count` more workers, beside workers that have `held` pages.

    `spare_bytes` is the memory that was free at launch, less the weights.
    """
    spare = (
        spare_bytes - process_bytes(len(held) + count) - sum(held) * page_layout(config).page_bytes
    )
    if (fitting := spare // count // page_layout(config).page_bytes) < least:
        tokens = CacheShape(config).pool_tokens(least)
        raise SetupError(
            f"there is no memory for {count} more worker(s) with KV for {tokens} "
            "tokens; start with a smaller --kv-tokens to leave room"
        )
    return max(least, int(fitting * _KV_SHARE))


def server_kv_bytes(
    settings: Settings, config: ModelConfig, weight_bytes: int, free_bytes: int | None
) -> int:
    """The size of a vLLM server's KV pool on a CPU. `free_bytes` is None for another host.

    This never refuses a model, since the weights may go to accelerators. `config` is a rough one,
    which has one page for every 32 tokens.
    """
    if settings.kv_tokens:
        return pages_for(settings.kv_tokens + SERVER_SPARE_TOKENS) * page_layout(config).page_bytes
    least, most = _SERVER_KV_BYTES
    if free_bytes is not None:
        spare = free_bytes // max(1, len(settings.roles)) - weight_bytes - _SERVER_BYTES
        most = min(most, max(least, int(spare * _KV_SHARE)))
    tokens = settings.max_num_seqs * (settings.max_model_len or config.max_positions)
    return min(most, pages_for(tokens + SERVER_SPARE_TOKENS) * page_layout(config).page_bytes)

"""The tiers in which a worker keeps KV beyond its own memory, as it describes them to a router."""

from typing import Literal

from msgspec import Struct

TierName = Literal["host", "disk"]


class TierChange(Struct, frozen=True, array_like=True):
    """Blocks that have left a tier, and then blocks that have entered it, by `short_key`."""

    tier: TierName
    stored: list[int] = []
    removed: list[int] = []
    is_whole: bool = False  # the tier has `stored` and nothing else


class TierStatus(Struct, frozen=True):
    name: TierName
    token_seconds: float  # to read one token's KV, for every layer, like `Costs.moved`
    blocks: int = 0  # that it has now
    # Totals since the worker started.
    read_tokens: int = 0  # that did not have to be computed
    failed_reads: int = 0  # that were short or late
    written_blocks: int = 0
    # The engine leaves these to its worker.
    capacity_bytes: int = 0
    used_bytes: int = 0
    read_bytes: int = 0
    written_bytes: int = 0
    failures: int = 0  # of the tier's own I/O

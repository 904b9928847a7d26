"""A network that drafts tokens for a back end's model, on the same cores or device."""

from collections.abc import Callable
from typing import NamedTuple

from baton.backends.batch import Batch
from baton.backends.outputs import PendingStep
from baton.protocol.cache_shape import CacheShape
from baton.protocol.model import PAGE_TOKENS, ModelConfig, Quantization
from baton.protocol.page_layout import page_layout
from baton.protocol.workers import BackendName

CONTEXT_TOKENS = 4096  # it sees at most this many of a sequence's last tokens
MOST_SEQUENCES = 64  # it drafts for no larger step
# Its KV pool holds this many contexts. If that takes more than so many bytes, it holds fewer.
_CONTEXTS, _POOL_BYTES = 4, 1 << 29
_STATES = 3  # for each context: a sequence's own, a draft's, and a snapshot


class DraftNetwork(NamedTuple):
    config: ModelConfig
    pages: int  # of its own KV pool
    bytes_per_weight: float
    # As `Backend.submit`. Call it only while the back end has no step in flight.
    submit: Callable[[Batch], PendingStep]
    is_head: bool = False  # it takes the target's hidden states; see models/draft_head.py


def draft_pages(config: ModelConfig) -> int:
    shape, tokens = CacheShape(config), min(CONTEXT_TOKENS, config.max_positions)
    each = shape.most_pages(tokens + 2 * PAGE_TOKENS) + _STATES * shape.state_pages
    return max(each, min(_CONTEXTS * each, _POOL_BYTES // page_layout(config).page_bytes))


def draft_quantization(backend: BackendName) -> Quantization:
    """A draft needs no precision, but only the native kernels make a small model faster in int8."""
    return "int8" if backend == "native" else "none"

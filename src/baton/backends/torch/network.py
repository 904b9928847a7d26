"""What the torch back end needs of a model, whether Baton or transformers computes it."""

from typing import Protocol

from torch import Tensor

from baton.backends.torch.kv_cache import KVCache
from baton.backends.torch.step import Step


class Network(Protocol):
    """One rank's part of a model."""

    is_capturable: bool  # whether `forward` can be replayed as a CUDA graph

    def sums_like_one_rank(self) -> bool:
        """False if the size of the slice is all that keeps its bits from being a single rank's."""

    def forward(self, step: Step, cache: KVCache) -> tuple[Tensor, Tensor]:
        """Writes the step's KV, and gives the hidden states of `pooled` and the logits of `scored`.

        Only the first rank's results are used.
        """

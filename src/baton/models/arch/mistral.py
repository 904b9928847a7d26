"""Mistral: Llama with a sliding window, and without biases."""

from baton.model_files import Count
from baton.models.arch.llama import Llama, sizes
from baton.protocol.model import Options


class Mistral(Llama):
    num_key_value_heads: Count | None = 8
    max_position_embeddings: Count = 131072
    sliding_window: int | None = 4096

    left_to_transformers = ("hidden_act",)
    nested_defaults = sizes(32000, 4096, 14336, 32, 32)

    def options(self) -> Options:
        return {}

    def sliding(self) -> tuple[int | None, int]:
        return self.sliding_window, 0

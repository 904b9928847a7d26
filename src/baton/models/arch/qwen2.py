"""Qwen2 and Qwen2.5: Llama with biases on Q, K and V, and optional windows in the last layers."""

from typing import ClassVar

from baton.model_files import Count
from baton.models.arch.llama import Llama, sizes
from baton.protocol.model import Options


class Qwen2(Llama):
    num_key_value_heads: Count | None = 32
    max_position_embeddings: Count = 32768
    sliding_window: int | None = 4096
    use_sliding_window: bool | None = None
    max_window_layers: int = 28  # in spite of its name, how many layers come before the windows

    left_to_transformers: ClassVar[tuple[str, ...]] = ("hidden_act",)
    nested_defaults = sizes(151936, 4096, 22016, 32, 32)

    def options(self) -> Options:
        return {"qkv_bias": True}

    def sliding(self) -> tuple[int | None, int]:
        return self.sliding_window if self.use_sliding_window else None, self.max_window_layers

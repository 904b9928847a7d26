"""Qwen3: Qwen2 with an RMSNorm on each query and key head. Its biases are optional, as Llama's."""

from baton.model_files import Count
from baton.models.arch.llama import Llama
from baton.models.arch.qwen2 import Qwen2
from baton.protocol.model import Options


class Qwen3(Qwen2):
    head_dim: Count | None = 128

    def options(self) -> Options:
        return Llama.options(self) | {"qk_norm": True}

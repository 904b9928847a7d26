"""The language model of Qwen3-VL: Qwen3 with interleaved M-RoPE and DeepStack.

DeepStack adds features from inside the vision tower to an image's rows after the first layers.
"""

from msgspec import Struct
from msgspec.structs import replace

from baton.errors import SetupError
from baton.model_files import Count
from baton.models.arch.qwen3 import Qwen3
from baton.models.rope_fields import MRopeFields, Theta
from baton.protocol.model import ModelConfig, Rope


class _Vision(Struct):
    deepstack_visual_indexes: tuple[int, ...] = (8, 16, 24)


class Qwen3VL(Qwen3):
    max_position_embeddings: Count = 128000
    rope_theta: Theta | None = 5e5
    rope_scaling: MRopeFields | None = None
    rope_parameters: MRopeFields | None = None
    vision_config: _Vision | None = None

    standalone = False

    def model_config(self) -> ModelConfig:
        depth = 1 + len((self.vision_config or _Vision()).deepstack_visual_indexes)
        if depth > self.num_hidden_layers:
            raise SetupError("deepstack_visual_indexes must be fewer than the layers")
        return replace(super().model_config(), media_depth=depth)

    def rope(self, head_dim: int) -> Rope:
        fields = self.rope_scaling or self.rope_parameters or MRopeFields()
        section = fields.section(head_dim, default=(24, 20, 20))
        # The axes take turns, and time has the pairs that height and width do not need.
        axes = tuple(i % 3 if i // 3 < section[i % 3] else 0 for i in range(head_dim // 2))
        return replace(super().rope(head_dim), axes=axes)

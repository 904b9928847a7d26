"""The language model of Qwen2-VL and Qwen2.5-VL: Qwen2 with multimodal rotary positions (M-RoPE).

Each pair of a head's dimensions turns with one axis of a token's position: time, height or width.
"""

from msgspec.structs import replace

from baton.model_files import Count, Positive
from baton.models.arch.llama import sizes
from baton.models.arch.qwen2 import Qwen2
from baton.models.rope_fields import MRopeFields, Theta
from baton.protocol.model import Rope


class Qwen2VL(Qwen2):
    num_key_value_heads: Count | None = 8
    rms_norm_eps: Positive = 1e-5
    max_window_layers: int = 80
    rope_theta: Theta | None = 1e6
    rope_scaling: MRopeFields | None = None
    rope_parameters: MRopeFields | None = None

    standalone = False
    nested_defaults = sizes(152064, 8192, 29568, 80, 64)

    def rope(self, head_dim: int) -> Rope:
        fields = self.rope_scaling or self.rope_parameters or MRopeFields()
        section = fields.section(head_dim, default=(16, 24, 24))
        axes = tuple(axis for axis, pairs in enumerate(section) for _ in range(pairs))
        return replace(super().rope(head_dim), axes=axes)

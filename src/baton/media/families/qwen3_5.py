"""Qwen3.5, dense and MoE: Qwen3-VL's processor and tower, with no features for the first layers."""

from transformers.models.qwen3_5.modeling_qwen3_5 import Qwen3_5VisionModel

from baton.media.families import qwen2_vl, qwen3_vl


class Family(qwen3_vl.Family):
    @property
    def width(self) -> int:
        return int(self.config.text_config.hidden_size)


class Network(qwen2_vl.Network):
    tower = Qwen3_5VisionModel

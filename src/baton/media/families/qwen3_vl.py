"""Qwen3-VL: like Qwen2-VL, but timestamps are text, and the first layers get features too."""

from typing import Any

import torch
from torch import Tensor
from transformers.models.qwen3_vl.modeling_qwen3_vl import Qwen3VLVisionModel
from transformers.video_utils import VideoMetadata

from baton.media.families import qwen2_vl
from baton.protocol.media import Modality, Stretch


class Family(qwen2_vl.Family):
    @property
    def placeholders(self) -> dict[Modality, str]:
        # Each step of a video has its own brackets, which replace the template's.
        start, end = self.processor.vision_start_token, self.processor.vision_end_token
        return super().placeholders | {"video": start + self.processor.video_token + end}

    @property
    def width(self) -> int:
        return super().width * (1 + len(self.config.vision_config.deepstack_visual_indexes))

    def frames_to_take(self, count: int) -> int:
        return count

    def frames_in_size(self, frames: int) -> int:
        return frames

    def video_stretches(self, grid: Tensor, metadata: VideoMetadata) -> tuple[Stretch, ...]:
        return (self.stretch(torch.zeros(1), grid),) * int(grid[0, 0])


class Network(qwen2_vl.Network):
    tower = Qwen3VLVisionModel

    def rows(self, output: Any) -> Tensor:
        return torch.cat([output.pooler_output, *output.deepstack_features], dim=-1)

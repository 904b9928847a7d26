"""Qwen2.5-VL: like Qwen2-VL, but a video's time positions are proportional to seconds."""

import torch
from torch import Tensor
from transformers.models.qwen2_5_vl.modeling_qwen2_5_vl import (
    Qwen2_5_VisionTransformerPretrainedModel,
)
from transformers.video_utils import VideoMetadata

from baton.media.families import qwen2_vl
from baton.protocol.media import Stretch

MAX_POSITION = 2**24  # fp32, in which rotary angles are computed, counts exactly up to here


class Family(qwen2_vl.Family):
    def video_stretches(self, grid: Tensor, metadata: VideoMetadata) -> tuple[Stretch, ...]:
        vision = self.config.vision_config
        # In fp32, so that the times are rounded down where transformers' are.
        seconds = torch.tensor(vision.temporal_patch_size / metadata.sampled_fps)
        times = torch.arange(int(grid[0, 0])) * (vision.tokens_per_second * seconds)
        if times[-1] > MAX_POSITION:
            raise ValueError("its frames are too far apart in time")
        return (self.stretch(times, grid),)


class Network(qwen2_vl.Network):
    tower = Qwen2_5_VisionTransformerPretrainedModel

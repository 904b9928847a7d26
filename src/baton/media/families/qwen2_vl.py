"""Qwen2-VL: an image keeps its shape, and its rows have positions in time, height and width.

Attention spans a whole image, or the few frames that make one step in time.
"""

from collections.abc import Iterable
from typing import Any

import torch
from msgspec import Struct
from PIL.Image import Image
from torch import Tensor, nn
from transformers.models.qwen2_vl.modeling_qwen2_vl import Qwen2VisionTransformerPretrainedModel
from transformers.video_utils import VideoMetadata

from baton.media.decode.embeds import whole_numbers
from baton.media.families.base import RAW, BaseFamily, Layout, Prepared, normalised, pixel_pieces
from baton.media.options import Count, Options, Rate, Settings
from baton.media.payload import Tensors
from baton.protocol.media import Modality, Stretch

MAX_ROWS = 16384  # for one item; the most that Qwen's own settings give an image
LOW_ROWS = 256  # for an image or one time step of a video, at low detail
FPS = 2.0  # what the models were trained on


class Size(Struct, frozen=True, forbid_unknown_fields=True):
    """Both fields are areas in pixels, in spite of their names."""

    shortest_edge: Count | None = None
    longest_edge: Count | None = None


class QwenOptions(Options, frozen=True):
    min_pixels: Count | None = None
    max_pixels: Count | None = None
    size: Size | None = None
    fps: Rate | None = None
    num_frames: Count | None = None
    max_frames: Count | None = None

    def settings(self) -> Settings:
        size = self.size or Size()
        least, most = self.min_pixels or size.shortest_edge, self.max_pixels or size.longest_edge
        if least and most and least > most:
            raise ValueError("min_pixels is above max_pixels")
        if self.fps and self.num_frames:
            raise ValueError("give fps or num_frames, not both")
        named = {"min_pixels": least, "max_pixels": most, "max_frames": self.max_frames}
        settings: Settings = {name: value for name, value in named.items() if value}
        if self.fps or self.num_frames:  # either one replaces both of the server's settings
            settings |= {"fps": self.fps, "num_frames": self.num_frames}
        return settings


class Family(BaseFamily):
    options = QwenOptions
    marks = r"<\|(vision_(start|end|pad)|image_pad|video_pad)\|>"
    layout_tensors = ("image_grid_thw",)

    @property
    def placeholders(self) -> dict[Modality, str]:
        return super().placeholders | {"video": self.processor.video_token}

    def image(self, image: Image, low: bool, settings: Settings) -> Prepared:
        self.check_shape(image)
        source = self.processor.image_processor
        size = self._size(source, settings, LOW_ROWS if low else MAX_ROWS)
        # An image is repeated to fill a time step. The network repeats it, so it is sent once.
        made = source([image], size=size, temporal_patch_size=1, **RAW)
        layout = self._image_layout(made["image_grid_thw"])
        return self._cut(layout, made["pixel_values"], made["image_grid_thw"], source)

    def image_layout(self, tensors: Tensors) -> Layout:
        steps, height, width = whole_numbers(tensors, "image_grid_thw", 3)
        merge = self.config.vision_config.spatial_merge_size
        if steps != 1 or any(side <= 0 or side % merge for side in (height, width)):
            raise ValueError(f"image_grid_thw must be 1 and two positive multiples of {merge}")
        if height * width > MAX_ROWS * merge**2:
            raise ValueError(f"image_grid_thw makes more than {MAX_ROWS} rows")
        return self._image_layout(torch.tensor([[steps, height, width]]))

    def _image_layout(self, grid: Tensor) -> Layout:
        text = self.processor.replace_image_token({"image_grid_thw": grid}, 0)
        return Layout(text, self.processor.image_token, (self.stretch(torch.zeros(1), grid),))

    def video(self, data: bytes, low: bool, settings: Settings) -> Prepared:
        source = self.processor.video_processor
        frames, metadata = self.read_frames(data, lambda metadata: self._sample(metadata, settings))
        step = source.temporal_patch_size
        if len(frames) < step:
            frames = frames[[*range(len(frames)), *[-1] * (step - len(frames))]]
        steps = -(-len(frames) // step)
        rows = min(LOW_ROWS if low else MAX_ROWS, MAX_ROWS // steps)
        size = self._size(source, settings, rows * self.frames_in_size(steps * step))
        made = source(
            [frames], size=size, do_sample_frames=False, cap_pixels_per_frame=False, **RAW
        )
        grid = made["video_grid_thw"]
        text = self.processor.replace_video_token(
            {"video_grid_thw": grid, "video_metadata": [metadata]}, 0
        )
        layout = Layout(text, self.processor.video_token, self.video_stretches(grid, metadata))
        return self._cut(layout, made["pixel_values_videos"], grid, source)

    def _sample(self, metadata: VideoMetadata, settings: Settings) -> Iterable[Any]:
        source = self.processor.video_processor
        total, step = metadata.total_num_frames, source.temporal_patch_size
        rate = (settings.get("fps") or source.fps or FPS) / (metadata.fps or FPS)
        count = settings.get("num_frames") or max(int(total * rate + 1e-9), source.min_frames)
        count = min(count, total, settings.get("max_frames", source.max_frames), self.limits.frames)
        if count < step:
            return range(count)
        count = self.frames_to_take(count)
        # Rounding can make the sampler give one more than it is asked for.
        return list(source.sample_frames(metadata, num_frames=count))[:count]

    def _size(self, source: Any, settings: Settings, rows: int) -> dict[str, int]:
        """The range of areas to scale into, limited so that there are at most `rows` rows."""
        least = settings.get("min_pixels", source.size["shortest_edge"])
        most = settings.get("max_pixels", max(least, source.size["longest_edge"]))
        ceiling = rows * (source.patch_size * source.merge_size) ** 2
        # Enlarging rounds each side up, so it has to aim well below the ceiling.
        return {"shortest_edge": min(least, most, ceiling // 2), "longest_edge": min(most, ceiling)}

    def _cut(self, layout: Layout, patches: Tensor, grid: Tensor, source: Any) -> Prepared:
        steps, height, width = grid[0].tolist()
        tiles = patches.view(steps, height * width, 3, -1, source.patch_size**2)
        return layout, pixel_pieces(layout, tiles, source, grid=torch.tensor([[1, height, width]]))

    def frames_to_take(self, count: int) -> int:
        return count - count % int(self.processor.video_processor.temporal_patch_size)

    def frames_in_size(self, frames: int) -> int:
        """How many of a video's frames share the area that the processor's `size` gives."""
        return 1

    def video_stretches(self, grid: Tensor, metadata: VideoMetadata) -> tuple[Stretch, ...]:
        return (self.stretch(torch.arange(int(grid[0, 0])), grid),)

    def stretch(self, times: Tensor, grid: Tensor) -> Stretch:
        """The rows of the grid's height and width, at each of `times`."""
        height, width = (grid[0, 1:] // self.config.vision_config.spatial_merge_size).tolist()
        places = torch.cartesian_prod(times.long(), torch.arange(height), torch.arange(width))
        return Stretch(len(places), places.T.numpy().astype("<i4").tobytes(), int(places.max()) + 1)


class Network(nn.Module):
    tower: Any = Qwen2VisionTransformerPretrainedModel

    def __init__(self, config: Any) -> None:
        super().__init__()
        self.visual = self.tower(config.vision_config)
        self._step = config.vision_config.temporal_patch_size

    def forward(self, piece: Tensors) -> Tensor:
        patches = normalised(piece).expand(-1, -1, self._step, -1).flatten(1)
        return self.rows(self.visual(patches, grid_thw=piece["grid"]))

    def rows(self, output: Any) -> Tensor:
        rows: Tensor = output.pooler_output
        return rows

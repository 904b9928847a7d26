"""SmolVLM, SmolVLM2 and Idefics3: square tiles, each encoded alone, and one more for the whole."""

from typing import Annotated, Any

import torch
from msgspec import Meta, Struct
from PIL.Image import Image
from torch import Tensor, nn
from transformers import AutoModel
from transformers.models.idefics3.modeling_idefics3 import Idefics3Connector

from baton.media.decode.embeds import whole_numbers
from baton.media.families.base import RAW, BaseFamily, Layout, Prepared, normalised, pixel_pieces
from baton.media.options import Count, Options, Rate, Settings
from baton.media.payload import Tensors
from baton.protocol.media import Modality

MAX_ACROSS = 6  # the vocabulary has tokens for only this many rows and columns of tiles


class Size(Struct, frozen=True, forbid_unknown_fields=True):
    longest_edge: Annotated[int, Meta(ge=2)]  # at 1, the processor makes the other edge 0


class SmolOptions(Options, frozen=True):
    size: Size | None = None
    do_image_splitting: bool | None = None
    fps: Rate | None = None
    num_frames: Count | None = None  # an upper limit


class Family(BaseFamily):
    options = SmolOptions
    marks = r"<(image|video|fake_token_around_image|global-img|row_\d+_col_\d+)>"
    layout_tensors = ("rows", "cols")

    @property
    def placeholders(self) -> dict[Modality, str]:
        if self.config.model_type == "idefics3":
            return super().placeholders
        # SmolVLM2's own template drops a video part. Given as a text part, this yields the same
        # prompt as the template that transformers swaps in.
        return super().placeholders | {"video": self.processor.video_token}

    def check(self, settings: Settings) -> None:
        most = MAX_ACROSS * self.processor.image_processor.max_image_size["longest_edge"]
        if "size" in settings and settings["size"].longest_edge > most:
            raise ValueError(f"size.longest_edge can be at most {most}")

    def image(self, image: Image, low: bool, settings: Settings) -> Prepared:
        source = self.processor.image_processor
        split = settings.get("do_image_splitting", source.do_image_splitting) and not low
        size = {"longest_edge": settings["size"].longest_edge} if "size" in settings else None
        made = source(
            [[image]],
            size=size or dict(source.size),
            do_image_splitting=split,
            do_pad=False,
            return_row_col_info=True,
            **RAW,
        )
        layout = self._layout(made)
        return layout, pixel_pieces(layout, made["pixel_values"][0], source)

    def image_layout(self, tensors: Tensors) -> Layout:
        rows = cols = 0
        if tensors:
            (rows,), (cols,) = whole_numbers(tensors, "rows", 1), whole_numbers(tensors, "cols", 1)
        if (rows, cols) != (0, 0) and not (0 < rows <= MAX_ACROSS and 0 < cols <= MAX_ACROSS):
            raise ValueError(f"rows and cols must be from 1 to {MAX_ACROSS}, or both 0")
        return self._layout({"rows": [[rows]], "cols": [[cols]]})

    def _layout(self, made: Any) -> Layout:
        return Layout.of(self.processor.replace_image_token(made, 0), self.processor.image_token)

    def video(self, data: bytes, low: bool, settings: Settings) -> Prepared:
        source = self.processor.video_processor
        most = min(settings.get("num_frames", source.num_frames or 2**31), self.limits.frames)
        fps = settings.get("fps", source.fps or 1)
        frames, metadata = self.read_frames(
            data, lambda metadata: source.sample_frames(metadata, num_frames=most, fps=fps)
        )
        # One at a time, because each is enlarged on its way to the size of a tile.
        made = (source([f[None]], do_sample_frames=False, do_pad=False, **RAW) for f in frames)
        tiles = torch.cat([one["pixel_values"][0] for one in made])
        text = self.processor.replace_video_token({"video_metadata": [metadata]}, 0)
        layout = Layout.of(text, self.processor.image_token)
        return layout, pixel_pieces(layout, tiles, source)


class Network(nn.Module):
    def __init__(self, config: Any) -> None:
        super().__init__()
        self.vision_model = AutoModel.from_config(config.vision_config, dtype=torch.float32)
        self.connector = Idefics3Connector(config)

    def forward(self, piece: Tensors) -> Tensor:
        hidden = self.vision_model(normalised(piece)[None]).last_hidden_state
        rows: Tensor = self.connector(hidden)[0]
        return rows

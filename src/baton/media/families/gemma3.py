"""Gemma 3: an image is squeezed into one square for SigLIP. Pan and scan adds crops of it."""

from typing import Annotated, Any

import torch
from msgspec import Meta
from PIL.Image import Image
from torch import Tensor, nn
from transformers import AutoModel
from transformers.models.gemma3.modeling_gemma3 import Gemma3MultiModalProjector

from baton.media.families.base import RAW, BaseFamily, Layout, Prepared, normalised, pixel_pieces
from baton.media.options import Count, Options, Settings
from baton.media.payload import Tensors

MAX_CROPS = 16  # each costs as much as a whole image


class GemmaOptions(Options, frozen=True):
    do_pan_and_scan: bool | None = None
    pan_and_scan_min_crop_size: Count | None = None
    pan_and_scan_max_num_crops: Annotated[int, Meta(ge=2, le=MAX_CROPS)] | None = None
    pan_and_scan_min_ratio_to_activate: Annotated[float, Meta(ge=1)] | None = None


class Family(BaseFamily):
    options = GemmaOptions
    marks = "<(start_of_image|end_of_image|image_soft_token)>"

    def image(self, image: Image, low: bool, settings: Settings) -> Prepared:
        source = self.processor.image_processor
        # Google's folders have null for these options, and the processor holds their defaults.
        chosen = self.processor.images_kwargs | settings
        made = source([image], **chosen | ({"do_pan_and_scan": False} if low else {}), **RAW)
        layout = self._layout(int(made["num_crops"][0]))
        return layout, pixel_pieces(layout, made["pixel_values"], source)

    def image_layout(self, tensors: Tensors) -> Layout:
        return self._layout(0)

    def _layout(self, crops: int) -> Layout:
        """The whole image and each crop are a stretch each, so their rows see only their own."""
        text = self.processor.replace_image_token({"num_crops": [crops]}, 0)
        return Layout.of(text, self.processor.tokenizer.image_token)


class Network(nn.Module):
    def __init__(self, config: Any) -> None:
        super().__init__()
        self.vision_tower = AutoModel.from_config(config.vision_config, dtype=torch.float32)
        self.multi_modal_projector = Gemma3MultiModalProjector(config)

    def forward(self, piece: Tensors) -> Tensor:
        hidden = self.vision_tower(normalised(piece)[None]).last_hidden_state
        rows: Tensor = self.multi_modal_projector(hidden)[0]
        return rows

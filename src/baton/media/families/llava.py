"""LLaVA 1.5: one square crop, through CLIP."""

from typing import Any

import torch
from PIL.Image import Image
from torch import Tensor, nn
from transformers import AutoModel
from transformers.models.llava.modeling_llava import LlavaMultiModalProjector

from baton.errors import SetupError
from baton.media.families.base import RAW, BaseFamily, Layout, Prepared, normalised, pixel_pieces
from baton.media.limits import Limits
from baton.media.options import Settings
from baton.media.payload import Tensors


def _check_tower(config: Any) -> None:
    if (tower := config.vision_config.model_type) != "clip_vision_model":
        raise SetupError(f"LLaVA is supported with a CLIP tower, not with {tower!r}")


class Family(BaseFamily):
    marks = "<image>"

    def __init__(self, config: Any, processor: Any, limits: Limits) -> None:
        super().__init__(config, processor, limits)
        _check_tower(config)
        # Older folders omit these, and the processor must count the same rows as the tower.
        processor.patch_size = config.vision_config.patch_size
        processor.vision_feature_select_strategy = config.vision_feature_select_strategy
        processor.num_additional_image_tokens = 1  # CLIP's class token

    def image(self, image: Image, low: bool, settings: Settings) -> Prepared:
        self.check_shape(image)
        source = self.processor.image_processor
        tiles = source([image], **RAW)["pixel_values"]
        layout = self._layout(tiles)
        return layout, pixel_pieces(layout, tiles, source)

    def image_layout(self, tensors: Tensors) -> Layout:
        side = self.config.vision_config.image_size
        return self._layout(torch.zeros(1, 3, side, side, dtype=torch.uint8))

    def _layout(self, tiles: Tensor) -> Layout:
        text = self.processor.replace_image_token({"pixel_values": tiles}, 0)
        return Layout.of(text, self.processor.image_token)


class Network(nn.Module):
    def __init__(self, config: Any) -> None:
        super().__init__()
        _check_tower(config)
        self.vision_tower = AutoModel.from_config(config.vision_config, dtype=torch.float32)
        self.multi_modal_projector = LlavaMultiModalProjector(config)
        layers = config.vision_feature_layer
        self._layers = [layers] if isinstance(layers, int) else layers
        self._first = 1 if config.vision_feature_select_strategy == "default" else 0

    def forward(self, piece: Tensors) -> Tensor:
        states = self.vision_tower(normalised(piece)[None], output_hidden_states=True).hidden_states
        features = torch.cat([states[layer][0, self._first :] for layer in self._layers], dim=-1)
        rows: Tensor = self.multi_modal_projector(features)
        return rows

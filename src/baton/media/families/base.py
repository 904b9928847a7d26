"""The base of each media family. A family's module defines two classes.

- `Family` runs in the frontend's processor. It lays an item out in the prompt and cuts it up.
- `Network` is a torch module that runs on a worker, and turns a piece into [rows, width]. It holds
  the tower and the projector, under the names that transformers' model gives them.

Pixels travel as uint8, a quarter of their size in fp32: the processor resizes and cuts them, and
the network rescales and normalises them with the numbers that it is sent.
"""

import re
from collections.abc import Callable, Iterable
from typing import Any, ClassVar, NamedTuple

import torch
from PIL.Image import Image
from torch import Tensor
from transformers.video_utils import VideoMetadata

from baton.media.decode.video import VideoInfo, read_video
from baton.media.limits import Limits
from baton.media.options import Options, Settings
from baton.media.payload import Piece, Tensors
from baton.protocol.media import Modality, Stretch

RAW = {"do_rescale": False, "do_normalize": False, "return_tensors": "pt"}
FRAME_EDGE = 2048  # larger frames are scaled as they are decoded, since all are held at once


class Layout(NamedTuple):
    """An item's place in the prompt."""

    text: str
    token: str
    stretches: tuple[Stretch, ...]

    @classmethod
    def of(cls, text: str, token: str) -> "Layout":
        """A layout whose rows have the positions of ordinary text."""
        runs = re.findall(f"(?:{re.escape(token)})+", text)
        return cls(text, token, tuple(Stretch(len(run) // len(token)) for run in runs))

    @property
    def rows(self) -> int:
        return sum(stretch.rows for stretch in self.stretches)


Prepared = tuple[Layout, list[Piece]]


class BaseFamily:
    """A family overrides the methods for the modalities that are in its `placeholders`."""

    options: ClassVar[type[Options]] = Options
    marks: ClassVar[str]  # a pattern for the added tokens that have to do with media
    layout_tensors: ClassVar[tuple[str, ...]] = ()  # the tensors that may accompany image_embeds

    def __init__(self, config: Any, processor: Any, limits: Limits) -> None:
        self.config = config
        self.processor = processor
        self.limits = limits

    @property
    def placeholders(self) -> dict[Modality, str]:
        return {"image": self.processor.image_token}

    @property
    def width(self) -> int:
        return int(self.config.text_config.hidden_size)

    def check(self, settings: Settings) -> None:
        """Raises ValueError for settings that this model cannot take."""

    def check_shape(self, image: Image) -> None:
        """Refuses a very thin image, which some processors would enlarge without limit."""
        if max(image.size) > 200 * min(image.size):
            raise ValueError(
                f"at {image.width}x{image.height}, one side is over 200 times as long as the other"
            )

    def image(self, image: Image, low: bool, settings: Settings) -> Prepared:
        raise NotImplementedError

    def image_layout(self, tensors: Tensors) -> Layout:
        """The layout of precomputed embeddings, given the `layout_tensors` that came with them."""
        raise NotImplementedError

    def video(self, data: bytes, low: bool, settings: Settings) -> Prepared:
        raise NotImplementedError

    def audio(self, data: bytes) -> Prepared:
        raise NotImplementedError

    def read_frames(
        self, data: bytes, choose: Callable[[VideoMetadata], Iterable[Any]]
    ) -> tuple[Tensor, VideoMetadata]:
        """The chosen frames as uint8 [frames, 3, height, width], and the video's metadata."""
        clip = read_video(
            data, self.limits, lambda info: [int(i) for i in choose(_metadata(info))], FRAME_EDGE
        )
        metadata = _metadata(clip.info)
        metadata.frames_indices = list(clip.indices)
        return torch.from_numpy(clip.frames).permute(0, 3, 1, 2), metadata


def _metadata(info: VideoInfo) -> VideoMetadata:
    return VideoMetadata(info.frames, info.fps, info.width, info.height, info.seconds)


def pixel_pieces(layout: Layout, tiles: Tensor, source: Any, **more: Tensor) -> list[Piece]:
    """A piece for each of `tiles`, which the image or video processor `source` made."""
    factor = 1 / source.rescale_factor if source.do_rescale else 1.0
    mean, std = (source.image_mean, source.image_std) if source.do_normalize else (0.0, 1.0)
    more |= {"mean": torch.tensor(mean) * factor, "std": torch.tensor(std) * factor}
    return [Piece.of(layout.rows // len(tiles), {"pixels": tile, **more}) for tile in tiles]


def normalised(piece: Tensors) -> Tensor:
    """A piece's pixels, [..., 3, any, any], rescaled and normalised as the processor would."""
    mean, std = piece["mean"].view(-1, 1, 1), piece["std"].view(-1, 1, 1)
    return (piece["pixels"].float() - mean) / std

"""What a player does to a decoded frame: its shape, its turn and its colours."""

import av
import numpy as np
from av.sidedata.sidedata import Type
from av.video.reformatter import (
    ColorPrimaries,
    Colorspace,
    ColorTrc,
    Interpolation,
    VideoReformatter,
)
from numpy.typing import NDArray
from PIL import Image

from baton.media.images import on_white

_SCALING = (
    Interpolation.BICUBIC
    | Interpolation.FULL_CHR_H_INT
    | Interpolation.ACCURATE_RND
    | Interpolation.BITEXACT
)
_UNSPECIFIED = 2  # of FFmpeg's colour spaces
_HDR = (ColorTrc.SMPTE2084, ColorTrc.ARIB_STD_B67)


class Screen:
    """The first frame sets its shape. A call's recording may change resolution later."""

    def __init__(self, first: av.VideoFrame, pixel_aspect: float) -> None:
        # A stored pixel (x, y) is shown at (ax + cy, bx + dy).
        a, b, c, d = 1, 0, 0, 1
        if (matrix := first.side_data.get(Type.DISPLAYMATRIX)) is not None:
            a, b, _, c, d = np.frombuffer(bytes(matrix), np.int32)[:5].tolist()
        self._sideways = abs(b) > abs(a)
        across, down = (c, b) if self._sideways else (a, d)
        self._steps = (-1 if down < 0 else 1, -1 if across < 0 else 1)
        size = (max(1, round(first.width * pixel_aspect)), first.height)
        self.width, self.height = size[::-1] if self._sideways else size
        # Players take untagged high definition for BT.709, and FFmpeg takes it for BT.601.
        high = first.width >= 1280 or first.height > 576
        untagged = first.colorspace == _UNSPECIFIED and not first.format.is_rgb
        self._colorspace = Colorspace.ITU709 if high and untagged else None
        self._reformatter = VideoReformatter()

    def show(self, frame: av.VideoFrame, width: int, height: int) -> NDArray[np.uint8]:
        if self._sideways:
            width, height = height, width
        clear = frame.format.has_palette or any(part.is_alpha for part in frame.format.components)
        hdr = frame.color_trc in _HDR
        pixels = self._reformatter.reformat(
            frame,
            width,
            height,
            "rgba" if clear else "rgb24",
            src_colorspace=self._colorspace,
            interpolation=_SCALING,
            dst_color_trc=ColorTrc.BT709 if hdr else None,
            dst_color_primaries=ColorPrimaries.BT709 if hdr else None,
            threads=1,
        ).to_ndarray()
        if clear:
            image = Image.fromarray(pixels)
            pixels = np.asarray(on_white(image, image.getchannel("A")))
        if self._sideways:
            pixels = pixels.swapaxes(0, 1)
        return np.asarray(pixels[:: self._steps[0], :: self._steps[1]], np.uint8)

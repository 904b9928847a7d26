"""Shows a decoded frame as a video player would: scaled, rotated and in sRGB."""

import av
import numpy as np
from av.sidedata.sidedata import Type
from av.video.reformatter import Colorspace, ColorTrc, Interpolation, VideoReformatter
from numpy.typing import NDArray
from PIL import Image

from baton.media.decode.images import on_white

_SCALING = (
    Interpolation.BICUBIC
    | Interpolation.FULL_CHR_H_INT
    | Interpolation.ACCURATE_RND
    | Interpolation.BITEXACT
)
_UNSPECIFIED = 2  # of FFmpeg's colour spaces
_HDR = (ColorTrc.SMPTE2084, ColorTrc.ARIB_STD_B67)
_PAPER_WHITE = 203  # nits
_KNEE = 0.6  # of paper white; what is brighter is squeezed into the rest of the range
_LUMINANCE = np.array([0.2627, 0.6780, 0.0593], np.float32)
_TO_BT709 = np.array(
    [[1.6605, -0.5876, -0.0728], [-0.1246, 1.1329, -0.0083], [-0.0182, -0.1006, 1.1187]], np.float32
)


class FrameFormat:
    """A video's size and rotation, set by its first frame. Later frames may change resolution."""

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
        has_alpha = frame.format.has_palette or any(c.is_alpha for c in frame.format.components)
        hdr = frame.color_trc in _HDR and not has_alpha
        pixels = self._reformatter.reformat(
            frame,
            width,
            height,
            "rgba" if has_alpha else "rgb48le" if hdr else "rgb24",
            src_colorspace=self._colorspace,
            interpolation=_SCALING,
            threads=1,
        ).to_ndarray()
        if hdr:
            pixels = _tone_map(np.divide(pixels, 65535, dtype=np.float32), frame.color_trc)
        if has_alpha:
            image = Image.fromarray(pixels)
            pixels = np.asarray(on_white(image, image.getchannel("A")))
        if self._sideways:
            pixels = pixels.swapaxes(0, 1)
        return np.asarray(pixels[:: self._steps[0], :: self._steps[1]], np.uint8)


def _tone_map(signal: NDArray[np.float32], transfer: int) -> NDArray[np.uint8]:
    """Converts HDR (BT.2100, the default on phones). FFmpeg's converter takes seconds to start."""
    if transfer == ColorTrc.SMPTE2084:
        root = signal ** (1 / 78.84375)
        ratio = np.maximum(root - 0.8359375, 0) / (18.8515625 - 18.6875 * root)
        nits = 10_000 * ratio ** (1 / 0.1593017578125)
    else:
        bright = (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12
        scene = np.where(signal <= 0.5, signal**2 / 3, bright)
        nits = 1000 * scene * np.einsum("hwc,c->hw", scene, _LUMINANCE)[..., None] ** 0.2
    light = np.einsum("hwc,dc->hwd", nits / _PAPER_WHITE, _TO_BT709).clip(0)
    excess = np.maximum(light - _KNEE, 0)
    light = light - excess + excess / (1 + excess / (1 - _KNEE))
    return np.asarray(np.rint(255 * light ** (1 / 2.2)), np.uint8)

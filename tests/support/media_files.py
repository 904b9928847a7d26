"""Pictures, clips and sounds, as a client would send them."""

import base64
import io
import wave
from fractions import Fraction

import av
import numpy as np
from PIL import Image, ImageDraw, ImageFont


def data_url(data: bytes, mime: str = "image/jpeg") -> str:
    return f"data:{mime};base64,{base64.b64encode(data).decode()}"


def saved(image, format: str = "PNG", **options) -> bytes:
    """`image` is Pillow's, or an array."""
    file = io.BytesIO()
    image = Image.fromarray(image) if isinstance(image, np.ndarray) else image
    image.save(file, format, **options)
    return file.getvalue()


def cat() -> np.ndarray:
    """A photograph of a tabby cat's face, 451 x 300 (by Stefan van der Walt, CC0)."""
    from skimage.data import chelsea

    return chelsea()


def photograph() -> bytes:
    """The cat, as a JPEG."""
    return saved(cat(), "JPEG", quality=92)


def page(line: str, dpi: int = 100, points: int = 28) -> bytes:
    """An A4 page with a line of text, as a PNG."""
    image = Image.new("L", (round(8.27 * dpi), round(11.69 * dpi)), "white")
    font = ImageFont.load_default(points * dpi / 72)
    ImageDraw.Draw(image).text((0.7 * dpi, dpi), line, "black", font)
    return saved(image, dpi=(dpi, dpi))


def clip(
    frames,
    fps: int = 10,
    *,
    format: str = "mp4",
    codec: str = "libx264",
    times_ms=None,
    prepare=lambda stream: None,
    muxing=None,
    **options: str,
) -> bytes:
    """An MP4 of RGB arrays or Pillow images. An odd last row or column is cut off."""
    file = io.BytesIO()
    frames = [np.asarray(frame) for frame in frames]
    height, width = (side // 2 * 2 for side in frames[0].shape[:2])
    with av.open(file, "w", format, container_options=muxing or {}) as container:
        stream = container.add_stream(codec, fps, options)
        stream.width, stream.height, stream.pix_fmt = width, height, "yuv420p"
        tick = Fraction(1, 1000 if times_ms else fps)
        stream.codec_context.time_base, stream.codec_context.thread_count = tick, 1
        prepare(stream)
        for pixels, time in zip(frames, times_ms or range(len(frames)), strict=True):
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(pixels[:height, :width]))
            frame = frame.reformat(format=stream.pix_fmt, dst_color_range=stream.color_range)
            frame.pts, frame.time_base = time, tick
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return file.getvalue()


def tone(seconds: float = 1.0, rate: int = 16000, hertz: float = 440.0) -> np.ndarray:
    """A sine at half of full scale."""
    return 0.5 * np.sin(2 * np.pi * hertz * np.arange(round(seconds * rate)) / rate)


def wav(samples: np.ndarray | None = None, rate: int = 16000) -> bytes:
    """`samples` is [time] or [time, channel], from -1 to 1. The default is a second's tone."""
    samples = tone(rate=rate) if samples is None else samples
    file = io.BytesIO()
    with wave.open(file, "wb") as writer:
        writer.setparams((samples.shape[1] if samples.ndim > 1 else 1, 2, rate, 0, "NONE", ""))
        writer.writeframes(np.rint(samples * 32767).astype("<i2").tobytes())
    return file.getvalue()

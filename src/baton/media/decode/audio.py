"""Decodes a sound file to mono samples at a model's sampling rate."""

import itertools
from collections.abc import Iterable, Iterator

import av
import numpy as np
from numpy.typing import NDArray

from baton.errors import RequestError
from baton.media.decode.containers import check_whole, damaged, opened
from baton.media.limits import Limits

_ADVICE = "send a WAV, MP3, FLAC, Ogg, M4A or WebM file"
_RATES = range(1000, 768_001)  # beyond these, a few bytes would cost the resampler gigabytes
_MAX_BAD_PACKETS = 3


def read_audio(data: bytes, limits: Limits, rate: int) -> NDArray[np.float32]:
    """Averages the channels of the first audio track. Samples range from -1 to 1."""
    with opened(data, limits, _ADVICE) as container:
        if not container.streams.audio:
            raise RequestError(f"it has no sound; {_ADVICE}")
        stream = container.streams.audio[0]
        if stream.codec_context is None:
            raise RequestError(f"its codec is not supported; {_ADVICE}")
        stream.codec_context.thread_count = 1
        frames = _decode(container.demux(stream), limits)
        # Recordings that were joined may change their rate or channels part way.
        runs = itertools.groupby(frames, lambda f: (f.sample_rate, f.layout.name, f.format.name))
        pieces = [piece for _, run in runs for piece in _resample(run, rate)]
        if not pieces:
            raise RequestError("the recording is empty")
        samples = np.concatenate(pieces)
        if len(container.streams) == 1:
            start = max(container.start_time or 0, 0) / av.time_base
            check_whole(container, start + len(samples) / rate)
    if not np.isfinite(samples).all():
        raise damaged("some samples are not numbers")
    return samples


def _decode(
    packets: Iterable["av.Packet[av.AudioStream]"], limits: Limits
) -> Iterator[av.AudioFrame]:
    seconds, bad = 0.0, 0
    for packet in packets:
        try:
            frames = packet.decode()
        except av.InvalidDataError:
            # Players skip the tags and padding that are found between an MP3's frames.
            if (bad := bad + 1) > _MAX_BAD_PACKETS:
                raise
            continue
        for frame in frames:
            if frame.sample_rate not in _RATES:
                raise damaged(f"a rate of {frame.sample_rate} Hz")
            seconds += frame.samples / frame.sample_rate
            limits.check_seconds(seconds)
            yield frame


def _resample(frames: Iterable[av.AudioFrame], rate: int) -> Iterator[NDArray[np.float32]]:
    # FFmpeg's own mix to mono is 3 dB louder than the mean that models are trained on.
    resampler = av.AudioResampler(format="flt", rate=rate)
    for frame in itertools.chain(frames, [None]):
        for piece in resampler.resample(frame):
            yield piece.to_ndarray().reshape(piece.samples, -1).mean(axis=1, dtype=np.float32)

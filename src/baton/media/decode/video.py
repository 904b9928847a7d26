"""Decodes chosen frames of a video file, as a player would show them.

- Headers are not trusted for counts. The packets are read once, which is cheap, to find the times.
- Callers see a constant rate: index `i` is what is on screen in the middle of the `i`th of `frames`
  equal intervals. So evenly spaced indices are evenly spaced in time, whatever the file's own rate.
- Only the packets from a keyframe to a wanted frame are decoded, and only wanted frames are kept.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import av
import numpy as np
from av.container import InputContainer
from av.stream import Disposition
from msgspec import Struct
from numpy.typing import NDArray

from baton.errors import RequestError
from baton.media.decode.containers import check_whole, damaged, decoder_options, opened
from baton.media.decode.frames import FrameFormat
from baton.media.limits import Limits

_ADVICE = "send an MP4, MOV, WebM, MKV, AVI or GIF file"
_MAX_PACKETS_A_SECOND = 1000  # for each second allowed; slow motion has 240 frames a second


class VideoInfo(Struct, frozen=True):
    frames: int
    fps: float  # the mean
    seconds: float
    width: int  # as shown, before any scaling down
    height: int


class Clip(Struct, frozen=True):
    info: VideoInfo
    indices: tuple[int, ...]
    frames: NDArray[np.uint8]  # [index, height, width, RGB]


class _Packet(NamedTuple):
    time: float
    key: bool


class _Timeline(NamedTuple):
    packets: list[_Packet]  # in the file's order
    times: list[float]  # when each visible frame is shown, in order
    seconds: float
    stamped: bool  # whether decoded frames say when they are shown
    first: av.VideoFrame


def read_video(
    data: bytes,
    limits: Limits,
    choose: Callable[[VideoInfo], Sequence[int]],
    longest_edge: int | None = None,
) -> Clip:
    """`choose` may repeat indices, in any order. One past the end gives the last frame."""
    with opened(data, limits, _ADVICE) as container:
        stream = _stream(container, limits)
        timeline = _read_timeline(container, stream, limits)
        frame_format = FrameFormat(timeline.first, float(stream.sample_aspect_ratio or 1))
    limits.check_pixels(frame_format.width, frame_format.height)
    count = len(timeline.times)
    # Rounded, since samplers take the floor of products of these.
    fps, seconds = round(count / timeline.seconds, 6), round(timeline.seconds, 6)
    info = VideoInfo(count, fps, seconds, frame_format.width, frame_format.height)

    indices = tuple(min(max(int(index), 0), count - 1) for index in choose(info))
    if not 0 < len(indices) <= limits.frames:
        raise RequestError(
            f"{len(indices)} frames would be sampled, and the limit is from 1 to {limits.frames}; "
            "ask for another number, or send a shorter video"
        )
    moments = timeline.times[0] + (np.array(indices) + 0.5) * timeline.seconds / count
    times = np.array(timeline.times)[np.searchsorted(timeline.times, moments, "right") - 1]
    wanted = sorted(set(times.tolist()))
    needed = _needed(timeline, wanted)
    if len(needed) * timeline.first.width * timeline.first.height > limits.decoded_pixels:
        raise _too_much_work(limits)

    width, height = _fit(info, longest_edge, limits.clip_pixels // len(indices))
    frames = np.empty((len(indices), height, width, 3), np.uint8)
    with opened(data, limits, _ADVICE) as container:
        decoded = _decode(container, timeline, needed, limits)
        for time, frame in _on_screen(decoded, wanted):
            frames[times == time] = frame_format.show(frame, width, height)
    return Clip(info, indices, frames)


def _stream(container: InputContainer, limits: Limits) -> av.VideoStream:
    for stream in container.streams.video:
        if stream.disposition & Disposition.attached_pic:  # an album's cover
            continue
        if stream.codec_context is None:
            raise RequestError("its codec is not supported; send H.264, HEVC, VP8, VP9 or AV1")
        limits.check_pixels(stream.codec_context.width, stream.codec_context.height)
        stream.codec_context.thread_count = 1
        stream.codec_context.options = decoder_options(limits)
        return stream
    raise RequestError(f"it has no video; {_ADVICE}")


def _read_timeline(container: InputContainer, stream: av.VideoStream, limits: Limits) -> _Timeline:
    packets: list[_Packet] = []
    lengths: dict[float, float] = {}  # the duration of each visible frame, by its time
    first, end, earliest = None, 0.0, math.inf
    stamped = container.format.name != "avi"
    broadcast = container.format.name == "mpegts"  # this format marks every splice as corrupt
    for number, packet in enumerate(container.demux()):
        if number > _MAX_PACKETS_A_SECOND * max(limits.seconds, 1):
            raise RequestError("it has too many frames; send it at a lower frame rate")
        tick = float(packet.time_base or 0)
        stamp = packet.pts if stamped else packet.dts
        time, length = (stamp or 0) * tick, (packet.duration or 0) * tick
        end = max(end, time + length)
        if packet.stream.index != stream.index:
            continue
        if packet.size:
            if stamp is None or (packet.is_corrupt and not broadcast):
                raise damaged("a frame is incomplete")
            packets.append(_Packet(time, packet.is_keyframe))
            if not packet.is_discard:  # what a phone's editor trimmed off stays in the file
                lengths[time] = length
                earliest = min(earliest, time)
                limits.check_seconds(time - earliest)
        if first is None:
            if len(packets) * stream.width * stream.height > limits.decoded_pixels:
                raise _too_much_work(limits)
            first = next(iter(stream.decode(packet)), None)
    if first is None or not lengths:
        raise damaged("it has no frames")
    check_whole(container, end)
    times = sorted(lengths)
    usual = float(np.median(np.diff(times))) if len(times) > 1 else 1.0
    seconds = times[-1] - times[0] + (lengths[times[-1]] if lengths[times[-1]] > 0 else usual)
    return _Timeline(packets, times, seconds, stamped, first)


def _needed(timeline: _Timeline, wanted: list[float]) -> set[int]:
    """The numbers of the packets to decode."""
    if not timeline.stamped:
        return set(range(len(timeline.packets)))
    needed, times = set(), set(wanted)
    earliest = math.inf  # the first wanted frame whose keyframe is not yet found
    for number, packet in reversed(list(enumerate(timeline.packets))):
        if packet.time in times:
            earliest = min(earliest, packet.time)
        if earliest < math.inf:
            needed.add(number)
        # A frame stored after a keyframe but shown before it depends on the keyframe before.
        if packet.key and packet.time <= earliest:
            earliest = math.inf
    return needed


def _decode(
    container: InputContainer, timeline: _Timeline, needed: set[int], limits: Limits
) -> Iterator[tuple[float, av.VideoFrame]]:
    stream = _stream(container, limits)
    packets = (packet for packet in container.demux(stream) if packet.size)
    tick, times, pixels = float(stream.time_base or 0), iter(timeline.times), 0
    for decoding, run in itertools.groupby(enumerate(packets), lambda pair: pair[0] in needed):
        if not decoding:
            continue
        for packet in itertools.chain((packet for _, packet in run), [None]):
            for frame in stream.decode(packet):
                if (pixels := pixels + frame.width * frame.height) > limits.decoded_pixels:
                    raise _too_much_work(limits)
                if timeline.stamped and frame.pts is not None:
                    yield frame.pts * tick, frame
                else:
                    yield next(times, math.inf), frame
        stream.codec_context.flush_buffers()


def _on_screen(
    decoded: Iterator[tuple[float, av.VideoFrame]], wanted: list[float]
) -> Iterator[tuple[float, av.VideoFrame]]:
    """For each time, the last frame that had begun. Not every packet gives a frame."""
    current, coming = None, next(decoded, None)
    for time in wanted:
        while coming and (current is None or coming[0] <= time):
            current, coming = coming[1], next(decoded, None)
        if current is None:
            raise damaged("it has no frames")
        yield time, current


def _fit(info: VideoInfo, longest_edge: int | None, pixels: int) -> tuple[int, int]:
    longest = max(info.width, info.height)
    fitting = int(longest * math.sqrt(pixels / (info.width * info.height)))
    edge = min(longest, longest_edge or longest, fitting)
    return max(1, info.width * edge // longest), max(1, info.height * edge // longest)


def _too_much_work(limits: Limits) -> RequestError:
    return RequestError(
        f"sampling it means decoding more than the limit of {limits.decoded_pixels:,} pixels; "
        "send it shorter, or at a lower resolution"
    )

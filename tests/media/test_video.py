import io
from fractions import Fraction

import av
import numpy as np
import pytest
from av.video.reformatter import ColorRange
from PIL import Image

from baton.errors import RequestError
from baton.media.decode.video import VideoInfo, read_video
from baton.media.limits import Limits
from tests.support.media_files import cat, clip, saved, wav

CAT = cat()[::3, ::3][:96, :144]
COUNTING = [np.full((48, 64, 3), 6 * number, np.uint8) for number in range(40)]
BROWSER = {"format": "webm", "codec": "libvpx", "muxing": {"live": "1"}}
OPEN_GOP = {"x264-params": "keyint=8:open-gop=1:bframes=3:b-adapt=0:scenecut=0"}


def read(data, indices=(0,), longest_edge=None, **limits):
    return read_video(data, Limits(**limits), lambda info: indices, longest_edge)


def numbers(result):
    return np.rint(result.frames.mean(axis=(1, 2, 3)) / 6).tolist()


def setting(**values):
    def prepare(stream):
        for name, value in values.items():
            setattr(stream.codec_context, name, value)

    return prepare


@pytest.mark.parametrize(
    "options",
    [
        {"g": "10"},
        OPEN_GOP,
        {"format": "mov", "codec": "libx265", "x265-params": "keyint=8:log-level=none:pools=none"},
        {"muxing": {"movflags": "frag_keyframe+empty_moov"}, "g": "10"},
        {"format": "matroska", **OPEN_GOP},
        {"format": "mpegts", "g": "10"},
        {"format": "avi"},
        {"format": "avi", "codec": "mpeg4", "qmax": "2", "g": "1"},
        {"format": "webm", "codec": "libvpx-vp9", "g": "10"},
        BROWSER,
    ],
    ids=str,
)
def test_the_frames_are_the_ones_that_were_chosen(options):
    data = clip(COUNTING, **options)
    for indices in [range(40), (39, 0, 23, 23, 7), (15,), (22, 38)]:
        result = read(data, indices)
        assert result.info == VideoInfo(40, 10, 4, 64, 48)
        assert numbers(result) == list(result.indices) == list(indices)


def test_a_browsers_recording_states_no_duration_and_is_still_limited():
    data = clip(COUNTING, **BROWSER)
    with av.open(io.BytesIO(data)) as container:
        assert (container.duration, container.streams[0].frames) == (None, 0)
    with pytest.raises(RequestError, match="limit of 2 seconds"):
        read(data, seconds=2)


def test_a_video_shorter_than_the_frames_asked_for_is_served():
    assert numbers(read(clip(COUNTING[5:6]), range(3))) == [5, 5, 5]


def test_with_a_variable_rate_indices_are_even_in_time():
    data = clip(COUNTING[:6], times_ms=[0, 20, 40, 60, 1000, 1400], bf="0")
    assert numbers(read(data, range(6))) == [3, 3, 3, 3, 4, 4]


def test_what_an_editor_trimmed_off_is_not_shown():
    result = read(clip(COUNTING[:10], times_ms=range(-400, 600, 100)), (0, 5))
    assert (result.info.frames, numbers(result)) == (6, [4, 9])


@pytest.mark.parametrize("mirror", [False, True])
@pytest.mark.parametrize("turns", range(4))
def test_a_phones_rotation_is_applied(turns, mirror):
    data = clip([CAT], prepare=lambda s: s.set_display_rotation(90 * turns, hflip=mirror), crf="8")
    expected = np.rot90(CAT, turns)[:, :: -1 if mirror else 1].astype(int)
    result = read(data)
    assert (result.info.height, result.info.width) == expected.shape[:2]
    assert np.abs(result.frames[0] - expected).mean() < 4


def test_wide_pixels_are_made_square():
    data = clip([CAT], prepare=setting(sample_aspect_ratio=Fraction(4, 3)))
    assert read(data).frames.shape == (1, 96, 192, 3)


@pytest.mark.parametrize("levels", [ColorRange.MPEG, ColorRange.JPEG])
@pytest.mark.parametrize("options", [{}, {"format": "webm", "codec": "libvpx-vp9"}])
def test_either_colour_range_keeps_its_levels(levels, options):
    data = clip([COUNTING[4], COUNTING[38]], prepare=setting(color_range=levels), **options)
    assert read(data, (0, 1)).frames.mean(axis=(1, 2, 3)) == pytest.approx([24, 228], abs=2)


@pytest.mark.parametrize(("transfer", "paper_white"), [(16, 0.58), (18, 0.75)], ids=["PQ", "HLG"])
def test_hdr_is_not_washed_out(transfer, paper_white):
    frames = [np.full((48, 64, 3), level * 255, np.uint8) for level in (0, paper_white)]
    tags = setting(pix_fmt="yuv420p10le", color_trc=transfer, color_primaries=9, colorspace=9)
    black, white = read(clip(frames, prepare=tags), (0, 1)).frames.mean(axis=(1, 2, 3))
    assert black < 5
    assert 215 < white < 245


def test_a_gif_keeps_its_timing_and_is_laid_on_white():
    clear, black = (Image.new("RGBA", (8, 8), (0, 0, 0, alpha)) for alpha in (0, 255))
    result = read(saved(clear, "GIF", save_all=True, append_images=[black], duration=200), (0, 1))
    assert (result.info.seconds, result.frames.mean(axis=(1, 2, 3)).tolist()) == (0.4, [255, 0])


def test_frames_are_scaled_down_to_the_edge_and_to_the_clips_bound_but_never_up():
    data = clip([CAT])
    assert read(data, longest_edge=72).frames.shape == (1, 48, 72, 3)
    assert read(data, longest_edge=999).frames.shape == (1, 96, 144, 3)
    assert read(data, [0] * 4, clip_pixels=96 * 144).frames.shape == (4, 48, 72, 3)


def test_only_what_leads_to_a_wanted_frame_is_decoded():
    data, budget = clip(COUNTING, g="10"), 12 * 48 * 64
    assert numbers(read(data, (0, 39), decoded_pixels=budget)) == [0, 39]
    with pytest.raises(RequestError, match="lower resolution"):
        read(data, (19, 39), decoded_pixels=budget)


@pytest.mark.parametrize(
    ("limits", "cause"),
    [
        ({"frames": 2}, "3 frames would be sampled"),
        ({"seconds": 3}, "3 seconds"),
        ({"pixels": 1000}, "64 x 48"),
        ({"bytes": 100}, "100 bytes"),
    ],
)
def test_limits(limits, cause):
    with pytest.raises(RequestError, match=cause):
        read(clip(COUNTING), (0, 1, 2), **limits)


def test_frames_that_grow_after_the_header_are_limited():
    small = clip(COUNTING[:30], format="mpegts")
    large = clip([CAT] * 3, format="mpegts", times_ms=[3200, 3300, 3400])
    assert read(small + large, (0, 32)).frames.shape == (2, 48, 64, 3)
    with pytest.raises(RequestError):
        read(small + large, (0, 32), pixels=96 * 144 - 1)


@pytest.mark.parametrize(
    "options", [{}, {"muxing": {"movflags": "frag_keyframe"}}, {"format": "matroska"}], ids=str
)
def test_a_file_that_was_cut_short_is_refused(options):
    data = clip([np.roll(CAT, 9 * shift, 1) for shift in range(30)], g="1", **options)
    with pytest.raises(RequestError, match="damaged"):
        read(data[: len(data) // 2])


@pytest.mark.parametrize(
    "playlist",
    [
        "ffconcat version 1.0\nfile clip.ts\n",
        "#EXTM3U\n#EXT-X-TARGETDURATION:4\n#EXTINF:4,\nclip.ts\n#EXT-X-ENDLIST\n",
    ],
)
def test_a_playlist_is_not_followed(playlist, tmp_path, monkeypatch):
    (tmp_path / "clip.ts").write_bytes(clip(COUNTING, format="mpegts"))
    monkeypatch.chdir(tmp_path)
    with pytest.raises(RequestError, match="known format; send an MP4"):
        read(playlist.encode())


def test_a_sound_is_not_a_video():
    with pytest.raises(RequestError, match="no video"):
        read(wav())

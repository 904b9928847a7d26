import io

import av
import numpy as np
import pytest

from baton.errors import RequestError
from baton.media.decode.audio import read_audio
from baton.media.limits import Limits
from tests.support.media_files import clip, tone, wav


def encoded(format, codec, rate=48000, seconds=1, samples=None, **muxing):
    file = io.BytesIO()
    samples = tone(seconds, rate) if samples is None else samples
    frame = av.AudioFrame.from_ndarray(np.stack([samples] * 2).astype("f4"), "fltp", "stereo")
    frame.sample_rate, frame.pts = rate, 0
    with av.open(file, "w", format, container_options=muxing) as container:
        stream = container.add_stream(codec, rate)
        container.mux(stream.encode(frame) + stream.encode())
    return file.getvalue()


def read(data, **limits):
    return read_audio(data, Limits(**limits), 16000)


def assert_is_the_tone(samples, seconds=1):
    assert (samples.dtype, samples.ndim) == (np.float32, 1)
    assert len(samples) / 16000 == pytest.approx(seconds, abs=0.15)
    middle = samples[4000:12000]
    assert 2 * np.abs(np.fft.rfft(middle)).argmax() == 440
    assert middle.std() == pytest.approx(tone().std(), rel=0.06)


@pytest.mark.parametrize(
    ("format", "codec", "rate"),
    [
        ("wav", "pcm_u8", 8000),
        ("wav", "pcm_mulaw", 8000),
        ("wav", "pcm_s24le", 96000),
        ("wav", "pcm_f32le", 16000),
        ("mp3", "libmp3lame", 44100),
        ("flac", "flac", 22050),
        ("ogg", "libopus", 48000),
        ("ipod", "aac", 44100),
        ("adts", "aac", 44100),
        ("webm", "libopus", 48000),
        ("aiff", "pcm_s16be", 44100),
        ("caf", "alac", 44100),
    ],
)
def test_stereo_at_any_rate_keeps_its_pitch_level_and_length(format, codec, rate):
    assert_is_the_tone(read(encoded(format, codec, rate)))


def test_mono_at_the_models_rate_is_untouched():
    assert np.array_equal(read(wav()), np.rint(tone() * 32767) / 32768)


@pytest.mark.parametrize("channels", [2, 6, 10])
def test_channels_are_averaged(channels):
    samples = np.zeros((44100, channels))
    samples[:, : channels // 2] = 2 * tone(rate=44100)[:, None]
    assert_is_the_tone(read(wav(samples, 44100)))


@pytest.mark.parametrize("size", [b"\xff" * 4, bytes(4)])
def test_a_wav_that_was_written_to_a_pipe(size):
    data = wav()
    assert_is_the_tone(read(data[:4] + size + data[8:40] + size + data[44:]))


def test_joined_recordings_may_change_their_rate():
    data = encoded("mp3", "libmp3lame", 44100) + encoded("mp3", "libmp3lame", 22050)
    assert_is_the_tone(read(data), seconds=2)


@pytest.mark.parametrize("muxing", [{}, {"live": "1"}], ids=["stated", "as browsers record"])
def test_duration_is_limited(muxing):
    data = encoded("webm", "libopus", **muxing)
    assert_is_the_tone(read(data))
    with pytest.raises(RequestError, match=r"limit of 0\.5 seconds"):
        read(data, seconds=0.5)


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "empty"),
        (wav(np.zeros(0)), "empty"),
        (b"just some words", "known format; send a WAV"),
        (clip([np.zeros((16, 16, 3), "u1")]), "no sound"),
        (wav(np.zeros(100), rate=1), "1 Hz"),
        (encoded("wav", "pcm_f32le", samples=np.full(4800, np.nan)), "not numbers"),
        (encoded("flac", "flac", seconds=3)[:30000], "cut short"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_refusal_gives_the_cause(data, cause):
    with pytest.raises(RequestError, match=cause):
        read(data)

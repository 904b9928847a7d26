"""Opens video and audio files, so that FFmpeg reads the given bytes and nothing else."""

import contextlib
import io
from collections.abc import Iterator

import av
from av.container import InputContainer

from baton.errors import RequestError
from baton.media.limits import Limits

# Playlist formats are left out, since they would make FFmpeg open other files.
_CONTAINERS = "mov,matroska,avi,mpegts,ogg,gif,apng,wav,mp3,flac,aac,aiff,caf,amr"
# Other formats' durations are guessed from the bit rate, or left wrong by streaming writers.
_STATE_THEIR_DURATION = ("mov", "matroska", "flac")


def decoder_options(limits: Limits) -> dict[str, str]:
    """FFmpeg enforces these limits even where a frame is larger than the header said."""
    return {"threads": "1", "max_pixels": str(min(limits.pixels, 2**31 - 1))}


@contextlib.contextmanager
def opened(data: bytes, limits: Limits, advice: str) -> Iterator[InputContainer]:
    """Opens a file. FFmpeg's errors, now or while the file is open, become RequestErrors."""
    limits.check_bytes(len(data))
    if not data:
        raise RequestError("the file is empty")
    guards = {"format_whitelist": _CONTAINERS, "protocol_whitelist": "none"}
    try:
        container = av.open(
            io.BytesIO(data),
            "r",
            options=decoder_options(limits),  # opening decodes a little
            container_options=guards,
            metadata_errors="replace",
        )
    except (av.FFmpegError, ValueError, OverflowError) as error:
        raise RequestError(f"it is damaged, or not of a known format; {advice}") from error
    with container:
        limits.check_seconds(stated_seconds(container))
        try:
            yield container
        except av.FFmpegError as error:
            raise damaged(error.strerror or "unreadable") from error


def stated_seconds(container: InputContainer) -> float:
    """The duration in the file's header, or zero if there is no reliable one."""
    if container.format.name.startswith(_STATE_THEIR_DURATION):
        return (container.duration or 0) / av.time_base
    return 0.0


def check_whole(container: InputContainer, seconds: float) -> None:
    """Raises if the file is truncated. `seconds` is where its longest stream ended."""
    if seconds < 0.9 * (stated := stated_seconds(container)) - 0.5:
        raise damaged(f"it holds {seconds:.1f} of its {stated:.1f} seconds")


def damaged(cause: str) -> RequestError:
    return RequestError(f"the file is damaged or cut short ({cause}); save it again")

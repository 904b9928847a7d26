"""Limits on the size of a request's media, and on the work of decoding them."""

from msgspec import Struct

from baton.errors import RequestError


class Limits(Struct, frozen=True):
    items: int = 32  # in a request
    bytes: int = 64 << 20  # in an item's file
    pixels: int = 80_000_000  # in a picture or a frame; an A4 page at 600 dpi has 35 million
    frames: int = 768  # sampled from a video
    seconds: float = 600.0  # of a video or a sound
    clip_pixels: int = 150_000_000  # in all sampled frames, which are scaled down to fit
    decoded_pixels: int = 20_000_000_000  # to reach those frames; over five minutes of 1080p
    fetch_seconds: float = 10.0  # for a URL, with its look-ups and redirects
    redirects: int = 5

    def check_bytes(self, count: int) -> None:
        if count > self.bytes:
            raise RequestError(
                f"the file is larger than the limit of {self.bytes:,} bytes; send a smaller one",
                status=413,
            )

    def check_pixels(self, width: int, height: int) -> None:
        if width * height > self.pixels:
            raise RequestError(
                f"{width} x {height} pixels is more than the limit of {self.pixels:,}; "
                "scale it down"
            )

    def check_seconds(self, seconds: float) -> None:
        if seconds > self.seconds:
            raise RequestError(
                f"it lasts longer than the limit of {self.seconds:g} seconds; send it in parts"
            )

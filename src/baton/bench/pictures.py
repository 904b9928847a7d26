"""Makes random PNG pictures for the `images` workload, without an imaging library."""

import base64
import struct
import zlib

import numpy as np

_WIDTH, _HEIGHT, _PATCH = 1024, 768, 4


def new_picture() -> bytes:
    """A PNG of random patches, about as large as a JPEG photograph of its size.

    No part of it recurs, in this run or another, so no cache of pictures or tiles can help.
    """
    patches = (_HEIGHT // _PATCH, _WIDTH // _PATCH, 3)
    pixels = np.random.default_rng().integers(0, 256, patches, np.uint8)
    rows = pixels.repeat(_PATCH, 0).repeat(_PATCH, 1).reshape(_HEIGHT, -1)
    unfiltered = np.pad(rows, ((0, 0), (1, 0)))
    chunks = [
        b"IHDR" + struct.pack(">2I5B", _WIDTH, _HEIGHT, 8, 2, 0, 0, 0),  # 8-bit RGB
        b"IDAT" + zlib.compress(unfiltered.tobytes()),
        b"IEND",
    ]
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk))
        for chunk in chunks
    )


def data_url(png: bytes) -> str:
    return f"data:image/png;base64,{base64.b64encode(png).decode()}"
